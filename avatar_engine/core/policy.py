"""What an actor has learned, and proposals to change it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from heapq import nlargest
from typing import Literal, Self

from pydantic import model_validator

from avatar_engine.core import wording
from avatar_engine.core.data import Data, digest
from avatar_engine.core.signals import Program, Signal

POLICY_FORMAT = 1


class Tally(Data, frozen=True):
    """An epoch's training queries with a change against without it.

    `misses` fell short of a full score without it; `fixes` score higher with it, `breaks` lower.
    """

    misses: int
    fixes: int
    breaks: int

    def __str__(self) -> str:
        return f"fixes {self.fixes} of {self.misses} misses, breaks {self.breaks}"


class Rule(Data, frozen=True):
    """A line of the playbook. In a program it has the `id` of the signal that carries it out."""

    id: str
    text: str
    evidence: Tally | None = None
    comparison: str | None = None

    def __str__(self) -> str:
        return f"{self.text} ({self.evidence})" if self.evidence else self.text

    @classmethod
    def of(cls, signal: Signal, evidence: Tally | None = None) -> "Rule":
        return cls(id=signal.id, text=wording.rule(signal), evidence=evidence)


def strongest(rules: Sequence[Rule], count: int) -> list[Rule]:
    """The rules that fixed the most, net of what they broke."""
    return nlargest(
        count, rules, key=lambda r: r.evidence.fixes - r.evidence.breaks if r.evidence else 0
    )


class Demo(Data, frozen=True):
    """A solved training example."""

    query: str
    answer_ids: tuple[str, ...]


class Policy(Data, frozen=True):
    format: Literal[1] = 1
    playbook: tuple[Rule, ...] = ()
    program: Program = ()
    demos: tuple[Demo, ...] = ()
    parent: str | None = None

    @model_validator(mode="after")
    def _distinct_signals(self) -> Self:
        if len({signal.id for signal in self.program}) < len(self.program):
            raise ValueError("two signals have the same recipe and condition; keep one")
        return self

    @property
    def id(self) -> str:
        return digest([self.model_dump_json(exclude_defaults=True)])[:12]

    @classmethod
    def of(cls, program: Sequence[Signal]) -> "Policy":
        return cls(program=tuple(program), playbook=tuple(map(Rule.of, program)))


@dataclass(frozen=True)
class Proposal:
    """A policy that a comparator wants to put in the incumbent's place, and why."""

    policy: Policy
    diagnosis: str
    added: tuple[Rule, ...]
    removed: tuple[Rule, ...] = ()
    evidence: Tally | None = None

    def from_comparison(self, comparison: str) -> "Proposal":
        """The same proposal, with its new rules noting where they came from."""
        new = {rule: rule.model_copy(update={"comparison": comparison}) for rule in self.added}
        playbook = tuple(new.get(rule, rule) for rule in self.policy.playbook)
        policy = self.policy.model_copy(update={"playbook": playbook})
        return replace(self, policy=policy, added=tuple(new.values()))
