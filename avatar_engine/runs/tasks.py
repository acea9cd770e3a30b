"""Loading and making tasks."""

from dataclasses import replace
from pathlib import Path

from avatar_engine.core.errors import InputError
from avatar_engine.core.record import RunRecord
from avatar_engine.data.config import read_config
from avatar_engine.data.folder import locate, new_folder, read_task, recorded
from avatar_engine.data.knowledge_files import read_knowledge
from avatar_engine.data.stark.task import PREFIX, Source, read_stark
from avatar_engine.data.supports import with_supports
from avatar_engine.data.synth.task import synthesize
from avatar_engine.data.task import Task
from avatar_engine.report.terminal import Watcher

TaskArgument = Task | str | Path


def resolve_metric(task: Task, answering: bool) -> Task:
    """A task with both answers and ids is judged on its answers if a model is `answering`."""
    if task.on_answers is None:
        task = replace(task, on_answers=answering)
    if task.kb and not task.on_answers and any(e.answer and not e.answer_ids for e in task.train):
        unanswerable = [e for e in task.train if not (e.answer or e.answer_ids)]
        return replace(task, train=[*with_supports(task.kb, task.train), *unanswerable])
    return task


def load_task(source: str | Path) -> Task:
    task = as_task(source)
    object.__setattr__(task, "source", source_of(source))
    return task


def as_task(task: Task | str | Path, metric: str | None = None) -> Task:
    """`metric` replaces the task's own."""
    if isinstance(task, Task):
        return replace(task, metric=metric) if metric else task
    if not isinstance(task, str | Path):
        raise InputError(f"expected a Task, a path or a task's name, not a {type(task).__name__}.")
    if str(task).startswith(PREFIX):
        return read_stark(Source.of(str(task)), metric)
    return read_task(*locate(task), metric)


def source_of(task: Task | str | Path) -> str | None:
    """What finds the task again from any folder: its whole path, or a ready task's name."""
    if isinstance(task, Task):
        return task.source
    if str(task).startswith(PREFIX):
        return str(Source.of(str(task)))
    return str(path.resolve() if (path := Path(task).expanduser()).exists() else task)


def synth(source: str, out: Path, queries: int, seed: int, synonyms: str | None) -> dict[str, int]:
    folder, _ = locate(source)
    if not folder.is_dir():
        raise InputError(f"{source} is a file. Name the folder that holds the nodes and edges.")
    config = read_config(folder)
    kb = read_knowledge(folder, config)
    with new_folder(out), Watcher(True).bars():
        return synthesize(kb, out, config, queries=queries, seed=seed, synonyms=synonyms)


def task_of(record: RunRecord, given: Task | str | Path | None, metric: str | None) -> Task:
    """A run's task: the one given, or else the one where it was."""
    if given is None and record.task.source is None:
        raise InputError(
            "this run's task was built in Python, or this is a bundle. Give the task again, with "
            "--task or task=task."
        )
    try:
        task = as_task(given or recorded(record.task.source or ""), metric)
    except InputError as error:
        raise InputError(f"{error} If the task has moved, name it with --task.") from None
    source = source_of(given) if given else record.task.source
    has_code = record.task.own_tools or record.task.metric in ("metric", "environment")
    if has_code and source and Path(source).is_file():
        raise InputError(
            f"this run uses tools.py, which is run only if its folder is named. Put examples = "
            f'"{Path(source).name}" in the task.toml there, and add --task {Path(source).parent}.'
        )
    return task
