"""The components of a policy that ranks a knowledge base."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import AfterValidator, TypeAdapter

from avatar_engine.core.data import Data
from avatar_engine.core.playbook import Rule, Tally
from avatar_engine.core.policy import Component, Policy
from avatar_engine.retrieval import wording
from avatar_engine.retrieval.signals import Program, Signal, needs_vectors


class Answered(Data, frozen=True):
    """A training query and its answers, for a program's priors."""

    query: str
    answer_ids: tuple[str, ...]


def _distinct(program: Program) -> Program:
    if len({signal.id for signal in program}) < len(program):
        raise ValueError("two signals have the same recipe and condition; keep one")
    return program


PROGRAM = Component[Program](
    "program", TypeAdapter(Annotated[Program, AfterValidator(_distinct)]), ()
)
ANSWERED = Component[tuple[Answered, ...]]("answered", TypeAdapter(tuple[Answered, ...]), ())

ENCODER = Component[str | None]("encoder", TypeAdapter(str | None), None)
"""The name of the embedding model. A policy that names none uses the run's."""

SHORTLIST = Component[Program]("shortlist", TypeAdapter(Program), ())
SHORTLIST_SIZE = Component("shortlist_size", TypeAdapter(int), 0)
"""Costly signals see the best so many nodes by the program `shortlist`. That stays fixed while
weights change, so what was paid for one shortlist holds for later policies."""


def rule_for(signal: Signal, evidence: Tally | None = None) -> Rule:
    return Rule(id=signal.id, text=wording.rule(signal), evidence=evidence)


def policy_for(program: Sequence[Signal]) -> Policy:
    return Policy(program=program, playbook=[*map(rule_for, program)])


def advice_in(policy: Policy) -> tuple[Rule, ...]:
    """The rules that no signal carries out, and that a model is to read."""
    signals = {signal.id for signal in policy[PROGRAM]}
    return tuple(rule for rule in policy.playbook if rule.id not in signals)


def uses_vectors(policy: Policy) -> bool:
    return any(needs_vectors(x.recipe) for x in (*policy[PROGRAM], *policy[SHORTLIST]))
