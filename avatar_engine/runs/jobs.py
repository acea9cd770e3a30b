"""The jobs that make or go on with a run: optimize, evolve, distill, rl and resume."""

import logging
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from avatar_engine.config import Settings
from avatar_engine.core.errors import InputError
from avatar_engine.core.policy import ADAPTER
from avatar_engine.core.record import RUN_FORMAT, Job, RunRecord
from avatar_engine.data.folder import tools_file
from avatar_engine.data.task import Task
from avatar_engine.optimizer.run_folder import Checkpoint, RunFolder, check_free
from avatar_engine.optimizer.search import why_over
from avatar_engine.report.terminal import Watcher
from avatar_engine.retrieval.encoders import NO_MODEL
from avatar_engine.runs import students, teachers
from avatar_engine.runs.actors import COMMAND, ActorSource, Given
from avatar_engine.runs.saved import Run, SavedRun, choose_actor
from avatar_engine.runs.settings import layered, resolve
from avatar_engine.runs.start import RunOptions, Setup, start
from avatar_engine.runs.store import store_of
from avatar_engine.runs.tasks import TaskArgument, as_task, resolve_metric, source_of, task_of

log = logging.getLogger(__name__)

RunPath = str | PathLike[str]
Config = str | Path | None

_FIXED = [
    "actor",
    "metric",
    "seed",
    "embedding_model",
    "image_model",
    "pool",
    "passages",
    "val_sample",
]
_FIXED += ["constrained", "smart", "supervised", "supervisor", "student_model"]
"""The settings that cannot change within a run."""


def optimize(
    given: TaskArgument,
    actor: Given,
    from_run: RunPath | None,
    config: Config,
    overrides: Mapping[str, Any],
    options: RunOptions,
    job: Job = "optimize",
) -> Run:
    if overrides.get("student"):
        raise InputError("optimize trains no student. Use evolve.")
    origin = SavedRun(from_run) if from_run else None
    inherited = origin.settings_to_inherit(training=False) if origin else None
    settings = layered(config, _naming(actor, overrides), inherited).without_student()
    watcher = _watcher(options)
    with watcher.bars():
        task, settings = resolve(as_task(given, settings.metric), settings)
        source = choose_actor(actor, task, source_of(given), settings, origin)
        settings = _for(source, settings, overrides)
        url = origin.record.base_url if origin else None
        setup = Setup(job, task, settings, source, options, url)
        return start(setup, source_of(given), origin, watcher)


def train(
    job: Job,
    given: TaskArgument | None,
    actor: Given,
    from_run: RunPath | None,
    config: Config,
    overrides: Mapping[str, Any],
    options: RunOptions,
) -> Run:
    """Evolve a student, or take it through one stage. A stage needs the run that it starts from."""
    origin = SavedRun(from_run) if from_run else None
    inherited = origin.settings_to_inherit(training=True) if origin else None
    settings = layered(config, _naming(actor, overrides), inherited)
    if origin:
        _check_student(job, origin, settings)
        if job != "evolve" and not options.store and origin.record.store:
            options = replace(options, store=store_of(origin.folder, origin.record))
    watcher = _watcher(options)
    with watcher.bars():
        if origin:
            task = task_of(origin.record, given, settings.metric)
            if not (origin.teaches_routes and settings.teacher_model):
                task = resolve_metric(task, origin.record.task.on_answers)
        else:
            task = as_task(given or "", settings.metric)
        students.begin()
        task = resolve_metric(task, True)
        place = source_of(given or (origin and origin.record.task.source) or "")
        source = students.choose_agent(actor, task, place, settings, origin)
        settings = students.with_reward(_for(source, settings, overrides), options.reward)
        settings = students.with_protocol(students.for_student(task, settings, job, source))
        task, settings = resolve(task, settings)
        setup = Setup(
            job, task, settings, source, options, origin.record.base_url if origin else None
        )
        setup.before_search = partial(teachers.optimize, setup)
        return start(setup, place, origin, watcher)


def resume(
    run: RunPath,
    given: TaskArgument | None,
    actor: Given,
    clear_cache: bool,
    config: Config,
    overrides: Mapping[str, Any],
    options: RunOptions,
) -> Run:
    folder, watcher = RunFolder(Path(run)), Watcher(options.progress)
    if folder.is_bundle:
        raise InputError(f"a bundle cannot be resumed. Use: avatar optimize TASK --from {run}")
    if SavedRun(run).record.job != "optimize":  # read before a lock is put into what may be no run
        students.begin()
    with folder.exclusive(), watcher.bars():
        saved, state = SavedRun(run, actor), folder.checkpoint()
        record = saved.record
        settings = layered(config, _naming(actor, overrides), record.settings)
        if record.actor_source:  # the record names it, and the settings do not
            settings = settings.model_copy(update={"actor": None})
        settings = students.with_reward(settings, options.reward)
        settings = settings.without_student() if record.job == "optimize" else settings
        _check_settings(settings, record)
        if clear_cache:
            folder.replies.unlink(missing_ok=True)
        if _is_over(folder, record, state, settings):
            log.warning("This run is over: %s.", record.stopped_because)
            return saved.as_run()

        store = Path(options.store).expanduser() if options.store else store_of(folder, record)
        task = resolve_metric(task_of(record, given, settings.metric), record.task.on_answers)
        task, settings = resolve(task, settings)
        if record.task.nodes and record.embedding_model is None:  # it began without vectors
            settings = settings.model_copy(update={"embedding_model": NO_MODEL})
        if options.comparators is None:
            options = replace(options, comparators=saved.comparators or record.comparators)
        setup = Setup(
            record.job, task, settings, saved.source(latest=True), options, record.base_url
        )
        if record.job == "evolve":
            setup.before_search = partial(teachers.optimize, setup)
        with closing(setup.models):
            setup.add_feedback(folder.feedback())
            _check_setup(setup, saved, state)
            if record.parent:
                setup.start_from(saved.policy_to_inherit())
            source = source_of(given) if given else record.task.source
            _warn_of_edits(setup, source, folder, state)
            record = _renewed(record, setup.record(source, folder, store), setup.task)
            return setup.carry_out(folder, record, watcher, resumed=True)


def _watcher(options: RunOptions) -> Watcher:
    if options.out is not None:
        check_free(Path(options.out).expanduser())
    return Watcher(options.progress)


def _for(source: ActorSource, settings: Settings, overrides: Mapping[str, Any]) -> Settings:
    """With this actor named, and no other."""
    if source.reference == COMMAND:
        return settings.model_copy(update={"actor": None})
    if overrides.get("agent_command"):
        raise InputError("give either --agent-command or another agent; not both.")
    own = {"actor": source.name, "agent_command": None, "agent_folder": None}
    return settings.model_copy(update=own)


def _naming(actor: Given, overrides: Mapping[str, Any]) -> Mapping[str, Any]:
    return {**overrides, "actor": actor} if isinstance(actor, str) else overrides


def _check_student(job: Job, origin: SavedRun, settings: Settings) -> None:
    path, adapter = origin.folder.path, origin.policy[ADAPTER]
    if job == "rl" and settings.student_model is None:
        raise InputError(
            f"{path} has no student to train. Name a run that `avatar distill` or "
            "`avatar evolve` wrote, or give --student."
        )
    if adapter and (settings.student_model or "").partition(":")[2] != adapter.base:
        raise InputError(
            f"{path} has an adapter for {adapter.base}. For another student, start from the run or "
            "the task that this one came from."
        )


def _is_over(
    folder: RunFolder, record: RunRecord, state: Checkpoint | None, settings: Settings
) -> bool:
    tested = record.test is not None or not record.task.examples["test"]
    searched = why_over(state, settings) if state else record.baseline
    finished = record.status == "finished" and not folder.unfinished.exists()
    return bool(finished and tested and searched)


def _check_settings(settings: Settings, record: RunRecord) -> None:
    saved = layered(None, {}, record.settings)
    if changed := [name for name in _FIXED if getattr(settings, name) != getattr(saved, name)]:
        name = {"supervised": "supervise", "student_model": "student"}.get(changed[0], changed[0])
        raise InputError(f"{name} cannot change within a run. Start a new one.")


def _check_setup(setup: Setup, saved: SavedRun, state: Checkpoint | None) -> None:
    task, record = setup.task, saved.record
    new_model = setup.settings.actor_model != layered(None, {}, record.settings).actor_model
    if new_model and state and not setup.actor.is_deterministic(setup.initial):
        raise InputError("the actor's model cannot change once it is measured. Start a new run.")
    same_kb = not task.kb or task.kb.key == saved.folder.knowledge().key
    if not (same_kb and task.fingerprint == record.task.fingerprint):
        raise InputError(
            f"the examples, metric, nodes or edges of {task.name} have changed since this run "
            "began. Undo that, or start a new run from this one's policy with "
            f"--from {saved.folder.path}."
        )
    if setup.actor.name != record.actor:
        raise InputError(f"this run's actor is {record.actor}, and cannot change. Start a new run.")


def _warn_of_edits(
    setup: Setup, source: str | None, folder: RunFolder, state: Checkpoint | None
) -> None:
    """These are allowed: a run may have stopped because of a fault in tools.py."""
    if state is None:
        return
    tools = tools_file(source)
    if tools and folder.tools.is_file() and tools.read_bytes() != folder.tools.read_bytes():
        log.warning("tools.py has changed, so what the run compares is measured again with it.")
    if state.best[-1].instructions != setup.first.instructions and not setup.inherits:
        log.warning("The task's instructions have changed. This run keeps those it began with.")


def _renewed(record: RunRecord, fresh: RunRecord, task: Task) -> RunRecord:
    """The run's history, with today's settings and places."""
    if fresh.embedding_model != record.embedding_model:
        raise InputError(
            f"this run's embedding model was {record.embedding_model}, and now it would be "
            f"{fresh.embedding_model}. Start a new run."
        )
    changes = {
        name: getattr(fresh, name) for name in ("settings", "folder", "store", "comparators")
    }
    changes["task"] = fresh.task.model_copy(update={"instructions": record.task.instructions})
    changes |= {"actor_source": fresh.actor_source, "actor_version": fresh.actor_version}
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
