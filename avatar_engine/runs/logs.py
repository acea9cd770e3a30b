"""Putting other agents' logs into the store, and diagnosing stored trajectories."""

import logging
import math
from collections.abc import Collection, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import accumulate
from os import PathLike
from pathlib import Path
from typing import Any

from avatar_engine.agents.comparators import diagnosis
from avatar_engine.core import patterns
from avatar_engine.core.answers import canonical_metric_name, is_answer_metric
from avatar_engine.core.data import digest
from avatar_engine.core.errors import InputError, suggest
from avatar_engine.core.policy import Policy
from avatar_engine.core.record import RunRecord, TaskInfo
from avatar_engine.core.trajectory import LIVE, Trajectory, success_bar
from avatar_engine.data.log_export import OPENAI, TRL, fine_tuning_rows
from avatar_engine.data.log_task import LogTask, task_from
from avatar_engine.data.logged import Logged
from avatar_engine.data.logs import identity, read_logs
from avatar_engine.models import keys
from avatar_engine.models.budget import Budget
from avatar_engine.models.endpoint import MANUAL
from avatar_engine.optimizer.advisor import Advisor
from avatar_engine.optimizer.run_folder import check_unused, slug
from avatar_engine.report.imports import ExportFile, Imported, TaskFolder
from avatar_engine.runs.settings import for_use, models_for
from avatar_engine.runs.store import open_store
from avatar_engine.store import trajectories
from avatar_engine.store.connection import prepare
from avatar_engine.store.reader import DEFAULT_STORE, Store
from avatar_engine.store.recorder import Recorder

log = logging.getLogger(__name__)

Place = str | Path | None


def import_logs(
    *paths: str | Path,
    name: str | None = None,
    reward_range: Sequence[float] | None = None,
    score: str | None = None,
    task: Place = None,
    metric: str | None = None,
    export: Place = None,
    export_all: bool = False,
    export_format: str | None = None,
    store: Place = None,
) -> list[dict[str, object]]:
    """Store files, or folders, of traces, conversations or ReAct logs: a run for each file.

    `name` is what `diagnose` and `optimize(logs=...)` know them by. `score` names the one of a
    trace's scores that is its reward. Bad rows are named and left out, and nothing is stored twice.

    `task` is a new folder to write them to as a task, with `metric` if that is given. `export` is
    a new .jsonl file for their successes, or with `export_all` for all, as rows for fine-tuning.
    Their `export_format` is "openai", the default, or "trl".

    Returns each one's `file`, `run_id`, `task`, `trajectories`, `scored`, `successes` and `new`.
    """
    return imported(**locals()).runs


def imported(
    paths: Sequence[str | Path],
    name: str | None,
    reward_range: Sequence[float] | None,
    score: str | None,
    task: Place,
    metric: str | None,
    export: Place,
    export_all: bool,
    export_format: str | None,
    store: Place,
) -> Imported:
    """Everything is read and checked before anything is written."""
    low, high = reward_range or (0, 1)
    if not (paths and low < high and math.isfinite(high - low)):
        raise InputError("give the files to import, and any --reward-range as LOW HIGH.")
    folder, metric = _task_options(task, metric)
    file = _export_file(export, export_all, export_format)
    keys.note_environment()
    given = [Path(path).expanduser() for path in paths]
    if not (read := read_logs(given, (low, high), score)):
        raise InputError(f"there is no trajectory in {', '.join(map(str, given))}.")
    logs = [each for own in read.values() for each in own]
    made = task_from(logs, metric) if folder else None
    train, val, test = made.splits.values() if made else ((), (), ())
    form = export_format or OPENAI
    rows = fine_tuning_rows(logs, not export_all, form, train, [*val, *test]) if file else None

    prepare(place := Path(store or DEFAULT_STORE).expanduser())
    name = name or given[0].resolve().stem
    runs = [_import(Store(place), name, path, own) for path, own in read.items()]
    written = _write_task(made, folder) if made and folder else None
    if not (rows and file):
        return Imported(runs=runs, task=written)
    rows.write(file)
    exported = ExportFile(file=str(file), rows=len(rows.lines), left_out=rows.left_out)
    return Imported(runs=runs, task=written, export=exported)


def _task_options(task: Place, metric: str | None) -> tuple[Path | None, str | None]:
    if task is None:
        if metric is not None:
            raise InputError("--metric is that of a task to write. Add --task FOLDER.")
        return None, None
    check_unused(folder := Path(task).expanduser(), "--task")
    if metric is None:
        return folder, metric
    if not is_answer_metric(metric := canonical_metric_name(metric)):
        raise InputError(f"{metric} scores rankings, which logs lack. Give a metric for answers.")
    return folder, metric


def _export_file(export: Place, export_all: bool, form: str | None) -> Path | None:
    if export is None:
        if export_all or form:
            raise InputError("--export-all and --export-format need --export FILE.")
        return None
    if form not in (None, OPENAI, TRL):
        raise InputError(f"--export-format is {OPENAI} or {TRL}, not {form!r}.")
    if (file := Path(export).expanduser()).suffix.lower() != ".jsonl":
        raise InputError(f"{file}: give --export a name that ends in .jsonl.")
    if file.exists():
        raise InputError(f"{file} already exists, and is never overwritten. Choose a new --export.")
    if not file.parent.is_dir():
        raise InputError(
            f"there is no folder {file.parent}. Create it, or choose another --export."
        )
    return file


def _write_task(made: LogTask, folder: Path) -> TaskFolder:
    made.write(folder)
    return TaskFolder(
        folder=str(folder),
        metric=made.metric,
        examples={split: len(examples) for split, examples in made.splits.items()},
        unsolved=len(made.unsolved),
        prompts=made.prompts,
        tools=tuple(made.called),
        has_schemas=bool(made.tools),
    )


def _import(store: Store, task: str, file: Path, logs: Sequence[Logged]) -> dict[str, object]:
    """A conversation is known by the hash of its file up to there, and a trace by its id."""
    talks = [each for each in logs if not each.is_trace]
    marks = [*accumulate(map(identity, talks), lambda *pair: digest(pair)[:12], initial="")]
    runs = store.query("SELECT run_id, task FROM runs WHERE job = 'import'")
    stored = {run["run_id"].rpartition("-")[2]: run for run in runs}
    old = max(n for n, mark in enumerate(marks) if not n or mark in stored)
    traces = [each for each in logs if each.is_trace]
    known = trajectories.traces(store.path, [each.example.id for each in traces])
    new_traces = [*filter(None, (_if_changed(x, known.get(x.example.id)) for x in traces))]
    if not (new := [*talks[old:], *new_traces]):
        last = known[traces[-1].example.id] if traces else None
        run = {"run_id": last.run_id, "task": last.task} if last else stored[marks[-1]]
        return _summary(file, run, logs, is_new=False)
    if len(new) < len(logs):
        log.warning("%s: %d were stored before.", file, len(logs) - len(new))
    versions = (f"{each.example.id} {known.get(each.example.id)}" for each in new_traces)
    mark = marks[-1] if talks[old:] else digest(versions)[:12]
    recorder = Recorder(store.path, run_id := f"{slug(file.stem)}-{mark}")
    policies = {each.instructions: "" for each in new}
    for instructions in policies:
        recorder.policy(policy := Policy(instructions=instructions), 0, "imported", True, None)
        policies[instructions] = policy.id
    for each in new:
        recorder.trajectory(policies[each.instructions], 0, LIVE, each.example, _labelled(each))
        if each.is_trace and each.example.id in known:
            recorder.replaces(known[each.example.id].id)
    about = TaskInfo.unknown(task)
    recorder.commit(
        RunRecord.watching("import", run_id, about, policies[new[-1].instructions], store.path)
    )
    return _summary(file, {"run_id": run_id, "task": task}, new, is_new=True)


def _if_changed(trace: Logged, stored: trajectories.StoredTrace | None) -> Logged | None:
    """It replaces the stored one if it has more calls or a new score. Neither is ever lost."""
    if stored is None:
        return trace
    trajectory = replace(
        trace.trajectory,
        score=stored.score if trace.trajectory.score is None else trace.trajectory.score,
        feedback=trace.trajectory.feedback or stored.feedback,
    )
    size = (trajectory.tool_calls, trajectory.usage.calls)
    is_judged_anew = (trajectory.score, trajectory.feedback) != (stored.score, stored.feedback)
    is_changed = size > stored.size or (size == stored.size and is_judged_anew)
    return trace._replace(trajectory=trajectory) if is_changed else None


def _summary(
    file: Path, run: dict[str, str], logs: Sequence[Logged], is_new: bool
) -> dict[str, object]:
    scores = [each.trajectory.score for each in logs if each.trajectory.score is not None]
    if len(scores) < len(logs):
        log.warning("%s: %d of %d have no reward.", file, len(logs) - len(scores), len(logs))
    bar = success_bar(scores)
    successes = sum(each.trajectory.succeeded(bar) for each in logs)
    counts = {"trajectories": len(logs), "scored": len(scores), "successes": successes}
    return {"file": str(file), **run, **counts, "new": is_new}


def _labelled(logged: Logged) -> Trajectory:
    """Without the right answer, only the patterns that a step shows by itself can be told."""
    example, trajectory = logged.example, logged.trajectory
    shown = trajectory if example.answer else replace(trajectory, score=None)
    labelled = patterns.labelled(example, shown, trajectory.answer, has_tools=True)
    return replace(labelled, score=trajectory.score)


def diagnose(
    *runs: str | PathLike[str],
    where: str | None = None,
    store: Place = None,
    config: Place = None,
    **settings: Any,
) -> diagnosis.Diagnosis:
    """What separates success from failure in stored runs: each a folder, an id or a task's name.

    By default they are the newest run's task's. `where` is a SQL condition on `trajectories`.
    `settings` are `seed`, and `comparator_model` with its address and limits. Test queries are
    never read. Its rules are untested suggestions: no agent is run with them.
    """
    chosen, opened = for_use(config, settings), open_store(store)
    ids = run_ids(opened, runs)
    rows = diagnosis.stored_rows(opened, ids, where)
    source = ", ".join(ids) + (f" where {where}" if where else "")
    if problem := diagnosis.why_impossible(rows, source):
        raise InputError(problem)
    with closing(models_for(chosen, Budget(chosen.limits))) as models:
        if "comparator" in models and models.endpoints["comparator"].model == MANUAL:
            raise InputError("diagnose takes a model as its comparator, or none; not manual.")
        model = models.get("comparator")
        result = diagnosis.diagnose(rows, Advisor(model) if model else None, chosen.seed)
    return result.model_copy(update={"runs": tuple(ids)})


def run_ids(
    store: Store, runs: Sequence[str | PathLike[str]], jobs: Collection[str] | None = None
) -> list[str]:
    """Each is a folder, an id, or the name of a task, which stands for its runs of these `jobs`."""
    stored = store.query("SELECT run_id, task, job FROM runs ORDER BY started_at")
    named = [row for row in stored if jobs is None or row["job"] in jobs]
    ids: list[str] = []
    for run in runs or [row["task"] for row in named[-1:]]:
        try:
            ids += [row["run_id"] for row in named if row["task"] == run] or [store.run_id(run)]
        except InputError as error:
            raise InputError(
                f"{error}{suggest(str(run), {row['task'] for row in named})}"
            ) from None
    if not ids:
        raise InputError(f"{store.path} holds no runs. Fill it with `avatar import`.")
    return list(dict.fromkeys(ids))
