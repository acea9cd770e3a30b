"""BEIR's form: a corpus, queries, and a folder of judgements."""

import logging
import math
from collections.abc import Mapping
from pathlib import Path

from avatar_engine.core.errors import InputError
from avatar_engine.core.example import Example
from avatar_engine.knowledge.nodes import Nodes
from avatar_engine.task.references import References
from avatar_engine.task.splits import apart, divide
from avatar_engine.task.table import find_file, find_table, read_table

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
    queries = {row.need("id"): row.text("query") for row in rows}
    train, val, test = (
        _judged(path, queries, nodes) if path else [] for path in _judgements(folder)
    )
    if not train:
        train, val = val, []
    if not train:
        test, train = divide(test, 0.4)
        log.warning("%s has only test queries, so 60%% of them are taken to learn from.", folder)
    val = apart(val, test)
    return {"train": apart(train, val, test), "val": val, "test": test}


def _judgements(folder: Path) -> list[Path | None]:
    return [find_table(find_file(folder, "qrels"), *names) for names in _SPLITS]


def _judged(path: Path, queries: Mapping[str, str], nodes: Nodes) -> list[Example]:
    """Any grade above 0 counts as relevant."""
    if not (rows := read_table(path, _JUDGEMENTS, list(_JUDGEMENTS))):
        raise InputError(f"{path} has no rows. Add judgements or remove the file.")
    answers: dict[str, list[str]] = {}
    lost, query_id, node_id = [], References(queries), References(nodes)
    for row in rows:
        query, node = query_id(row.where, row.need("query")), node_id(row.where, row.need("node"))
        try:
            grade = float(row.need("score"))
        except ValueError:
            grade = math.nan
        if math.isnan(grade):
            raise row.error("the score must be a number.")
        if not queries.get(query):
            raise row.error(f"no query has the id {query!r} and some text.")
        if grade > 0 and node in nodes:
            answers.setdefault(query, []).append(node)
        elif grade > 0:
            lost.append(row.where)
    if lost:
        said = "%s: the corpus lacks this document, so it is left out (%d in this file)."
        log.warning(said, lost[0], len(lost))
    return [Example(query, queries[query], tuple(ids)) for query, ids in answers.items()]
