"""Running an actor over examples and judging what it did."""

import logging
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from itertools import islice
from math import inf
from typing import Protocol

from avatar_engine.actors.judge import judged
from avatar_engine.core import patterns, workers
from avatar_engine.core.answers import JUDGE, final_answer
from avatar_engine.core.errors import AvatarError
from avatar_engine.core.example import Example
from avatar_engine.core.policy import Policy
from avatar_engine.core.progress import progress
from avatar_engine.core.trajectory import RANKED, Trajectory
from avatar_engine.models.roster import Roster
from avatar_engine.task.task import Task

log = logging.getLogger(__name__)

Keep = Callable[[Example, Trajectory], None]

_BEARABLE = {"outage": 0.05, "refused": 0.5}
"""The share of the queries that may go unscored. Waiting cures an outage, but not a refusal."""
_HOPELESS = 8


class Acts(Protocol):
    def __call__(
        self, policy: Policy, examples: Sequence[Example], k: int = RANKED
    ) -> Generator[Trajectory, None, None]:
        """A trajectory for each example, in order, with the best `k` nodes."""


def rollout(
    actor: Acts,
    policy: Policy,
    task: Task,
    examples: Sequence[Example],
    label: str | None,
    roster: Roster | None = None,
    keep: Keep = lambda example, done: None,
    among: int = 0,
    k: int = RANKED,
) -> list[Trajectory]:
    """`keep` gets each trajectory, even if a later one stops the job, as many outages do.

    If the examples are one part of a larger job, `among` is its size.
    """
    done: list[Trajectory] = []
    lost, has_tools = Counter[str](), bool(task.tools or task.kb)
    bearable = {status: share * max(among, len(examples)) for status, share in _BEARABLE.items()}
    with progress(label, len(examples)) as advance, closing(actor(policy, examples, k)) as acted:
        for example, one in zip(examples, _judged(acted, task, examples, roster), strict=True):
            if one.reply is not None or (one.steps and one.status != "ok"):  # an agent's
                said = final_answer(one.reply or "")
                one = patterns.labelled(example, one, said, has_tools)
            keep(example, one)
            done.append(one)
            advance(1)
            lost[one.status] += 1
            if lost[one.status] >= _HOPELESS and lost[one.status] > bearable.get(one.status, inf):
                break
    for status, most in bearable.items():
        if lost[status] > most:
            how = "met an outage" if status == "outage" else "were refused"
            cause = next(one.error for one in done if one.status == status)
            raise AvatarError(
                f"{lost[status]} of {len(done)} queries {how}, and were not scored: {cause}."
            )
    return done


def check_set_up(done: Sequence[Trajectory]) -> None:
    """A low first score may come from the set-up, which no rule can mend."""
    unfit = [t.error for t in done if t.score is None or t.status == "context_error"]
    if 2 * len(unfit) > len(done):
        raise AvatarError(f"most queries could not be put to the model: {unfit[0]}")
    ended = [t for t in done if t.status != "ok" or t.error]
    if 4 * len(ended) > len(done):
        [(cause, _)] = Counter(t.error for t in ended).most_common(1)
        said = "%d of %d queries ended badly: %s. `avatar doctor` may say what to change."
        log.warning(said, len(ended), len(done), cause)
    calls = Counter(step.tool for t in done for step in t.steps)
    failed = Counter(step.tool for t in done for step in t.steps if step.error == "exception")
    for tool in (tool for tool, count in failed.items() if count == calls[tool] > 2):
        log.warning(
            "All %d calls of %s failed. If it is broken, stop, mend it and start again.",
            calls[tool],
            tool,
        )


def _judged(
    acted: Iterable[Trajectory], task: Task, examples: Sequence[Example], roster: Roster | None
) -> Generator[Trajectory, None, None]:
    """A user's metric runs on this thread alone. A model judges several answers at a time."""
    cases = zip(examples, acted, strict=True)
    if task.metric != JUDGE or roster is None:
        yield from (task.judge(*case) for case in cases)
        return

    def one(case: tuple[Example, Trajectory]) -> Trajectory:
        if case[1].status != "ok":
            return task.judge(*case)
        return judged(roster["judge"], task.description, *case)

    while batch := list(islice(cases, 4 * roster.concurrency)):
        yield from workers.each(one, batch, roster.concurrency)
