"""The one reader of tabular input: JSON Lines, JSON, CSV, TSV, Parquet, Arrow and Excel."""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

from avatar_engine.core import limits
from avatar_engine.core.errors import InputError
from avatar_engine.data import arrow_files, workbooks
from avatar_engine.data.grids import delimited_records
from avatar_engine.data.rows import Columns, Records, Row, column_key, no_column
from avatar_engine.data.stray_rows import without_headers, without_totals
from avatar_engine.data.text_files import json_records, kind_of, read_text, too_long, unpacked_name

log = logging.getLogger(__name__)

_MOST_NAMED = 20
_JSON = (".jsonl", ".ndjson", ".json")
SUFFIXES = (*_JSON, ".csv", ".tsv", *arrow_files.SUFFIXES, workbooks.SUFFIX)
_OWN_IDS = ("id", "node_id")
_WHOLE = re.compile(r"\d+\.0")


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
    return kind_of(path) in (*_JSON, *arrow_files.SUFFIXES)


def read_table(path: Path, columns: Columns, required: Sequence[str]) -> list[Row]:
    return list(stream_table(path, columns, required))


def stream_table(path: Path, columns: Columns, required: Sequence[str]) -> Iterator[Row]:
    """The rows that hold data. Only Parquet and Arrow are never held in memory as a whole."""
    streamed = path.suffix.lower() in arrow_files.SUFFIXES
    try:
        every = _records(path, {role: columns[role] for role in required})
        filled = (each for each in every if not all(map(_is_empty, each[1].values())))
        records = without_totals(without_headers(filled), keep_earlier=not streamed)
        first = list(islice(records, 1 if streamed else None))
        found = list(dict.fromkeys(name for _, record in first for name in record))
        if len(found) > limits.COLUMNS:
            raise InputError(f"{path}: there are over {limits.COLUMNS:,} columns.")
        keys = {name: column_key(name) for name in found}
        named = roles_of(path, found, columns, required if first else ())
        roles = {keys[name]: role for name, role in named.items()}
        names = {role: name for name, role in roles.items()}
        floats = [role for name, role in named.items() if role in _OWN_IDS and _floats(first, name)]
        for where, record in chain(first, records):
            if sum(len(x) for x in record.values() if isinstance(x, str)) > limits.ROW_CHARACTERS:
                raise too_long(where)
            cells = {keys[name]: value for name, value in record.items()}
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
        return workbooks.records(path, required)
    if kind_of(path) in _JSON:
        return json_records(path, read_text(path))
    if kind_of(path) in (".csv", ".tsv"):
        return delimited_records(path, read_text(path), required)
    if path.suffix.lower() in arrow_files.SUFFIXES:
        return arrow_files.records(path)
    if kind_of(path) in SUFFIXES:
        raise InputError(f"{path}: only text files are read while compressed. Unpack it first.")
    raise InputError(f"{path}: cannot read this kind of file. Use one of {', '.join(SUFFIXES)}.")
