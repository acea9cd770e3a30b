"""Reading a task from a folder, or from a single file of examples."""

import logging
import traceback
import types
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from avatar_engine.core.errors import InputError
from avatar_engine.core.example import Example
from avatar_engine.knowledge.nodes import Nodes
from avatar_engine.task.config import TaskConfig, read_config
from avatar_engine.task.knowledge_files import find_table, read_knowledge
from avatar_engine.task.table import Row, as_text, column_key, read_table
from avatar_engine.task.task import Located, Task, check, divide, query_key

log = logging.getLogger(__name__)

_QUERY_COLUMNS = {"id": ["id", "query_id"], "query": ["query", "question"]}
_EXAMPLE_COLUMNS = {
    **_QUERY_COLUMNS,
    "answer_ids": ["answer_ids", "answer_id"],
    "supporting_ids": ["supporting_ids"],
    "answer": ["answer"],
}
_FILE_NAMES = {"train": ["train"], "val": ["val", "validation", "valid", "dev"], "test": ["test"]}


def read_task(path: Path, name: str) -> Task:
    """A single file is split three ways, and uses the knowledge base that lies beside it."""
    folder = path if path.is_dir() else path.parent
    config = read_config(folder)
    if path.is_dir():
        files = {split: find_table(folder, *names) for split, names in _FILE_NAMES.items()}
    else:
        files = {"train": path}
    if files["train"] is None and (folder / "run.json").exists():
        raise InputError(f"{folder} is a run, not a task. Name the task first, then any runs.")
    if files["train"] is None:
        raise InputError(
            f"{folder} has no train file, such as train.jsonl or train.csv. Add one, name a file "
            "of examples instead of the folder, or make queries with `avatar synth`."
        )
    kb = read_knowledge(folder, config.columns)
    located = {split: _examples(file, config, kb.nodes) for split, file in files.items() if file}
    check({split: rows for split, (rows, _) in located.items()}, kb.nodes)
    splits = {
        split: [example for _, example in rows] if has_ids else _merged(rows)
        for split, (rows, has_ids) in located.items()
    }
    if not path.is_dir():
        splits["test"], splits["train"] = divide(splits["train"], 0.2)
    metric = None
    if (folder / "tools.py").is_file():
        metric = getattr(run_module(folder / "tools.py"), "metric", None)
    return Task(
        kb=kb,
        train=splits["train"],
        val=splits.get("val", ()),
        test=splits.get("test", ()),
        metric=metric or config.metric,
        name=name,
        description=config.description,
        synthetic=config.synthetic,
        embedding_model=config.embedding_model,
    )


def read_queries(path: Path, inputs: Sequence[str]) -> list[Example]:
    """Queries to answer. One with no id gets its row's number. A task.toml nearby names columns."""
    own = read_config(path.parent).columns.over(_QUERY_COLUMNS)
    rows = read_table(
        path, {k: [*own[k], *names] for k, names in _QUERY_COLUMNS.items()}, ["query"]
    )
    return [
        Example(row.text("id") or str(number), row.need("query"), inputs=given)
        for number, (row, given) in enumerate(
            zip(rows, _inputs(path, rows, inputs), strict=True), 1
        )
    ]


def run_module(path: Path) -> Any:
    """Run a task's own Python file, which is trusted like any script that the user runs."""
    module = types.ModuleType(path.stem)
    module.__file__ = str(path)
    try:
        exec(compile(path.read_bytes(), str(path), "exec"), module.__dict__)
    except Exception as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)]
        line = frames[-1].lineno if frames else getattr(error, "lineno", 1)
        raise InputError(f"{path}, line {line}: {type(error).__name__}: {error}") from error
    return module


def _examples(path: Path, config: TaskConfig, nodes: Nodes) -> tuple[list[Located], bool]:
    """The examples, and whether the file gives them ids."""
    required = ["query", *config.columns.chosen(_EXAMPLE_COLUMNS)]
    rows = read_table(path, config.columns.over(_EXAMPLE_COLUMNS), required)
    if not rows:
        raise InputError(f"{path} has no rows. Add queries or remove the file.")
    target = next(
        (c for c in ("answer_ids", "supporting_ids") if any(c in row.values for row in rows)), None
    )
    if target is None:
        raise InputError(
            f"{path}: there is no 'answer_ids' column. Give each query the ids of the nodes that "
            "answer it, or name that column under [columns] in task.toml."
        )
    inputs = _inputs(path, rows, config.inputs)
    located = [
        (
            row.where,
            Example(
                id=row.text("id") or f"{path.stem}-{number}",
                query=row.need("query"),
                answer_ids=row.items(target, "|;,", whole=nodes),
                answer=row.text("answer") or None,
                inputs=inputs[number - 1],
            ),
        )
        for number, row in enumerate(rows, 1)
    ]
    return located, any(row.text("id") for row in rows)


def _merged(located: list[Located]) -> list[Example]:
    """A log has a row per query and answer. Scored apart, each would count the others as wrong."""
    merged: dict[str, Located] = {}
    repeats = []
    for where, example in located:
        first_where, first = merged.setdefault(query_key(example), (where, example))
        if first is not example:
            both = replace(first, answer_ids=first.answer_ids + example.answer_ids)
            merged[query_key(example)] = first_where, both
            repeats.append(where)
    if repeats:
        log.warning(
            "%s: a repeated query is merged with its first row (%d in this file).",
            *(repeats[0], len(repeats)),
        )
    return [example for _, example in merged.values()]


def _inputs(path: Path, rows: Sequence[Row], names: Sequence[str]) -> list[dict[str, str]]:
    keys = {name: column_key(name) for name in names}
    for name, key in keys.items():
        if rows and not any(key in row.extra for row in rows):
            raise InputError(
                f"{path}: there is no {name!r} column, which is one of the task's inputs."
            )
    return [{name: as_text(row.extra.get(key)) for name, key in keys.items()} for row in rows]
