"""Relevance judgements: the right nodes of a retrieval example, and the grade of each.

They come from the columns of an examples file, or from BEIR's folder of qrels.
"""

import logging
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from avatar_engine.core.errors import InputError
from avatar_engine.core.example import GROUP, Example
from avatar_engine.core.queries import query_key, same_query
from avatar_engine.data.choices import OPTIONS
from avatar_engine.data.rows import References, Row, as_text, nested
from avatar_engine.data.table import find_file, find_table, read_table
from avatar_engine.data.task import Located, split_off
from avatar_engine.retrieval.knowledge.nodes import Nodes

log = logging.getLogger(__name__)

RELEVANCE = "relevance"
BETWEEN_IDS = "|;,\n，；、"

_NEARLY_ALL = 0.8
_GRADES = (RELEVANCE, "relevance_score", "relevance_grade", "relevant", "is_relevant", "rel")
_PERHAPS_GRADES = ("grade", "grades", "score", "scores", "label", "rating", "clicked", "judgement")
_VERDICTS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_NUMBER = re.compile(r"\d+(\.\d+)?")

_JUDGEMENTS = {"query": ["query-id"], "node": ["corpus-id"], "score": ["score"]}
_SPLITS = (["train"], ["dev", "val", "valid", "validation"], ["test"])


def with_answer_ids(rows: list[Row], nodes: References, ranks: bool) -> list[Row]:
    """Answers that are nearly all ids; or with no answers, the one other column that is.

    Ids that are numbers could as well be counts, unless the metric is one that `ranks`.
    """
    present = {role for row in rows for role in row.values}
    if present & {"answer_ids", "supporting_ids", OPTIONS}:
        return rows
    has_answers = "answer" in present
    cells = [Row(row.where, row.values if has_answers else row.extra, {}) for row in rows]

    def holds_ids(name: str) -> bool:
        try:
            lists = [row.items(name, BETWEEN_IDS, nodes) for row in cells]
        except InputError:
            return False
        known = sum(bool(items) and all(item in nodes for item in items) for items in lists)
        return known >= _NEARLY_ALL * len(rows)

    found = list(filter(holds_ids, ["answer"] if has_answers else rows[0].extra))
    if len(found) != 1:
        return rows
    name = found[0]
    column = rows[0].names.get(name) or rows[0].names.get("answers", name)
    ids = [item for row in cells for item in row.items(name, BETWEEN_IDS, nodes) if item in nodes]
    if not ranks and all(map(_NUMBER.fullmatch, ids)):
        raise rows[0].error(
            f"the numbers under {column!r} could be the answers themselves, or the ids of nodes to "
            f'retrieve. Say which under [columns] in task.toml: answer = "{column}", or '
            f'answer_ids = "{column}".'
        )
    log.warning(
        "%s: the column %r is read as the ids of the right nodes. If that is wrong, name the "
        "column of answer_ids or of the answer under [columns] in task.toml.",
        *(rows[0].where, column),
    )
    return [
        row.updated({"answer_ids": own.values.get(name), "answer": None}, without=[name])
        for row, own in zip(rows, cells, strict=True)
    ]


def with_relevance(rows: list[Row]) -> list[Row]:
    """A column that is named for it grades the ids. One that only might, and would matter, is
    asked about."""
    if any(RELEVANCE in row.values for row in rows):
        return rows
    columns = {name for row in rows for name in row.extra}
    if name := next((name for name in _GRADES if name in columns), None):
        return [row.updated({RELEVANCE: row.extra.get(name)}) for row in rows]
    for name in _PERHAPS_GRADES:
        cells = [
            row.values.get("answer") if row.names.get("answer") == name else row.extra.get(name)
            for row in rows
        ]
        grades = [_grade(item) for cell in cells for item in _items(cell)]
        if not grades or any(map(math.isnan, grades)):
            continue
        repeats = len({same_query(row.text("query")) for row in rows}) < len(rows)
        if min(grades) <= 0 or (len(set(grades)) > 1 and (repeats or len(grades) > len(rows))):
            raise rows[0].error(
                f"does the column {name!r} say how relevant each node is? If so, put relevance = "
                f'"{name}" under [columns] in task.toml. If not, put format = "plain" there.'
            )
    return rows


def graded_ids(row: Row, nodes: References | None) -> dict[str, float] | None:
    """Each judged node's grade, 0 too; or None if the row has no grades."""
    if isinstance(given := nested(row.values.get("answer_ids")), dict):
        ids, grades = [*map(as_text, given)], [*map(as_text, given.values())]
    elif RELEVANCE in row.values:
        ids = [*filter(None, row.listed("answer_ids", BETWEEN_IDS, nodes or ()))]
        grades = _items(row.values[RELEVANCE])
        if len(ids) == 1 and re.fullmatch(r"\d+,\d+", row.text(RELEVANCE)):
            grades = [".".join(grades)]  # a decimal comma
    else:
        return None
    if len(grades) == 1:
        grades *= len(ids)
    if len(grades) != len(ids) or any(math.isnan(_grade(grade)) for grade in grades):
        raise row.error(
            "the relevance must be a number, or a list with one number for each id. Use 0 for a "
            "node that is not relevant."
        )
    if nodes:
        ids = [nodes(row.where, node) for node in ids]
    return _highest(zip(ids, map(_grade, grades), strict=True))


def merged(located: Sequence[Located]) -> list[Located]:
    """A log has a row per query and answer. Scored apart, each would count the others as wrong."""
    by_query: dict[str, list[Located]] = {}
    for where, example in located:
        by_query.setdefault(query_key(example), []).append((where, example))
    is_graded = any(example.grades for _, example in located)
    repeats = [where for group in by_query.values() for where, _ in group[1:]]
    if repeats and not is_graded:
        log.warning(
            "%s: a repeated query is merged with its first row (%d in this file).",
            *(repeats[0], len(repeats)),
        )
    found = []
    for group in by_query.values():
        pairs = [(node, e.grades.get(node, 1)) for _, e in group for node in e.answer_ids]
        where, first = group[0]
        found.append((where, first, _highest(pairs)))
    return relevant(found)


def relevant(judged: Iterable[tuple[str, Example, Mapping[str, float]]]) -> list[Located]:
    """Each example with the nodes whose grade is above 0. One with none cannot be scored."""
    kept, left_out = [], []
    for where, example, grades in judged:
        right = {node: grade for node, grade in grades.items() if grade > 0}
        if grades and not right:
            left_out.append(where)
        else:
            gains = right if set(right.values()) - {1} else {}
            kept.append((where, replace(example, answer_ids=tuple(right), grades=gains)))
    if left_out:
        message = "%s: a query with no relevant node is left out (%d in this file)."
        log.warning(message, left_out[0], len(left_out))
    return kept


def _highest(pairs: Iterable[tuple[str, float]]) -> dict[str, float]:
    grades: dict[str, float] = {}
    for node, grade in pairs:
        grades[node] = max(grade, grades.get(node, grade))
    return grades


def _items(cell: Any) -> list[str]:
    if isinstance(cell, list):
        return [*map(as_text, cell)]
    return re.findall(r"""[^\s|;,\[\]()'"]+""", as_text(cell))


def _grade(written: str) -> float:
    """NaN if it is no grade."""
    try:
        grade = float(_VERDICTS.get(written.lower(), written))
    except ValueError:
        return math.nan
    return grade if math.isfinite(grade) else math.nan


def is_beir(folder: Path) -> bool:
    named = (find_table(folder, name) for name in ("corpus", "queries"))
    return find_file(folder, "qrels").is_dir() and all(named) and any(_judgements(folder))


def read_beir(folder: Path, nodes: Nodes) -> dict[str, list[Example]]:
    """BEIR's splits. With no training judgements, the dev ones stand in, or a part of the test."""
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
        test, train = split_off(test, 0.4)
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
