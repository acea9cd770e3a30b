"""The flywheel's operations. Each drafts new trajectories from what a pool holds or lacks."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import TypeVar

from avatar_engine.agents.agent import Agent
from avatar_engine.core import workers
from avatar_engine.core.example import Example
from avatar_engine.core.policy import ADAPTER, Policy
from avatar_engine.core.trajectory import Operation
from avatar_engine.data.chains import CHAIN
from avatar_engine.models.model import Model
from avatar_engine.train import reviews, scripts, second_tries, walks
from avatar_engine.train.call_edits import CallEditor
from avatar_engine.train.context import TrainingContext
from avatar_engine.train.players import Draft
from avatar_engine.train.pool import Pool, Stored

T = TypeVar("T")
Drafting = Callable[[Pool], Iterable[Draft]]

TEACHERS_BATCH = 32
_GRACE = 0.1  # of the flywheel's time
_NUDGES = (
    "I am not sure of this yet, so I will check it with another call.",
    "What I have does not settle the question. I need one more call, and a different one.",
)
_GO_ON = "Go on from this thought: {}"


class Operations:
    """`guide` is a program whose routes a student can take. After `seconds` it is `late`, and no
    model is asked anew. The flywheel sets the `round`, and drops a `teacher` that it cannot pay."""

    def __init__(
        self, context: TrainingContext, policy: Policy, guide: Policy | None, seconds: float
    ) -> None:
        self._context, self._policy, self._settings = context, policy, context.settings.flywheel
        self._guide, self._deadline = guide, time.monotonic() + seconds
        self._grace = _GRACE * seconds
        self.teacher, self.round = context.models.get("teacher"), 0
        self.teachers_policy = context.folder.guide("teacher") or policy.but(adapter=None)
        self._student, self._graph, agent = context.models.endpoints["actor"], None, context.agent
        if agent and agent.browser and agent.moves and not context.task.is_interactive:
            self._graph = walks.GraphScripts(agent.browser, agent.moves, agent.built_in)
        self._reviewed = set[tuple[str, int]]()

    def by_name(self) -> dict[Operation, Drafting]:
        """Only the built-in agent's episodes can be edited step by step."""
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

    @property
    def late(self) -> bool:
        self._context.models.budget.check_time()
        return time.monotonic() > self._deadline

    def _open(self, pool: Pool, operation: str | None) -> list[Example]:
        """The queries with no success, on which this operation was not yet tried."""
        left = [e for e in pool.examples if not (pool.solved(e) or pool.tried(operation or "", e))]
        return [left[n] for n in self._context.rng(operation, self.round).permutation(len(left))]

    def _paid(self, items: Sequence[T]) -> Sequence[T]:
        """As many as a model may be asked about."""
        return () if self.late else items[: self._settings.attempts]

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
        if self.teacher:
            yield from map(Draft, self._paid(self._open(pool, "teach")))

    def _route(self, pool: Pool) -> Iterator[Draft]:
        if self._graph and self._guide and not self.round:
            examples = self._open(pool, "route")
            found = zip(examples, self._graph.routes(self._guide, examples), strict=True)
            yield from (Draft(example, script) for example, script in found if script)

    def _explore(self, pool: Pool) -> Iterator[Draft]:
        for example in self._open(pool, "explore") if not self.round else ():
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
        for example in () if self.round or self.teacher else self._open(pool, "label"):
            search = agent.tools["search"] if "search" in agent.built_in else None
            if script := scripts.labelled(example, search, bool(agent.tools)):
                yield Draft(example, script)

    def _sample(self, pool: Pool) -> Iterator[Draft]:
        """A teacher is sampled only on the misses that cannot be edited."""
        left = [example for example in self._open(pool, None) if not pool.best(example)]
        if self.teacher:
            left = [e for e in left if (row := pool.failure(e)) and not row.is_plain]
        if self.teacher or self._may_guess(pool):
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
            misses[n] for n in self._context.rng(operation, self.round).permutation(len(misses))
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
        """They get a little time even when late, or a teacher's last successes would stay raw."""
        grace_ends = time.monotonic() + self._grace
        for example, row in self._unreviewed(edit.__name__, cases):
            if not self.late or time.monotonic() < grace_ends:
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
        while some := list(islice(waiting, TEACHERS_BATCH)):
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
        if not self._context.actor.tools or not (self.teacher or self._may_guess(pool)):
            return
        misses = self._paid(self._unsolved(pool, "hint"))
        if self.teacher:
            yield from second_tries.drafts(self._context, self.teachers_policy, pool, misses)
            return
        for example, row in misses:
            end = next((n for n, step in enumerate(row.steps) if step.error), len(row.steps))
            kept = row.steps[: min(end, agent.settings.max_steps - 1)]
            nudge = _GO_ON.format(_NUDGES[self.round % len(_NUDGES)])
            yield Draft(example, scripts.of(kept), row, nudge)

    def _successes(self, pool: Pool, operation: str) -> list[tuple[Example, Stored]]:
        found = ((example, pool.best(example)) for example in pool.examples)
        return [(e, row) for e, row in found if row and not pool.tried(operation, e, row)]

    def _prune(self, pool: Pool) -> Iterator[Draft]:
        """What the rules find is checked by replay. After what the teacher finds, it goes on."""
        unsure, successes = [], self._successes(pool, "prune")
        # Shortcuts are exceptions, and slow down a student that has yet to learn the rule.
        ready = self._policy[ADAPTER] and "follow" in self._context.actor.tools
        if self._graph and ready and not self.round:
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
        if (teacher := self.teacher) is None:
            return []
        new = self._unreviewed(name, cases, self._paid)
        found = workers.each(
            lambda case: ask(teacher, case[1]), new, self._context.models.concurrency
        )
        return [(*case, verdict) for case, verdict in zip(new, found, strict=True) if verdict]
