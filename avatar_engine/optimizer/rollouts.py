"""Running an actor over examples, scoring what it did, and trying again after an outage."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import islice
from typing import Protocol, runtime_checkable

from avatar_engine.core import failures, patterns, workers
from avatar_engine.core.answers import JUDGE, final_answer
from avatar_engine.core.errors import AvatarError
from avatar_engine.core.example import Example
from avatar_engine.core.policy import Policy
from avatar_engine.core.progress import progress
from avatar_engine.core.trajectory import RANKED, Trajectory
from avatar_engine.data.task import Task
from avatar_engine.models.chat import OutageError
from avatar_engine.models.registry import ModelRegistry
from avatar_engine.optimizer.judge import judged
from avatar_engine.optimizer.saved_episodes import SavedEpisodes

log = logging.getLogger(__name__)

Keep = Callable[[Example, Trajectory], None]
Numbered = tuple[int, Trajectory]
"""A trajectory, and the position of its example."""

_BEARABLE = {"outage": 0.05, "refused": 0.5}
"""The share of the queries that may go unscored. Waiting cures an outage, but not a refusal."""
_HOPELESS = 8
_FIRST_WAIT = 0.25
_LONGEST_WAIT = 4.0


class Acts(Protocol):
    def __call__(
        self, policy: Policy, examples: Sequence[Example], k: int = RANKED
    ) -> Generator[Trajectory, None, None]:
        """A trajectory for each example, in order, with the best `k` nodes."""


@runtime_checkable
class ActsConcurrently(Protocol):
    def as_completed(
        self, policy: Policy, examples: Sequence[Example], k: int = RANKED
    ) -> Generator[Numbered, None, None]:
        """Each trajectory as soon as it ends, so that it is scored and saved at once."""


def rollout(
    actor: Acts,
    policy: Policy,
    task: Task,
    examples: Sequence[Example],
    label: str | None,
    models: ModelRegistry | None = None,
    keep: Keep = lambda example, done: None,
    among: int = 0,
    k: int = RANKED,
    saved: SavedEpisodes | None = None,
    retry: bool = True,
) -> list[Trajectory]:
    """`keep` gets each trajectory in order, even if the job is stopped, as many outages do.

    If the examples are one part of a larger job, `among` is its size. `saved` episodes are not
    run again. Without `retry`, an outage is final.
    """
    attempts, policy_id = _Attempts(len(examples), among, retry), policy.id if saved else ""
    for n, example in enumerate(examples):
        if saved and (known := saved.get(policy_id, example)):
            attempts.done[n] = known
    pause = models.budget.pause if models else time.sleep
    try:
        with progress(label, len(examples)) as advance:
            advance(len(attempts.done))
            for waiting in attempts.rounds(pause):
                some = [examples[n] for n in waiting]
                with closing(_acted(actor, policy, some, k)) as acted:
                    for place, done in _scored(acted, task, some, models):
                        if attempts.settles(waiting[place], done):
                            if saved:
                                saved.put(policy_id, some[place], done)
                            advance(1)
                        if attempts.hopeless():
                            break
    finally:
        for n, done in attempts.history():
            keep(examples[n], done)
    return attempts.results()


class _Attempts:
    """Which examples of a job are settled, and which are to be tried again."""

    def __init__(self, size: int, among: int, retry: bool) -> None:
        self.done: dict[int, Trajectory] = {}
        self._size, self._retry = size, retry
        self._bearable = {status: share * max(among, size) for status, share in _BEARABLE.items()}
        self._outages: dict[int, Trajectory] = {}
        self._tries, self._lost, self._lost_this_round = Counter[int](), Counter[str](), 0
        self._tools_are_down = False

    def rounds(self, pause: Callable[[float], None]) -> Iterator[list[int]]:
        """The examples to run next. A model's server has been given its retries already."""
        wait = _FIRST_WAIT
        while waiting := [n for n in range(self._size) if n not in self.done]:
            if self._lost_this_round:
                pause(wait)
                wait = min(2 * wait, _LONGEST_WAIT)
            self._lost_this_round, self._tools_are_down = 0, False
            yield waiting
            if self._too_many(self._lost) or (self.hopeless() and not self._tools_are_down):
                return

    def settles(self, n: int, done: Trajectory) -> bool:
        self._tries[n] += 1
        if done.status == "outage":
            self._outages.setdefault(n, done)
            self._lost_this_round += 1
            self._tools_are_down |= failures.tool_outage(done) is not None
        if self._retry and self._tries[n] < failures.attempts_allowed(done):
            return False
        self.done[n] = done
        self._lost[done.status] += 1
        return True

    def hopeless(self) -> bool:
        return self._too_many(self._lost) or self._too_many(Counter(outage=self._lost_this_round))

    def history(self) -> Iterator[Numbered]:
        """Each example's trajectory, after the first outage if it got over one."""
        for n in sorted({*self._outages, *self.done}):
            done = self.done.get(n)
            if n in self._outages and (done is None or done.status != "outage"):
                yield n, self._outages[n]
            if done:
                yield n, done

    def results(self) -> list[Trajectory]:
        latest = self._outages | self.done
        for status, most in self._bearable.items():
            if len(lost := [done for done in latest.values() if done.status == status]) > most:
                how = "met an outage" if status == "outage" else "were refused"
                raise AvatarError(
                    f"{len(lost)} of {len(latest)} queries {how}, and were not scored: "
                    f"{(lost[0].error or '').rstrip('.')}."
                )
        return [latest[n] for n in range(self._size)]

    def _too_many(self, lost: Counter[str]) -> bool:
        return any(lost[s] >= _HOPELESS and lost[s] > most for s, most in self._bearable.items())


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


def _acted(
    actor: Acts, policy: Policy, examples: Sequence[Example], k: int
) -> Generator[Numbered, None, None]:
    if isinstance(actor, ActsConcurrently):
        yield from actor.as_completed(policy, examples, k)
    else:
        with closing(actor(policy, examples, k)) as acted:
            yield from enumerate(acted)


def _scored(
    acted: Iterator[Numbered], task: Task, examples: Sequence[Example], models: ModelRegistry | None
) -> Iterator[Numbered]:
    """A user's metric runs on this thread alone. A model judges several answers at a time."""

    def score(numbered: Numbered) -> Numbered:
        n, done = numbered
        example, done = examples[n], failures.attributed(done)
        try:
            if task.metric == JUDGE and models and done.status == "ok":
                done = judged(models["judge"], task, example, done)
            else:
                done = task.judge(example, done)
        except OutageError as error:
            done = replace(done, status="outage", error=str(error))
        if done.reply is not None or (done.steps and done.status != "ok"):  # an agent's
            said = final_answer(done.reply or "")
            done = patterns.labelled(example, done, said, bool(task.tools or task.kb))
        return n, done

    if task.metric != JUDGE or models is None:
        yield from map(score, acted)
        return
    while batch := list(islice(acted, 4 * models.concurrency)):
        yield from workers.each(score, batch, models.concurrency)
