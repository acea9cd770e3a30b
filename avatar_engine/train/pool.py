"""The stored trajectories on a task's training queries, and which of them are worth learning."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import quantiles
from typing import NamedTuple

from avatar_engine.agents.comparators.demos import is_constrained, made_chains
from avatar_engine.agents.history import is_user_turn
from avatar_engine.agents.prompt import announcement
from avatar_engine.config import AgentSettings
from avatar_engine.core.example import Example
from avatar_engine.core.messages import Message
from avatar_engine.core.record import RunRecord
from avatar_engine.core.trajectory import GOOD, Exchange, Step, Trajectory, exchanges, success_bar
from avatar_engine.data.task import Task
from avatar_engine.models.endpoint import Endpoint
from avatar_engine.store import trajectories
from avatar_engine.store.trajectories import StoredTrajectory
from avatar_engine.train.luck import Luck

_GUESSED = (None, "rl", "sample", "hint")
_NOT_A_STUDENTS = ("replay", "follow", "teach", "label")
_NOT_A_MODELS = ("follow", "route", "explore", "chain")


class Turn(NamedTuple):
    """What the model wrote after the message `cue`: a text and any calls, with their results.

    If it made no call, the user may have `said` something next.
    """

    cue: str
    text: str
    exchanges: Sequence[Exchange] = ()
    said: Message | None = None


@dataclass(frozen=True)
class Stored:
    """What training uses of a stored trajectory. `own`: it is this run's.

    It is `good` if it is a success among the pool's scores, and `solves` its query if it would be
    one in any pool. One that was right by luck is neither. With no `operation`, an actor made it
    in an epoch. `written` has the places of the model's own `messages`. It `is_plain` if its steps
    and its reply are all that it holds, so that it can be edited step by step. It `is_a_models` if
    a model chose its calls, even if they were edited later.
    """

    id: int
    own: bool
    good: bool
    solves: bool
    operation: str | None
    query: str
    score: float
    reply: str
    answer: str
    output_tokens: int
    is_whole: bool
    is_plain: bool
    is_a_models: bool
    steps: tuple[Step, ...]
    messages: Sequence[Message]
    written: Sequence[int]

    def turns(self, endpoint: Endpoint) -> list[Turn]:
        """Only one call of a compact reply is run, so there each has a turn."""
        made = defaultdict[int, list[Exchange]](list)
        for exchange in exchanges(self.messages):
            made[id(exchange.message)].append(exchange)
        turns = []
        for place in self.written:
            message, cue = self.messages[place], self.messages[place - 1].text if place else ""
            if not (calls := made[id(message)]):
                said = next(filter(is_user_turn, self.messages[place + 1 : place + 2]), None)
                turns.append(Turn(cue, message.text, said=said))
            elif endpoint.tool_protocol == "compact":
                turns += [Turn(cue, _thought(call), [call]) for call in calls]
            else:
                turns.append(Turn(cue, _thought(calls[0]), calls))
        return turns


def _thought(exchange: Exchange) -> str:
    """A model's thinking becomes plain text. The words that it copies from demos are left out."""
    copied = re.escape(announcement(exchange.call.name if exchange.call else ""))
    return re.sub(copied, "", exchange.thought, flags=re.IGNORECASE).strip()


def _attempts(
    store: Path, run: RunRecord, queries: Sequence[str]
) -> tuple[list[tuple[StoredTrajectory, float]], float]:
    """This run's attempts and earlier runs' successes, each with its bar; and this run's bar."""
    earlier = [
        other
        for other in trajectories.runs(store)
        if other.started_at < run.started_at or other.id in (run.parent, run.teacher_run)
        if other.actor == run.actor and not is_constrained(other)
    ]
    plain = [other.id for other in earlier if not made_chains(other)]
    smart = [other.id for other in earlier if made_chains(other)]
    own_scores = trajectories.training_scores(store, [run.id], queries)
    scores = own_scores + trajectories.training_scores(store, [*plain, *smart], queries)
    # Another run may have had another metric, so its higher scores do not raise this run's bar.
    best = max(own_scores, default=0)
    own_bar, others_bar = _bar(score for score in scores if score <= best), _bar(scores)
    rows = [(row, own_bar) for row in trajectories.attempts(store, run.id, queries, bar=own_bar)]
    if earlier:
        others = trajectories.attempts(
            store, "", queries, plain, smart, _NOT_A_STUDENTS, others_bar
        )
        rows += [(row, others_bar) for row in others]
    return rows, own_bar


def _bar(scores: Iterable[float]) -> float:
    """A pool may hold nothing but successes, so its bar is never above the usual one."""
    return min(GOOD, success_bar(scores))


def _stored(row: StoredTrajectory, bar: float, example: Example, run: RunRecord) -> Stored:
    trajectory = _without_thoughts(row.trajectory) if row.operation == "hint" else row.trajectory
    messages = trajectory.messages
    replies = [n for n, message in enumerate(messages) if message.role == "assistant"]
    if run.actor_source:  # its requests may hold demos and history, which no call was made for
        written = [n for n in replies if messages[n].tokens] or replies
    else:
        written = replies[sum(message.role == "assistant" for message in example.messages) :]
    is_one_query = written == replies and sum(map(is_user_turn, messages)) == 1
    is_bare_label = row.operation == "label" and row.parent_id is None
    return Stored(
        id=row.id,
        own=row.run_id == run.id,
        good=trajectory.succeeded(bar),
        solves=trajectory.succeeded(),
        operation=row.operation,
        query=trajectory.query,
        score=trajectory.score or 0,
        reply=trajectory.reply or "",
        answer=trajectory.answer,
        output_tokens=trajectory.output_tokens,
        is_whole=trajectory.status == "ok" and bool(written),
        is_plain=is_one_query and not (run.actor_source or example.caller_tools),
        is_a_models=row.operation not in _NOT_A_MODELS and not is_bare_label,
        steps=trajectory.steps,
        messages=messages,
        written=written,
    )


def _without_thoughts(trajectory: Trajectory) -> Trajectory:
    """What a model says beside its calls, once it has had a hint, may repeat that hint."""
    bare = (replace(m, content=tuple(m.calls)) if m.calls else m for m in trajectory.messages)
    return replace(trajectory, messages=tuple(bare))


class Pool:
    """Rows are found by the task's own training queries, so none asks a held-out one.

    A model that picks among a few choices is often right by luck. So under `constrained`, its own
    successes count only where the graph gave none. Under `smart`, only chains are lessons.
    `lucky` counts the queries whose only successes look like luck.
    """

    def __init__(self, store: Path, run: RunRecord, task: Task, settings: AgentSettings) -> None:
        self.examples = list({(e.prompt, e.scenario): e for e in task.train}.values())
        self._with_scenarios = {example.prompt for example in self.examples if example.scenario}
        self._constrained, self._smart = bool(settings.constrained), settings.smart.on
        self._tried = {
            (operation, self._key(query, id), parent)
            for operation, query, id, parent in trajectories.operations_tried(store, run.id)
        }
        known = {self._key(example.prompt, example.id): example for example in self.examples}
        attempts, self.bar = _attempts(store, run, [example.prompt for example in self.examples])
        cases = [
            (example, _stored(row, bar, example, run))
            for row, bar in attempts
            if (example := known.get(self._key(row.trajectory.query, row.example.id)))
        ]
        # A world's state is no matter of luck, and what a user said later is not in the query.
        judged = () if task.is_interactive or self._constrained else cases
        chancy = [(e, row) for e, row in judged if row.good and row.is_a_models]
        self.luck = Luck([(example, row.steps) for example, row in chancy])
        lucky = {row.id for example, row in chancy if self.luck(example, row.steps)}
        self._by_key = defaultdict[tuple[str, str], list[Stored]](list)
        for example, row in cases:
            counted = replace(row, good=False, solves=False) if row.id in lucky else row
            self._rows(example).append(counted)
        self.lucky = len({e.id for e, row in chancy if row.id in lucky and not self.lesson(e)})

    def _key(self, query: str, example_id: str) -> tuple[str, str]:
        """The same query is another problem in another world or conversation."""
        return query, example_id if query in self._with_scenarios else ""

    def _rows(self, example: Example) -> list[Stored]:
        return self._by_key[self._key(example.prompt, example.id)]

    def tried(self, operation: str, example: Example, parent: Stored | None = None) -> bool:
        key = self._key(example.prompt, example.id)
        return (operation, key, parent.id if parent else None) in self._tried

    def usual_length(self, operation: str) -> float | None:
        """The tokens within which nine in ten of this operation's successes were written."""
        rows = (row for example in self.examples for row in self._rows(example) if row.good)
        lengths = [row.output_tokens for row in rows if row.operation == operation]
        return quantiles(lengths, n=10)[-1] if len(lengths) >= 10 else None

    def successes(self) -> list[tuple[Example, Stored]]:
        """Each query's best, whether this run made it or an earlier one."""
        found = ((e, self.best(e) or self.best(e, own=False)) for e in self.examples)
        return [(example, row) for example, row in found if row]

    def lessons(self) -> list[tuple[Example, Stored]]:
        return [(example, row) for example in self.examples if (row := self.lesson(example))]

    def best(self, example: Example, own: bool = True) -> Stored | None:
        """The success with the highest score, then the fewest calls and words."""
        good = (row for row in self._rows(example) if row.good and row.own == own)
        return min(good, key=self._order, default=None)

    def solved(self, example: Example) -> bool:
        """Whether there is no need to look for a better trajectory."""
        return (row := self.best(example)) is not None and row.solves and not self._doubtful(row)

    def lesson(self, example: Example) -> Stored | None:
        """Rejection sampling: right, well formed, and with no failed call."""
        rows = (row for row in self._clean(example) if row.operation == "chain" or not self._smart)
        return min(rows, key=self._order, default=None)

    def with_calls(self, example: Example) -> Stored | None:
        """The best success that used a tool, to make a chain from."""
        rows = (row for row in self._clean(example) if row.steps and row.operation != "chain")
        return min(rows, key=self._order, default=None)

    def unchained(self, example: Example) -> bool:
        """Whether it has no chain, and has a success that was not yet tried for one."""
        row = self.with_calls(example)
        return bool(row and not self.lesson(example) and not self.tried("chain", example, row))

    def failure(self, example: Example) -> Stored | None:
        """The latest miss by a model."""
        rows = reversed(self._rows(example))
        by_model = (row for row in rows if row.operation in (*_GUESSED, "teach", "correct"))
        return next((row for row in by_model if row.own and not row.good), None)

    def worst(self, example: Example) -> Stored | None:
        """A miss that gave an answer, or else the success with the most calls."""
        rows = (row for row in self._rows(example) if row.own and row.is_whole)
        return max(rows, key=lambda row: (-row.score, len(row.steps)), default=None)

    def _clean(self, example: Example) -> list[Stored]:
        rows = (r for r in self._rows(example) if r.good and r.own and r.is_whole)
        return [row for row in rows if not any(step.error for step in row.steps)]

    def _doubtful(self, row: Stored) -> bool:
        return self._constrained and row.operation in _GUESSED

    def _order(self, row: Stored) -> tuple[float, ...]:
        words = len(row.reply) + sum(len(f"{s.thought}{s.arguments}") for s in row.steps)
        return self._doubtful(row), -row.score, len(row.steps), words, row.id
