"""The record of one proposal's passage through the gate."""

from avatar_engine.core.data import Data
from avatar_engine.core.policy import Rule, Tally


class Verdict(Data, frozen=True):
    """`before` and `after` are means over the `examples` validation queries that were run."""

    accepted: bool
    reason: str
    before: float
    after: float
    examples: int


class Comparison(Data, frozen=True):
    id: str
    epoch: int
    incumbent: str
    candidate: str
    positives: int
    negatives: int
    diagnosis: str
    added: tuple[Rule, ...]
    removed: tuple[Rule, ...]
    evidence: Tally | None
    verdict: Verdict
