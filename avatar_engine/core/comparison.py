"""The records of the gate: one proposal's passage, and the choice of what to ship."""

from avatar_engine.core.data import Data
from avatar_engine.core.playbook import Rule, Tally


class Verdict(Data, frozen=True):
    """`before` and `after` are means over the `examples` validation queries that were run."""

    accepted: bool
    reason: str
    before: float
    after: float
    examples: int


class Selection(Data, frozen=True):
    """The best policy that the search found, against its start, on validation.

    `p_value` is how often so many `tries` give such a lead by luck alone. If that policy is not
    `shipped`, the start is, and about `more_examples` further validation queries would settle it.
    """

    shipped: bool
    before: float
    after: float
    tries: int
    p_value: float
    more_examples: int | None = None


class Comparison(Data, frozen=True):
    """`prompt_tokens` is the size of the candidate's system prompt, if it has one."""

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
    origin: str = "evidence"
    notes: tuple[str, ...] = ()
    prompt_tokens: int | None = None
