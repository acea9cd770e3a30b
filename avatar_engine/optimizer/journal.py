"""Keeping a run's folder and the store in step with the loop."""

import logging
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

from avatar_engine.core.comparison import Comparison
from avatar_engine.core.errors import AvatarError
from avatar_engine.core.example import Example
from avatar_engine.core.policy import Policy
from avatar_engine.core.record import Outcome, RunRecord
from avatar_engine.core.trajectory import Trajectory
from avatar_engine.runs.folder import RunFolder
from avatar_engine.store.recorder import Recorder

log = logging.getLogger(__name__)


class Journal:
    """`policy` is always the best so far, and is on disk before anything else is.

    `watch` is called with the record after the baselines, and after each epoch.
    """

    def __init__(
        self,
        folder: RunFolder,
        recorder: Recorder,
        record: RunRecord,
        policy: Policy,
        watch: Callable[[RunRecord], None],
    ) -> None:
        self._folder, self._recorder, self._watch = folder, recorder, watch
        self.record, self.policy = record, policy
        self.epoch = 0

    def trajectories(
        self, policy: Policy, split: str, examples: Sequence[Example], done: Sequence[Trajectory]
    ) -> None:
        self._recorder.trajectories(policy, self.epoch, split, examples, done)

    def start(self, name: str, policies: Mapping[str, Policy], scores: Mapping[str, float]) -> None:
        for origin, policy in policies.items():
            self._recorder.policy(policy, 0, origin, origin == name, scores[origin])
        self.policy = policies[name]
        self._update(baselines=dict(scores), baseline=name, val=scores[name])
        self.end_epoch()

    def compared(self, candidate: Policy, comparison: Comparison) -> None:
        verdict = comparison.verdict
        whole = verdict.examples == self.record.task.examples["val"]
        score = verdict.after if whole else None
        self._recorder.policy(candidate, self.epoch, "proposal", verdict.accepted, score)
        self._recorder.comparison(comparison)
        if verdict.accepted:
            self.policy = candidate
            self._update(val=verdict.after)
        self._update(comparisons=(*self.record.comparisons, comparison))

    def end_epoch(self) -> None:
        self._update(epochs=self.epoch)
        self.save()
        self._watch(self.record)

    def finish(self, why: str, test: Outcome | None) -> None:
        self._close("finished", why, test)
        self.save()

    def abandon(self, status: str, why: str) -> None:
        """Save what there is after an interruption or a failure, without hiding its cause."""
        if self.record.status == "running":
            self._close(status, why, None)
        if self.record.baseline is None:
            self._recorder.policy(self.policy, 0, "bm25", accepted=True, val_score=None)
        try:
            self.save(wait=False)
        except (AvatarError, OSError) as error:
            log.warning("The last rows could not be saved: %s", error)

    def _close(self, status: str, why: str, test: Outcome | None) -> None:
        self._update(status=status, stopped_because=why, test=test, finished_at=datetime.now(UTC))

    def _update(self, **changes: Any) -> None:
        self.record = self.record.model_copy(update={**changes, "policy_id": self.policy.id})

    def save(self, wait: bool = True) -> None:
        self._folder.save(self.record, self.policy)
        self._recorder.commit(self.record, wait)
