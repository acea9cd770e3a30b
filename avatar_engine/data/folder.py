"""Reading a task from a folder, or from a single file of examples."""

import json
import logging
from pathlib import Path
from typing import Any

from avatar_engine.core.answers import judges_answers
from avatar_engine.core.errors import InputError
from avatar_engine.data import beir, judgements, split_files, workbooks
from avatar_engine.data.config import read_config
from avatar_engine.data.example_files import read_splits
from avatar_engine.data.knowledge_files import has_knowledge, knowledge_tables, read_knowledge
from avatar_engine.data.own_code import read_tools
from avatar_engine.data.references import References
from avatar_engine.data.splits import asks_for_answers, check, divide
from avatar_engine.data.table import find_file
from avatar_engine.data.task import Task
from avatar_engine.retrieval.knowledge.base import KnowledgeBase

log = logging.getLogger(__name__)

_ABOUT = {"description", "instructions", "synthetic", "embedding_model", "metric_timeout"}


def read_task(path: Path, name: str, metric_name: str | None = None) -> Task:
    """A single file is split three ways, and uses the knowledge base beside it.

    The folder's code is run only if `path` is the folder.
    """
    folder = path if path.is_dir() else path.parent
    config = read_config(folder)
    about: dict[str, Any] = {"name": name, **config.model_dump(include=_ABOUT)}
    if path.is_dir() and beir.is_beir(path):
        corpus = read_knowledge(path, config, "corpus")
        judged: dict[str, Any] = beir.read_splits(path, corpus.nodes)
        return Task(kb=corpus, metric=metric_name or config.metric, **judged, **about)
    code = find_file(folder, "tools.py")
    runs_code = path.is_dir() and code.is_file()
    if code.is_file() and not runs_code:
        log.warning(
            "%s was not run, as you named a file and not its folder. To use its tools and metric, "
            "put examples = %s in %s, and name the folder instead: %s",
            *(code, json.dumps(path.name, ensure_ascii=False), folder / "task.toml", folder),
        )
    place = folder / config.examples if path.is_dir() and config.examples else path
    if not place.exists():
        raise InputError(f"{folder / 'task.toml'}: examples names {place}, which does not exist.")
    home = place if workbooks.is_workbook(place) and has_knowledge(place) else folder
    paths, whole = split_files.find_splits(place)
    kb = read_knowledge(home, config) if has_knowledge(home) else None
    tables = [file for split in paths.values() for file in split.files]
    if tables != [place]:
        split_files.name_others(place, [*tables, *knowledge_tables(home)], runs_code)
    tools, own = read_tools(code) if runs_code else ([], None)
    config = config.model_copy(update={"metric": metric_name or config.metric})
    found = read_splits(paths, folder, config, References(kb.nodes) if kb else None, bool(own))
    files = found.splits
    if kb is None and any(file.ranks_nodes for file in files.values()):
        kb = read_knowledge(folder, config)  # which says what is missing
    if kb is None and found.passages:
        kb = KnowledgeBase(found.passages.values())
    about["instructions"] = "\n\n".join(filter(None, [found.instructions, config.instructions]))
    first = next(iter(files))
    metric = metric_name or own or config.metric or files[first].metric

    examples = [example for file in files.values() for _, example in file.located]
    ranks = files[first].ranks_nodes
    if not own and not any(e.answer or e.answer_ids for _, e in files[first].located) and not ranks:
        raise InputError(
            f"{tables[0]}: there is no 'answer' or 'answer_ids' column. Give each query its "
            "answer, or the ids of the nodes that answer it, or name that column under [columns] "
            "in task.toml." + " The table to search must be called nodes." * (kb is None)
        )
    held_out = [e for split, file in files.items() if split != "train" for _, e in file.located]
    on_answers = False if ranks else asks_for_answers(kb, examples, held_out)
    if isinstance(metric, str):
        on_answers = judges_answers(metric)
    check({s: f.located for s, f in files.items()}, kb.nodes if kb else None, metric, on_answers)

    for file in files.values():
        if ranks and not file.has_ids:
            file.located = judgements.merged(file.located)
    splits = {split: [e for _, e in file.located] for split, file in files.items()}
    if whole:
        splits["test"], splits["train"] = divide(splits["train"], 0.2)
    own_names = {tool.__name__ for tool in tools}
    implied = [name for name in found.tools if name not in own_names]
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
