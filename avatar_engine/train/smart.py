"""SMART: teaching a student to call a tool only for what it does not know.

The student is probed with no tools. Each query then gets a chain, in which each step is marked as
known or as needing a tool, and says why.
"""

import json
import logging
import time
from collections.abc import Collection, Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

from avatar_engine.agents.agent import Agent
from avatar_engine.agents.prompt import first_policy
from avatar_engine.agents.smart import ALWAYS_CALLS, NEVER_CALLS, Openers
from avatar_engine.core import answers, patterns, workers
from avatar_engine.core.answers import final_answer
from avatar_engine.core.example import Example
from avatar_engine.core.matching import contains
from avatar_engine.core.policy import ADAPTER, Policy, Proposal
from avatar_engine.core.progress import progress
from avatar_engine.core.trajectory import Step, Trajectory
from avatar_engine.data import chains
from avatar_engine.models.budget import BudgetError
from avatar_engine.models.chat import ContextError, OutageError, Request
from avatar_engine.models.model import Model
from avatar_engine.models.parsing import first_object
from avatar_engine.models.prompts import render
from avatar_engine.optimizer.gate import Gate
from avatar_engine.train.context import TrainingContext
from avatar_engine.train.players import Draft
from avatar_engine.train.pool import Pool, Stored
from avatar_engine.train.scripts import Script, calling, saying

log = logging.getLogger(__name__)

_BATCH = 64
_TINY = 1e-9
_OPENINGS = (("Answer:",), ())
"""How a probe's reply may open. Left to talk, a small model can lose an answer that it knows."""
_SHORT_RESULT = 80
_KNOWN = "I know this, so no tool is needed."
_NEEDED = "I am not sure of this, so I use a tool."


class Subgoal(NamedTuple):
    """What a call found out. `known` and `needed` justify doing without the call, or making it."""

    question: str = ""
    answer: str = ""
    known: str = _KNOWN
    needed: str = _NEEDED


class ChainBuilder:
    """The student is probed without its adapter, which would only have it ask for its tools."""

    def __init__(self, context: TrainingContext, agent: Agent, policy: Policy) -> None:
        self._context, self._policy = context, policy
        self._marked = bool(context.settings.smart.indicators)
        self._unaided = Agent(context.models, (), agent.settings)
        self._plain = first_policy(context.task)
        self._labelled = bool(answers.labels(context.task.train))
        self._probed = self._known = 0
        can_open = context.models.endpoints["actor"].kind == "hf"
        self._openings: Sequence[tuple[str, ...]] = _OPENINGS if can_open else _OPENINGS[1:]

    def build(self, seconds: float) -> list[str]:
        """A batch at a time, until the time or the budget is spent. Returns notes."""
        deadline, pool = time.monotonic() + seconds, self._context.pool()
        left = [e for e in pool.examples if not pool.tried("probe", e) or pool.unchained(e)]
        left = [left[n] for n in self._context.rng("probe").permutation(len(left))]
        with progress("Probing the student", len(left)) as advance:
            for start in range(0, len(left), _BATCH):
                try:
                    self._batch(batch := left[start : start + _BATCH], pool)
                except BudgetError:
                    break
                advance(len(batch))
                if time.monotonic() > deadline:
                    break
        note = f"With no tools, it knew {self._known:,} of {self._probed:,} answers."
        return [note] if self._probed else []

    def _batch(self, examples: Sequence[Example], pool: Pool) -> None:
        context, drafts = self._context, list[Draft]()
        unknown = []
        for example, trajectory in zip(examples, self._probe(examples), strict=True):
            context.recorder.made(self._policy, example, trajectory, "probe", None)
            self._probed += trajectory.score is not None
            if self._knows(example, trajectory):
                self._known += 1
                script = from_knowledge(example, trajectory, self._marked)
                drafts.append(Draft(example, script))
            elif trajectory.score is not None and (row := pool.with_calls(example)):
                unknown.append((example, row))
        scripts = self._step_by_step([row for _, row in unknown])
        drafts += [Draft(e, each, row) for (e, row), each in zip(unknown, scripts, strict=True)]
        played = context.play(self._policy, drafts, context.models["actor"])
        for (example, _, row, *_), trajectory in zip(drafts, played, strict=True):
            parent = row.id if row else None
            context.recorder.made(self._policy, example, trajectory, "chain", parent)

    def _probe(self, examples: Sequence[Example]) -> list[Trajectory]:
        """The first batch is tried with each opening, and the one that knows more is kept."""
        tried = {}
        for openers in self._openings:
            episodes = self._unaided.episodes(self._plain, examples)
            for episode in episodes:
                episode.hooks.append(Openers(openers))
            tried[openers] = self._context.scored(examples, self._unaided.play(episodes))
        best = max(tried, key=lambda openers: sum(map(self._knows, examples, tried[openers])))
        self._openings = (best,)
        return tried[best]

    def _step_by_step(self, rows: Sequence[Stored]) -> list[Script]:
        """The student is asked each step's question. It missed the whole, so one call stays."""
        models = self._context.models
        split = partial(subgoals, models.get("teacher"))
        goals = list(workers.each(split, rows, models.concurrency))
        places = [(r, n) for r, own in enumerate(goals) for n, x in enumerate(own) if x.question]
        asked = [Example("0", goals[r][n].question, answer=goals[r][n].answer) for r, n in places]
        known: list[set[int]] = [set() for _ in rows]
        replies = self._unaided(Policy(), asked)
        for (r, n), example, trajectory in zip(places, asked, replies, strict=True):
            if _says(example, trajectory) and len(known[r]) + 1 < len(rows[r].steps):
                known[r].add(n)
        cases = zip(rows, goals, known, strict=True)
        return [with_tools(*case, self._marked) for case in cases]

    def _knows(self, example: Example, trajectory: Trajectory) -> bool:
        """A small model that knows an answer often gives it in a sentence, against the form."""
        by_words = self._context.task.metric in ("exact_match", "f1") and not self._labelled
        return trajectory.succeeded() or (by_words and _says(example, trajectory))


def threshold(context: TrainingContext, gate: Gate) -> Proposal | None:
    """The incumbent, going without tools as often as costs nothing on validation."""
    policy = gate.incumbent
    if (adapter := policy[ADAPTER]) is None or adapter.sure != ALWAYS_CALLS:
        return None

    def at(sure: float) -> Policy:
        return policy.but(adapter=adapter.model_copy(update={"sure": sure})).child_of(policy)

    drafts = [Draft(example) for example in gate.examples]
    unaided = context.play(at(NEVER_CALLS), drafts, context.models.actor(adapter))
    losses = [
        (alone.confidence, aided.score - alone.score)
        for aided, alone in zip(gate.trajectories, unaided, strict=True)
        if not (alone.confidence is None or aided.score is None or alone.score is None)
    ]
    if (sure := lowest_free_threshold(losses)) is None:
        log.warning(
            "SMART found no threshold that loses nothing on validation, so the student always "
            "calls a tool. To trade accuracy for calls, set sure under [smart]."
        )
        return None
    note = f"It goes without a tool from a confidence of {sure:.3f}."
    return Proposal(at(sure), origin="threshold", notes=(note,))


def lowest_free_threshold(losses: Sequence[tuple[float, float]]) -> float | None:
    """Each query has its confidence, and the score that it loses without a tool.

    The queries at or above the threshold lose nothing in sum, and the least sure of them nothing
    at all. It lies halfway to the next confidence, since batches round these differently.
    """
    ranked, lost, best = sorted(losses, reverse=True), 0.0, None
    for (confidence, loss), (lower, _) in pairwise([*ranked, (0.0, 0.0)]):
        lost += loss
        if lost <= _TINY and loss <= _TINY and lower < confidence:
            best = (confidence + lower) / 2
    return best


def _says(example: Example, trajectory: Trajectory) -> bool:
    """Whether the reply holds an answer that the question does not."""
    return any(
        contains(trajectory.answer, right) and not contains(example.prompt, right)
        for right in example.answers
    )


def subgoals(teacher: Model | None, row: Stored) -> list[Subgoal]:
    """One for each step. It has no question if the call cannot be done without."""
    if len(row.steps) == 1:
        return [Subgoal()]
    plain = [*map(_own_words, row.steps)]
    try:
        reply = teacher and teacher(Request.of(render(__file__, "subgoals", row=row))).text
    except (ContextError, OutageError):
        reply = None
    found = (first_object(reply or "") or {}).get("steps")
    if isinstance(found, list) and [*map(type, found)] == [dict] * len(plain):
        texts = ({k: v for k, v in x.items() if k in Subgoal._fields and v} for x in found)
        plain = [Subgoal(**{k: " ".join(str(v).split()) for k, v in x.items()}) for x in texts]
    return [
        goal._replace(question="") if _indispensable(step) or not goal.answer else goal
        for step, goal in zip(row.steps, plain, strict=True)
    ]


def from_knowledge(example: Example, probe: Trajectory, marked: bool) -> Script:
    """In the student's own words, which are what it will be able to write again."""
    reply = (probe.reply or "").strip()
    if example.answer and (not probe.succeeded() or probe.answer == reply):
        reply = f"{reply}\nAnswer: {example.answer}"
    elif probe.answer == reply:
        reply = f"Answer: {reply}"
    return [saying(_marked(chains.REASONING, f"{_KNOWN}\n{reply}", marked))]


def with_tools(
    row: Stored, goals: Sequence[Subgoal], known: Collection[int], marked: bool
) -> Script:
    """A step that the student knows is said in place of its call, ahead of what comes next."""
    script, lines = Script(), list[str]()
    for number, (step, goal) in enumerate(zip(row.steps, goals, strict=True)):
        if number in known:
            line = f"{goal.known} {goal.question}: {goal.answer}"
            lines.append(_marked(chains.REASONING, line, marked))
            continue
        if thought := _bare(step.thought):
            lines.append(_marked(chains.REASONING, thought, marked and bool(lines)))
        why = _marked(chains.indicator(step.tool), goal.needed, marked)
        ordered = [*lines, why] if len(lines) > bool(thought) else [why, *lines]
        script.append(calling(step.tool, step.arguments, "\n".join(ordered)))
        lines = []
    ending = _bare(row.reply)
    ending = f"Answer: {ending}" if final_answer(ending) == ending else ending
    return [*script, saying("\n".join([*lines, _marked(chains.REASONING, ending, marked)]))]


def _own_words(step: Step) -> Subgoal:
    """With no teacher, a call's one argument is its question and a short result its answer."""
    if len(step.arguments) != 1 or len(step.given) > _SHORT_RESULT:
        return Subgoal()
    [value] = step.arguments.values()
    return Subgoal(value if isinstance(value, str) else json.dumps(value), step.given)


def _indispensable(step: Step) -> bool:
    return step.tool == "ask_user" or patterns.result_label(step) is not None


def _bare(text: str) -> str:
    """A trained student's trajectories have marks and justifications already."""
    return chains.unmarked(text).replace(_NEEDED, "").strip()


def _marked(indicator: str, text: str, marked: bool) -> str:
    return f"{indicator} {text}" if marked else text
