"""The run or bundle that a new run starts from."""

import logging
import shutil
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from avatar_engine.core.errors import InputError
from avatar_engine.core.policy import ADAPTER, Policy
from avatar_engine.core.record import ActorKind, Job, RunRecord, TaskInfo
from avatar_engine.core.trajectory import Case
from avatar_engine.data.task import Task
from avatar_engine.optimizer.run_folder import RunFolder
from avatar_engine.optimizer.task_rows import with_current_rows
from avatar_engine.runs.options import learned, reused, reused_whole, usable
from avatar_engine.runs.store import open_store
from avatar_engine.store import served

log = logging.getLogger(__name__)


class Origin(NamedTuple):
    folder: RunFolder
    record: RunRecord
    policy: Policy
    wants_feedback: bool

    @classmethod
    def of(cls, run: str | PathLike[str], wants_feedback: bool) -> "Origin":
        folder = RunFolder(Path(run))
        return cls(folder, usable(folder), folder.policy(), wants_feedback)

    def settings(self, training: bool) -> dict[str, Any]:
        """Without those that were fitted to its kind of actor, or to its time."""
        saved = reused_whole(self.record) if training else reused(self.record)
        own = {"epochs", "patience", "sample"}
        own |= {"val_sample"} if self.record.settings.get("max_time") else set()
        return {key: saved[key] for key in saved.keys() - own} | learned(self.policy)

    def first(self, task: Task, kind: ActorKind, job: Job) -> Policy | None:
        """The policy that carries over. A student learns from a program, and needs no demos."""
        was_agent = self.record.actor == "agent"
        if job != "optimize":
            return self.policy.but(demos=None, shots=None) if was_agent else None
        if was_agent != (kind == "agent"):
            raise InputError(
                f"{self.folder.path} holds the policy of a{'n' * was_agent} {self.record.actor}, "
                f"which this {kind} cannot start from. Remove --actor, or --from."
            )
        return with_current_rows(self.policy, task)

    def test_uses(self, task: TaskInfo) -> int:
        """How often its line of runs has used this task's test split."""
        own = self.record.task
        same = own.test_split == task.test_split or own.fingerprint == task.fingerprint
        return max(self.record.test_uses, int(self.record.test is not None)) if same else 0

    def feedback(self, store: Path, task: Task) -> list[Case]:
        """What the earlier run had heard, and then what the store holds."""
        earlier = self.record.task.name
        if task.name != earlier and len(self.folder.unseen(task.train)) == len(task.train):
            said = "%s was optimized on another task (%s), so its feedback is not used."
            log.warning(said, self.folder.path, earlier)
            return []
        stored = served.with_feedback(open_store(store), self.record) if store.is_file() else []
        if self.wants_feedback and not stored:
            log.warning("%s has no feedback on this run. Did it serve with another --store?", store)
        return list({case[0].id: case for case in (*self.folder.feedback(), *stored)}.values())

    def hand_down(self, new: RunFolder, job: Job) -> None:
        if adapter := self.policy[ADAPTER]:
            shutil.copytree(self.folder.adapters / adapter.id, new.adapters / adapter.id)
        teaches = self.record.actor == "program" and job != "optimize"
        if guide := self.policy if teaches else self.folder.guide():
            new.save_guide(guide)
