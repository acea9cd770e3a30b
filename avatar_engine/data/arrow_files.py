"""The rows of Parquet and Arrow files."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from avatar_engine.core.errors import InputError
from avatar_engine.data.rows import Records

SUFFIXES = (".parquet", ".arrow")
_BATCH_ROWS, _SHORTEST_VECTOR = 4096, 32


def records(path: Path) -> Records:
    number = 0
    with _opened(path) as (schema, batches):
        # Without the row labels that pandas adds.
        names = [name for name in schema.names if name != "__index_level_0__"]
        if len(set(names)) < len(names):
            raise InputError(f"{path}: two columns have the same name. Rename one.")
        for batch in batches:
            for cells in zip(*(_cells(batch[name]) for name in names), strict=True):
                number += 1
                yield f"{path}, row {number}", dict(zip(names, cells, strict=True))


def metadata(path: Path) -> dict[bytes, bytes]:
    with _opened(path) as (schema, _):
        return schema.metadata or {}


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, Iterator[Any]]]:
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


def _cells(column: Any) -> list[Any]:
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
