"""The right nodes of a retrieval example: which column holds them, and how relevant each is."""

import logging
import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from avatar_engine.core.errors import InputError
from avatar_engine.core.example import Example
from avatar_engine.core.queries import query_key
from avatar_engine.data.choices import OPTIONS
from avatar_engine.data.references import References
from avatar_engine.data.rows import Row, as_text, nested
from avatar_engine.data.splits import Located

log = logging.getLogger(__name__)

RELEVANCE = "relevance"
BETWEEN_IDS = "|;,\n，；、"

_NEARLY_ALL = 0.8
_GRADES = (RELEVANCE, "relevance_score", "relevance_grade", "relevant", "is_relevant", "rel")
_PERHAPS_GRADES = ("grade", "grades", "score", "scores", "label", "rating", "clicked", "judgement")
_VERDICTS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_NUMBER = re.compile(r"\d+(\.\d+)?")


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
    repeats = max(Counter(row.text("query") for row in rows).values()) > 1
    for name in _PERHAPS_GRADES:
        cells = [
            row.values.get("answer") if row.names.get("answer") == name else row.extra.get(name)
            for row in rows
        ]
        grades = [_grade(item) for cell in cells for item in _items(cell)]
        if not grades or any(map(math.isnan, grades)):
            continue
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
        said = "%s: a query with no relevant node is left out (%d in this file)."
        log.warning(said, left_out[0], len(left_out))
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
