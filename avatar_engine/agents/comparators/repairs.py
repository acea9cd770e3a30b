"""Small changes to a tool call's arguments, and a search among them that needs no model."""

import heapq
import json
import re
from collections.abc import Callable, Iterator
from itertools import chain, count, zip_longest

from avatar_engine.agents.comparators import content
from avatar_engine.agents.comparators.content import Arguments
from avatar_engine.agents.supervision import is_read_only
from avatar_engine.core.example import Example
from avatar_engine.core.trajectory import Step
from avatar_engine.tools.tool import Tool

MOST_CALLS = 80
"""Of a tool, for one failure."""
_MOST_CHANGES = 3
_LONGEST_CUT = 4  # words


def may_try(tool: Tool) -> bool:
    """Whether calls that no model wrote can do no harm, and cost no model's tokens."""
    return tool.own and is_read_only(tool) and not tool.delegates


def called(tool: Tool, step: Step, seconds: float, arguments: Arguments) -> Step:
    """The step, made again with other arguments and outside any transcript."""
    result = tool(arguments, seconds)
    return Step(step.thought, tool.name, arguments, result.text, error=result.error)


def repaired(
    example: Example, step: Step, description: str, call: Callable[[Arguments], Step]
) -> Step | None:
    """The call, after the fewest changes, whose result is most nearly the answer.

    Whatever gets a better result is changed further first. Only give it a tool with no effects.
    """
    order, seen = count(), {_key(step.arguments)}
    waiting = [(0.0, 0, next(order), changes(step.arguments, description))]
    best, best_share = None, content.answer_share(example, step)
    while waiting and len(seen) <= MOST_CALLS and best_share < 1:
        promise, depth, _, untried = waiting[0]
        if (arguments := next(untried, None)) is None:
            heapq.heappop(waiting)
        elif _key(arguments) not in seen:
            seen.add(_key(arguments))
            result = call(arguments)
            if result.error in ("outage", "timeout"):
                break
            share = content.answer_share(example, result)
            # Further rows beside the answer mean that the call asks something else.
            if share > best_share and (share == 1 or "\n" not in result.observation):
                best, best_share = result, share
            # Case seldom decides alone, so a call in the first case is always worth going on from.
            gain = 1 + share if share else 0.5 if len(seen) == 2 else 0
            if gain > -promise and depth + 1 < _MOST_CHANGES:
                further = changes(arguments, description)
                heapq.heappush(waiting, (-gain, depth + 1, next(order), further))
    return best


def changes(arguments: Arguments, description: str) -> Iterator[Arguments]:
    """Values in another case first; then, in turn, another name and something left out."""
    yield from recased(arguments)
    texts = content.texts_in(arguments)
    renamed = (
        {**arguments, name: new} for name in texts for new in _renamed(texts[name], description)
    )
    fewer = ({k: v for k, v in arguments.items() if k != name} for name in arguments)
    less = chain(fewer if len(arguments) > 1 else (), shortened(arguments))
    mixed = chain(*zip_longest(renamed, less))
    yield from filter(None, mixed)


def shortened(arguments: Arguments) -> Iterator[Arguments]:
    """With something left out of one of its texts."""
    for name, written in content.texts_in(arguments).items():
        yield from ({**arguments, name: new} for new in _cut(written))


def recased(arguments: Arguments) -> Iterator[Arguments]:
    """All the arguments at once, and then each alone."""
    texts = content.texts_in(arguments)
    for names in [[*texts], *([name] for name in texts if len(texts) > 1)]:
        for change in content.CASES.values():
            new = {**arguments} | {name: content.with_values(texts[name], change) for name in names}
            if new != arguments:
                yield new


def _renamed(argument: str, description: str) -> Iterator[str]:
    """With one of the description's names in place of another, from the part that it draws on."""
    places = content.described_names(argument, description)
    for other in content.related_names(argument, description):
        for found in reversed(places):
            if found[0] != other:
                yield argument[: found.start()] + other + argument[found.end() :]


def _cut(argument: str) -> Iterator[str]:
    """Without some items of a list, a word of a value, or a few words up to a quoted value."""
    for items in re.finditer(r"[\w.]+(?:, ?[\w.]+)+", argument):
        for item in items[0].split(","):
            yield argument[: items.start()] + item.strip() + argument[items.end() :]
    for value in content.values(argument):
        if 1 < len(words := value.split()) <= _LONGEST_CUT:
            yield from (argument.replace(value, " ".join(w)) for w in (words[:-1], words[1:]))
    words = re.findall(r"""(?:'[^']*'|"[^"]*"|\S)+""", argument)
    for end in (n + 1 for n, word in enumerate(words) if re.search("['\"]", word)):
        for start in range(max(end - _LONGEST_CUT, 0), end - _LONGEST_CUT + 2):
            yield " ".join([*words[:start], *words[start + _LONGEST_CUT :]])


def _key(arguments: Arguments) -> str:
    return json.dumps(arguments, sort_keys=True)
