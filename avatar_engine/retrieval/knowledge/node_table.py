"""Turning a stream of nodes into the Arrow table behind `Nodes`."""

import json
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from avatar_engine.core.data import Array, encodable
from avatar_engine.core.errors import InputError, suggest
from avatar_engine.retrieval.knowledge.columns import BATCH, TEXT, key_of
from avatar_engine.retrieval.knowledge.nodes import FIELD, Node, Nodes


def build(nodes: Iterable[Node], candidates: Sequence[str] = ()) -> tuple[Nodes, Array]:
    """Also returns, for each position, the node's place in the stream."""
    columns = _columns(nodes)
    order = _order(columns["id"])
    is_sorted = bool((order[1:] > order[:-1]).all())
    for name, column in columns.items():
        whole = column.combine_chunks()
        whole = whole.fill_null("") if whole.null_count else whole
        columns[name] = whole if is_sorted else whole.take(order)
    ids = columns["id"]
    if len(twice := ids[1:].filter(pc.equal(ids[1:], ids[:-1]))):
        raise InputError(f"two nodes have the id {twice[0].as_py()!r}. Give each its own.")
    types = sorted(columns["type"].unique().to_pylist())
    columns["type"] = pc.index_in(columns["type"], pa.array(types, TEXT))
    named = [candidates] if isinstance(candidates, str) else list(candidates)
    if unknown := [name for name in named if name not in types]:
        hint = suggest(unknown[0], types)
        raise InputError(f"candidates: no node has the type {unknown[0]!r}.{hint}")
    keys = {name: key_of(column) for name, column in columns.items()}
    about = json.dumps({"types": types, "candidates": named, "keys": keys})
    return Nodes(pa.table(columns, metadata={"nodes": about})), order


def _columns(nodes: Iterable[Node]) -> dict[str, Any]:
    stream, tables = iter(nodes), []
    while batch := list(islice(stream, BATCH)):
        columns = {
            name: pa.array([encodable(getattr(node, name)) for node in batch], TEXT)
            for name in ("id", "type", "name", "text")
        }
        aliases = [[*map(encodable, node.aliases)] for node in batch]
        columns["aliases"] = pa.array(aliases, pa.large_list(TEXT))
        for key in {key for node in batch for key in node.fields}:
            values = [encodable(node.fields.get(key, "")) for node in batch]
            columns[FIELD + encodable(key)] = pa.array(values, TEXT)
        tables.append(pa.table(columns))
    if not tables:
        raise InputError("the knowledge base has no nodes.")
    table = pa.concat_tables(tables, promote_options="default")
    return {name: table[name] for name in sorted(table.column_names)}


def _order(ids: Any) -> Array:
    """As `Nodes` looks ids up."""
    is_number = pc.ascii_is_decimal(ids)
    digits = pc.if_else(is_number, pc.utf8_ltrim(ids, "0"), ids)
    keys = [pc.invert(is_number), pc.if_else(is_number, pc.binary_length(digits), 0), digits, ids]
    table = pa.table(keys, names=list("abcd"))
    return pc.sort_indices(table, [(name, "ascending") for name in "abcd"]).to_numpy()
