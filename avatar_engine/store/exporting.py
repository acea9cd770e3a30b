"""A query's rows as a file."""

import csv
import json
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import duckdb

from avatar_engine.core.data import csv_safe, jsonable
from avatar_engine.core.errors import InputError

_BATCH = 10_000


def checked(path: Path) -> Path:
    if path.suffix.lower() not in _WRITERS:
        raise InputError(f"{path}: give a name that ends in {', '.join(_WRITERS)}.")
    if path.exists():
        raise InputError(f"{path} already exists, and is never overwritten. Choose a new --out.")
    if not path.parent.is_dir():
        raise InputError(f"there is no folder {path.parent}. Create it, or choose another --out.")
    return path


def write(path: Path, names: Sequence[str], result: duckdb.DuckDBPyConnection) -> int:
    """The file appears only once it is whole."""
    draft = path.with_name(f".{path.name}")
    try:
        count = _WRITERS[path.suffix.lower()](draft, names, result)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    return count


def _parquet(path: Path, names: Sequence[str], result: duckdb.DuckDBPyConnection) -> int:
    import pyarrow as pa
    import pyarrow.parquet as pq

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*extra copy")
        batches: Any = result.to_arrow_reader(_BATCH)
    count = 0
    schema = pa.schema(f.with_name(name) for f, name in zip(batches.schema, names, strict=True))
    if spans := [field.name for field in schema if pa.types.is_interval(field.type)]:
        raise InputError(f"Parquet cannot hold the interval {spans[0]}. Put it in epoch(...).")
    with pq.ParquetWriter(path, schema, compression="zstd") as file:
        for batch in batches:
            file.write_batch(batch.rename_columns(names))
            count += len(batch)
    return count


def _jsonl(path: Path, names: Sequence[str], result: duckdb.DuckDBPyConnection) -> int:
    count = 0
    with path.open("w", encoding="utf-8") as file:
        for row in _rows(result):
            file.write(_json(dict(zip(names, row, strict=True))) + "\n")
            count += 1
    return count


def _csv(path: Path, names: Sequence[str], result: duckdb.DuckDBPyConnection) -> int:
    count = 0
    with path.open("w", encoding="utf-8-sig", newline="") as file:  # the mark is for Excel
        writer = csv.writer(file)
        writer.writerow(map(_cell, names))
        for row in _rows(result):
            writer.writerow(map(_cell, row))
            count += 1
    return count


def _rows(result: duckdb.DuckDBPyConnection) -> Iterator[Sequence[Any]]:
    while rows := result.fetchmany(_BATCH):
        yield from rows


def _cell(value: Any) -> Any:
    if isinstance(value, list | tuple | dict):
        return _json(value)
    return csv_safe(value) if isinstance(value, str) else value


def _json(value: Any) -> str:
    return json.dumps(jsonable(value), ensure_ascii=False)


_WRITERS = {".csv": _csv, ".jsonl": _jsonl, ".parquet": _parquet}
