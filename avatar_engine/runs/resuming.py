"""Going on with a stopped run."""

import logging
import time
from contextlib import closing
from os import PathLike
from pathlib import Path
from typing import Any

from avatar_engine.config import Settings
from avatar_engine.core.errors import InputError
from avatar_engine.core.record import RUN_FORMAT, RunRecord
from avatar_engine.data.feedback import with_feedback
from avatar_engine.data.folder import tools_file
from avatar_engine.data.task import Task
from avatar_engine.models.budget import Budget
from avatar_engine.optimizer.checkpoint import Checkpoint
from avatar_engine.optimizer.loop import over
from avatar_engine.optimizer.run_folder import RunFolder
from avatar_engine.report.terminal import Watcher
from avatar_engine.runs import students
from avatar_engine.runs.acting import models_for
from avatar_engine.runs.assembly import Assembly, decided, settled
from avatar_engine.runs.knowledge import NO_MODEL
from avatar_engine.runs.options import layered, usable
from avatar_engine.runs.start import Run, carry_out, new_record
from avatar_engine.runs.store import store_of
from avatar_engine.runs.tasks import source_of, task_of
from avatar_engine.train.rewards import Reward

log = logging.getLogger(__name__)

_FIXED = (
    "actor",
    "metric",
    "seed",
    "embedding_model",
    "pool",
    "passages",
    "val_sample",
    "constrained",
    "smart",
    "supervised",
    "supervisor",
    "student_model",
)


def resume(
    run: str | PathLike[str],
    *,
    task: Task | str | Path | None = None,
    store: str | Path | None = None,
    config: str | Path | None = None,
    clear_cache: bool = False,
    reward: Reward | str | None = None,
    progress: bool = True,
    **settings: Any,
) -> Run:
    """Go on with a stopped run, repeating no paid call. New limits are totals for the whole run.

    Give `task` if it was built in Python or has moved, and `reward` if that was a function.
    """
    started, folder, watcher = time.monotonic(), RunFolder(Path(run)), Watcher(progress)
    if folder.is_bundle:
        raise InputError(f"a bundle cannot be resumed. Use: avatar optimize TASK --from {run}")
    if usable(folder).job != "optimize":  # read before a lock file is put into what may be no run
        students.begin()
    with folder.exclusive(), watcher.bars():
        record, state = folder.record(), folder.checkpoint()
        chosen = students.with_reward(layered(config, settings, record.settings), reward)
        chosen = chosen.without_student() if record.job == "optimize" else chosen
        _check_settings(chosen, record, measured=state is not None)
        if clear_cache:
            folder.replies.unlink(missing_ok=True)
        tested = record.test is not None or not record.task.examples["test"]
        searched = over(state, chosen) if state else record.baseline
        if record.status == "finished" and tested and searched and not folder.unfinished.exists():
            log.warning("This run is over: %s.", record.stopped_because)
            return Run(folder.path, record, folder.policy())

        store = Path(store).expanduser() if store else store_of(folder, record)
        loaded = settled(task_of(record, task, chosen.metric), record.task.on_answers)
        loaded, chosen, kind = decided(loaded, chosen)
        if record.task.nodes and record.embedding_model is None:  # it began without vectors
            chosen = chosen.model_copy(update={"embedding_model": NO_MODEL})
        loaded, heard, _ = with_feedback(loaded, folder.feedback(), kind)
        _check_task(loaded, kind, record, folder)
        own = students.own_reward(chosen, record.job, reward)
        budget = Budget(chosen.limits, started)
        budget.keep_in(folder.ledger)
        with closing(
            models_for(chosen, budget, loaded.metric == "judge", record.base_url)
        ) as models:
            assembly = Assembly(
                loaded, chosen, kind, models, folder.policy() if record.parent else None
            )
            source = source_of(task) if task else record.task.source
            _warn_of_edits(assembly, source, folder, state)
            fresh = new_record(assembly, source, folder, store)
            record = _renewed(record, fresh, loaded)
            return carry_out(assembly, folder, record, watcher, True, own, heard)


def _check_settings(chosen: Settings, record: RunRecord, measured: bool) -> None:
    saved = layered(None, {}, record.settings)
    if changed := [name for name in _FIXED if getattr(chosen, name) != getattr(saved, name)]:
        name = {"supervised": "supervise", "student_model": "student"}.get(changed[0], changed[0])
        raise InputError(f"{name} cannot change within a run. Start a new one.")
    if chosen.actor_model != saved.actor_model and measured and record.actor != "program":
        raise InputError("the actor's model cannot change once it is measured. Start a new run.")


def _check_task(task: Task, kind: str, record: RunRecord, folder: RunFolder) -> None:
    same = task.fingerprint == record.task.fingerprint and kind == record.actor
    if not same or (task.kb and task.kb.key != folder.knowledge().key):
        raise InputError(
            f"the examples, metric, nodes or edges of {task.name} have changed since this run "
            "began. Undo that, or start a new run from this one's policy with "
            f"--from {folder.path}."
        )


def _warn_of_edits(
    assembly: Assembly, source: str | None, folder: RunFolder, state: Checkpoint | None
) -> None:
    """These are allowed: a run may have stopped because of a fault in tools.py."""
    if state is None:
        return
    tools = tools_file(source)
    if tools and folder.tools.is_file() and tools.read_bytes() != folder.tools.read_bytes():
        log.warning("tools.py has changed, so what the run compares is measured again with it.")
    if state.best[-1].instructions != assembly.first.instructions:
        log.warning("The task's instructions have changed. This run keeps those it began with.")


def _renewed(record: RunRecord, fresh: RunRecord, task: Task) -> RunRecord:
    """The run's history, with today's settings and places."""
    if fresh.embedding_model != record.embedding_model:
        raise InputError(
            f"this run's embedding model was {record.embedding_model}, and now it would be "
            f"{fresh.embedding_model}. Start a new run."
        )
    changes = {name: getattr(fresh, name) for name in ("settings", "folder", "store", "task")}
    changes |= {"format": RUN_FORMAT, "base_url": fresh.base_url or record.base_url}
    changes["test_uses"] = max(record.test_uses, int(record.test is not None))
    graded = any(e.grades or e.excluded_ids for e in task.examples)
    if record.format == 1 and (task.on_answers or graded):
        log.warning(
            "This run began under older rules of scoring. Its stored scores stay as they are, and "
            "it goes on as %s, scored anew from the replies that it has paid for.",
            fresh.id,
        )
        changes |= {"id": fresh.id, "continues": record.id, "started_at": fresh.started_at}
        changes |= {"comparisons": (), "versions": fresh.versions}
    return record.model_copy(update=changes)
