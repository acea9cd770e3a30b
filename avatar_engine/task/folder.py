"""Reading a task from a folder, or from a single file of examples."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from avatar_engine.core.answers import judges_answers
from avatar_engine.core.errors import InputError
from avatar_engine.core.example import Example
from avatar_engine.knowledge.base import KnowledgeBase
from avatar_engine.task import beir, workbooks
from avatar_engine.task.config import read_config
from avatar_engine.task.example_files import ExampleFile, read_examples
from avatar_engine.task.knowledge_files import has_knowledge, read_knowledge
from avatar_engine.task.own_code import read_tools
from avatar_engine.task.references import References
from avatar_engine.task.splits import Located, asks_for_answers, check, divide, query_key
from avatar_engine.task.table import find_file, find_table
from avatar_engine.task.task import Task

log = logging.getLogger(__name__)

_ABOUT = {"description", "instructions", "synthetic", "embedding_model", "metric_timeout"}
_FILE_NAMES = {"train": ["train"], "val": ["val", "validation", "valid", "dev"], "test": ["test"]}


def read_task(path: Path, name: str, metric_name: str | None = None) -> Task:
    """A single file is split three ways, and uses the knowledge base and tools beside it."""
    folder = path if path.is_dir() else path.parent
    config = read_config(folder)
    about: dict[str, Any] = {"name": name, **config.model_dump(include=_ABOUT)}
    if path.is_dir() and beir.is_beir(path):
        corpus = read_knowledge(path, config, "corpus")
        judged: dict[str, Any] = beir.read_splits(path, corpus.nodes)
        return Task(kb=corpus, metric=metric_name or config.metric, **judged, **about)
    home = path if workbooks.is_workbook(path) and has_knowledge(path) else folder
    paths, whole = _paths(path)
    kb = read_knowledge(home, config) if has_knowledge(home) else None
    code = find_file(folder, "tools.py")
    tools, own = read_tools(code) if code.is_file() else ([], None)
    named = metric_name or config.metric
    nodes, in_words = References(kb.nodes) if kb else None, bool(named and judges_answers(named))
    files = {split: read_examples(each, config, nodes, in_words) for split, each in paths.items()}
    if kb is None and any(file.ranks_nodes for file in files.values()):
        kb = read_knowledge(folder, config)  # which says what is missing
    kb = kb or _pooled(files)
    first = next(iter(files))
    metric = metric_name or own or config.metric or files[first].metric

    examples = [example for file in files.values() for _, example in file.located]
    ranks = files[first].ranks_nodes
    if not own and not any(e.answer or e.answer_ids for _, e in files[first].located) and not ranks:
        raise InputError(
            f"{paths[first]}: there is no 'answer' or 'answer_ids' column. Give each query its "
            "answer, or the ids of the nodes that answer it, or name that column under [columns] "
            "in task.toml." + " The table to search must be called nodes." * (kb is None)
        )
    held_out = [e for split, file in files.items() if split != "train" for _, e in file.located]
    on_answers = False if ranks else asks_for_answers(kb, examples, held_out)
    if isinstance(metric, str):
        on_answers = judges_answers(metric)
    check({s: f.located for s, f in files.items()}, kb.nodes if kb else None, metric, on_answers)

    splits = {
        split: [e for _, e in file.located] if file.has_ids or not ranks else _merged(file.located)
        for split, file in files.items()
    }
    if whole:
        splits["test"], splits["train"] = divide(splits["train"], 0.2)
    own_names = {tool.__name__ for tool in tools}
    implied = [name for name in files[first].tools if name not in own_names]
    return Task(
        kb=kb,
        train=splits.get("train", ()),
        val=splits.get("val", ()),
        test=splits.get("test", ()),
        metric=metric,
        tools=(*(config.tools or implied), *tools),
        on_answers=on_answers,
        **about,
    )


def _paths(path: Path) -> tuple[dict[str, Path], bool]:
    """Each split's table, and whether that is one table for all three."""
    if not (path.is_dir() or workbooks.is_workbook(path)):
        return {"train": path}, True
    found = {split: find_table(path, *names) for split, names in _FILE_NAMES.items()}
    if not any(found.values()):
        if one := find_table(path, "queries", "questions", "examples"):
            return {"train": one}, True
        if not path.is_dir():
            return {"train": path}, True
    if found["train"] is None and (path / "run.json").exists():
        raise InputError(f"{path} is a run, not a task. Name the task first, then any runs.")
    if found["train"] is None and (found["val"] or not found["test"]):
        raise InputError(
            f"{path} has no train file, such as train.jsonl or train.csv. Add one, name a file "
            "of examples instead of the folder, or make queries with `avatar synth`."
        )
    return {split: file for split, file in found.items() if file}, False


def _pooled(files: Mapping[str, ExampleFile]) -> KnowledgeBase | None:
    passages = {name: node for file in files.values() for name, node in file.passages.items()}
    return KnowledgeBase(passages.values()) if passages else None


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
