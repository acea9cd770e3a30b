"""A knowledge base in Parquet files, so that a run does not depend on its task's folder."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from avatar_engine.knowledge.base import KnowledgeBase
from avatar_engine.knowledge.nodes import Node

_TEXT = pa.string()
_NODES = pa.schema(
    [
        *((name, _TEXT) for name in ("id", "type", "name", "text")),
        ("aliases", pa.list_(_TEXT)),
        ("fields", pa.map_(_TEXT, _TEXT)),
    ]
)
_EDGES = pa.schema([(name, _TEXT) for name in ("source", "relation", "target")])


def save(kb: KnowledgeBase, folder: Path) -> None:
    folder.mkdir()
    nodes = [kb.nodes[position] for position in range(len(kb.nodes))]
    columns = {name: [getattr(node, name) for node in nodes] for name in _NODES.names}
    pq.write_table(pa.table(columns, _NODES), folder / "nodes.parquet", compression="zstd")
    edges = [list(column) for column in zip(*kb.edges(), strict=True)] or [[], [], []]
    pq.write_table(pa.table(edges, schema=_EDGES), folder / "edges.parquet", compression="zstd")
    if kb.ready_vectors is not None:
        np.save(folder / "vectors.npy", kb.ready_vectors)


def load(folder: Path) -> KnowledgeBase:
    columns = pq.ParquetFile(folder / "nodes.parquet").read().to_pydict()
    rows = zip(*(columns[name] for name in _NODES.names), strict=True)
    nodes = [Node(i, kind, name, text, tuple(a), dict(f)) for i, kind, name, text, a, f in rows]
    edges = pq.ParquetFile(folder / "edges.parquet").read().to_pydict()
    vectors = None
    if (folder / "vectors.npy").exists():
        vectors = dict(zip(columns["id"], np.load(folder / "vectors.npy"), strict=True))
    return KnowledgeBase(nodes, zip(*(edges[name] for name in _EDGES.names), strict=True), vectors)
