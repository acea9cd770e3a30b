"""A task from STaRK's queries and splits."""

import logging
from dataclasses import replace
from pathlib import Path

from avatar_engine.core.errors import InputError
from avatar_engine.core.example import Example
from avatar_engine.data.config import TaskConfig
from avatar_engine.data.example_files import read_examples
from avatar_engine.data.splits import apart
from avatar_engine.data.stark import knowledge
from avatar_engine.data.stark.sources import (
    EMBEDDING_MODEL,
    HUMAN_QUERIES,
    INDEXES,
    QUERIES,
    Source,
)
from avatar_engine.data.task import Leaderboard, Task
from avatar_engine.data.text_files import read_text
from avatar_engine.retrieval.knowledge.nodes import Nodes

log = logging.getLogger(__name__)


def read_stark(source: Source, metric: str | None) -> Task:
    source.check_memory()
    queries = source.file("qa", QUERIES)
    indexes = {name: source.file("qa", f"split/{name}.index") for name in INDEXES[:3]}
    if tenth := source.optional("qa", f"split/{INDEXES[3]}.index"):
        indexes[INDEXES[3]] = tenth
    kb = knowledge.read(source)
    by_id = _examples(queries, kb.nodes)
    splits = {name: _split(path, by_id) for name, path in indexes.items()}
    if human := source.optional("qa", HUMAN_QUERIES):
        splits["human_generated_eval"] = list(_examples(human, kb.nodes).values())
    train, val = splits.pop("train"), splits.pop("val")
    val = apart(val, *splits.values())
    return Task(
        kb=kb,
        train=apart(train, val, *splits.values()),
        val=val,
        test=splits["test"],
        metric=metric,
        name=f"stark-{source.name}",
        description=source.about.description,
        embedding_model=f"openai:{EMBEDDING_MODEL}" if kb.has_ready_vectors else None,
        leaderboard=Leaderboard(splits, source.about.published, "the AvaTaR paper"),
    )


def _examples(path: Path, nodes: Nodes) -> dict[str, Example]:
    """The benchmark ignores answers that are not candidates."""
    found = {}
    for where, example in read_examples(path, TaskConfig(), None).located:
        if unknown := [node for node in example.answer_ids if node not in nodes]:
            raise InputError(f"{where}: the answer {unknown[0]} is not in this knowledge base.")
        kept = [node for node in example.answer_ids if nodes.is_candidate(nodes.position(node))]
        if kept:
            found[example.id] = replace(example, answer_ids=tuple(kept), meta={})
        else:
            raise InputError(f"{where}: none of this query's answers is a candidate.")
    return found


def _split(path: Path, by_id: dict[str, Example]) -> list[Example]:
    lines = [(n, line.strip()) for n, line in enumerate(read_text(path).split("\n"), 1)]
    for number, query in lines:
        if query and query not in by_id:
            raise InputError(f"{path}, line {number}: no query has the id {query[:40]!r}.")
    return [by_id[query] for query in dict.fromkeys(query for _, query in lines if query)]
