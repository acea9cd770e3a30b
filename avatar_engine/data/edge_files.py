"""Reading a table of edges: row by row with every check, or by columns if it is large."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from avatar_engine.core.data import Array
from avatar_engine.core.errors import InputError
from avatar_engine.data.config import ColumnNames
from avatar_engine.data.references import References
from avatar_engine.data.rows import Columns, NoColumnError
from avatar_engine.data.stray_rows import may_be_stray
from avatar_engine.data.table import roles_of, stream_table
from avatar_engine.retrieval.knowledge.base import edge_array
from avatar_engine.retrieval.knowledge.columns import TEXT
from avatar_engine.retrieval.knowledge.edges import Edges
from avatar_engine.retrieval.knowledge.networkx_form import DEFAULT_RELATION, Edge
from avatar_engine.retrieval.knowledge.nodes import Nodes

COLUMNS = {
    "source": ["source", "head", "from", "source_id", "subject"],
    "relation": ["relation", "type", "relationship", "predicate", "label"],
    "target": ["target", "tail", "to", "target_id", "object"],
}
_LARGE_FILE = 1 << 20
_ROWS, _BYTES = 1 << 22, 1 << 26


def read_edges(path: Path, names: ColumnNames, nodes: Nodes) -> Edges:
    columns, required = names.over(COLUMNS), ["source", "target", *names.chosen(COLUMNS)]
    if path.is_file() and path.stat().st_size > _LARGE_FILE:
        relations: list[str] = []
        try:
            batches = _batches(path, columns, required)
            header = [name for usual in columns.values() for name in usual]
            return Edges.of(_blocks(path, batches, header, nodes, relations), relations, len(nodes))
        except (pa.ArrowException, _NotPlainError):
            pass  # the rows' reader understands more, and says better what is wrong
    rows = (
        (row.where, (row.need("source"), row.text("relation"), row.need("target")))
        for row in stream_table(path, columns, required)
    )
    return checked(rows, nodes)


def checked(rows: Iterable[tuple[str, Edge]], nodes: Nodes) -> Edges:
    named = References(nodes)

    def node(where: str, end: str, written: str) -> str:
        if written in nodes:
            return written
        if (found := named(where, written)) not in nodes:
            raise _unknown(where, end, written)
        return found

    edges = (
        (node(where, "source", source), relation or DEFAULT_RELATION, node(where, "target", target))
        for where, (source, relation, target) in rows
    )
    return edge_array(nodes, edges)


class _NotPlainError(Exception):
    pass


def _batches(path: Path, columns: Columns, required: list[str]) -> Iterator[dict[str, Any]]:
    def roles(header: list[str]) -> dict[str, str]:
        try:
            return roles_of(path, header, columns, required)
        except NoColumnError:
            raise _NotPlainError from None

    if path.suffix.lower() == ".parquet":
        file = pyarrow.parquet.ParquetFile(path)
        named = roles(file.schema_arrow.names)
        batches = file.iter_batches(_ROWS, columns=list(named))
    elif path.suffix.lower() in (".csv", ".tsv"):
        parsing = pyarrow.csv.ParseOptions(delimiter="\t" if path.suffix.lower() == ".tsv" else ",")
        named = roles(pyarrow.csv.open_csv(path, parse_options=parsing).schema.names)
        as_text = pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(named, TEXT), include_columns=list(named)
        )
        sized = pyarrow.csv.ReadOptions(block_size=_BYTES)
        batches = pyarrow.csv.open_csv(path, sized, parsing, as_text)
    else:
        raise _NotPlainError
    for batch in batches:
        yield {
            role: pc.utf8_trim_whitespace(batch[name].cast(TEXT)).fill_null("")
            for name, role in named.items()
        }


def _blocks(
    path: Path,
    batches: Iterable[dict[str, Any]],
    header: list[str],
    nodes: Nodes,
    relations: list[str],
) -> Iterator[tuple[Array, Array, Array]]:
    done = 0
    for batch in batches:
        size, ends = len(batch["source"]), pa.concat_arrays([batch["source"], batch["target"]])
        found = pc.index_in(ends, nodes.ids.array)
        if found.null_count:
            first = pc.index(found.is_null(), True).as_py()
            node = ends[first].as_py()
            if not node or not node.isascii() or node in References(nodes):
                raise _NotPlainError
            if may_be_stray(node, header):
                raise _NotPlainError
            end = "source" if first < size else "target"
            raise _unknown(f"{path}, row {done + first % size + 1}", end, node)
        said = batch["relation"] if "relation" in batch else pa.repeat("", size)
        coded, positions, done = said.dictionary_encode(), found.to_numpy(), done + size
        codes = coded.indices.to_numpy() + len(relations)
        relations += (name or DEFAULT_RELATION for name in coded.dictionary.to_pylist())
        yield positions[:size], codes, positions[size:]


def _unknown(where: str, end: str, node: str) -> InputError:
    return InputError(
        f"{where}: the edge's {end} {node!r} is not the id of any node. "
        "Add the node or remove the edge."
    )
