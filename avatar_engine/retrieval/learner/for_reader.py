"""Optimizing a program with no model: the retrieval half of a reader, or a student's guide."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from avatar_engine.config import Settings
from avatar_engine.core.example import Example
from avatar_engine.core.policy import Policy, Proposal
from avatar_engine.core.trajectory import Trajectory
from avatar_engine.data.task import Task
from avatar_engine.models.budget import Budget
from avatar_engine.optimizer.epoch import Epoch
from avatar_engine.optimizer.gate import Gate
from avatar_engine.optimizer.memory import Memory
from avatar_engine.optimizer.rollouts import rollout
from avatar_engine.retrieval.learner.comparators import EvidenceComparator
from avatar_engine.retrieval.program.baselines import baselines
from avatar_engine.retrieval.program.ranker import Ranker

_MOST_EPOCHS = 8
_MOST_QUERIES = 2000


class RetrievalComparator:
    """Runs the counting comparator to its end on the `retrieval` task, which asks for the
    supporting passages, and proposes the result whole. So the reader is paid for one verdict."""

    def __init__(self, actor: Ranker, retrieval: Task, settings: Settings, budget: Budget) -> None:
        self._actor, self._task, self._settings, self._budget = actor, retrieval, settings, budget

    def start(self) -> tuple[str, Policy]:
        """The untuned program that retrieves best on validation."""
        starts = baselines(self._actor.kb).items()
        return max(starts, key=lambda start: self._gate(start[1]).score)

    def __call__(self, epoch: Epoch) -> Iterator[Proposal]:
        if epoch.number > 1:
            return
        gate = self._gate(epoch.policy)
        before = gate.score
        self._search(gate, math.inf)
        if (best := gate.incumbent) is not epoch.policy:
            scores = f"{100 * before:.1f} → {100 * gate.score:.1f}"
            said = f"Validation {self._task.metric_name} of the supporting passages: {scores}."
            yield Proposal(
                policy=best.child_of(epoch.policy),
                diagnosis=said,
                added=tuple(rule for rule in best.playbook if rule not in epoch.policy.playbook),
                removed=tuple(rule for rule in epoch.policy.playbook if rule not in best.playbook),
                notes=(said,),
            )

    def best(self, seconds: float) -> Policy:
        """The optimized program. After its first epoch, none is started once `seconds` are up."""
        gate = self._gate(self.start()[1])
        self._search(gate, self._budget.seconds + seconds)
        return gate.incumbent

    def _search(self, gate: Gate, deadline: float) -> None:
        comparator = EvidenceComparator(self._actor, self._task, self._settings)
        rng, train = np.random.default_rng(self._settings.seed), self._task.train
        for number in range(1, _MOST_EPOCHS + 1):
            self._budget.check_time()
            examples = [train[n] for n in rng.permutation(len(train))[:_MOST_QUERIES]]
            cases = list(zip(examples, self._run(gate.incumbent, examples), strict=True))
            inner = Epoch(number, cases, Memory([gate.incumbent]), rng)
            improved = inner.negatives and any(gate(p.policy).accepted for p in comparator(inner))
            if not improved or self._budget.seconds > deadline:
                break

    def _gate(self, policy: Policy) -> Gate:
        val, margin = self._task.val, self._settings.margin
        return Gate(self._run, self._task.values, val, policy, self._run(policy, val), margin)

    def _run(self, policy: Policy, examples: Sequence[Example]) -> list[Trajectory]:
        return rollout(self._actor, policy, self._task, examples, "Optimizing retrieval")
