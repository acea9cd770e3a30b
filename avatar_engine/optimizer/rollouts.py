"""Running an actor over examples, scoring what it did, and trying again after an outage."""

import json
import logging
import time
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import islice

from pydantic import TypeAdapter

from avatar_engine.core import failures, patterns, workers
from avatar_engine.core.answers import RUBRIC, final_answer
from avatar_engine.core.data import digest
from avatar_engine.core.errors import AvatarError, InputError
from avatar_engine.core.example import Example
from avatar_engine.core.policy import Policy
from avatar_engine.core.progress import progress
from avatar_engine.core.trajectory import RANKED, SavedTrajectory, Trajectory
from avatar_engine.data import environment
from avatar_engine.data.task import Task
from avatar_engine.models.chat import OutageError
from avatar_engine.models.jsonl import ReplyCache
from avatar_engine.models.registry import ModelRegistry
from avatar_engine.optimizer.actor import Actor, Numbered
from avatar_engine.optimizer.judge import judged
from avatar_engine.optimizer.rubric import graded

log = logging.getLogger(__name__)

Keep = Callable[[Example, Trajectory], None]
RunMany = Callable[[Sequence[Example], int], Generator[Numbered, None, None]]
"""`Actor.run_many`, with its policy given."""

_BEARABLE = {"outage": 0.05, "refused": 0.5}
"""The share of the queries that may go unscored. Waiting cures an outage, but not a refusal."""
_TRAJECTORY = TypeAdapter[Trajectory](SavedTrajectory)
_HOPELESS = 8
_FIRST_WAIT = 0.25
_LONGEST_WAIT = 4.0


class SavedEpisodes:
    """A run's finished episodes, each kept whole with its score.

    The episode is the unit of resuming: a tool's result is no use without its effects.
    `conditions` name all that can change an episode or its score, but for the example. Episodes
    from other conditions are not used, so no comparison mixes the two.
    """

    def __init__(self, cache: ReplyCache, *conditions: str) -> None:
        self._cache, self._conditions = cache, conditions

    def of(self, policy: Policy) -> "SavedEpisodes":
        return SavedEpisodes(self._cache, *self._conditions, policy.id)

    def get(self, example: Example) -> Trajectory | None:
        saved = self._cache.get(self._key(example))
        if saved is None:
            return None
        trajectory = _TRAJECTORY.validate_python(saved)
        return _with_urls(trajectory, lambda key: self._cache.get(key) or key)

    def put(self, example: Example, trajectory: Trajectory) -> None:
        """One that the user's code broke off is not kept, as they may mend the cause."""
        if self._cache.on and trajectory.score is not None and trajectory.status != "exception":
            saved = _TRAJECTORY.dump_python(_with_urls(trajectory, self._put_image))
            self._cache.put(self._key(example), saved)

    def _put_image(self, url: str) -> str:
        """Each is kept once, however many episodes show it."""
        if self._cache.get(key := f"image {digest([url])}") is None:
            self._cache.put(key, url)
        return key

    def _key(self, example: Example) -> str:
        scored_by = [example.answers, example.answer_ids, dict(example.grades), dict(example.meta)]
        row = json.dumps(scored_by, skipkeys=True, default=lambda value: type(value).__name__)
        asked = [example.id, example.prompt, row, *example.conversation_key]
        asked += [example.image_key] if example.image else []
        return f"episode {digest([*self._conditions, *asked])}"


def _with_urls(trajectory: Trajectory, change: Callable[[str], str]) -> Trajectory:
    return replace(trajectory, messages=[m.with_image_urls(change) for m in trajectory.messages])


def rollout(
    run: RunMany,
    task: Task,
    examples: Sequence[Example],
    label: str | None,
    models: ModelRegistry | None = None,
    keep: Keep = lambda example, trajectory: None,
    among: int = 0,
    k: int = RANKED,
    saved: SavedEpisodes | None = None,
    retry: bool = True,
) -> list[Trajectory]:
    """`keep` gets each trajectory in order, even if the job is stopped, as many outages do.

    If the examples are one part of a larger job, `among` is its size. `saved` episodes are not
    run again. Without `retry`, an outage is final.
    """
    attempts = _Attempts(len(examples), among, retry)
    for n, example in enumerate(examples):
        if saved and (known := saved.get(example)):
            attempts.finished[n] = known
    pause = models.budget.pause if models else time.sleep
    try:
        with progress(label, len(examples)) as advance:
            advance(len(attempts.finished))
            for waiting in attempts.rounds(pause):
                some = [examples[n] for n in waiting]
                with closing(run(some, k)) as acted:
                    for place, trajectory in _scored(acted, task, some, models):
                        if attempts.finishes(waiting[place], trajectory):
                            if saved:
                                saved.put(some[place], trajectory)
                            advance(1)
                        if attempts.hopeless():
                            break
    except KeyboardInterrupt:
        environment.close_all()
        raise
    finally:
        for n, trajectory in attempts.history():
            keep(examples[n], trajectory)
    return attempts.results()


def evaluate(
    actor: Actor,
    policy: Policy,
    task: Task,
    examples: Sequence[Example],
    label: str,
    k: int = RANKED,
) -> list[Trajectory]:
    """Scored trajectories that no run keeps."""
    run = partial(actor.run_many, policy, scored=True)
    return rollout(run, task, examples, label, actor.context.models, k=k)


class _Attempts:
    """Which examples of a job are finished, and which are to be tried again."""

    def __init__(self, size: int, among: int, retry: bool) -> None:
        self.finished: dict[int, Trajectory] = {}
        self._size, self._retry = size, retry
        self._bearable = {status: share * max(among, size) for status, share in _BEARABLE.items()}
        self._outages: dict[int, Trajectory] = {}
        self._tries, self._lost, self._lost_this_round = Counter[int](), Counter[str](), 0
        self._tools_are_down = False

    def rounds(self, pause: Callable[[float], None]) -> Iterator[list[int]]:
        """The examples to run next. A model's server has been given its retries already."""
        wait = _FIRST_WAIT
        while waiting := [n for n in range(self._size) if n not in self.finished]:
            if self._lost_this_round:
                pause(wait)
                wait = min(2 * wait, _LONGEST_WAIT)
            self._lost_this_round, self._tools_are_down = 0, False
            yield waiting
            if self._too_many(self._lost) or (self.hopeless() and not self._tools_are_down):
                return

    def finishes(self, n: int, trajectory: Trajectory) -> bool:
        self._tries[n] += 1
        if trajectory.status == "outage":
            self._outages.setdefault(n, trajectory)
            self._lost_this_round += 1
            self._tools_are_down |= failures.tool_outage(trajectory) is not None
        if self._retry and self._tries[n] < failures.attempts_allowed(trajectory):
            return False
        self.finished[n] = trajectory
        self._lost[trajectory.status] += 1
        return True

    def hopeless(self) -> bool:
        return self._too_many(self._lost) or self._too_many(Counter(outage=self._lost_this_round))

    def history(self) -> Iterator[Numbered]:
        """Each example's trajectory, after the first outage if it got over one."""
        for n in sorted({*self._outages, *self.finished}):
            trajectory = self.finished.get(n)
            if n in self._outages and (trajectory is None or trajectory.status != "outage"):
                yield n, self._outages[n]
            if trajectory:
                yield n, trajectory

    def results(self) -> list[Trajectory]:
        latest = self._outages | self.finished
        for status, most in self._bearable.items():
            if (
                len(
                    lost := [
                        trajectory for trajectory in latest.values() if trajectory.status == status
                    ]
                )
                > most
            ):
                how = "met an outage" if status == "outage" else "were refused"
                raise AvatarError(
                    f"{len(lost)} of {len(latest)} queries {how}, and were not scored: "
                    f"{(lost[0].error or '').rstrip('.')}."
                )
        return [latest[n] for n in range(self._size)]

    def _too_many(self, lost: Counter[str]) -> bool:
        return any(lost[s] >= _HOPELESS and lost[s] > most for s, most in self._bearable.items())


def check_set_up(trajectories: Sequence[Trajectory], is_untrained: bool = False) -> None:
    """A low first score may come from the set-up, which no rule can mend.

    A student that `is_untrained` is expected to fail, and to break the agent around it.
    """
    unfit = [t.error for t in trajectories if t.score is None or t.status == "context_error"]
    if 2 * len(unfit) > len(trajectories):
        raise AvatarError(f"most queries could not be put to the model: {unfit[0]}")
    if is_untrained:
        return
    if trajectories and all(t.status == "exception" for t in trajectories):
        raise InputError(f"the actor failed on every query: {trajectories[0].error}")
    ended = [t for t in trajectories if t.status != "ok" or t.error]
    if 4 * len(ended) > len(trajectories):
        [(cause, _)] = Counter(t.error for t in ended).most_common(1)
        message = "%d of %d queries ended badly: %s. `avatar doctor` may say what to change."
        log.warning(message, len(ended), len(trajectories), cause)
    calls = Counter(step.tool for t in trajectories for step in t.steps)
    failed = Counter(
        step.tool for t in trajectories for step in t.steps if step.error == "exception"
    )
    for tool in (tool for tool, count in failed.items() if count == calls[tool] > 2):
        log.warning(
            "All %d calls of %s failed. If it is broken, stop, mend it and start again.",
            calls[tool],
            tool,
        )


def _scored(
    acted: Iterator[Numbered], task: Task, examples: Sequence[Example], models: ModelRegistry | None
) -> Iterator[Numbered]:
    """A user's metric runs on this thread alone. A model judges several answers at a time."""

    def score(numbered: Numbered) -> Numbered:
        n, trajectory = numbered
        example, trajectory = examples[n], failures.attributed(trajectory)
        try:
            if task.is_judged and models and trajectory.status == "ok":
                judge = graded if task.metric == RUBRIC else judged
                trajectory = judge(models["judge"], task, example, trajectory)
            else:
                trajectory = task.judge(example, trajectory)
        except OutageError as error:
            trajectory = replace(trajectory, status="outage", error=str(error))
        if trajectory.reply is not None or (
            trajectory.steps and trajectory.status != "ok"
        ):  # an agent's
            answer = final_answer(trajectory.reply or "")
            has_state = task.environment is not None
            has_tools = bool(task.tools or task.kb or has_state)
            trajectory = patterns.labelled(example, trajectory, answer, has_tools, has_state)
        return n, trajectory

    if not task.is_judged or models is None:
        yield from map(score, acted)
        return
    while batch := list(islice(acted, 4 * models.concurrency)):
        yield from workers.each(score, batch, models.concurrency)
