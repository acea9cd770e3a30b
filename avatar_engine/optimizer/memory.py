"""The memory bank: the best policies so far, and what was tried and failed."""

from collections import defaultdict

from avatar_engine.core.comparison import Verdict
from avatar_engine.core.policy import Policy, Proposal

_CHANCES = 2


class Memory:
    """`best` holds the policies that passed the gate, from the incumbent down to the baseline."""

    def __init__(self, start: Policy) -> None:
        self.best = [start]
        self._refused_under: dict[str, set[str | None]] = defaultdict(set)

    def note(self, proposal: Proposal, verdict: Verdict) -> None:
        if verdict.accepted:
            self.best.insert(0, proposal.policy)
        else:
            for rule in proposal.added:
                self._refused_under[rule.id].add(proposal.policy.parent)

    def failed(self) -> set[str]:
        """The rules not to propose. A refused one gets one more chance, under a new incumbent."""
        current = self.best[0].id
        return {
            rule
            for rule, parents in self._refused_under.items()
            if current in parents or len(parents) >= _CHANCES
        }
