"""Putting other agents' logs into the store."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from pathlib import Path

from avatar_engine.core import patterns
from avatar_engine.core.data import digest
from avatar_engine.core.errors import InputError
from avatar_engine.core.policy import Policy
from avatar_engine.core.record import RunRecord, TaskInfo
from avatar_engine.core.trajectory import LIVE, Trajectory
from avatar_engine.data import log_files
from avatar_engine.data.conversations import Logged
from avatar_engine.models import keys
from avatar_engine.optimizer.run_folder import slug
from avatar_engine.store.connection import prepare
from avatar_engine.store.reader import DEFAULT_STORE, Store
from avatar_engine.store.recorder import Recorder

log = logging.getLogger(__name__)


def import_logs(
    *paths: str | Path,
    name: str | None = None,
    reward_range: Sequence[float] | None = None,
    store: str | Path | None = None,
) -> list[dict[str, object]]:
    """Store files, or folders, of conversations or ReAct logs: a run for each file.

    `name` is their task's. Nothing is stored unless every file can be read, and none twice:
    of a file that has grown, only the new part is.
    Returns each one's `file`, `run_id`, `task`, `trajectories`, `scored`, `successes` and `new`.
    """
    low, high = reward_range or (0, 1)
    if not (paths and low < high and math.isfinite(high - low)):
        raise InputError("give the files to import, and any --reward-range as LOW HIGH.")
    keys.note_environment()
    given = [Path(path).expanduser() for path in paths]
    read = log_files.read_logs(given, (low, high))
    if not read:
        raise InputError(f"there is no trajectory in {', '.join(map(str, given))}.")
    prepare(place := Path(store or DEFAULT_STORE).expanduser())
    task = name or given[0].resolve().stem
    return [_import(Store(place), task, file, logs) for file, logs in read.items()]


def _import(store: Store, task: str, file: Path, logs: Sequence[Logged]) -> dict[str, object]:
    marks = [*accumulate(map(log_files.content, logs), lambda *pair: digest(pair)[:12], initial="")]
    runs = store.query("SELECT run_id, task FROM runs WHERE job = 'import'")
    stored = {run["run_id"].rpartition("-")[2]: run for run in runs}
    known = stored.get(marks[-1])
    run = known or {"run_id": f"{slug(file.stem)}-{marks[-1]}", "task": task}
    if not known and (old := max(n for n, mark in enumerate(marks) if not n or mark in stored)):
        log.warning("%s: the first %d were stored before.", file, old)
        logs = logs[old:]
    scores = [each.done.score for each in logs if each.done.score is not None]
    if len(scores) < len(logs):
        log.warning("%s: %d of %d have no reward.", file, len(logs) - len(scores), len(logs))
    if not known:
        recorder = Recorder(store.path, run["run_id"])
        policies = {each.instructions: "" for each in logs}
        for instructions in policies:
            recorder.policy(policy := Policy(instructions=instructions), 0, "imported", True, None)
            policies[instructions] = policy.id
        for each in logs:
            recorder.trajectory(policies[each.instructions], 0, LIVE, each.example, _labelled(each))
        last, about = policies[logs[-1].instructions], TaskInfo.unknown(task)
        recorder.commit(RunRecord.watching("import", run["run_id"], about, last, store.path))
    counts = {"trajectories": len(logs), "scored": len(scores), "successes": scores.count(1)}
    return {"file": str(file), **run, **counts, "new": not known}


def _labelled(logged: Logged) -> Trajectory:
    """Without the right answer, only the patterns that a step shows by itself can be told."""
    example, done, _ = logged
    shown = done if example.answer else replace(done, score=None)
    return replace(patterns.labelled(example, shown, done.answer, True), score=done.score)
