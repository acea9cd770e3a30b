"""The losses, over only the tokens that the actor chose."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from avatar_engine.models.chat import Sampled
from avatar_engine.models.local import tree

_WORST_RATIO = 3.0  # ARPO caps the loss of a token with a negative advantage at this many times it


class Item(NamedTuple):
    """A turn to learn from. In RL, the turn has the logprobs under which it was sampled."""

    turn: Sampled
    advantage: float = 1.0


class Objective(NamedTuple):
    """Log-likelihood; or with `clip`, the clipped policy loss. `tokens` is what to average over."""

    tokens: int
    clip: float | None = None
    temperature: float = 1.0


def chosen(turn: Sampled) -> list[int]:
    """The places where the model had a choice."""
    return [n for n in range(len(turn.tokens)) if not turn.allowed or len(turn.allowed[n]) != 1]


def read(turn: Sampled) -> list[int]:
    """The tokens that the model must read to make those choices."""
    return [*turn.prompt, *turn.tokens[: chosen(turn)[-1]]]


def parts(items: Sequence[Item], tokens: int, as_tree: bool = True) -> Iterator[Sequence[Item]]:
    """Runs of items that put up to this many tokens on the device.

    A tree has shared tokens once. Padded rows each have their own, but for a row that goes on
    from another, which takes its place.
    """
    prefixes, start, ends, widest = tree.Tree(), 0, set[int](), 0
    for number, item in enumerate(items):
        row = prefixes.add(read(item.turn))
        if row.new:
            ends, widest = ends.difference(row.slots) | {row.slots[-1]}, max(widest, len(row.slots))
        if (len(prefixes) if as_tree else len(ends) * widest) > tokens and number > start:
            yield items[start:number]
            prefixes, start = tree.Tree(), number
            row = prefixes.add(read(item.turn))
            ends, widest = {row.slots[-1]}, len(row.slots)
    if items:
        yield items[start:]


def logprobs(model: Any, turns: Sequence[Sampled], temperature: float = 1.0) -> Any:
    """Of every chosen token, in order. Under choices, it is among the tokens that were allowed."""
    prefixes, rows, places = tree.Tree(), [], dict[int, int]()
    at, targets, limited = list[int](), [], {}
    for turn in turns:
        rows.append(row := prefixes.add(read(turn)))
        for n in chosen(turn):
            if turn.allowed and turn.allowed[n]:
                limited[len(at)] = turn.allowed[n]
            at.append(places.setdefault(row.slots[len(turn.prompt) + n - 1], len(places)))
            targets.append(turn.tokens[n])
    logits = tree.logits(model, prefixes, rows, [*places]).float()
    logits = logits / temperature if temperature != 1 else logits
    found = logits.log_softmax(-1)
    picked = found[at, targets]
    if not limited:
        return picked
    width = max(map(len, limited.values()))
    allowed = torch.tensor([[*a, *[-1] * (width - len(a))] for a in limited.values()])
    among = found[torch.tensor([at[n] for n in limited])[:, None], allowed]
    shares = among.masked_fill(allowed.to(among.device) < 0, -torch.inf).logsumexp(-1)
    return picked.index_add(0, torch.tensor([*limited], device=picked.device), -shares)


def loss(model: Any, items: Sequence[Item], objective: Objective) -> Any:
    """These items' part of the mean loss."""
    now = logprobs(model, [item.turn for item in items], objective.temperature)
    if objective.clip is None:
        return -now.sum() / objective.tokens
    pairs = [
        (x.turn.logprobs[n], x.advantage) for x in items if x.turn.logprobs for n in chosen(x.turn)
    ]
    old, advantages = now.new_tensor(pairs).unbind(-1)
    return clipped(now, old, advantages, objective.clip).sum() / objective.tokens


def clipped(now: Any, old: Any, advantages: Any, clip: float) -> Any:
    """For each token."""
    ratio = (now - old).clamp(max=20).exp()
    gain = ratio.clamp(max=_WORST_RATIO) * advantages
    return -torch.minimum(gain, ratio.clamp(1 - clip, 1 + clip) * advantages)
