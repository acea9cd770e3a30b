"""The one reader of tabular input: JSON Lines, JSON, CSV, TSV and Parquet."""

import ast
import codecs
import csv
import io
import json
import math
import re
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from avatar_engine.core.data import encodable
from avatar_engine.core.errors import InputError

SUFFIXES = (".jsonl", ".json", ".csv", ".tsv", ".parquet")
INPUT = "input "
"""Starts the role of a column that task.toml lists among its inputs."""
_HEADER_SEARCH_LINES = 20
_PARQUET_ROWS, _SHORTEST_VECTOR = 4096, 32

Columns = Mapping[str, Sequence[str]]
"""For each column that the caller knows, the names it may go by, in order of preference."""
Records = Iterator[tuple[str, Mapping[str, Any]]]


@dataclass(frozen=True, slots=True)
class Row:
    """`values` holds the known columns, under the caller's names, and `extra` all the others."""

    where: str
    values: Mapping[str, Any]
    extra: Mapping[str, Any]

    def error(self, problem: str) -> InputError:
        return InputError(f"{self.where}: {problem}")

    def text(self, column: str) -> str:
        return as_text(self.values.get(column))

    def need(self, column: str) -> str:
        if value := self.text(column):
            return value
        raise self.error(f"{column} is empty. Fill it in or remove the row.")

    def items(self, column: str, separators: str, whole: Container[str] = ()) -> tuple[str, ...]:
        """A list, given as one, as JSON or Python text, or joined by one of `separators`.

        Text that is found in `whole` is a single item, whatever it contains.
        """
        value = self.values.get(column)
        if not isinstance(value, list | tuple):
            value = as_text(value)
            if value in whole:
                return (value,)
            if value.startswith("["):
                value = self._literal(column, value)
            else:
                separator = next((mark for mark in separators if mark in value), None)
                value = value.split(separator) if separator else [value]
        return tuple(dict.fromkeys(filter(None, map(as_text, value))))

    def _literal(self, column: str, value: str) -> list[Any]:
        for parse in (json.loads, ast.literal_eval):
            try:
                if isinstance(parsed := parse(value), list):
                    return parsed
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
        raise self.error(f'{column} is not a valid list: {value[:60]!r}. Write it as ["a", "b"].')


def as_text(value: Any) -> str:
    """A cell as text. A whole number reads the same whether it was stored as 17 or 17.0."""
    if isinstance(value, str) and value.isascii():
        return value.strip()
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, list | tuple | np.ndarray):
        return "; ".join(filter(None, map(as_text, value)))
    if isinstance(value, dict):
        return "; ".join(f"{as_text(key)}: {as_text(item)}" for key, item in value.items())
    return encodable(str(value).replace("\xa0", " ").strip())


def column_key(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", as_text(name).casefold())


def read_table(path: Path, columns: Columns, required: Sequence[str]) -> list[Row]:
    return list(stream_table(path, columns, required))


def stream_table(path: Path, columns: Columns, required: Sequence[str]) -> Iterator[Row]:
    """The rows that are not empty. Only Parquet is never held in memory as a whole."""
    try:
        every = _records(path, {role: columns[role] for role in required})
        records = (each for each in every if not all(map(_is_empty, each[1].values())))
        first = list(islice(records, 1 if path.suffix.lower() == ".parquet" else None))
        found = list(dict.fromkeys(name for _, record in first for name in record))
        keys = {name: column_key(name) for name in found}
        named = roles_of(path, found, columns, required if first else ())
        roles = {keys[name]: role for name, role in named.items()}
        for where, record in chain(first, records):
            cells = {keys[name]: value for name, value in record.items()}
            if len(cells) < len(record):
                raise InputError(f"{where}: two columns have the same name. Rename one.")
            values = {role: cells.pop(name) for name, role in roles.items() if name in cells}
            yield Row(where, values, cells)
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
            raise _no_column(path, role, names[0], found)
    return roles


def _is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value)


def read_text(path: Path) -> str:
    raw = path.read_bytes()
    encoding = "utf-8-sig"
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    try:
        content = raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path}, line {line}: the text is not UTF-8. Save the file as UTF-8 "
            '(in Excel, "CSV UTF-8").'
        ) from None
    if "\0" in content:
        raise InputError(f"{path}: this is not UTF-8 text. Save the file as UTF-8.")
    return content.replace("\r\n", "\n").replace("\r", "\n")


def _no_column(path: Path, role: str, name: str, found: Sequence[str]) -> InputError:
    hint = f'Rename the column, or put {role} = "its name" under [columns] in task.toml.'
    return InputError(
        f"{path}: there is no {name!r} column (found: {', '.join(found[:12]) or 'none'}). "
        + ("It is one of the task's inputs." if role.startswith(INPUT) else hint)
    )


def _records(path: Path, required: Columns) -> Records:
    match path.suffix.lower():
        case ".jsonl" | ".json":
            return json_records(path, read_text(path))
        case ".csv" | ".tsv":
            return _delimited_records(path, read_text(path), required)
        case ".parquet":
            return _parquet_records(path)
    raise InputError(f"{path}: cannot read this kind of file. Use one of {', '.join(SUFFIXES)}.")


def json_records(path: Path, content: str) -> Records:
    """Objects one after another, or in one array, however they are laid out in lines."""
    decoder, space = json.JSONDecoder(), re.compile(r"\s*")

    def skip(position: int) -> int:
        return space.match(content, position).end()  # type: ignore[union-attr]

    position, line, counted = skip(0), 1, 0
    if in_array := content.startswith("[", position):
        position = skip(position + 1)
    while position < len(content) and not (in_array and content[position] == "]"):
        line, counted = line + content.count("\n", counted, position), position
        where = f"{path}, line {line}"
        try:
            record, position = decoder.raw_decode(content, position)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "a value is too large or nested too deeply")
            raise InputError(f"{where}: this row is not valid JSON ({cause}).") from None
        if not isinstance(record, dict):
            raise InputError(f'{where}: a row must be a JSON object, such as {{"id": "a"}}.')
        yield where, record
        position = skip(position)
        if content.startswith(",", position):
            position = skip(position + 1)
    if in_array and content[position:].strip() != "]":
        raise InputError(f"{path}, after line {line}: the JSON array does not end with the file.")


def _delimited_records(path: Path, content: str, required: Columns) -> Records:
    if not content.strip():
        return
    csv.field_size_limit(max(csv.field_size_limit(), min(len(content), 2**31 - 1)))
    lines = io.StringIO(content, newline="\n").readlines()
    skipped, delimiter = _find_header(path, lines, required)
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
        header = [name.strip() for name in next(reader)]
        if len(set(names := list(filter(None, header)))) < len(names):
            raise InputError(f"{path}, line {line}: two columns have the same name. Rename one.")
        line = skipped + reader.line_num + 1
        for cells in reader:
            where, cells = f"{path}, line {line}", [cell.strip() for cell in cells]
            if any(cells[len(header) :]):
                raise InputError(
                    f"{where}: {len(cells)} cells under {len(header)} column names. "
                    f"Put quotes around any cell that contains {delimiter!r}."
                )
            if cells != header:
                yield where, {name: cell for name, cell in zip(header, cells, strict=False) if name}
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line}: {error}. Check that every quote in this row is closed, "
            "and that quotes inside a cell are doubled."
        ) from None


def _find_header(path: Path, lines: Sequence[str], required: Columns) -> tuple[int, str]:
    """The first line, and the delimiter, that give every required column."""
    delimiters = "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|"

    def absent(header: Sequence[str]) -> list[str]:
        keys = set(map(column_key, header))
        return [role for role, names in required.items() if keys.isdisjoint(map(column_key, names))]

    for number, line in enumerate(lines[:_HEADER_SEARCH_LINES]):
        for delimiter in delimiters:
            if not absent(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])):
                return number, delimiter
    first = [name.strip('" ') for name in re.split("[,;\t|]", lines[0].strip()[:200])]
    role = next(iter(absent(first) or required))
    raise _no_column(path, role, required[role][0], first)


def _quotes_balance(lines: Sequence[str]) -> bool:
    try:
        for _ in csv.reader(lines, delimiter="\t", strict=True):
            pass
    except csv.Error:
        return False
    return True


def _parquet_records(path: Path) -> Records:
    import pyarrow
    import pyarrow.parquet

    number = 0
    try:
        with path.open("rb") as file:
            table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            for batch in table.iter_batches(_PARQUET_ROWS):
                # Without the row labels that pandas adds.
                names = [name for name in batch.schema.names if name != "__index_level_0__"]
                if len(set(names)) < len(names):
                    raise InputError(f"{path}: two columns have the same name. Rename one.")
                for cells in zip(*(_cells(batch[name]) for name in names), strict=True):
                    number += 1
                    yield f"{path}, row {number}", dict(zip(names, cells, strict=True))
    except pyarrow.ArrowException as error:
        raise InputError(f"{path}: this is not a readable Parquet file ({error}).") from None


def _cells(column: Any) -> list[Any]:
    """Vectors stay in NumPy: as Python floats they would take most of the time."""
    from pyarrow import compute, types

    if (
        types.is_floating(getattr(column.type, "value_type", column.type))
        and column.type.num_fields
    ):
        sizes = compute.list_value_length(column).unique().to_pylist()
        if len(sizes) == 1 and (sizes[0] or 0) >= _SHORTEST_VECTOR:
            return list(column.flatten().to_numpy(zero_copy_only=False).reshape(-1, sizes[0]))
    return column.to_pylist()
