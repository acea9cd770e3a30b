"""What an actor did for one query."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from avatar_engine.core.example import Example
from avatar_engine.core.supervision import CUT, Intervention
from avatar_engine.core.usage import Usage

Status = Literal[
    "ok", "format_error", "step_limit", "context_error", "truncated", "refused", "outage"
]
Fault = Literal[
    "format", "malformed", "unknown_tool", "bad_arguments", "exception", "timeout", "outage"
]
Pattern = Literal[
    "redundant_call", "aborted_execution", "insufficient_calls", "erroneous_reasoning"
]
Operation = Literal[
    "replay",
    "follow",
    "teach",
    "route",
    "explore",
    "label",
    "sample",
    "prune",
    "shorten",
    "correct",
    "hint",
]
"""How the flywheel made a trajectory."""

GOOD = 0.8
"""The least score of a success, where scores run from 0 to 1. See `success_bar`."""
UNSCORED = ("truncated", "refused", "outage")
"""The statuses that are not the actor's own doing. `core/failures.py` has the rule."""
LIVE = "live"
"""The split of trajectories that were served, imported or watched."""
RANKED = 20
"""How many of the best nodes a trajectory keeps."""


@dataclass(frozen=True, slots=True)
class Step:
    """One tool call, or attempt at one.

    In a program, `contribution` is what it added to the node's score, and `rules` are the ids of
    the playbook's rules behind that. For an agent, `raw` is what it wrote if that was not valid.

    `original` is the observation before the supervisor changed it. If the tool is another agent,
    `inner` holds that one's steps, each with its name as `agent`.
    """

    thought: str
    tool: str
    arguments: Mapping[str, Any]
    observation: str
    contribution: float | None = None
    rules: tuple[str, ...] = ()
    tokens: int = 0
    seconds: float | None = None
    error: Fault | None = None
    raw: str | None = None
    pattern: Pattern | None = None
    original: str | None = None
    interventions: tuple[Intervention, ...] = ()
    agent: str | None = None
    inner: tuple["Step", ...] = ()
    confidence: float | None = None

    @property
    def given(self) -> str:
        """What the tool gave."""
        return self.observation if self.original is None else self.original

    @property
    def cut(self) -> bool:
        return self.original is not None and CUT in self.observation


@dataclass(frozen=True, slots=True)
class Trajectory:
    """`ids` are ranked nodes, best first. `answer` is a model's answer, or the first node's name.

    `reply` is the model's whole last message, and `error` says why the status is not "ok".
    `ranks` are those of the right nodes, if known, in the whole knowledge base, from 1. `score` and
    `feedback` are filled in once the answer is judged, as is an agent's first error `pattern`.

    `parts` are the measures that a judge's score is made of. `confidence` is the chance that a
    student with indicators gave, at the start, to going on from its own knowledge. `grades` go
    with `ranks`, if the example has any.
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
    reply: str | None = None
    error: str | None = None
    usage: Usage = field(default=Usage())
    output_tokens: int = 0
    pattern: Pattern | None = None
    confidence: float | None = None
    parts: Mapping[str, float] = field(default_factory=dict)
    grades: tuple[float, ...] = field(default=(), repr=False)

    def succeeded(self, bar: float = GOOD) -> bool:
        return self.score is not None and self.score >= bar

    @property
    def tool_calls(self) -> int:
        return len(self.steps)

    @property
    def interventions(self) -> list[Intervention]:
        """The supervisor's, on this agent and on any that it called."""
        return [each for step in self.all_steps() for each in step.interventions]

    def all_steps(self) -> Iterator[Step]:
        """Its own, and those of any agents that it called."""
        return _nested(self.steps)


Case = tuple[Example, Trajectory]


def success_bar(scores: Iterable[float | None]) -> float:
    """The least score of a success among these: the top fifth of their range.

    So a metric that never gives a full score, or never a low one, still has successes and
    failures. Where all are equal, only a full score is a success.
    """
    known = [score for score in scores if score is not None]
    worst, best = min(known, default=0), max(known, default=0)
    return round(worst + GOOD * (best - worst), 12) if best - worst > 1e-9 else 1.0


def _nested(steps: Iterable[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        yield from _nested(step.inner)
