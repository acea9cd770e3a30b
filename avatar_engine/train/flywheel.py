"""ET-Agent's data flywheel: rounds that make new trajectories and refine the stored ones.

Every product is really run, scored and stored, right or wrong.
"""

import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from statistics import fmean
from typing import TypeVar

from avatar_engine.agents.agent import Agent
from avatar_engine.core import workers
from avatar_engine.core.example import Example
from avatar_engine.core.policy import ADAPTER, Policy
from avatar_engine.core.progress import progress
from avatar_engine.core.trajectory import Operation, Trajectory
from avatar_engine.data.chains import CHAIN
from avatar_engine.models.budget import BudgetError
from avatar_engine.models.model import Model
from avatar_engine.train import reviews, scripts, second_tries, walks
from avatar_engine.train.call_edits import CallEditor
from avatar_engine.train.context import TrainingContext
from avatar_engine.train.players import Draft
from avatar_engine.train.pool import Pool, Stored

log = logging.getLogger(__name__)

T = TypeVar("T")
Drafting = Callable[[Pool], Iterable[Draft]]

_FREE: tuple[Operation, ...] = ("label", "repair", "prune", "simplify")
_ORDER: tuple[Operation, ...] = ("replay", "follow", "teach", "route", "explore", *_FREE)
_ORDER += ("hint", "correct", "sample", *_FREE, "shorten")
"""Of a round. What needs no model comes before a teacher's second tries, and again after them."""
_SECOND_TRIES = ("hint", "correct", "sample")
_BATCH, _TEACHERS_BATCH = 64, 32
_LEAST_YIELD = 0.08
_LEAST_CAP = 192
_NUDGES = (
    "I am not sure of this yet, so I will check it with another call.",
    "What I have does not settle the question. I need one more call, and a different one.",
)
_GO_ON = "Go on from this thought: {}"


class Flywheel:
    """The teacher writes whatever needs a model, under its own policy. With none, the student
    does, by sampling. Only the built-in agent's episodes can be edited step by step."""

    def __init__(self, context: TrainingContext, policy: Policy) -> None:
        self._context, self._policy, self._settings = context, policy, context.settings.flywheel
        self._guide: Policy | None = None
        self._deadline = math.inf
        self._teacher, agent = context.models.get("teacher"), context.agent
        self._teachers_policy = context.folder.guide("teacher") or policy.but(adapter=None)
        self._student, self._graph = context.models.endpoints["actor"], None
        if agent and agent.browser and agent.moves and not context.task.is_interactive:
            self._graph = walks.GraphScripts(agent.browser, agent.moves, agent.built_in)
        self._round, self._reviewed = 0, set[tuple[str, int]]()
        self._scores = defaultdict[str, list[float | None]](list)
        self._mended = defaultdict[str, list[bool]](list)

    def run(self, guide: Policy | None, seconds: float) -> None:
        """After `seconds`, no model is asked anew, and other operations do one batch each."""
        self._guide, self._deadline = guide, time.monotonic() + seconds
        operations, pool = self._operations(), self._context.pool()
        wanted = operations.keys() & self._settings.operations
        for self._round in range(self._settings.rounds):  # noqa: B020 - the operations read it
            before = self._made
            for name in (name for name in _ORDER if name in wanted):
                made = self._made
                try:
                    self._play(name, operations[name](pool), pool)
                except BudgetError as error:
                    if self._teacher is None:
                        return
                    log.warning("The flywheel goes on without the teacher: %s.", error)
                    self._teacher = None
                pool = self._context.pool() if self._made > made else pool
            if self._made == before:
                break

    def _operations(self) -> dict[Operation, Drafting]:
        if (agent := self._context.agent) is None:
            return {
                "replay": self._replay,
                "teach": self._teach,
                "sample": self._sample,
                "prune": self._prune,
            }
        tools = {} if self._context.task.is_interactive else agent.tools
        editor = CallEditor(tools, agent.settings.tool_timeout)
        return {
            "replay": self._replay,
            "follow": partial(self._follow, agent),
            "teach": self._teach,
            "route": self._route,
            "explore": self._explore,
            "label": partial(self._label, agent),
            "repair": partial(self._repair, editor),
            "hint": partial(self._hint, agent),
            "correct": self._correct,
            "sample": self._sample,
            "prune": self._prune,
            "simplify": partial(self._simplify, editor),
            "shorten": self._shorten,
        }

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

    def _play(self, name: Operation, drafts: Iterable[Draft], pool: Pool) -> None:
        context, waiting = self._context, iter(drafts)

        def keep(batch: Iterator[Draft], example: Example, trajectory: Trajectory) -> None:
            draft = next(batch)
            parent = draft.parent.id if draft.parent else None
            context.recorder.made(self._policy, example, trajectory, name, parent)
            self._scores[name].append(trajectory.score)
            if self._teacher and draft.needs_model and name in _SECOND_TRIES:
                self._mended[name].append(trajectory.succeeded(pool.bar))

        size = self._batch_size(name)
        with progress(f"Flywheel: {name}", len(pool.examples)) as advance:
            while not self._is_futile(name) and (batch := list(islice(waiting, size))):
                seed = int(context.rng(name, context.recorder.epoch, self._round).integers(2**31))
                batch = [draft._replace(seed=seed) for draft in batch]
                policy = self._teachers_policy if self._teacher else self._policy
                context.play(policy, batch, self._writer(name, pool), partial(keep, iter(batch)))
                advance(len(batch))
                if self._late:
                    break

    def _batch_size(self, operation: Operation) -> int:
        """A server idles while a batch waits for its slowest rollout, so it gets several waves."""
        at_once = self._context.models.concurrency
        if self._teacher and operation in _SECOND_TRIES:
            return max(_TEACHERS_BATCH, 2 * at_once)
        return max(_BATCH, 4 * at_once) if operation == "teach" else _BATCH

    def _is_futile(self, operation: Operation) -> bool:
        """Whether the teacher's latest second tries of this kind have nearly all failed."""
        latest = self._mended[operation][-_TEACHERS_BATCH:]
        return len(latest) == _TEACHERS_BATCH and fmean(latest) < _LEAST_YIELD

    @property
    def _late(self) -> bool:
        self._context.models.budget.check_time()
        return time.monotonic() > self._deadline

    def _writer(self, operation: Operation, pool: Pool) -> Model:
        """A teacher that missed once may ramble, so later it gets twice what its successes took."""
        models = self._context.models
        if self._teacher and operation not in _SECOND_TRIES:
            return self._teacher
        if self._teacher:
            own, usual = self._teacher.endpoint, pool.usual_length("teach")
            cap = min(
                filter(None, [own.max_output_tokens, usual and max(round(2 * usual), _LEAST_CAP)])
            )
            temperature = 1.0 if operation == "sample" else own.temperature
            return models.variant("teacher", temperature=temperature, max_output_tokens=cap)
        adapter = models.actor(self._policy[ADAPTER]).endpoint.adapter
        return models.variant("actor", temperature=1.0, adapter=adapter)

    def _open(self, pool: Pool, operation: str | None) -> list[Example]:
        """The queries with no success, on which this operation was not yet tried."""
        left = [e for e in pool.examples if not (pool.solved(e) or pool.tried(operation or "", e))]
        return [left[n] for n in self._context.rng(operation, self._round).permutation(len(left))]

    def _paid(self, items: Sequence[T]) -> Sequence[T]:
        """As many as a model may be asked about."""
        return () if self._late else items[: self._settings.attempts]

    def _replay(self, pool: Pool) -> Iterator[Draft]:
        """Other runs' successes. Their calls need not be among a constrained student's choices."""
        context = self._context
        has_fixed_tools = context.agent and not context.task.environment
        for example in () if context.settings.constrained else self._open(pool, None):
            row = pool.best(example, own=False)
            if not (row and row.is_whole) or pool.tried("replay", example, row):
                continue
            if not has_fixed_tools or scripts.uses_only(row, context.actor.tools):
                context.recorder.drew_on([row.id])
                script = scripts.pruned(example, row, self._student)
                yield Draft(example, script or scripts.replayed(row, self._student), row)

    def _follow(self, agent: Agent, pool: Pool) -> Iterator[Draft]:
        tools = {name: [*tool.parameters["properties"]] for name, tool in agent.tools.items()}
        for example in self._open(pool, "follow"):
            if script := scripts.published(str(example.meta.get(CHAIN) or ""), tools):
                yield Draft(example, script)

    def _teach(self, pool: Pool) -> Iterator[Draft]:
        if self._teacher:
            yield from map(Draft, self._paid(self._open(pool, "teach")))

    def _route(self, pool: Pool) -> Iterator[Draft]:
        if self._graph and self._guide and not self._round:
            examples = self._open(pool, "route")
            found = zip(examples, self._graph.routes(self._guide, examples), strict=True)
            yield from (Draft(example, script) for example, script in found if script)

    def _explore(self, pool: Pool) -> Iterator[Draft]:
        for example in self._open(pool, "explore") if not self._round else ():
            if self._graph and (script := self._graph.explored(example)):
                yield Draft(example, script)

    def _label(self, agent: Agent, pool: Pool) -> Iterator[Draft]:
        """The given answer, after calls that showed it.

        Only with no teacher is it also given bare, which would teach against a teacher's reasoning.
        """
        task = self._context.task
        if task.is_interactive or not task.on_answers:
            return
        for example, row in self._unsolved(pool, "label"):
            yield from (Draft(example, each, row) for each in scripts.read_rightly(example, row))
        for example in () if self._round or self._teacher else self._open(pool, "label"):
            search = agent.tools["search"] if "search" in agent.built_in else None
            if script := scripts.labelled(example, search, bool(agent.tools)):
                yield Draft(example, script)

    def _sample(self, pool: Pool) -> Iterator[Draft]:
        """A teacher is sampled only on the misses that cannot be edited."""
        left = [example for example in self._open(pool, None) if not pool.best(example)]
        if self._teacher:
            left = [e for e in left if (row := pool.failure(e)) and not row.is_plain]
        if self._teacher or self._may_guess(pool):
            yield from map(Draft, self._paid(left))

    def _may_guess(self, pool: Pool) -> bool:
        """What a search of the graph did not reach, a constrained student reaches only by luck."""
        return not (self._context.settings.constrained and any(map(pool.solved, pool.examples)))

    def _misses(self, pool: Pool, operation: str) -> list[tuple[Example, Stored]]:
        found = ((example, pool.failure(example)) for example in pool.examples)
        return [(e, r) for e, r in found if r and r.is_plain and not pool.tried(operation, e, r)]

    def _unsolved(self, pool: Pool, operation: str) -> list[tuple[Example, Stored]]:
        misses = [(e, row) for e, row in self._misses(pool, operation) if not pool.best(e)]
        return [
            misses[n] for n in self._context.rng(operation, self._round).permutation(len(misses))
        ]

    def _repair(self, editor: CallEditor, pool: Pool) -> Iterator[Draft]:
        return self._edits(editor.repaired, self._unsolved(pool, "repair"))

    def _simplify(self, editor: CallEditor, pool: Pool) -> Iterator[Draft]:
        successes = self._successes(pool, "simplify")
        return self._edits(editor.simplified, [(e, row) for e, row in successes if row.is_plain])

    def _edits(
        self,
        edit: Callable[[Example, Stored], list[scripts.Script]],
        cases: Sequence[scripts.Case],
    ) -> Iterator[Draft]:
        for example, row in self._unreviewed(edit.__name__, cases):
            if not self._late:
                yield from (Draft(example, script, row) for script in edit(example, row))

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
        tools = {name: tool.description for name, tool in self._context.actor.tools.items()}
        find_flaw, waiting = partial(reviews.find_flaw, tools), iter(self._paid(unsolved))
        while some := list(islice(waiting, _TEACHERS_BATCH)):
            flaws = self._reviews("flaw", find_flaw, some)
            self._context.recorder.relabel(
                [(row.id, min(x.step, len(row.steps)) or None, x.pattern) for _, row, x in flaws]
            )
            for example, row, flaw in flaws:
                script = scripts.of(row.steps[: flaw.step - 1])
                yield Draft(example, script, row, _GO_ON.format(flaw.thought))

    def _hint(self, agent: Agent, pool: Pool) -> Iterator[Draft]:
        """A teacher tries again, with help. A student is nudged after its first failed call, or
        else at the end with the answer reopened."""
        if not self._context.actor.tools or not (self._teacher or self._may_guess(pool)):
            return
        misses = self._paid(self._unsolved(pool, "hint"))
        if self._teacher:
            yield from second_tries.drafts(self._context, self._teachers_policy, pool, misses)
            return
        for example, row in misses:
            end = next((n for n, step in enumerate(row.steps) if step.error), len(row.steps))
            kept = row.steps[: min(end, agent.settings.max_steps - 1)]
            nudge = _GO_ON.format(_NUDGES[self._round % len(_NUDGES)])
            yield Draft(example, scripts.of(kept), row, nudge)

    def _successes(self, pool: Pool, operation: str) -> list[tuple[Example, Stored]]:
        found = ((example, pool.best(example)) for example in pool.examples)
        return [(e, row) for e, row in found if row and not pool.tried(operation, e, row)]

    def _prune(self, pool: Pool) -> Iterator[Draft]:
        """What the rules find is checked by replay. After what the teacher finds, it goes on."""
        unsure, successes = [], self._successes(pool, "prune")
        # Shortcuts are exceptions, and slow down a student that has yet to learn the rule.
        ready = self._policy[ADAPTER] and "follow" in self._context.actor.tools
        if self._graph and ready and not self._round:
            yield from (Draft(e, x, row) for e, row, x in walks.shortcuts(self._graph, successes))
        for example, row in successes:
            if script := scripts.pruned(example, row, self._student):
                yield Draft(example, script, row)
            elif row.is_plain and row.operation not in ("route", "explore", "chain"):
                unsure.append((example, row))
        for example, row, step in self._reviews("redundant", reviews.find_redundant, unsure):
            steps, _ = scripts.without(row, {step - 1: None})
            yield Draft(example, scripts.of(steps[:step]), row)

    def _shorten(self, pool: Pool) -> Iterator[Draft]:
        rows = [
            (e, row)
            for e, row in self._successes(pool, "shorten")
            if row.is_plain and row.operation not in ("shorten", "chain")
        ]
        by_teacher = {
            row.id: script for _, row, script in self._reviews("shorten", reviews.shortened, rows)
        }
        for example, row in rows:
            if script := by_teacher.get(row.id) or scripts.unrepeated(row):
                yield Draft(example, script, row)

    def _unreviewed(
        self,
        name: str,
        cases: Sequence[scripts.Case],
        some: Callable[[Sequence[scripts.Case]], Sequence[scripts.Case]] = list,
    ) -> Sequence[scripts.Case]:
        """A review that found nothing leaves no row in the store, so it is remembered here."""
        new = some([case for case in cases if (name, case[1].id) not in self._reviewed])
        self._reviewed.update((name, row.id) for _, row in new)
        return new

    def _reviews(
        self,
        name: str,
        ask: Callable[[Model, Stored], T | None],
        cases: Sequence[tuple[Example, Stored]],
    ) -> list[tuple[Example, Stored, T]]:
        if (teacher := self._teacher) is None:
            return []
        new = self._unreviewed(name, cases, self._paid)
        found = workers.each(
            lambda case: ask(teacher, case[1]), new, self._context.models.concurrency
        )
        return [(*case, verdict) for case, verdict in zip(new, found, strict=True) if verdict]
