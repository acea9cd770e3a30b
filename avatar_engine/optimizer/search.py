"""The search loop: act, contrast, propose, gate, remember. It knows no kind of actor."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import islice

import numpy as np

from avatar_engine.config import SearchSettings
from avatar_engine.core.example import Example
from avatar_engine.core.policy import Policy, Proposal
from avatar_engine.core.record import Comparison, Verdict
from avatar_engine.core.trajectory import Case, Trajectory
from avatar_engine.data.task import Task
from avatar_engine.models.budget import Budget
from avatar_engine.optimizer import trial
from avatar_engine.optimizer.combining import combined
from avatar_engine.optimizer.comparator import Comparator, Epoch, Memory, Trials, proposals_of
from avatar_engine.optimizer.gate import Gate
from avatar_engine.optimizer.guards import Guard
from avatar_engine.optimizer.run_folder import Checkpoint

Rollouts = Callable[[str, Policy, Sequence[Example]], list[Trajectory]]
"""Scored trajectories of a policy, on examples of the named split."""

_MOST_PROPOSALS = 50  # in one epoch, since a comparator may never run out


def why_over(state: Checkpoint, settings: SearchSettings) -> str | None:
    """Why the search has no further epoch, if so."""
    if state.pending:
        return None
    if state.ended is None and state.idle >= (settings.patience or 1):
        return f"nothing helped for {state.idle} {'epoch' if state.idle == 1 else 'epochs'}"
    if state.ended is None and state.epoch >= settings.epochs:
        return "the last epoch was reached"
    return state.ended


class Search:
    """A search in memory. `Optimization` adds what a run needs: records, training and the test."""

    def __init__(
        self,
        task: Task,
        rollouts: Rollouts,
        comparators: Sequence[Comparator],
        settings: SearchSettings,
        budget: Budget,
        guard: Guard | None = None,
    ) -> None:
        self._task, self._rollouts, self._comparators = task, rollouts, comparators
        self._settings, self._budget, self._guard = settings, budget, guard
        self._rng = np.random.default_rng(settings.seed)
        self._val = task.val
        self._comparisons: list[Comparison] = []

    def best(self, baselines: Iterable[Policy], seconds: float = math.inf) -> Gate:
        """The gate with the best policy found. After one epoch, none starts past `seconds`."""
        deadline = self._budget.seconds + seconds
        gate = max(map(self._gate, baselines), key=lambda gate: gate.net_score)
        self._improve(self._first_checkpoint(gate), gate, deadline)
        return gate

    def _improve(self, state: Checkpoint, gate: Gate, deadline: float = math.inf) -> str:
        """Returns why it stopped."""
        while not (why := why_over(state, self._settings)):
            state = self._advance(state, gate)
            if self._budget.seconds > deadline:
                return "its time was up"
        return why

    def _advance(self, state: Checkpoint, gate: Gate) -> Checkpoint:
        """One epoch."""
        self._budget.check_time()
        examples = self._sample(gate)
        trajectories = self._rollouts("train", gate.incumbent, examples)
        epoch = self._epoch(state, list(zip(examples, trajectories, strict=True)))
        tried = self._try_proposals(epoch, gate)

        accepted = gate.incumbent is not epoch.policy
        idle, ended = 0 if accepted else state.idle + 1, None
        if len(examples) < len(self._task.train):
            if not (epoch.negatives or tried):
                idle = state.idle  # the next sample may have misses
        elif not (epoch.negatives or accepted):
            ended = "no training query was missed, so there is nothing to contrast"
        elif not tried:
            ended = "the evidence supports no further edit"
        return Checkpoint(
            epoch=epoch.number,
            best=(gate.incumbent, *state.best) if accepted else state.best,
            val=gate.score,
            rng=dict(self._rng.bit_generator.state),
            idle=idle,
            released=state.released,
            ended=ended,
        )

    def _try_proposals(self, epoch: Epoch, gate: Gate) -> int:
        """Put proposals to the gate until one passes. Returns how many were tried.

        If none does alone, those that fixed different queries are tried together.
        """
        refused: list[tuple[Proposal, Comparison]] = []
        comparators = [*self._comparators, lambda epoch: combined(epoch.policy, refused)]
        tried, proposals = 0, islice(proposals_of(comparators, epoch), _MOST_PROPOSALS)
        for tried, proposal in enumerate(proposals, 1):
            name = f"{epoch.number}.{tried}"
            if self._compare(name, epoch, proposal.from_comparison(name), gate).accepted:
                break
            refused.append((proposal, self._comparisons[-1]))
            self._budget.check_time()
        return tried

    def _compare(self, name: str, epoch: Epoch, proposal: Proposal, gate: Gate) -> Verdict:
        candidate, guard = proposal.policy, self._guard
        problem, result = guard.check(candidate, epoch.policy) if guard else None, None
        if len(self._val) > trial.ROLLOUTS and not (problem or candidate.same_as(epoch.policy)):
            result = trial.tried(proposal, epoch)
            problem = result.problem if result else None
        verdict = gate.refuse(problem) if problem else gate(candidate, proposal.is_simpler)
        comparison = Comparison(
            id=name,
            epoch=epoch.number,
            incumbent=epoch.policy.id,
            candidate=candidate.id,
            positives=len(epoch.positives),
            negatives=len(epoch.negatives),
            diagnosis=proposal.diagnosis,
            added=proposal.added,
            removed=proposal.removed,
            changed=tuple(candidate.changed_from(epoch.policy)),
            evidence=proposal.evidence,
            verdict=verdict,
            origin=proposal.origin,
            notes=proposal.notes,
            prompt_tokens=guard.prompt_tokens(candidate) if guard and epoch.cases else None,
            trial=result,
        )
        self._comparisons.append(comparison)
        return verdict

    def _epoch(self, state: Checkpoint, cases: list[Case]) -> Epoch:
        memory, trials = (
            Memory(state.best, self._comparisons),
            Trials(self._task.train, self._trial),
        )
        return Epoch(state.epoch + 1, cases, memory, self._rng, trials=trials)

    def _trial(self, policy: Policy, examples: Sequence[Example]) -> list[Trajectory]:
        self._budget.check_time()
        return self._rollouts("train", policy, examples)

    def _first_checkpoint(self, gate: Gate) -> Checkpoint:
        rng = dict(self._rng.bit_generator.state)
        return Checkpoint(epoch=0, best=(gate.start,), val=gate.score, rng=rng)

    def _gate(self, start: Policy) -> Gate:
        run = partial(self._rollouts, "val")
        task, margin = self._task, self._settings.margin
        return Gate(run, task.values, self._val, start, margin, task.price, self._probe)

    def _probe(self, policy: Policy) -> Mapping[str, float]:
        return {}

    def _sample(self, gate: Gate) -> list[Example]:
        return self._shuffled(self._task.train)[: self._settings.sample]

    def _shuffled(self, examples: Sequence[Example]) -> list[Example]:
        return [examples[n] for n in self._rng.permutation(len(examples))]
