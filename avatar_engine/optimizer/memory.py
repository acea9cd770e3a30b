"""The memory bank: the best policies so far, and what was tried and failed."""

from collections import defaultdict
from dataclasses import dataclass

from avatar_engine.core.comparison import Verdict
from avatar_engine.core.policy import Policy, Proposal

_KEPT = 5
_CHANCES = 2


@dataclass(frozen=True)
class Remembered:
    policy: Policy
    score: float


class Memory:
    def __init__(self, start: Policy, score: float) -> None:
        self.best = [Remembered(start, score)]
        """Accepted policies with their validation scores, the incumbent first."""
        self._refused_under: dict[str, set[str | None]] = defaultdict(set)

    def note(self, proposal: Proposal, verdict: Verdict) -> None:
        if verdict.accepted:
            self.best = [Remembered(proposal.policy, verdict.after), *self.best][:_KEPT]
        else:
            for rule in proposal.added:
                self._refused_under[rule.id].add(proposal.policy.parent)

    def failed(self, incumbent: Policy) -> set[str]:
        """The rules not to propose. A refused one gets one more chance, under a new incumbent."""
        current = incumbent.id
        return {
            rule
            for rule, parents in self._refused_under.items()
            if current in parents or len(parents) >= _CHANCES
        }
