"""What a comparator is given, and what it must do."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from avatar_engine.core.comparison import Comparison, Verdict
from avatar_engine.core.policy import Policy, Proposal
from avatar_engine.core.stage import StageName
from avatar_engine.core.trajectory import Case
from avatar_engine.optimizer.memory import Memory


@dataclass(frozen=True)
class Epoch:
    """Every case comes from the training split. One with no score is on neither side.

    `comments` are served queries, none of them held out, on whose answers users commented.
    """

    number: int
    cases: Sequence[Case]
    memory: Memory
    rng: np.random.Generator
    comments: Sequence[Case] = ()

    @property
    def policy(self) -> Policy:
        return self.memory.best[0]

    @property
    def positives(self) -> list[Case]:
        return [case for case in self.cases if case[1].score == 1]

    @property
    def negatives(self) -> list[Case]:
        return [case for case in self.cases if case[1].score not in (1, None)]

    def some(self, cases: Sequence[Case], count: int) -> list[Case]:
        return [cases[n] for n in self.rng.permutation(len(cases))[:count]]

    def comparison(
        self, name: str, proposal: Proposal, verdict: Verdict, prompt_tokens: int | None = None
    ) -> Comparison:
        return Comparison(
            id=name,
            epoch=self.number,
            incumbent=self.policy.id,
            candidate=proposal.policy.id,
            positives=len(self.positives),
            negatives=len(self.negatives),
            diagnosis=proposal.diagnosis,
            added=proposal.added,
            removed=proposal.removed,
            evidence=proposal.evidence,
            verdict=verdict,
            origin=proposal.origin,
            notes=proposal.notes,
            prompt_tokens=prompt_tokens,
        )


class Comparator(Protocol):
    def __call__(self, epoch: Epoch, /) -> Iterator[Proposal]:
        """Proposals, most promising first. The loop stops asking once one is accepted."""


class Trainer(Protocol):
    """What changes the weights, between epochs."""

    def due(self, epoch: int) -> tuple[StageName, ...]:
        """The stages that follow this epoch. Epoch 0 is the measuring of the baseline."""

    def __call__(
        self, name: StageName, epoch: int, policy: Policy, gate_seconds: float
    ) -> Proposal | None:
        """Run a stage, leaving time for the verdicts on it and on later ones."""


def in_turn(*comparators: Comparator) -> Comparator:
    return lambda epoch: (proposal for comparator in comparators for proposal in comparator(epoch))
