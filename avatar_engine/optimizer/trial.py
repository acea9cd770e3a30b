"""Trying a proposal on a few training queries, so that a bad one costs no validation."""

import json
from collections.abc import Iterator, Sequence
from itertools import chain, zip_longest

import numpy as np

from avatar_engine.core.policy import Policy, Proposal
from avatar_engine.core.record import Trial
from avatar_engine.core.tokens import shorten
from avatar_engine.core.trajectory import Case, Trajectory
from avatar_engine.optimizer.comparator import Epoch

ROLLOUTS = 8
"""What it usually takes to drop a bad proposal, or to pass a good one."""
_LOOK = ROLLOUTS // 2
_SAVING = 0.9
_LINE, _STEPS_SHOWN = 240, 6

_Pair = tuple[Case, Trajectory]
"""A case under the incumbent, and the trajectory under the proposal."""


def tried(proposal: Proposal, epoch: Epoch) -> Trial | None:
    """On the failures that it is for, and if it fixes any, on some successes.

    None where that would tell nothing: no failure can be run again, the episodes are free, the
    comparator has tried it already, or it is only meant to be simpler.
    """
    # Each proposal of an epoch gets other ones, so that a few hopeless queries do not sink all.
    turn = len(epoch.memory.comparisons)
    failures = shuffled(epoch, epoch.negatives, turn)
    misses, hits = _in_turn(proposal, failures), shuffled(epoch, epoch.positives, turn)
    is_paid = any(trajectory.usage.calls for _, trajectory in misses)
    if not is_paid or proposal.evidence or proposal.is_simpler:
        return None
    on_misses = rerun(epoch, proposal.policy, misses[:_LOOK])
    if not moved(on_misses, 1):
        on_misses += rerun(epoch, proposal.policy, misses[_LOOK:ROLLOUTS])
    fixed, saves = moved(on_misses, 1), _saves(on_misses)
    on_hits = rerun(epoch, proposal.policy, hits[:_LOOK]) if fixed or saves else []
    broken, problem = moved(on_hits, -1), None
    if not (fixed or saves) and len(on_misses) >= _LOOK:  # fewer say too little
        problem = "it fixed none of the failures that it was tried on"
    elif len(broken) > _LOOK // 2 and (
        # One break is put down to chance. The others count as much as successes are common.
        (len(broken) - 1) / len(on_hits) * len(hits) > len(fixed) / len(on_misses) * len(failures)
    ):
        problem = "it would break more than it fixes"
    shown = min(broken if problem else fixed, key=lambda pair: len(pair[1].steps), default=None)
    return Trial(
        failures=_ids(on_misses),
        fixed=_ids(fixed),
        successes=_ids(on_hits),
        broken=_ids(broken),
        problem=problem,
        query=shorten(shown[0][0].prompt, _LINE) if shown else "",
        before=tuple(outline(shown[0][1])) if shown else (),
        after=tuple(outline(shown[1])) if shown else (),
    )


def outline(trajectory: Trajectory) -> Iterator[str]:
    """A line for each of its first steps, and one for its end."""

    def line(text: str) -> str:
        return shorten(" ".join(text.split()), _LINE)

    for step in trajectory.steps[:_STEPS_SHOWN]:
        arguments = step.raw or json.dumps(step.arguments, ensure_ascii=False)
        yield f"{line(f'{step.tool} {arguments}')} → {line(step.observation)}"
    if (more := len(trajectory.steps) - _STEPS_SHOWN) > 0:
        yield f"({more} more)"
    ending = trajectory.answer if trajectory.status == "ok" else f"({trajectory.error})"
    yield f"Answer: {line(ending)}"


def _in_turn(proposal: Proposal, misses: Sequence[Case]) -> list[Case]:
    """The failures that it is for, one of each group in turn. If it names none, all of them."""
    groups = [[case for case in misses if case[0].id in group] for group in proposal.targets]
    mixed = {case[0].id: case for case in chain(*zip_longest(*groups)) if case}
    others = (case for case in misses if case[0].id not in mixed)
    return [*mixed.values(), *others][: max(len(mixed), _LOOK) if mixed else None]


def shuffled(epoch: Epoch, cases: Sequence[Case], turn: int = 0) -> list[Case]:
    """Those that the agent itself made, in an order that depends on the epoch and the turn."""
    live = [case for case in cases if epoch.can_try(case[0])]
    rng = np.random.default_rng([epoch.number, turn])
    return [live[n] for n in rng.permutation(len(live))]


def rerun(epoch: Epoch, policy: Policy, cases: Sequence[Case]) -> list[_Pair]:
    after = epoch.trial(policy, [example for example, _ in cases])
    return list(zip(cases, after, strict=True))


def moved(pairs: Sequence[_Pair], direction: int) -> list[_Pair]:
    """Those that score higher under the proposal, or with a direction of -1, lower."""
    return [
        ((example, old), new)
        for (example, old), new in pairs
        if new.score is not None and direction * (new.score - (old.score or 0)) > 1e-9
    ]


def _saves(pairs: Sequence[_Pair]) -> bool:
    """Whether it may pass the gate for being as good and cheaper."""
    was, now = (
        np.sum([(each.usage.calls, each.usage.tokens) for each in side], axis=0)
        for side in ([old for (_, old), _ in pairs], [new for _, new in pairs])
    )
    return bool(np.any(now < _SAVING * was))


def _ids(pairs: Sequence[_Pair]) -> tuple[str, ...]:
    return tuple(example.id for (example, _), _ in pairs)
