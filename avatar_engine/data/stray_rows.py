"""Rows of a table that are not data: totals, and the headers of files that were joined."""

import logging
import math
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from itertools import chain, pairwise
from typing import Any

from avatar_engine.data.rows import Records, as_text, column_key

log = logging.getLogger(__name__)

Record = Mapping[str, Any]

_TOTAL = re.compile(
    r"((grand |sub-? ?)?totals?|total g[ée]n[ée]ral|totale|totaal|gesamt(summe|ergebnis)?|summe"
    r"|итого|всего|合计|总计|合計|합계)[\s:：]*(\([^()]*\))?[\s:]*",
    re.I,
)
_STATISTIC = re.compile(r"(sum|average|mean|count)[\s:]*", re.I)
_AMOUNT = re.compile(r"[-−]?[$€£¥]? ?-?\d[\d,.' ]*[%$€£¥]?")
_LONGEST_LABEL, _LONGEST_NAME = 40, 200


def without_headers(records: Records) -> Records:
    """If a later header has the columns in another order, the rows under it are read by it."""
    renamed: dict[str, str] = {}
    found, key = [], cache(column_key)
    for where, record in records:
        if names := _as_header(record, key):
            renamed = names
            found.append(where)
        elif renamed:
            yield where, {renamed.get(name, name): cell for name, cell in record.items()}
        else:
            yield where, record
    if found:
        log.warning("%s: a repeated header is left out (%d in this file).", found[0], len(found))


def without_totals(records: Records, keep_earlier: bool) -> Records:
    """With `keep_earlier`, a row can also be told by its adding up the rows above it."""
    earlier: list[Record] = []
    found, section = [], 0
    for each, following in pairwise(chain(records, [None])):
        assert each is not None
        where, record = each
        if _is_total(record, earlier, section, following is None):
            found.append(where)
            section = len(earlier)
            continue
        if keep_earlier:
            earlier.append(record)
        else:
            earlier = [record]
        yield each
    if found:
        log.warning("%s: a row of totals is left out (%d in this file).", found[0], len(found))


def may_be_stray(cell: str, header: Sequence[str]) -> bool:
    is_label = _TOTAL.fullmatch(cell) or _STATISTIC.fullmatch(cell)
    return bool(is_label) or column_key(cell) in map(column_key, header)


def _as_header(record: Record, key: Callable[[str], str]) -> dict[str, str]:
    """The column that each cell names, if they all name one."""
    first = next(iter(record.values()), None)
    if not isinstance(first, str) or len(first) > _LONGEST_NAME:
        return {}
    if len(record) == 1:  # under "id", ID can be Idaho
        return {first: first} if first in record else {}
    if column_key(first) not in map(key, record):
        return {}
    columns = {key(name): name for name in record}
    cells = {name: column_key(as_text(cell)) for name, cell in record.items()}
    if set(cells.values()) != columns.keys():
        return {}
    return {name: columns[cell] for name, cell in cells.items()}


def _is_total(record: Record, earlier: Sequence[Record], section: int, is_last: bool) -> bool:
    """It has a label such as Total, or none, and then only numbers."""
    first = next(iter(record.values()), None)
    if not earlier or not isinstance(first, str | None) or len(first or "") > _LONGEST_LABEL:
        return False
    if first and not (_TOTAL.fullmatch(first) or _STATISTIC.fullmatch(first)):
        return False
    cells = _filled(record)
    name, label = next(iter(cells.items()), ("", ""))
    says_total = bool(_TOTAL.fullmatch(label))
    if says_total or _STATISTIC.fullmatch(label):
        del cells[name]
    elif not is_last:
        return False
    if not all(map(_AMOUNT.fullmatch, cells.values())):
        return False
    if says_total and is_last and (cells or len(_filled(earlier[-1])) > 1):
        return True
    parts = (earlier[section:], earlier)
    return any(_sums_up(cell, name, rows) for name, cell in cells.items() for rows in parts)


def _filled(record: Record) -> dict[str, str]:
    return {name: text for name, cell in record.items() if (text := as_text(cell))}


def _sums_up(cell: str, name: str, rows: Sequence[Record]) -> bool:
    """Whether it is the sum, the mean or the count of the column."""
    if len(rows) < 2 or not (stated := _amount(cell)):
        return False
    amounts = [_amount(as_text(row.get(name))) for row in rows]
    total = math.fsum(amounts)
    figures = (
        [total, len(rows)] if len(set(amounts)) == 1 else [total, total / len(rows), len(rows)]
    )
    return any(math.isclose(stated, figure, abs_tol=0.006) for figure in figures)


def _amount(cell: str) -> float:
    if len(cell) > _LONGEST_LABEL or not _AMOUNT.fullmatch(cell):
        return 0.0
    digits = re.sub(r"[^-\d.,]|[.,](?=\d{3}[.,])|,(?=\d{3}\b)", "", cell.replace("−", "-"))
    try:
        return float(digits.replace(",", "."))
    except ValueError:
        return 0.0
