"""BEIR's form: a corpus, queries, and a folder of judgements."""

import logging
import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from avatar_engine.core.errors import InputError
from avatar_engine.core.example import GROUP, Example
from avatar_engine.data.judgements import relevant
from avatar_engine.data.references import References
from avatar_engine.data.rows import Row, as_text
from avatar_engine.data.splits import divide
from avatar_engine.data.table import find_file, find_table, read_table
from avatar_engine.retrieval.knowledge.nodes import Nodes

log = logging.getLogger(__name__)

_JUDGEMENTS = {"query": ["query-id"], "node": ["corpus-id"], "score": ["score"]}
_SPLITS = (["train"], ["dev", "val", "valid", "validation"], ["test"])


def is_beir(folder: Path) -> bool:
    named = (find_table(folder, name) for name in ("corpus", "queries"))
    return find_file(folder, "qrels").is_dir() and all(named) and any(_judgements(folder))


def read_splits(folder: Path, nodes: Nodes) -> dict[str, list[Example]]:
    """Many sets have no training judgements: the dev ones stand in, or else a part of the test."""
    path = find_table(folder, "queries")
    assert path is not None
    rows = read_table(path, {"id": ["_id", "id"], "query": ["text", "query"]}, ["id", "query"])
    queries = {row.need("id"): row for row in rows}
    train, val, test = (
        _judged(path, queries, nodes) if path else [] for path in _judgements(folder)
    )
    if not train:
        train, val = val, []
    if not train:
        test, train = divide(test, 0.4)
        log.warning("%s has only test queries, so 60%% of them are taken to learn from.", folder)
    return {"train": train, "val": val, "test": test}


def _judgements(folder: Path) -> list[Path | None]:
    return [find_table(find_file(folder, "qrels"), *names) for names in _SPLITS]


def _judged(path: Path, queries: Mapping[str, Row], nodes: Nodes) -> list[Example]:
    """Any grade above 0 counts as relevant, and is the node's gain in nDCG."""
    if not (rows := read_table(path, _JUDGEMENTS, list(_JUDGEMENTS))):
        raise InputError(f"{path} has no rows. Add judgements or remove the file.")
    judged: dict[str, tuple[str, dict[str, float]]] = {}
    lost, query_id, node_id = [], References(queries), References(nodes)
    for row in rows:
        query, node = query_id(row.where, row.need("query")), node_id(row.where, row.need("node"))
        try:
            grade = float(row.need("score"))
        except ValueError:
            grade = math.nan
        if not math.isfinite(grade):
            raise row.error("the score must be a number.")
        if query not in queries or not queries[query].text("query"):
            raise row.error(f"no query has the id {query!r} and some text.")
        judged.setdefault(query, (row.where, {}))[1][node] = grade
        if grade > 0 and node not in nodes:
            lost.append(row.where)
    if lost:
        log.warning(
            "%s: the corpus lacks this document (%d in this file). It counts as missed, and a "
            "query with no other is left out.",
            *(lost[0], len(lost)),
        )
    found = (
        (where, _example(queries[query], grades, nodes), grades)
        for query, (where, grades) in judged.items()
    )
    findable = (_findable(example, nodes) for _, example in relevant(found))
    return [example for example in findable if example.answer_ids]


def _findable(example: Example, nodes: Nodes) -> Example:
    """A relevant document that the corpus lacks keeps its grade, and so stays a miss."""
    present = tuple(node for node in example.answer_ids if node in nodes)
    if present == example.answer_ids:
        return example
    grades = {node: example.grades.get(node, 1.0) for node in example.answer_ids}
    return replace(example, answer_ids=present, grades=grades)


def _example(row: Row, grades: Mapping[str, float], nodes: Nodes) -> Example:
    """As in BEIR's evaluation, the document with the query's own id is not ranked for it."""
    name = row.need("id")
    is_document = name in nodes and grades.get(name, 0) <= 0
    return Example(
        name,
        row.text("query"),
        excluded_ids=(name,) if is_document else (),
        group=as_text(row.extra.get(GROUP)),
    )
