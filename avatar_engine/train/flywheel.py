"""ET-Agent's data flywheel: rounds that make new trajectories and refine the stored ones.

Every product is really run, scored and stored, right or wrong.
"""

import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar, get_args

from avatar_engine.agents.hook import Hook
from avatar_engine.agents.loop import LAST_CHANCE, Episode
from avatar_engine.agents.smart import Openers
from avatar_engine.core import workers
from avatar_engine.core.example import Example
from avatar_engine.core.messages import Pattern
from avatar_engine.core.policy import ADAPTER, Policy
from avatar_engine.core.progress import progress
from avatar_engine.core.trajectory import Operation, Trajectory
from avatar_engine.data.chains import CHAIN
from avatar_engine.models.budget import BudgetError
from avatar_engine.models.chat import ContextError, OutageError, Reply, Request
from avatar_engine.models.model import Model
from avatar_engine.models.parsing import first_object
from avatar_engine.models.prompts import render
from avatar_engine.train import scripts
from avatar_engine.train.context import TrainingContext
from avatar_engine.train.dataset import Pool, Stored

log = logging.getLogger(__name__)

T = TypeVar("T")

_BATCH = 64
_HINTS = (
    "I am not sure of this yet, so I will check it with another call.",
    "What I have does not settle the question. I need one more call, and a different one.",
)
_WORTH_SHORTENING = 200  # characters


class Draft(NamedTuple):
    """If the script has no final reply, a model goes on from it, thinking `nudge`."""

    example: Example
    script: scripts.Script
    parent: Stored | None = None
    nudge: str = ""


@dataclass
class Nudge(Hook):
    """A thought that is put to the model once, and then reads as its own.

    A model that picks among choices cannot think, so it is only barred from answering.
    """

    thought: str
    _has_choices: bool = False

    def before_model(self, episode: Episode, request: Request) -> Request:
        if not self.thought:
            return request
        if request.choices:
            self._has_choices = True
            calls = tuple(each for each in request.choices if not each.startswith("Answer:"))
            return replace(request, choices=calls or request.choices)
        *earlier, last = request.messages
        notice = f"\n\n{LAST_CHANCE}" if episode.last_chance else ""
        nudge = f"\n\nGo on from this thought: {self.thought}"
        content = last["content"].removesuffix(notice) + nudge + notice
        return replace(request, messages=[*earlier, {**last, "content": content}])

    def after_model(self, episode: Episode, reply: Reply) -> Reply:
        thought, self.thought = self.thought, ""
        if thought and not self._has_choices and (reply.calls or reply.text):
            return replace(reply, text=f"{thought}\n{reply.text}".strip())
        return reply


class Flaw(NamedTuple):
    """`step` counts from 1; the one after the last call is the answer."""

    step: int
    pattern: Pattern
    thought: str


class Flywheel:
    """The teacher writes whatever needs a model; with none, the student does, by sampling."""

    def __init__(self, context: TrainingContext, policy: Policy) -> None:
        self._context, self._policy, self._settings = context, policy, context.settings.flywheel
        self._guide: Policy | None = None
        self._deadline = math.inf
        self._teacher, agent = context.models.get("teacher"), context.agent
        self._student, self._graph = context.models.endpoints["actor"], None
        if agent.browser and agent.moves:
            self._graph = scripts.GraphScripts(agent.browser, agent.moves, agent.built_in)
        self._round, self._reviewed = 0, set[tuple[str, int]]()
        self._scores = defaultdict[str, list[float | None]](list)

    def run(self, guide: Policy | None, seconds: float) -> None:
        """After `seconds`, no model is asked anew, and other operations do one batch each."""
        self._guide, self._deadline = guide, time.monotonic() + seconds
        operations: dict[Operation, Callable[[Pool], Iterable[Draft]]] = {
            "replay": self._replay,
            "follow": self._follow,
            "teach": self._teach,
            "route": self._route,
            "explore": self._explore,
            "label": self._label,
            "sample": self._sample,
            "prune": self._prune,
            "shorten": self._shorten,
            "correct": self._correct,
            "hint": self._hint,
        }
        pool = self._context.pool()
        for self._round in range(self._settings.rounds):  # noqa: B020 - the operations read it
            before = self._made
            for name in (name for name in operations if name in self._settings.operations):
                made = self._made
                try:
                    self._play(name, operations[name](pool), len(pool.examples))
                except BudgetError as error:
                    if self._teacher is None:
                        return
                    log.warning("The flywheel goes on without the teacher: %s.", error)
                    self._teacher = None
                pool = self._context.pool() if self._made > made else pool
            if self._made == before:
                break

    def summary(self, bar: float) -> str:
        """How many of each operation's trajectories reached this score."""
        counts = []
        for name, scores in self._scores.items():
            successes = sum(score is not None and score >= bar for score in scores)
            counts.append(f"{name} {successes:,} of {len(scores):,}")
        return ", ".join(counts)

    @property
    def _made(self) -> int:
        return sum(map(len, self._scores.values()))

    def _play(self, name: Operation, drafts: Iterable[Draft], most: int) -> None:
        context, waiting = self._context, iter(drafts)

        def keep(batch: Iterator[Draft], example: Example, trajectory: Trajectory) -> None:
            parent = next(batch).parent
            context.recorder.made(
                self._policy, example, trajectory, name, parent.id if parent else None
            )
            self._scores[name].append(trajectory.score)

        with progress(f"Flywheel: {name}", most) as advance:
            while batch := [draft for _, draft in zip(range(_BATCH), waiting, strict=False)]:
                episodes = context.agent.episodes(self._policy, [draft.example for draft in batch])
                seed = context.rng(name, context.recorder.epoch, self._round).integers(2**31)
                for episode, draft in zip(episodes, batch, strict=True):
                    episode.enact(draft.script)
                    episode.sample = (episode.sample or 0) ^ int(seed)
                    if draft.nudge:
                        episode.hooks.append(Nudge(draft.nudge))
                    if self._teacher:  # only the student was trained on indicators
                        episode.hooks = [h for h in episode.hooks if not isinstance(h, Openers)]
                writer = self._writer() if any(e.status is None for e in episodes) else None
                context.play_and_score(episodes, writer, partial(keep, iter(batch)))
                advance(len(batch))
                if self._late:
                    break

    @property
    def _late(self) -> bool:
        self._context.models.budget.check_time()
        return time.monotonic() > self._deadline

    def _writer(self) -> Model:
        if self._teacher:
            return self._teacher
        adapter = self._context.models.actor(self._policy[ADAPTER]).endpoint.adapter
        return self._context.models.variant("actor", temperature=1.0, adapter=adapter)

    def _open(self, pool: Pool, operation: str | None) -> list[Example]:
        """The queries with no success, on which this operation was not yet tried."""
        left = [e for e in pool.examples if not (pool.solved(e) or pool.tried(operation or "", e))]
        return [left[n] for n in self._context.rng(operation, self._round).permutation(len(left))]

    def _paid(self, items: Sequence[T]) -> Sequence[T]:
        """As many as a model may be asked about."""
        return () if self._late else items[: self._settings.attempts]

    def _replay(self, pool: Pool) -> Iterator[Draft]:
        """Other runs' successes. Their calls need not be among a constrained student's choices."""
        for example in () if self._context.agent.settings.constrained else self._open(pool, None):
            row = pool.best(example, own=False)
            fits = row and row.reply and scripts.uses_only(row, self._context.agent.tools)
            if row and fits and not pool.tried("replay", example, row):
                self._context.recorder.drew_on([row.id])
                yield Draft(
                    example, scripts.pruned(row) or scripts.replayed(row, self._student), row
                )

    def _follow(self, pool: Pool) -> Iterator[Draft]:
        tools = {
            n: [*tool.parameters["properties"]] for n, tool in self._context.agent.tools.items()
        }
        for example in self._open(pool, "follow"):
            if script := scripts.published(str(example.meta.get(CHAIN) or ""), tools):
                yield Draft(example, script)

    def _teach(self, pool: Pool) -> Iterator[Draft]:
        if self._teacher:
            yield from (Draft(example, []) for example in self._paid(self._open(pool, "teach")))

    def _route(self, pool: Pool) -> Iterator[Draft]:
        if self._graph and self._guide and not self._round:
            examples = self._open(pool, "route")
            found = zip(examples, self._graph.routes(self._guide, examples), strict=True)
            yield from (Draft(example, script) for example, script in found if script)

    def _explore(self, pool: Pool) -> Iterator[Draft]:
        for example in self._open(pool, "explore") if not self._round else ():
            if self._graph and (script := self._graph.explored(example)):
                yield Draft(example, script)

    def _label(self, pool: Pool) -> Iterator[Draft]:
        """Only with no teacher: a bare answer would teach against a teacher's reasoning."""
        agent, wanted = self._context.agent, self._context.task.on_answers and not self._round
        for example in self._open(pool, "label") if wanted and not self._teacher else ():
            search = agent.tools["search"] if "search" in agent.built_in else None
            if script := scripts.labelled(example, search, bool(agent.tools)):
                yield Draft(example, script)

    def _sample(self, pool: Pool) -> Iterator[Draft]:
        if not self._teacher and self._may_guess(pool):
            left = [example for example in self._open(pool, None) if not pool.best(example)]
            yield from (Draft(example, []) for example in self._paid(left))

    def _may_guess(self, pool: Pool) -> bool:
        """What a search of the graph did not reach, a constrained student reaches only by luck."""
        return not (
            self._context.agent.settings.constrained and any(map(pool.solved, pool.examples))
        )

    def _misses(self, pool: Pool, operation: str) -> list[tuple[Example, Stored]]:
        found = ((example, pool.failure(example)) for example in pool.examples)
        return [(e, row) for e, row in found if row and not pool.tried(operation, e, row)]

    def _correct(self, pool: Pool) -> Iterator[Draft]:
        """A known success shows the first flawed step. Otherwise the teacher looks for it."""
        misses = self._misses(pool, "correct")
        known = [(e, row, right) for e, row in misses if (right := pool.lesson(e))]
        known = [each for each in known if pool.solved(each[0]) and each[2].operation != "chain"]
        self._context.recorder.relabel(
            [(row.id, *scripts.first_flaw(row, r)) for _, row, r in known]
        )
        yield from (
            Draft(e, scripts.replayed(right, self._student), row) for e, row, right in known
        )
        unsolved = [(example, row) for example, row in misses if not pool.solved(example)]
        flaws = self._reviews(find_flaw, unsolved)
        self._context.recorder.relabel(
            [(row.id, min(x.step, len(row.steps)) or None, x.pattern) for _, row, x in flaws]
        )
        for example, row, flaw in flaws:
            yield Draft(example, scripts.of(row.steps[: flaw.step - 1]), row, flaw.thought)

    def _hint(self, pool: Pool) -> Iterator[Draft]:
        """After the first failed call, or else at the end with the answer reopened."""
        if not self._context.agent.tools or not (self._teacher or self._may_guess(pool)):
            return
        misses = [(e, row) for e, row in self._misses(pool, "hint") if not pool.best(e)]
        for example, row in self._paid(misses):
            end = next((n for n, step in enumerate(row.steps) if step.error), len(row.steps))
            kept = row.steps[: min(end, self._context.agent.settings.max_steps - 1)]
            yield Draft(example, scripts.of(kept), row, _HINTS[self._round % len(_HINTS)])

    def _successes(self, pool: Pool, operation: str) -> list[tuple[Example, Stored]]:
        found = ((example, pool.best(example)) for example in pool.examples)
        return [(e, row) for e, row in found if row and not pool.tried(operation, e, row)]

    def _prune(self, pool: Pool) -> Iterator[Draft]:
        """What the rules find is checked by replay. After what the teacher finds, it goes on."""
        unsure, successes = [], self._successes(pool, "prune")
        # Shortcuts are exceptions, and slow down a student that has yet to learn the rule.
        ready = self._policy[ADAPTER] and "follow" in self._context.agent.built_in
        if self._graph and ready and not self._round:
            yield from (Draft(e, x, row) for e, row, x in scripts.shortcuts(self._graph, successes))
        for example, row in successes:
            if script := scripts.pruned(row):
                yield Draft(example, script, row)
            elif row.operation not in ("route", "explore", "chain"):
                unsure.append((example, row))
        for example, row, step in self._reviews(find_redundant, unsure):
            steps, _ = scripts.without(row, {step - 1: None})
            yield Draft(example, scripts.of(steps[:step]), row)

    def _shorten(self, pool: Pool) -> Iterator[Draft]:
        rows = [
            (e, row)
            for e, row in self._successes(pool, "shorten")
            if row.operation not in ("shorten", "chain")
        ]
        by_teacher = {row.id: script for _, row, script in self._reviews(shortened, rows)}
        for example, row in rows:
            if script := by_teacher.get(row.id) or scripts.unrepeated(row):
                yield Draft(example, script, row)

    def _reviews(
        self, ask: Callable[[Model, Stored], T | None], cases: Sequence[tuple[Example, Stored]]
    ) -> list[tuple[Example, Stored, T]]:
        if (teacher := self._teacher) is None:
            return []
        new = self._paid([c for c in cases if (ask.__name__, c[1].id) not in self._reviewed])
        self._reviewed.update((ask.__name__, row.id) for _, row in new)
        found = workers.each(
            lambda case: ask(teacher, case[1]), new, self._context.models.concurrency
        )
        return [(*case, verdict) for case, verdict in zip(new, found, strict=True) if verdict]


# The teacher's reviews of a trajectory. One verdict counts; an unreadable one changes nothing.


def find_flaw(teacher: Model, row: Stored) -> Flaw | None:
    found = _ask(teacher, "flaw", row)
    step, pattern = _step(found, len(row.steps) + 1), found.get("pattern")
    if step is None or not isinstance(thought := found.get("thought"), str):
        return None
    known = pattern in get_args(Pattern)
    return Flaw(step, found["pattern"] if known else "erroneous_reasoning", thought.strip())


def find_redundant(teacher: Model, row: Stored) -> int | None:
    """The first call that was not needed, from 1."""
    return _step(_ask(teacher, "redundant", row), len(row.steps)) if len(row.steps) > 1 else None


def shortened(teacher: Model, row: Stored) -> scripts.Script | None:
    size = len(row.reply) + sum(len(step.thought) for step in row.steps)
    texts = _ask(teacher, "shorten", row).get("texts") if size > _WORTH_SHORTENING else None
    if not isinstance(texts, list) or [*map(type, texts)] != [str] * (len(row.steps) + 1):
        return None
    steps = [replace(step, thought=text) for step, text in zip(row.steps, texts, strict=False)]
    return scripts.of(steps, texts[-1]) if texts[-1] and sum(map(len, texts)) < size else None


def _ask(teacher: Model, template: str, row: Stored) -> dict[str, Any]:
    try:
        return first_object(teacher(Request.of(render(__file__, template, row=row))).text) or {}
    except (ContextError, OutageError):
        return {}


def _step(found: dict[str, Any], last: int) -> int | None:
    step = found.get("step")
    return step if isinstance(step, int) and 1 <= step <= last else None
