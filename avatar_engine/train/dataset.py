"""Which stored trajectories are worth learning, and their rows for training or for export."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Any

from avatar_engine.agents.comparators.demos import is_constrained, made_chains
from avatar_engine.agents.loop import Episode
from avatar_engine.agents.window import NO_REPLY
from avatar_engine.config import AgentSettings
from avatar_engine.core.example import Example
from avatar_engine.core.messages import Message, ToolCall, ToolResult, call_id
from avatar_engine.core.record import RunRecord
from avatar_engine.core.trajectory import GOOD, Exchange, Step, exchanges, success_bar
from avatar_engine.data.task import Task
from avatar_engine.models.chat import ChatMessage, Request, Sampled
from avatar_engine.models.endpoint import Endpoint
from avatar_engine.models.local.template import Template
from avatar_engine.models.model import as_text
from avatar_engine.store import trajectories

_GUESSED = (None, "rl", "sample", "hint")
_NOT_A_STUDENTS = ("replay", "follow", "teach", "label")


@dataclass(frozen=True)
class Stored:
    """What training uses of a stored trajectory. `own`: it is this run's.

    It is `good` if it is a success among the pool's scores, and `solves` its query if it would be
    one in any pool. With no `operation`, an actor made it in an epoch.
    """

    id: int
    own: bool
    good: bool
    solves: bool
    operation: str | None
    query: str
    score: float
    reply: str
    steps: tuple[Step, ...]
    messages: Sequence[Message]

    def turns(self, endpoint: Endpoint) -> list[list[Exchange]]:
        """Its calls, by turn. Only one call of a compact reply is run, so there each has a turn."""
        calls = exchanges(self.messages)
        if endpoint.tool_protocol == "compact":
            return [[call] for call in calls]
        return [[*together] for _, together in groupby(calls, lambda call: id(call.message))]


def _stored_rows(store: Path, run: RunRecord, queries: Sequence[str]) -> tuple[list[Stored], float]:
    """This run's attempts, the successes of its parent and of earlier runs, and its success bar."""
    earlier = [
        other
        for other in trajectories.runs(store)
        if other.started_at < run.started_at or other.id == run.parent
        if other.actor == run.actor and not is_constrained(other)
    ]
    plain = [other.id for other in earlier if not made_chains(other)]
    smart = [other.id for other in earlier if made_chains(other)]
    own_scores = trajectories.training_scores(store, [run.id], queries)
    scores = own_scores + trajectories.training_scores(store, [*plain, *smart], queries)
    # Another run may have had another metric, so its higher scores do not raise this run's bar.
    best = max(own_scores, default=0)
    own_bar, others_bar = _bar(score for score in scores if score <= best), _bar(scores)
    own = trajectories.attempts(store, run.id, queries, bar=own_bar)
    rows = [_stored(row, True, own_bar) for row in own]
    if earlier:
        others = trajectories.attempts(
            store, "", queries, plain, smart, _NOT_A_STUDENTS, others_bar
        )
        rows += [_stored(row, False, others_bar) for row in others]
    return rows, own_bar


def _bar(scores: Iterable[float]) -> float:
    """A pool may hold nothing but successes, so its bar is never above the usual one."""
    return min(GOOD, success_bar(scores))


def _stored(row: trajectories.StoredTrajectory, own: bool, bar: float) -> Stored:
    trajectory = row.trajectory
    return Stored(
        id=row.id,
        own=own,
        good=trajectory.succeeded(bar),
        solves=trajectory.succeeded(),
        operation=row.operation,
        query=trajectory.query,
        score=trajectory.score or 0,
        reply=trajectory.reply or "",
        steps=trajectory.steps,
        messages=trajectory.messages,
    )


class Pool:
    """Rows are found by the task's own training queries, so none asks a held-out one.

    A model that picks among a few choices is often right by luck. So under `constrained`, its own
    successes count only where the graph gave none. Under `smart`, only chains are lessons.
    """

    def __init__(self, store: Path, run: RunRecord, task: Task, settings: AgentSettings) -> None:
        self.examples = list({example.prompt: example for example in task.train}.values())
        rows, self.bar = _stored_rows(store, run, [example.prompt for example in self.examples])
        self._tried = trajectories.operations_tried(store, run.id)
        self._constrained, self._smart = bool(settings.constrained), settings.smart.on
        self._rows = defaultdict[str, list[Stored]](list)
        for row in rows:
            self._rows[row.query].append(row)

    def tried(self, operation: str, example: Example, parent: Stored | None = None) -> bool:
        return (operation, example.prompt, parent.id if parent else None) in self._tried

    def best(self, example: Example, own: bool = True) -> Stored | None:
        """The success with the highest score, then the fewest calls and words."""
        good = (row for row in self._rows[example.prompt] if row.good and row.own == own)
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
        rows = reversed(self._rows[example.prompt])
        by_model = (row for row in rows if row.operation in (*_GUESSED, "teach", "correct"))
        return next((row for row in by_model if row.own and not row.good), None)

    def worst(self, example: Example) -> Stored | None:
        """A miss that gave an answer, or else the success with the most calls."""
        rows = (row for row in self._rows[example.prompt] if row.own and row.reply)
        return max(rows, key=lambda row: (-row.score, len(row.steps)), default=None)

    def _clean(self, example: Example) -> list[Stored]:
        rows = (r for r in self._rows[example.prompt] if r.good and r.own and r.reply)
        return [row for row in rows if not any(step.error for step in row.steps)]

    def _doubtful(self, row: Stored) -> bool:
        return self._constrained and row.operation in _GUESSED

    def _order(self, row: Stored) -> tuple[float, ...]:
        words = len(row.reply) + sum(len(step.thought) for step in row.steps)
        return self._doubtful(row), -row.score, len(row.steps), words, row.id


def conversation(episode: Episode, row: Stored, endpoint: Endpoint) -> Request:
    """A new episode that goes as the row's transcript did, in the form that this model reads.

    The episode gives today's system prompt and tools. A model's thinking becomes plain text.
    """
    for number, turn in enumerate(row.turns(endpoint)):
        calls, results = list[ToolCall](), list[Message]()
        for place, exchange in enumerate(turn):
            result = replace(exchange.result or ToolResult(""), call_id=call_id(number, place))
            results.append(Message("tool" if exchange.call else "user", result))
            if exchange.call:
                calls.append(replace(exchange.call, id=result.call_id))
        written = turn[0].thought if calls else NO_REPLY
        episode.messages += [Message("assistant", [written, *calls]), *results]
    episode.warn_if_last_chance()
    last = episode.request()
    reply = {"role": "assistant", "content": row.reply}
    request = Request([*last.messages, reply], last.tools, choices=last.choices)
    return request if endpoint.native else as_text(request, endpoint)


def turns(template: Template, messages: Sequence[ChatMessage]) -> list[Sampled]:
    """Each of the actor's turns: the very prompt that serving would give it, and what it wrote.

    Where the template opens a block of thinking, the turn closes it before it replies.
    """
    found = []
    for number, message in enumerate(messages):
        if message["role"] == "assistant":
            prompt = template.prompt(messages[:number])
            written = (*template.lead_in(prompt), *template.reply(message["content"]))
            found.append(Sampled(prompt, written))
    return found


def export(
    pool: Pool, written: Callable[[Example, Stored], Request], folder: Path
) -> dict[str, int]:
    """Write chat.jsonl and pairs.jsonl in TRL's conversational forms. Returns their sizes."""
    lessons = [(example, row) for example in pool.examples if (row := pool.lesson(example))]

    def with_tools(request: Request, **columns: object) -> dict[str, Any]:
        return columns | ({"tools": request.tools} if request.tools else {})

    def chats() -> Iterator[dict[str, Any]]:
        for lesson in lessons:
            yield with_tools(request := written(*lesson), messages=request.messages)

    def pairs() -> Iterator[dict[str, Any]]:
        for example, good in lessons:
            bad = pool.worst(example)
            if bad and (bad.score < good.score or len(bad.steps) > len(good.steps)):
                chosen, rejected = written(example, good), written(example, bad)
                start = [message["role"] for message in chosen.messages].index("assistant")
                yield with_tools(
                    chosen,
                    prompt=chosen.messages[:start],
                    chosen=chosen.messages[start:],
                    rejected=rejected.messages[start:],
                )

    folder.mkdir(parents=True, exist_ok=True)
    return {
        name: _write(folder / f"{name}.jsonl", r)
        for name, r in (("chat", chats()), ("pairs", pairs()))
    }


def _write(path: Path, rows: Iterable[object]) -> int:
    with path.open("x", encoding="utf-8") as file:
        return sum(file.write(json.dumps(row) + "\n") > 0 for row in rows)
