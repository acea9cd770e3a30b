"""What an actor did for one query."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Status = Literal["ok", "error", "outage"]


@dataclass(frozen=True, slots=True)
class Step:
    """One tool call.

    In a program, `contribution` is what it added to the node's score, and `rules` are the ids of
    the playbook's rules behind that.
    """

    thought: str
    tool: str
    arguments: Mapping[str, Any]
    observation: str
    contribution: float | None = None
    rules: tuple[str, ...] = ()
    tokens: int = 0
    seconds: float | None = None


@dataclass(frozen=True, slots=True)
class Trajectory:
    """`ids` are ranked nodes, best first, and `answer` is the name of the first.

    `ranks` are those of the right nodes, if known, in the whole knowledge base, from 1. `score` and
    `feedback` are filled in once the answer has been judged. An outage has no score.
    """

    query: str
    ids: tuple[str, ...]
    answer: str
    steps: tuple[Step, ...] = ()
    status: Status = "ok"
    seconds: float = 0.0
    ranks: tuple[int, ...] = field(default=(), repr=False)
    score: float | None = None
    feedback: str | None = None

    @property
    def tool_calls(self) -> int:
        return len(self.steps)
