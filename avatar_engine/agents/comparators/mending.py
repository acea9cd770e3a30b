"""Making successes out of the built-in agent's failures, so that there is something to contrast.

Each mended trajectory is scored by the task's metric, and stored with the operation that made it.
"""

import json
import logging
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, islice, zip_longest
from typing import NamedTuple

from avatar_engine.agents.agent import Agent
from avatar_engine.agents.comparators import lookups, repairs
from avatar_engine.agents.comparators.coaching import Coach, answer_after, go_on_if_found, retrace
from avatar_engine.agents.comparators.hints import Hints
from avatar_engine.agents.comparators.mistakes import Group, Mistake, Twin
from avatar_engine.agents.loop import Episode
from avatar_engine.agents.supervision import is_read_only
from avatar_engine.core import matching, text, workers
from avatar_engine.core.example import Example
from avatar_engine.core.trajectory import Operation, Step, Trajectory
from avatar_engine.models.registry import ModelRegistry
from avatar_engine.optimizer.actor import Numbered
from avatar_engine.optimizer.comparator import Epoch, SearchContext
from avatar_engine.optimizer.rollouts import rollout
from avatar_engine.tools.tool import Tool

log = logging.getLogger(__name__)

_WAVE = 8
_HINTED = ("empty", "error", "no call", "wrong call")


class _Attempt(NamedTuple):
    """`guide` takes an episode from its start to wherever the model is to go on by itself."""

    mistake: Mistake
    guide: Callable[[Episode], None]
    told: str = ""


class Mender:
    """A model is asked about at most `attempts` failures in an epoch."""

    def __init__(
        self,
        search: SearchContext,
        agent: Agent,
        tools: Mapping[str, Tool],
        models: ModelRegistry,
        attempts: int,
    ) -> None:
        self._task, self._recorder, self._agent = search.task, search.recorder, agent
        self._tools, self._models, self._attempts = tools, models, attempts
        self._has_advised = False

    def __call__(
        self, epoch: Epoch, groups: Sequence[Group], lessons: Mapping[str, str]
    ) -> list[Twin]:
        """The cheapest ways go first. `lessons` are hints for the examples with these ids."""
        mistakes = [
            mistake
            for mistake in chain(*zip_longest(*(group.mistakes for group in groups)))
            if mistake and epoch.can_try(mistake.example) and not mistake.example.messages
        ]
        twins = self._made(epoch, "correct", [*self._repairs(mistakes)])
        twins += self._made(epoch, "label", [*self._labels(_without(mistakes, twins))])
        left = [each for each in _without(mistakes, twins) if each.kind not in ("misread", "wordy")]
        left.sort(key=lambda mistake: mistake.example.id not in lessons)
        hints = Hints({name: tool.description for name, tool in self._tools.items()})
        waiting = iter(left[: self._attempts])
        while wave := list(islice(waiting, _WAVE)):
            hinted = [
                self._hinted(m, lessons.get(m.example.id), hints) for m in wave if _has_hint(m)
            ]
            sampled = [self._sampled(m, hints) for m in wave if not _has_hint(m)]
            found = self._made(epoch, "hint", hinted) + self._made(epoch, "sample", sampled)
            if not found:
                break
            twins += found
            for twin in found:
                hints.learn(twin)
        self._recorder.save()
        return twins

    # Without a model

    def _labels(self, mistakes: Sequence[Mistake]) -> Iterator[_Attempt]:
        """The right final answer, after the steps whose results hold it."""
        for mistake in (each for each in mistakes if each.kind == "misread"):
            yield _Attempt(mistake, partial(answer_after, mistake.trajectory.steps[: mistake.step]))

    def _repairs(self, mistakes: Sequence[Mistake]) -> Iterator[_Attempt]:
        """A changed call in the wrong one's place, where trying one can do no harm."""
        for mistake in islice((each for each in mistakes if each.tool), 2 * self._attempts):
            place, tool = mistake.step - (mistake.kind == "misread"), self._tools[mistake.tool]
            *good, wrong = mistake.trajectory.steps[: place + 1]
            if tool.name not in self._agent.tools:  # an environment's, and each try gets a new one
                changed = next(repairs.recased(wrong.arguments), None)
                if changed and mistake.kind == "empty":
                    step = replace(wrong, arguments=changed)
                    yield _Attempt(mistake, partial(go_on_if_found, [*good, step]))
            elif not is_read_only(tool):
                self._advise(tool, mistake)
            elif repairs.may_try(tool) and mistake.example.answer:
                self._models.budget.check_time()
                call = partial(repairs.called, tool, wrong, self._agent.settings.tool_timeout)
                if found := repairs.repaired(mistake.example, wrong, tool.description, call):
                    yield _Attempt(mistake, partial(answer_after, [*good, found]))

    def _advise(self, tool: Tool, mistake: Mistake) -> None:
        if tool.own and mistake.kind == "empty" and not self._has_advised:
            self._has_advised = True
            log.warning(
                "If %s changes nothing, write `%s.read_only = True` after it. Failed calls can "
                "then be mended without the model, which finds more.",
                *(tool.name, tool.name),
            )

    # With the model

    def _hinted(self, mistake: Mistake, lesson: str | None, hints: Hints) -> _Attempt:
        """A call that found nothing stays in view. One that ran may have changed the world, and
        one with a made-up value would be copied."""
        steps, told = mistake.trajectory.steps, _feedback(mistake)
        feedback = f"Another try got this feedback: {told}" if told else ""
        wrong = steps[mistake.step] if mistake.kind in ("empty", "error", "wrong call") else None

        def guide(episode: Episode) -> None:
            coach, lookup = Coach(self._task, episode, self._models["actor"], hints), None
            retrace(steps[: mistake.step], episode)
            if wrong:
                error = wrong.given if wrong.error else ""
                lookup = lookups.needed(episode, wrong.tool, wrong.arguments, error)
            if lookup:
                coach.look_up(lookup)
            else:
                if wrong and mistake.kind != "wrong call":
                    retrace([wrong], episode)
                coach.tell(f"{hints.first(mistake, lesson)} {feedback}".strip())
            coach.go_on()

        return _Attempt(mistake, guide, told)

    def _sampled(self, mistake: Mistake, hints: Hints) -> _Attempt:
        def guide(episode: Episode) -> None:
            retrace(mistake.trajectory.steps[: mistake.step], episode)
            model = self._models.variant("actor", temperature=1.0)
            Coach(self._task, episode, model, hints).go_on()

        return _Attempt(mistake, guide)

    def _made(self, epoch: Epoch, operation: Operation, attempts: Sequence[_Attempt]) -> list[Twin]:
        by_example = {attempt.mistake.example.id: attempt for attempt in attempts}
        twins: list[Twin] = []

        def play(example: Example) -> Trajectory:
            return self._agent.guided(epoch.policy, example, by_example[example.id].guide)

        def run(examples: Sequence[Example], k: int) -> Generator[Numbered, None, None]:
            return workers.as_completed(play, examples, self._models.concurrency)

        def keep(example: Example, trajectory: Trajectory) -> None:
            attempt = by_example[example.id]
            if trajectory.succeeded(epoch.bar) and _copies(attempt, trajectory):
                trajectory = replace(trajectory, score=None, feedback="It copied from its hint.")
            self._recorder.mended(epoch.policy, example, trajectory, operation)
            if trajectory.succeeded(epoch.bar):
                twins.append(Twin(attempt.mistake, trajectory))

        if examples := [attempt.mistake.example for attempt in attempts]:
            among = len(self._task.train)
            rollout(run, self._task, examples, "Mending failures", self._models, keep, among)
        return twins


def _has_hint(mistake: Mistake) -> bool:
    return mistake.kind in _HINTED or bool(_feedback(mistake))


def _feedback(mistake: Mistake) -> str:
    """Not where it gives the answer away: the model would only repeat that."""
    feedback = mistake.trajectory.feedback or ""
    is_telling = any(matching.contains(feedback, right) for right in mistake.example.answers)
    return "" if is_telling else feedback


def _without(mistakes: Sequence[Mistake], twins: Sequence[Twin]) -> list[Mistake]:
    mended = {twin.mistake.example.id for twin in twins}
    return [mistake for mistake in mistakes if mistake.example.id not in mended]


def _copies(attempt: _Attempt, trajectory: Trajectory) -> bool:
    """Whether a call has a value that the agent could know only from what it was told.

    What it wrote in the failed try, it could work out by itself.
    """
    told = attempt.told
    if not (told and any(told in message.text for message in trajectory.messages)):
        return False
    known = set(text.words(f"{trajectory.messages[0].text} {trajectory.query}".replace(told, "")))
    known.update(*map(_words_used, attempt.mistake.trajectory.steps))
    for step in trajectory.steps:
        if _words_used(step).intersection(text.words(told)) - known:
            return True
        known.update(text.words(step.observation))
    return False


def _words_used(step: Step) -> set[str]:
    return set(text.words(json.dumps([*step.arguments.values()], ensure_ascii=False)))
