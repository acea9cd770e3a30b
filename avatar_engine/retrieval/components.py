"""The components of a policy that ranks a knowledge base."""

import base64
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Self

import numpy as np
from pydantic import AfterValidator, TypeAdapter, model_validator

from avatar_engine.core.data import Array, Data, digest
from avatar_engine.core.playbook import Rule, Tally
from avatar_engine.core.policy import Component, Policy
from avatar_engine.retrieval import wording
from avatar_engine.retrieval.signals import (
    AnswerType,
    Costly,
    Distinct,
    ImageMatch,
    Match,
    Program,
    Sense,
    Signal,
    needs_images,
    needs_vectors,
    uses_answers,
)


class Answered(Data, frozen=True):
    """A training query and its answers, for a program's priors."""

    query: str
    answer_ids: tuple[str, ...]


class Lexicon(Data, frozen=True):
    """What the training queries show about words. With one, a query's spelling is corrected.

    `words` are those that came more than once, with their counts. `frames` are the stems that put
    a question, such as "which", and name nothing. With `by_meaning`, the other words may name an
    entity by their meaning alone.
    """

    words: tuple[tuple[str, int], ...] = ()
    frames: tuple[str, ...] = ()
    senses: tuple[Sense, ...] = ()
    by_meaning: bool = False


class Matrix(Data, frozen=True):
    """Its numbers are `scale` times the signed bytes of `data`, which is in Base64."""

    rows: int
    scale: float
    data: str

    @classmethod
    def of(cls, values: Array) -> Self:
        scale = float(f"{max(float(np.abs(values).max()), 1e-9) / 126:.3g}")
        rounded = np.round(values / scale).astype(np.int8)
        return cls(rows=len(values), scale=scale, data=base64.b64encode(rounded.tobytes()).decode())

    def array(self) -> Array:
        rounded = np.frombuffer(base64.b64decode(self.data, validate=True), np.int8)
        return rounded.reshape(self.rows, -1) * np.float32(self.scale)

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        self.array()
        return self


class Fold(Data, frozen=True):
    """A linear model, which is the product of its `factors`, and the queries that it never saw."""

    factors: tuple[Matrix, ...]
    held_out: str
    """Their marks, with spaces between."""

    @staticmethod
    def mark(query: str) -> str:
        return digest([query])[:8]


class TypeClassifier(Data, frozen=True):
    """A query's `features` times a fold's model give the logits of the `types`."""

    features: tuple[str, ...]
    types: tuple[str, ...]
    folds: tuple[Fold, ...]


class Calibration(Data, frozen=True):
    """A logistic regression from what a first node won by, to the chance that it is right.

    Below the `threshold` there is no answer.
    """

    weights: dict[str, float]
    bias: float
    threshold: float = 0.0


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

LEXICON = Component[Lexicon | None]("lexicon", TypeAdapter(Lexicon | None), None)
ANSWER_TYPES = Component[TypeClassifier | None](
    "answer_types", TypeAdapter(TypeClassifier | None), None
)
QUERY_MAP = Component[tuple[Fold, ...]]("query_map", TypeAdapter(tuple[Fold, ...]), ())
"""The learned encoder: a linear map of the query's vector, with the nodes' vectors frozen."""
IMAGE_MAP = Component[tuple[Fold, ...]]("image_map", TypeAdapter(tuple[Fold, ...]), ())
"""The same for the image encoder's vectors."""
CALIBRATION = Component[Calibration | None]("calibration", TypeAdapter(Calibration | None), None)

SHORTLIST = Component[Program]("shortlist", TypeAdapter(Program), ())
SHORTLIST_SIZE = Component("shortlist_size", TypeAdapter(int), 0)
"""Costly signals see the best so many nodes by the program `shortlist`. That stays fixed while
weights change, so what was paid for one shortlist holds for later policies."""


def rule_for(part: Signal | Sense, evidence: Tally | None = None) -> Rule:
    text = wording.rule(part) if isinstance(part, Signal) else wording.sense(part)
    return Rule(id=part.id, text=text, evidence=evidence)


def senses_in(policy: Policy) -> tuple[Sense, ...]:
    return lexicon.senses if (lexicon := policy[LEXICON]) else ()


def policy_for(program: Sequence[Signal]) -> Policy:
    return Policy(program=program, playbook=[*map(rule_for, program)])


def advice_in(policy: Policy) -> tuple[Rule, ...]:
    """The rules that no signal carries out, and that a model is to read."""
    own = {signal.id for signal in policy[PROGRAM]} | {sense.id for sense in senses_in(policy)}
    return tuple(rule for rule in policy.playbook if rule.id not in own)


def uses_vectors(policy: Policy) -> bool:
    if (lexicon := policy[LEXICON]) and lexicon.by_meaning:
        return True
    return any(needs_vectors(x.recipe) for x in (*policy[PROGRAM], *policy[SHORTLIST]))


def uses_images(policy: Policy) -> bool:
    return any(needs_images(x.recipe) for x in (*policy[PROGRAM], *policy[SHORTLIST]))


def with_program(policy: Policy, program: Program, tallies: Mapping[str, Tally]) -> Policy:
    """With a rule for each of its signals and senses, and without what no signal needs any more.

    A rule keeps its comparison, and unless `tallies` has new ones, its counts.
    """
    known, rules = {rule.id: rule for rule in policy.playbook}, []
    parts: list[Signal | Sense] = [*program, *senses_in(policy)]
    for part in parts:
        old = known.get(part.id) or rule_for(part)
        changes = {"text": rule_for(part).text, "evidence": tallies.get(part.id, old.evidence)}
        rules.append(old.model_copy(update=changes))
    return _without_unused(policy.but(program=program, playbook=(*rules, *advice_in(policy))))


def with_encoder(policy: Policy, encoder: str, least_weight: float = 0) -> Policy:
    """A map suits only the vectors that it was learned on, so the new ones take over its weight."""
    learned, plain = (Signal(recipe=Match(method=method)) for method in ("learned", "vector"))
    signals = {signal.id: signal for signal in policy[PROGRAM]}
    weight = sum(signals[each.id].weight for each in (learned, plain) if each.id in signals)
    if signals.pop(learned.id, None) or least_weight:
        signals[plain.id] = plain.weighted(max(weight, least_weight))
    return with_program(policy, tuple(signals.values()), {}).but(encoder=encoder)


def _without_unused(policy: Policy) -> Policy:
    """A calibration goes too, as it holds only for the program that it was made for."""
    signals = policy[PROGRAM]
    if not any(isinstance(signal.recipe, Costly) for signal in signals):
        policy = policy.but(shortlist=None, shortlist_size=None)
    signals += policy[SHORTLIST]
    recipes = [signal.recipe for signal in signals]
    is_used: dict[Component[Any], bool] = {
        ANSWERED: any(map(uses_answers, recipes)) or Distinct(among="queries") in recipes,
        IMAGE_MAP: ImageMatch(query="learned") in recipes,
        QUERY_MAP: Match(method="learned") in recipes,
        ANSWER_TYPES: AnswerType() in recipes
        or any(x.when and x.when.test == "asks" for x in signals),
        CALIBRATION: False,
    }
    return policy.but(**{each.name: None for each, used in is_used.items() if not used})
