"""Putting other agents' logs into the store, and diagnosing stored trajectories."""

import logging
import math
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from itertools import accumulate
from os import PathLike
from pathlib import Path
from typing import Any

from avatar_engine.agents.comparators import diagnosis
from avatar_engine.core import patterns
from avatar_engine.core.data import digest
from avatar_engine.core.errors import InputError
from avatar_engine.core.policy import Policy
from avatar_engine.core.queries import same_query
from avatar_engine.core.record import RunRecord, TaskInfo
from avatar_engine.core.trajectory import LIVE, Trajectory, success_bar
from avatar_engine.data.conversations import Logged
from avatar_engine.data.logs import identity, read_logs
from avatar_engine.models import keys
from avatar_engine.models.budget import Budget
from avatar_engine.models.endpoint import MANUAL
from avatar_engine.optimizer.advisor import Advisor
from avatar_engine.optimizer.run_folder import slug
from avatar_engine.runs.settings import for_use, models_for
from avatar_engine.runs.store import open_store
from avatar_engine.store import trajectories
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
    read = read_logs(given, (low, high))
    if not read:
        raise InputError(f"there is no trajectory in {', '.join(map(str, given))}.")
    prepare(place := Path(store or DEFAULT_STORE).expanduser())
    task = name or given[0].resolve().stem
    return [_import(Store(place), task, file, logs) for file, logs in read.items()]


def _import(store: Store, task: str, file: Path, logs: Sequence[Logged]) -> dict[str, object]:
    marks = [*accumulate(map(identity, logs), lambda *pair: digest(pair)[:12], initial="")]
    runs = store.query("SELECT run_id, task FROM runs WHERE job = 'import'")
    stored = {run["run_id"].rpartition("-")[2]: run for run in runs}
    known = stored.get(marks[-1])
    run = known or {"run_id": f"{slug(file.stem)}-{marks[-1]}", "task": task}
    if not known and (old := max(n for n, mark in enumerate(marks) if not n or mark in stored)):
        log.warning("%s: the first %d were stored before.", file, old)
        logs = logs[old:]
    scores = [each.trajectory.score for each in logs if each.trajectory.score is not None]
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
    bar = success_bar(scores)
    successes = sum(each.trajectory.succeeded(bar) for each in logs)
    counts = {"trajectories": len(logs), "scored": len(scores), "successes": successes}
    return {"file": str(file), **run, **counts, "new": not known}


def _labelled(logged: Logged) -> Trajectory:
    """Without the right answer, only the patterns that a step shows by itself can be told."""
    example, trajectory, _ = logged
    shown = trajectory if example.answer else replace(trajectory, score=None)
    labelled = patterns.labelled(example, shown, trajectory.answer, has_tools=True)
    return replace(labelled, score=trajectory.score)


_MOST = 3000
_MAX_CHARS = 4000
_LEAST_TASKS = 6
_ROWS = """
SELECT trajectory_id, if(job = 'import', example_id, NULL) AS task
FROM (FROM trajectories WHERE {where}
) JOIN runs USING (run_id)
WHERE list_contains($1, run_id) AND split <> 'test' AND score IS NOT NULL AND operation IS NULL
ORDER BY hash(if(job = 'import', example_id, query)), trajectory_id LIMIT $2
"""


def diagnose(
    *runs: str | PathLike[str],
    where: str | None = None,
    store: str | Path | None = None,
    config: str | Path | None = None,
    **settings: Any,
) -> diagnosis.Diagnosis:
    """What separates success from failure in stored runs: each a folder, an id or a task's name.

    By default they are the newest run's task's. `where` is a SQL condition on `trajectories`.
    `settings` are `seed`, and `comparator_model` with its address and limits. Test queries are
    never read.
    """
    chosen, opened = for_use(config, settings), open_store(store)
    ids = _run_ids(opened, runs)
    found = opened.query(_ROWS.replace("{where}", where or "true"), [ids, _MOST])
    logged = {row["trajectory_id"]: row["task"] for row in found}
    distinct = {}  # a log can repeat a run word for word, which is no further evidence
    for stored in trajectories.read(opened.path, sorted(logged), _MAX_CHARS):
        example, trajectory = stored.case
        task = logged[stored.id] or example.group or same_query(trajectory.query)
        calls = [(s.tool, s.arguments, s.raw, s.observation, s.error) for s in trajectory.steps]
        words = trajectory.query, trajectory.dialogue, trajectory.reply
        key = repr((task, words, calls, trajectory.ids, trajectory.score))
        distinct[key] = diagnosis.Row(stored.id, task, stored.case)
    rows = list(distinct.values())
    _check(rows, ", ".join(ids) + (f" where {where}" if where else ""))
    with closing(models_for(chosen, Budget(chosen.limits))) as models:
        if "comparator" in models and models.endpoints["comparator"].model == MANUAL:
            raise InputError("diagnose takes a model as its comparator, or none; not manual.")
        model = models.get("comparator")
        result = diagnosis.diagnose(rows, Advisor(model) if model else None, chosen.seed)
    return result.model_copy(update={"runs": tuple(ids)})


def _run_ids(store: Store, runs: Sequence[str | PathLike[str]]) -> list[str]:
    stored = store.query("SELECT run_id, task FROM runs ORDER BY started_at")
    ids: list[str] = []
    for run in runs or [row["task"] for row in stored[-1:]]:
        ids += [row["run_id"] for row in stored if row["task"] == run] or [store.run_id(run)]
    if not ids:
        raise InputError(f"{store.path} holds no runs. Fill it with `avatar import`.")
    return list(dict.fromkeys(ids))


def _check(rows: Sequence[diagnosis.Row], source: str) -> None:
    if (tasks := len({row.task for row in rows})) < _LEAST_TASKS:
        raise InputError(
            f"a diagnosis needs scored trajectories of at least {_LEAST_TASKS} tasks, and there "
            f"are {tasks} in {source}. Test queries and those with no reward do not count."
        )
    if len(scores := {row.case[1].score for row in rows}) == 1:
        raise InputError(f"every score is {scores.pop():g}, so there is nothing to contrast.")
