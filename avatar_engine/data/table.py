"""The one reader of tabular input: JSON Lines, JSON, CSV, TSV, Parquet, Arrow and Excel.

It finds the header under any title, and leaves out rows that are not data: totals, and the headers
of files that were joined.
"""

import csv
import io
import logging
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from avatar_engine.core.errors import InputError
from avatar_engine.data import workbooks
from avatar_engine.data.rows import (
    Columns,
    Grid,
    NoColumnError,
    Records,
    Row,
    absent,
    as_text,
    column_key,
    no_column,
)
from avatar_engine.data.text_files import (
    ROW_CHARACTERS,
    json_records,
    kind_of,
    read_text,
    too_long,
    unpacked_name,
)

log = logging.getLogger(__name__)


Record = Mapping[str, Any]

MAX_COLUMNS = 20_000
ARROW_SUFFIXES = (".parquet", ".arrow")

_MOST_NAMED = 20
_JSON = (".jsonl", ".ndjson", ".json")
SUFFIXES = (*_JSON, ".csv", ".tsv", *ARROW_SUFFIXES, workbooks.SUFFIX)
_OWN_IDS = ("id", "node_id")
_WHOLE = re.compile(r"\d+\.0")
_HEADER_SEARCH_LINES = 20
_TOTAL = re.compile(
    r"((grand |sub-? ?)?totals?|total g[ée]n[ée]ral|totale|totaal|gesamt(summe|ergebnis)?|summe"
    r"|итого|всего|合计|总计|合計|합계)[\s:：]*(\([^()]*\))?[\s:]*",
    re.I,
)
_LABEL = re.compile(rf"{_TOTAL.pattern}|(sum|average|mean|count)[\s:]*", re.I)
_AMOUNT = re.compile(r"[-−]?[$€£¥]? ?-?\d[\d,.' ]*[%$€£¥]?")
_LONGEST_LABEL, _LONGEST_NAME = 40, 200
_BATCH_ROWS, _SHORTEST_VECTOR = 4096, 32


def find_table(place: Path, *stems: str) -> Path | None:
    """The one table in a folder, or sheet in a workbook, that goes by any of these names."""
    if workbooks.is_workbook(place):
        found = [sheet for sheet in workbooks.sheets(place) if column_key(sheet.name) in stems]
    else:
        files = (path for path in place.iterdir() if path.is_file())
        named = sorted(path for path in files if unpacked_name(path).stem.lower() in stems)
        found = [path for path in named if kind_of(path) in SUFFIXES]
        others = [path for path in named if kind_of(path) in (".xls", ".ods", ".txt")]
        if others and not found:
            raise InputError(f"{others[0]}: save this file as one of {', '.join(SUFFIXES)}.")
    if len(found) > 1:
        raise InputError(f"{place} has both {found[0].name} and {found[1].name}. Keep one.")
    return found[0] if found else None


def find_file(folder: Path, name: str) -> Path:
    """The file or folder of this name in any case, as on Windows and macOS. It may not exist."""
    if (folder / name).exists() or not folder.is_dir():
        return folder / name
    return min((p for p in folder.iterdir() if p.name.lower() == name), default=folder / name)


def name_unread(paths: Sequence[Path], advice: str) -> None:
    if not paths:
        return
    named = ", ".join(map(str, paths[:_MOST_NAMED]))
    if len(paths) > _MOST_NAMED:
        named += f" and {len(paths) - _MOST_NAMED:,} more"
    log.warning("Not read: %s. %s", named, advice)


def holds_lists(path: Path) -> bool:
    """Whether a cell can be a real list, so that text which looks like one is meant as text."""
    return kind_of(path) in (*_JSON, *ARROW_SUFFIXES)


def read_table(path: Path, columns: Columns, required: Sequence[str]) -> list[Row]:
    return list(stream_table(path, columns, required))


def stream_table(path: Path, columns: Columns, required: Sequence[str]) -> Iterator[Row]:
    """The rows that hold data. Only Parquet and Arrow are never held in memory as a whole."""
    streamed = path.suffix.lower() in ARROW_SUFFIXES
    try:
        every = _records(path, {role: columns[role] for role in required})
        filled = (each for each in every if not all(map(_is_empty, each[1].values())))
        records = without_totals(without_headers(filled), keep_earlier=not streamed)
        first = list(islice(records, 1 if streamed else None))
        found = list(dict.fromkeys(name for _, record in first for name in record))
        if len(found) > MAX_COLUMNS:
            raise InputError(f"{path}: there are over {MAX_COLUMNS:,} columns.")
        keys = {name: column_key(name) for name in found}
        named = roles_of(path, found, columns, required if first else ())
        roles = {keys[name]: role for name, role in named.items()}
        names = {role: name for name, role in roles.items()}
        is_renamed = any(name != key for name, key in keys.items())
        floats = [role for name, role in named.items() if role in _OWN_IDS and _floats(first, name)]
        for where, record in chain(first, records):
            cells = {keys[name]: x for name, x in record.items()} if is_renamed else dict(record)
            if len(cells) < len(record):
                raise InputError(f"{where}: two columns have the same name. Rename one.")
            values = {role: cells.pop(name) for name, role in roles.items() if name in cells}
            for role in floats:
                values[role] = str(values.get(role) or "").removesuffix(".0")
            yield Row(where, values, cells, names)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}.") from None


def roles_of(
    path: Path, found: Sequence[str], columns: Columns, required: Sequence[str]
) -> dict[str, str]:
    """The role of each known column. Case, spaces and hyphens in its name do not count."""
    free, roles = {column_key(name): name for name in found}, {}
    for role, names in columns.items():
        if key := next((key for key in map(column_key, names) if key in free), None):
            roles[free.pop(key)] = role
        elif role in required:
            raise no_column(path, role, names[0], found)
    return roles


def _is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value)


def _floats(records: Sequence[tuple[str, Mapping[str, Any]]], name: str) -> bool:
    """Whether every id is written as a data frame writes a whole number: 17.0."""
    cells = (record.get(name) for _, record in records)
    return all(isinstance(cell, str) and _WHOLE.fullmatch(cell) for cell in cells)


def _records(path: Path, required: Columns) -> Records:
    if workbooks.is_workbook(workbooks.file_of(path)):
        return _workbook_records(path, required)
    if kind_of(path) in _JSON:
        return json_records(path, read_text(path))
    if kind_of(path) in (".csv", ".tsv"):
        return delimited_records(path, read_text(path), required)
    if path.suffix.lower() in ARROW_SUFFIXES:
        return _arrow_records(path)
    if kind_of(path) in SUFFIXES:
        raise InputError(f"{path}: only text files are read while compressed. Unpack it first.")
    raise InputError(f"{path}: cannot read this kind of file. Use one of {', '.join(SUFFIXES)}.")


# Cells under a header: workbooks, CSV and TSV


def _workbook_records(path: Path, required: Columns) -> Records:
    """Of one sheet; or of the one sheet in a workbook that has the required columns."""
    found, errors = {}, []
    for sheet in workbooks.sheets(path) if workbooks.is_workbook(path) else [path]:
        try:
            rows = _sheet_records(sheet, workbooks.grid(sheet), required)
        except NoColumnError as error:
            errors.append(error)
            continue
        if listed := list(rows):
            found[sheet.name] = listed
    if len(found) > 1:
        raise InputError(
            f"{path}: the sheets {' and '.join(map(repr, found))} could each be the table. Keep "
            "one, or name the sheets as a task's files are named, such as nodes and queries."
        )
    if errors and not found:
        raise errors[0]
    return iter(next(iter(found.values()), ()))


def _sheet_records(path: Path, grid: Grid, required: Columns) -> Records:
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
        for mark in (mark for mark in marks if line.count(mark) < MAX_COLUMNS):
            header = next(csv.reader([line], delimiter=mark, skipinitialspace=True), [])
            if not absent(header, required):
                return _under_header(_split(path, lines, number, mark), mark)
        if max(map(line.count, marks)) >= MAX_COLUMNS:
            raise InputError(f"{path}, line {number + 1}: there are over {MAX_COLUMNS:,} columns.")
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
        if sum(map(len, cells)) > ROW_CHARACTERS:
            raise too_long(where)
        if delimiter and any(cells[len(header) :]):
            raise InputError(
                f"{where}: {len(cells)} cells under {len(header)} column names. "
                f"Put quotes around any cell that contains {delimiter!r}."
            )
        record = dict(zip(header, cells, strict=False))
        record.pop("", None)  # a column with no name
        yield where, record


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
    name, line = str(path), skipped + 1
    try:
        for cells in reader:
            yield f"{name}, line {line}", [*map(str.strip, cells)]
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


# Parquet and Arrow


def _arrow_records(path: Path) -> Records:
    number = 0
    with _arrow_file(path) as (schema, batches):
        # Without the row labels that pandas adds.
        names = [name for name in schema.names if name != "__index_level_0__"]
        if len(set(names)) < len(names):
            raise InputError(f"{path}: two columns have the same name. Rename one.")
        for batch in batches:
            for cells in zip(*(_arrow_cells(batch[name]) for name in names), strict=True):
                number += 1
                where = f"{path}, row {number}"
                if sum(len(cell) for cell in cells if isinstance(cell, str)) > ROW_CHARACTERS:
                    raise too_long(where)
                yield where, dict(zip(names, cells, strict=True))


def arrow_metadata(path: Path) -> dict[bytes, bytes]:
    with _arrow_file(path) as (schema, _):
        return schema.metadata or {}


@contextmanager
def _arrow_file(path: Path) -> Iterator[tuple[Any, Iterator[Any]]]:
    """The schema and the batches. An Arrow file is a stream, as `save_to_disk` writes it."""
    try:
        with path.open("rb") as file:
            if path.suffix.lower() == ".arrow":
                stream = pa.ipc.open_stream(file)
                yield stream.schema, stream
            else:
                table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
                yield table.schema_arrow, table.iter_batches(_BATCH_ROWS)
    except pa.ArrowException as error:
        kind = path.suffix[1:].capitalize()
        raise InputError(f"{path}: this is not a readable {kind} file ({error}).") from None


def _arrow_cells(column: Any) -> list[Any]:
    """Vectors stay in NumPy: as Python floats they would take most of the time."""
    if column.type.num_fields and pa.types.is_floating(
        getattr(column.type, "value_type", pa.null())
    ):
        sizes = pc.list_value_length(column).unique().to_pylist()
        if len(sizes) == 1 and (sizes[0] or 0) >= _SHORTEST_VECTOR:
            return list(column.flatten().to_numpy(zero_copy_only=False).reshape(-1, sizes[0]))
    if _has_narrow_floats(column.type):
        return [_printed(cell, column.type) for cell in column.to_pylist()]
    return column.to_pylist()


def _has_narrow_floats(kind: Any) -> bool:
    inner = (kind.field(n).type for n in range(kind.num_fields))
    return kind in (pa.float16(), pa.float32()) or any(map(_has_narrow_floats, inner))


def _printed(cell: Any, kind: Any) -> Any:
    """A float32 is the number that it prints as: 0.1, not 0.10000000149011612."""
    if isinstance(cell, float):
        return float(str(np.dtype(f"f{kind.bit_width // 8}").type(cell)))
    if isinstance(cell, dict):
        return {name: _printed(item, kind.field(name).type) for name, item in cell.items()}
    if isinstance(cell, list) and not pa.types.is_map(kind):
        return [_printed(item, kind.value_type) for item in cell]
    return cell


# Rows that are not data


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
    return _is_label(cell) or column_key(cell) in map(column_key, header)


def _is_label(cell: Any) -> bool:
    return isinstance(cell, str) and len(cell) <= _LONGEST_LABEL and bool(_LABEL.fullmatch(cell))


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
    if not (earlier and (_is_label(first) or _is_empty(first))):
        return False
    cells = _filled(record)
    name, label = next(iter(cells.items()), ("", ""))
    says_total = bool(_TOTAL.fullmatch(label))
    if _LABEL.fullmatch(label):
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
