"""What the store holds for a task's training queries, and which of it is worth learning."""

from collections import defaultdict
from pathlib import Path

from avatar_engine.config import Settings
from avatar_engine.core.example import Example
from avatar_engine.core.record import RunRecord
from avatar_engine.data.task import Task
from avatar_engine.store.experience import Stored, experience

_GUESSED = (None, "rl", "sample", "hint")


class Pool:
    """Rows are found by the task's own training queries, so none asks a held-out one.

    A model that picks among a few choices is often right by luck. So under `constrained`, its own
    successes count only where the graph gave none. Under `smart`, only chains are lessons.
    """

    def __init__(self, store: Path, run: RunRecord, task: Task, settings: Settings) -> None:
        self.examples = list({example.prompt: example for example in task.train}.values())
        rows, self._tried = experience(store, run, [e.prompt for e in self.examples])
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
        return (row := self.best(example)) is not None and not self._doubtful(row)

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
