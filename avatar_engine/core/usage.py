"""What model calls have cost, and what those of a run are expected to."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple


class Usage(NamedTuple):
    """`cost` is in US dollars."""

    calls: int = 0
    tokens: int = 0
    cost: float = 0.0

    def plus(self, other: "Usage") -> "Usage":
        return Usage(self.calls + other.calls, self.tokens + other.tokens, self.cost + other.cost)

    def times(self, factor: float) -> "Usage":
        return Usage(round(self.calls * factor), round(self.tokens * factor), self.cost * factor)

    def __str__(self) -> str:
        said = f"{self.calls:,} call{'s' * (self.calls != 1)}, {self.tokens:,} tokens"
        return f"{said}, ${self.cost:,.{2 if self.cost >= 1 else 4}f}" if self.cost else said


class Load(NamedTuple):
    """What is asked of one model."""

    calls: float
    prompt_tokens: float
    output_tokens: float

    def plus(self, other: "Load") -> "Load":
        return Load(*(mine + theirs for mine, theirs in zip(self, other, strict=True)))

    def times(self, factor: float) -> "Load":
        return Load(*(amount * factor for amount in self))


@dataclass(frozen=True)
class Workload:
    """The size of a run, for an estimate of its cost: a likely one, or a `high` one.

    `learned_tokens` are added to a prompt by learning. `output_caps` are by role.
    """

    high: bool
    epochs: int
    sample: int
    rollouts: int
    query_tokens: float
    passage_tokens: float
    learned_tokens: int
    texts_to_embed: int
    output_caps: Mapping[str, int | None]

    def output_tokens(self, role: str, usual: int) -> int:
        cap = self.output_caps[role] or usual
        return cap if self.high else min(cap, usual)

    def calls(self, role: str, count: float, prompt_tokens: float, usual_output: int) -> Load:
        return Load(1, prompt_tokens, self.output_tokens(role, usual_output)).times(count)
