"""Cells under a header, which may have a title above it: CSV, TSV and the sheets of workbooks."""

import csv
import io
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

from avatar_engine.core import limits
from avatar_engine.core.errors import InputError
from avatar_engine.data.rows import Columns, Records, absent, as_text, no_column
from avatar_engine.data.text_files import kind_of

_HEADER_SEARCH_LINES = 20

Grid = Iterator[tuple[str, Sequence[Any]]]
"""Each row's place and cells."""


def sheet_records(path: Path, grid: Grid, required: Columns) -> Records:
    first = list(islice(grid, _HEADER_SEARCH_LINES))
    names = [[*map(as_text, cells)] for _, cells in first]
    for number, header in enumerate(names):
        if not absent(header, required):
            return _under_header(chain(first[number:], grid), None)
    if any(map(any, names)):
        raise _no_header(path, names, required)
    return iter(())


def delimited_records(path: Path, content: str, required: Columns) -> Records:
    if not content.strip():
        return iter(())
    csv.field_size_limit(max(csv.field_size_limit(), min(len(content), 2**31 - 1)))
    lines = io.StringIO(content, newline="\n").readlines()
    marks = "\t,;|" if kind_of(path) == ".tsv" else ",;\t|"
    first = lines[:_HEADER_SEARCH_LINES]
    for number, line in enumerate(first):
        for mark in (mark for mark in marks if line.count(mark) < limits.COLUMNS):
            header = next(csv.reader([line], delimiter=mark, skipinitialspace=True), [])
            if not absent(header, required):
                return _under_header(_split(path, lines, number, mark), mark)
        if max(map(line.count, marks)) >= limits.COLUMNS:
            raise InputError(
                f"{path}, line {number + 1}: there are over {limits.COLUMNS:,} columns."
            )
    cuts = [
        [[*map(as_text, next(csv.reader([line[:200]], delimiter=mark), []))] for line in first]
        for mark in marks
    ]
    likeliest = max(cuts, key=lambda cut: sum(len(cells) > 1 for cells in cut))
    raise _no_header(path, likeliest, required)


def _under_header(grid: Grid, delimiter: str | None) -> Records:
    where, cells = next(grid)
    header = [*map(as_text, cells)]
    if len(set(names := list(filter(None, header)))) < len(names):
        raise InputError(f"{where}: two columns have the same name. Rename one.")
    for where, cells in grid:
        if delimiter and any(cells[len(header) :]):
            raise InputError(
                f"{where}: {len(cells)} cells under {len(header)} column names. "
                f"Put quotes around any cell that contains {delimiter!r}."
            )
        yield where, {name: cell for name, cell in zip(header, cells, strict=False) if name}


def _no_header(path: Path, lines: Iterable[Sequence[str]], required: Columns) -> InputError:
    """The likeliest header is the first of the fullest lines."""
    header = max(([name for name in line if name] for line in lines), key=len)
    role = next(iter(absent(header, required) or required))
    return no_column(path, role, required[role][0], header)


def _split(path: Path, lines: Sequence[str], skipped: int, delimiter: str) -> Grid:
    # Tab-separated files are often written with no quoting at all, so a quote may be just text.
    quoted = delimiter != "\t" or _quotes_balance(lines[skipped:])
    reader = csv.reader(
        lines[skipped:],
        delimiter=delimiter,
        strict=True,
        skipinitialspace=True,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
    )
    line = skipped + 1
    try:
        for cells in reader:
            yield f"{path}, line {line}", [cell.strip() for cell in cells]
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line}: {error}. Check that every quote in this row is closed, "
            "and that quotes inside a cell are doubled."
        ) from None


def _quotes_balance(lines: Sequence[str]) -> bool:
    try:
        for _ in csv.reader(lines, delimiter="\t", strict=True):
            pass
    except csv.Error:
        return False
    return True
