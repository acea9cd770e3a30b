"""What an actor has learned, and proposals to change it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from heapq import nlargest
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from avatar_engine.core import wording
from avatar_engine.core.data import Data, digest
from avatar_engine.core.signals import Program, Signal
from avatar_engine.core.supervision import Thresholds

POLICY_FORMAT = 1
Origin = Literal["evidence", "model", "memory", "blind", "supervisor", "distill", "rl"]


class Tally(Data, frozen=True):
    """An epoch's training queries with a change against without it.

    `misses` fell short of a full score without it; `fixes` score higher with it, `breaks` lower.
    """

    misses: int
    fixes: int
    breaks: int

    @property
    def net(self) -> float:
        return self.fixes - self.breaks

    def __str__(self) -> str:
        return f"fixes {self.fixes} of {self.misses} misses, breaks {self.breaks}"


class Contrast(Data, frozen=True):
    """The training trajectories that already kept to a rule against those that did not.

    Unlike a tally it is an association: the rule was not tried on these queries.
    """

    kept: int
    kept_score: float
    broken: int
    broken_score: float

    @property
    def net(self) -> float:
        return self.broken * (self.kept_score - self.broken_score)

    def __str__(self) -> str:
        others = f"{self.broken} that did not scored {100 * self.broken_score:.0f}"
        if not self.kept:
            return f"none did so; the {others}"
        return f"{self.kept} that did so scored {100 * self.kept_score:.0f}, {others}"


class Rule(Data, frozen=True):
    """A line of the playbook: a signal in words, with that signal's `id`, or advice to a model."""

    id: str
    text: str
    evidence: Tally | Contrast | None = None
    comparison: str | None = None

    def __str__(self) -> str:
        return f"{self.text} ({self.evidence})" if self.evidence else self.text

    @classmethod
    def of(cls, signal: Signal, evidence: Tally | None = None) -> "Rule":
        return cls(id=signal.id, text=wording.rule(signal), evidence=evidence)

    @classmethod
    def saying(cls, text: str, evidence: Tally | Contrast | None = None) -> "Rule":
        text = " ".join(text.split())
        return cls(id=digest([text.casefold()])[:8], text=text, evidence=evidence)


def strongest(rules: Sequence[Rule], count: int) -> list[Rule]:
    """The rules that fixed the most, net of what they broke."""
    return nlargest(count, rules, key=lambda rule: rule.evidence.net if rule.evidence else 0)


class Answered(Data, frozen=True):
    """A training query and its answers, for a program's priors."""

    query: str
    answer_ids: tuple[str, ...]


class Move(Data, frozen=True):
    """A tool call in a demo. `arguments` is JSON."""

    tool: str
    arguments: str
    observation: str


class Demo(Data, frozen=True):
    """A solved training query, to show to a model."""

    query: str
    steps: tuple[Move, ...] = ()
    answer: str


class ToolNote(Data, frozen=True):
    """A description that replaces a tool's own."""

    name: str
    description: str


class Adapter(Data, frozen=True):
    """LoRA weights for the model `base`. `id` is their hash, and names their folder in the run.

    With `indicators`, they were trained to open each turn with one of SMART's.
    """

    id: str = Field(pattern="^[0-9a-f]+$")
    base: str
    indicators: bool = False


class Policy(Data, frozen=True):
    """A model reads `instructions`, the advice, `tools`, and `shots` of the `demos`.

    Costly signals see the best `shortlist_size` nodes by the program `shortlist`. That stays fixed
    while weights change, so what was paid for one shortlist holds for later policies.
    """

    format: Literal[1] = 1
    playbook: tuple[Rule, ...] = ()
    program: Program = ()
    answered: tuple[Answered, ...] = ()
    shortlist: Program = ()
    shortlist_size: int = 0
    instructions: str = ""
    tools: tuple[ToolNote, ...] = ()
    demos: tuple[Demo, ...] = ()
    shots: int = 0
    adapter: Adapter | None = None
    supervisor: Thresholds | None = None
    parent: str | None = None

    @model_validator(mode="after")
    def _distinct_signals(self) -> Self:
        if len({signal.id for signal in self.program}) < len(self.program):
            raise ValueError("two signals have the same recipe and condition; keep one")
        return self

    @property
    def id(self) -> str:
        return digest([self.model_dump_json(exclude_defaults=True)])[:12]

    @property
    def advice(self) -> tuple[Rule, ...]:
        """The rules that no signal carries out."""
        signals = {signal.id for signal in self.program}
        return tuple(rule for rule in self.playbook if rule.id not in signals)

    def but(self, **changes: Any) -> "Policy":
        return self.model_copy(update=changes)

    def same_as(self, other: "Policy") -> bool:
        return self.but(parent=None) == other.but(parent=None)

    @classmethod
    def of(cls, program: Sequence[Signal]) -> "Policy":
        return cls(program=tuple(program), playbook=tuple(map(Rule.of, program)))


@dataclass(frozen=True)
class Proposal:
    """A policy that a comparator wants to put in the incumbent's place, and why.

    `notes` tell of edits that were left out, for the user and for the comparator's next round.
    """

    policy: Policy
    diagnosis: str
    added: tuple[Rule, ...]
    removed: tuple[Rule, ...] = ()
    evidence: Tally | None = None
    origin: Origin = "evidence"
    notes: tuple[str, ...] = ()

    def from_comparison(self, comparison: str) -> "Proposal":
        """The same proposal, with its new rules noting where they came from."""
        new = {rule: rule.model_copy(update={"comparison": comparison}) for rule in self.added}
        playbook = tuple(new.get(rule, rule) for rule in self.policy.playbook)
        policy = self.policy.but(playbook=playbook)
        return replace(self, policy=policy, added=tuple(new.values()))
