"""Loading and making tasks."""

from pathlib import Path

from avatar_engine.core.errors import InputError
from avatar_engine.report.terminal import Watcher
from avatar_engine.task.config import read_config
from avatar_engine.task.folder import read_task
from avatar_engine.task.knowledge_files import read_knowledge
from avatar_engine.task.ready import locate, new_folder
from avatar_engine.task.synth import synthesize
from avatar_engine.task.task import Task


def load_task(source: str | Path) -> Task:
    """Read and check a task: a folder, a single file of examples, or a ready task's name."""
    return read_task(*locate(source))


def as_task(task: Task | str | Path) -> Task:
    if not isinstance(task, Task | str | Path):
        raise InputError(f"expected a Task, a path or a task's name, not a {type(task).__name__}.")
    return task if isinstance(task, Task) else load_task(task)


def synth(source: str, out: Path, queries: int, seed: int, synonyms: str | None) -> dict[str, int]:
    folder, _ = locate(source)
    if not folder.is_dir():
        raise InputError(f"{source} is a file. Name the folder that holds the nodes and edges.")
    config = read_config(folder)
    kb = read_knowledge(folder, config.columns)
    with new_folder(out), Watcher(True).bars():
        return synthesize(kb, out, config, queries=queries, seed=seed, synonyms=synonyms)
