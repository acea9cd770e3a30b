"""A knowledge base as `nodes` and `edges` files."""

import json
import logging
from collections.abc import Container, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from avatar_engine.core import text
from avatar_engine.core.errors import InputError
from avatar_engine.knowledge.base import KnowledgeBase
from avatar_engine.knowledge.networkx_form import DEFAULT_RELATION, Edge
from avatar_engine.knowledge.nodes import DEFAULT_TYPE, Node
from avatar_engine.task.config import ColumnNames
from avatar_engine.task.table import SUFFIXES, Row, as_text, read_table

log = logging.getLogger(__name__)

_NODE_COLUMNS = {
    "node_id": ["id", "node_id", "_id"],
    "type": ["type"],
    "name": ["name", "title"],
    "text": ["text", "description"],
    "aliases": ["aliases"],
    "vector": ["vector", "embedding"],
}
_EDGE_COLUMNS = {
    "source": ["source", "head"],
    "relation": ["relation", "type"],
    "target": ["target", "tail"],
}


def find_table(folder: Path, *stems: str) -> Path | None:
    """The one table in a folder that goes by any of these names."""
    found = sorted(
        path
        for path in folder.iterdir()
        if path.stem.lower() in stems and path.is_file() and path.suffix.lower() in SUFFIXES
    )
    if len(found) > 1:
        raise InputError(f"{folder} has both {found[0].name} and {found[1].name}. Keep one.")
    if not found:
        for path in folder.iterdir():
            if path.stem.lower() in stems and path.suffix.lower() in (".xlsx", ".xls", ".txt"):
                raise InputError(f"{path}: save this file as one of {', '.join(SUFFIXES)}.")
    return found[0] if found else None


def read_knowledge(folder: Path, names: ColumnNames) -> KnowledgeBase:
    path = find_table(folder, "nodes")
    if path is None:
        raise InputError(
            f"{folder} has no nodes file, such as nodes.jsonl or nodes.csv, to retrieve from. "
            "`avatar init` writes a task to copy."
        )
    rows = read_table(path, names.over(_NODE_COLUMNS), ["node_id", *names.chosen(_NODE_COLUMNS)])
    if not rows:
        raise InputError(f"{path} has no rows. Add a row for each node.")
    by_id: dict[str, Row] = {}
    for row in rows:
        if not (node_id := row.text("node_id")):
            raise row.error("the id is empty. Fill it in or remove the row.")
        if (first := by_id.setdefault(node_id, row)) is not row:
            raise row.error(
                f"the id {node_id!r} is already used at {first.where}. Give each node its own id."
            )
    nodes = [_node(node_id, row) for node_id, row in by_id.items()]
    edges = find_table(folder, "edges")
    kb = KnowledgeBase(nodes, _edges(edges, names, by_id) if edges else (), _vectors(by_id))
    if kb.nodes.fields and not any(row.text("name") or row.text("text") for row in rows):
        log.warning(
            '%s has no name column, so nodes go by their ids. Put name = "a column" under '
            "[columns] in task.toml.",
            path,
        )
    _warn_of_twins(path, "types", kb.nodes.type_names)
    if edges and not kb.edge_count:
        log.warning("%s has no rows, so the task has no edges of its own.", edges)
    elif edges:
        _warn_of_twins(edges, "relations", kb.graph.relations)
    return kb


def write_knowledge(folder: Path, kb: KnowledgeBase) -> None:
    write_rows(folder / "nodes.jsonl", (_node_row(kb, n) for n in range(len(kb.nodes))))
    if edges := [dict(zip(_EDGE_COLUMNS, edge, strict=True)) for edge in kb.edges()]:
        write_rows(folder / "edges.jsonl", edges)


def write_rows(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    with path.open("w", encoding="utf-8", newline="\n") as file:
        file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def _warn_of_twins(path: Path, kind: str, names: Iterable[str]) -> None:
    seen: dict[str, str] = {}
    for name in names:
        if (twin := seen.setdefault(text.spoken(name), name)) != name:
            log.warning("%s: %r and %r count as different %s.", path, twin, name, kind)
            return


def _node_row(kb: KnowledgeBase, position: int) -> dict[str, Any]:
    node = kb.nodes[position]
    row: dict[str, Any] = {"id": node.id, "type": node.type, "name": node.name, "text": node.text}
    if node.aliases:
        row["aliases"] = node.aliases
    if kb.ready_vectors is not None:
        row["vector"] = kb.ready_vectors[position].tolist()
    return row | dict(node.fields)


def _node(node_id: str, row: Row) -> Node:
    fields = {key: content for key, value in row.extra.items() if (content := as_text(value))}
    name, content = row.text("name"), row.text("text")
    return Node(
        id=node_id,
        type=row.text("type") or DEFAULT_TYPE,
        name=name if name or content else node_id,
        text=content,
        aliases=row.items("aliases", "|;"),
        fields=fields,
    )


def _edges(path: Path, names: ColumnNames, ids: Container[str]) -> Iterator[Edge]:
    required = ["source", "target", *names.chosen(_EDGE_COLUMNS)]
    for row in read_table(path, names.over(_EDGE_COLUMNS), required):
        source, target = row.need("source"), row.need("target")
        for end, node_id in (("source", source), ("target", target)):
            if node_id not in ids:
                raise row.error(
                    f"the edge's {end} {node_id!r} is not the id of any node. "
                    "Add the node or remove the edge."
                )
        yield source, row.text("relation") or DEFAULT_RELATION, target


def _vectors(rows: Mapping[str, Row]) -> dict[str, Any] | None:
    if not any(row.values.get("vector") for row in rows.values()):
        return None
    vectors, width = {}, None
    for node_id, row in rows.items():
        value = row.values.get("vector")
        try:
            vector = np.array(
                value.strip("[] ").replace(",", " ").split() if isinstance(value, str) else value,
                np.float32,
            )
        except (TypeError, ValueError):
            vector = np.empty(0, np.float32)
        width = width or vector.size
        if not width or vector.shape != (width,) or not np.isfinite(vector).all():
            raise row.error("vector must be a list of numbers, as long as every other node's.")
        vectors[node_id] = vector
    return vectors
