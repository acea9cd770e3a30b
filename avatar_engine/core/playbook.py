"""The playbook: what a policy has learned, as rules in words, each with its evidence."""

from collections.abc import Sequence
from heapq import nlargest

from avatar_engine.core.data import Data, digest


class Tally(Data, frozen=True):
    """An epoch's training queries with a change against without it.

    `misses` fell short of a full score without it; `fixes` score higher with it, `breaks` lower.
    With `probes`, that many of those were counted too.
    """

    misses: int
    fixes: int
    breaks: int
    probes: int | None = None

    @property
    def net(self) -> float:
        return self.fixes - self.breaks

    def __str__(self) -> str:
        counts = f"fixes {self.fixes} of {self.misses} misses, breaks {self.breaks}"
        return f"{counts}, counting {self.probes} probes" if self.probes else counts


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
    """Advice to a model, or a program's signal in words, with that signal's `id`."""

    id: str
    text: str
    evidence: Tally | Contrast | None = None
    comparison: str | None = None

    def __str__(self) -> str:
        return f"{self.text} ({self.evidence})" if self.evidence else self.text

    @classmethod
    def saying(cls, text: str, evidence: Tally | Contrast | None = None) -> "Rule":
        text = " ".join(text.split())
        return cls(id=digest([text.casefold()])[:8], text=text, evidence=evidence)


def strongest(rules: Sequence[Rule], count: int) -> list[Rule]:
    """The rules that fixed the most, net of what they broke."""
    return nlargest(count, rules, key=lambda rule: rule.evidence.net if rule.evidence else 0)
