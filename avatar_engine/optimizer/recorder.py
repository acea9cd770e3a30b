"""Keeping a run's folder and the store in step with the loop."""

import logging
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

from avatar_engine.core.errors import AvatarError
from avatar_engine.core.example import Example
from avatar_engine.core.messages import Pattern
from avatar_engine.core.policy import Policy
from avatar_engine.core.record import Comparison, Outcome, QueryCost, RunRecord, Stage, Standing
from avatar_engine.core.trajectory import Trajectory
from avatar_engine.models.budget import Budget
from avatar_engine.optimizer.gate import Gate
from avatar_engine.optimizer.run_folder import Checkpoint, RunFolder
from avatar_engine.store.recorder import Recorder

log = logging.getLogger(__name__)

EventKind = Literal["start", "comparison", "stage", "epoch", "finish"]

_STALE_SECONDS = 5.0


@dataclass(frozen=True)
class Event:
    """News of a run. `record` is the run so far, and `policy` the one that it would ship now.

    The `kind` is "start" once the baselines are measured, "comparison" after each verdict, "stage"
    after a stage of training, "epoch" after an epoch is saved, and "finish" at the end.
    """

    kind: EventKind
    record: RunRecord
    policy: Policy
    comparison: Comparison | None = None


class RunRecorder:
    """`policy` is always the one to ship if the run ended now, and is the first thing saved.

    Each of the `listeners` gets every event. `files` gives what is saved beside a policy, by name.
    """

    def __init__(
        self,
        folder: RunFolder,
        writer: Recorder,
        record: RunRecord,
        policy: Policy,
        budget: Budget,
        listeners: Sequence[Callable[[Event], object]],
        files: Callable[[Policy], Mapping[str, str]],
    ) -> None:
        self._files, self._filed, self._trials = files, "", set[str]()
        self._folder, self._writer, self._budget = folder, writer, budget
        self._listeners, self.store = listeners, Path(record.store)
        self.record, self.policy = record, policy
        self.checkpoint: Checkpoint | None = None
        self.comparisons: list[Comparison] = []
        self.epoch, self.was_tested = 0, record.test is not None
        self._saved_at = time.monotonic()

    @property
    def is_stale(self) -> bool:
        """Whether the store is due an update for those who follow the run. Each costs 0.1 s."""
        return time.monotonic() - self._saved_at > _STALE_SECONDS

    def rewind(self, checkpoint: Checkpoint | None) -> None:
        """Go back to the end of the last whole epoch or stage. Stored trajectories all stay."""
        self.checkpoint, self.epoch = checkpoint, checkpoint.epoch if checkpoint else 0
        undone = [f"{self.epoch}.{name}" for name in checkpoint.pending] if checkpoint else []
        self.comparisons += [
            c for c in self.record.comparisons if c.epoch <= self.epoch and c.id not in undone
        ]
        self._writer.rewind(self.epoch if checkpoint else -1, undone)
        if checkpoint:
            self.policy, chosen = checkpoint.shipped[0], checkpoint.selection
            val = chosen.before if chosen and not chosen.shipped else checkpoint.val
            self._update(selection=chosen, val=val)
        self._update(status="running", stopped_because=None, finished_at=None, test=None)
        self._update(epochs=self.epoch)

    def keeper(self, policy: Policy, split: str) -> Callable[[Example, Trajectory], None]:
        policy_id, epoch = policy.id, self.epoch
        if split == "train" and self._is_new(policy):  # a comparator tries it
            self._trials.add(policy_id)
            self._writer.policy(policy, epoch, "trial", accepted=False, val_score=None)

        def keep(example: Example, trajectory: Trajectory) -> None:
            if (
                self._writer.trajectory(policy_id, epoch, split, example, trajectory)
                and trajectory.error
            ):
                self._update(failures=self.record.failures.plus(trajectory))

        return keep

    def made(
        self, policy: Policy, example: Example, trajectory: Trajectory, how: str, parent: int | None
    ) -> None:
        """Keep a trajectory that training made."""
        self._writer.trajectory(policy.id, self.epoch, "train", example, trajectory, how, parent)

    def mended(self, policy: Policy, example: Example, trajectory: Trajectory, how: str) -> None:
        """Keep an attempt to mend a failure; but once, if its epoch is begun again."""
        self._writer.mended(policy.id, self.epoch, example, trajectory, how)

    def relabel(self, flaws: Sequence[tuple[int, int | None, Pattern]]) -> None:
        self._writer.relabel(flaws)

    def trained(self, stage: Stage) -> None:
        self._update(stages=(*self.record.stages, stage))
        self.save()
        self.announce("stage")

    def start(self, name: str, policies: Mapping[str, Policy], scores: Mapping[str, float]) -> None:
        for origin, policy in policies.items():
            self._writer.policy(policy, 0, origin, origin == name, scores[origin])
        self.policy = policies[name]
        self._update(baselines=dict(scores), baseline=name, val=scores[name])

    def costs(self, policy: Policy, cost: QueryCost) -> None:
        """A resumed run replays its validation, which takes no time, so the first figure stays."""
        self._update(query_costs={policy.id: cost} | self.record.query_costs)

    def taught_by(self, run: str, standings: Sequence[Standing]) -> None:
        self._update(teacher_run=run, teacher=tuple(standings))

    def remeasured(self, baseline: float) -> None:
        """A resumed run measures its baseline again, as its tools or its metric may differ."""
        self._update(baselines=self.record.baselines | {self.record.baseline: baseline})

    def carried_over(self, scores: Mapping[Policy, float], baseline: Policy) -> None:
        """For a run that goes on under a new id: the policies that it has, with today's scores."""
        for policy, score in scores.items():
            origin = (self.record.baseline or "") if policy == baseline else "proposal"
            self._writer.policy(policy, 0, origin, accepted=True, val_score=score)
        self._update(baselines={self.record.baseline: scores[baseline]})

    def select(self, gate: Gate) -> None:
        """Take the gate's word on which policy to ship."""
        chosen = gate.selection()
        if chosen and not chosen.shipped:
            self.policy, val = gate.start, chosen.before
        else:
            self.policy, val = gate.incumbent, gate.score
        self._update(selection=chosen, val=val)

    def compared(self, candidate: Policy, comparison: Comparison, gate: Gate) -> None:
        verdict = comparison.verdict
        score = verdict.after if verdict.examples == self.record.val_queries else None
        if comparison.candidate != comparison.incumbent:
            self._writer.policy(candidate, self.epoch, "proposal", verdict.accepted, score)
        self._writer.comparison(comparison)
        self.comparisons.append(comparison)
        self.select(gate)
        self.announce("comparison", comparison)

    def finished(self, policy: Policy, val: float) -> None:
        """The actor's last touches to the policy that was selected."""
        self._writer.policy(policy, self.epoch, "finished", accepted=True, val_score=val)
        self.policy = policy
        self._update(val=val)

    def drew_on(self, trajectory_ids: Iterable[int]) -> None:
        self._update(drawn_on=tuple(sorted({*self.record.drawn_on, *trajectory_ids})))

    def save_checkpoint(self, checkpoint: Checkpoint) -> None:
        """The checkpoint is written last, so it never claims an epoch that the store lacks."""
        self._update(epochs=checkpoint.epoch)
        self.save()
        self._folder.save_checkpoint(checkpoint)
        self.checkpoint = checkpoint

    def announce(self, kind: EventKind, comparison: Comparison | None = None) -> None:
        for listener in self._listeners:
            listener(Event(kind, self.record, self.policy, comparison))

    def finish(self, why: str, test: Outcome | None) -> None:
        if test:
            earlier = max(self.record.test_uses, self._writer.earlier_tests(self.record.task))
            self._update(test_uses=earlier + 1)
        self._close("finished", why, test)
        self.save()

    def abandon(self, status: str, why: str) -> None:
        """Save what there is after an interruption or a failure, without hiding its cause."""
        if self.record.status == "running":
            self._close(status, why, None)
        try:
            self.save(wait=False)
        except (AvatarError, OSError) as error:
            log.warning("The last rows could not be saved: %s", error)

    def save(self, wait: bool = True) -> None:
        self._update(spent={role: used._asdict() for role, used in self._budget.spent.items()})
        if self._filed != self.policy.id:
            self._folder.save_files(self._files(self.policy))
            self._filed = self.policy.id
        self._folder.save(self.record, self.policy)
        self._writer.commit(self.record, wait)
        self._saved_at = time.monotonic()

    def _is_new(self, policy: Policy) -> bool:
        best = self.checkpoint.best if self.checkpoint else (policy,)
        known = {*self._trials, *(p.id for p in best), *(c.candidate for c in self.comparisons)}
        return policy.id not in known

    def _close(self, status: str, why: str, test: Outcome | None) -> None:
        if self.record.baseline is None:
            self._writer.policy(self.policy, 0, "unscored", accepted=True, val_score=None)
        self._update(status=status, stopped_because=why, test=test, finished_at=datetime.now(UTC))

    def _update(self, **changes: Any) -> None:
        now = {"policy_id": self.policy.id, "comparisons": tuple(self.comparisons)}
        self.record = self.record.model_copy(update=changes | now)
