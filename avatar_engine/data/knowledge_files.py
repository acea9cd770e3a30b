"""A knowledge base as `nodes` and `edges` files."""

import json
import logging
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from avatar_engine.core import text
from avatar_engine.core.data import Array
from avatar_engine.core.errors import InputError
from avatar_engine.core.images import ImageError, write_image
from avatar_engine.data import graph_files
from avatar_engine.data.config import ColumnNames, TaskConfig
from avatar_engine.data.image_files import IMAGE, ImageCells, read_image_folder
from avatar_engine.data.regions import read_regions, with_regions
from avatar_engine.data.rows import Row, as_text, unrounded
from avatar_engine.data.table import find_table, stream_table
from avatar_engine.data.text_files import kind_of
from avatar_engine.data.workbooks import file_of
from avatar_engine.retrieval.knowledge import saved
from avatar_engine.retrieval.knowledge.base import KnowledgeBase, from_columns
from avatar_engine.retrieval.knowledge.graph import Edges
from avatar_engine.retrieval.knowledge.nodes import DEFAULT_TYPE, Node, build_nodes
from avatar_engine.retrieval.knowledge.vectors import NodeVectors, VectorSpool

log = logging.getLogger(__name__)

_NODE_COLUMNS = {
    "node_id": ["id", "node_id", "_id"],
    "type": ["type"],
    "name": ["name", "title"],
    "text": ["text", "description"],
    "aliases": ["aliases"],
    "vector": ["vector", "embedding"],
    IMAGE: [IMAGE],
}
_VERSION = "4"  # raise when files are read in another way
_BAD_VECTOR = "vector must be a list of numbers, as long as every other node's."
_WORTH_KEEPING = 1 << 24


def has_knowledge(folder: Path) -> bool:
    return bool(find_table(folder, "nodes") or graph_files.find(folder))


def knowledge_tables(folder: Path) -> list[Path]:
    """Those that `read_knowledge` reads."""
    listed, edges = find_table(folder, "nodes"), find_table(folder, "edges")
    graph = None if edges and listed else graph_files.find(folder)
    regions = listed and find_table(folder, "regions")
    return [path for path in (listed, listed and edges, graph, regions) if path]


def read_knowledge(folder: Path, config: TaskConfig, nodes: str = "nodes") -> KnowledgeBase:
    """`folder` may be a workbook. Large files are read once, and then opened from the cache."""
    listed, edges = find_table(folder, nodes), find_table(folder, "edges")
    graph = None if edges and listed else graph_files.find(folder)
    if listed and graph and kind_of(graph) in (".graphml", ".nt"):
        raise InputError(f"{folder} has both {listed.name} and {graph.name}. Keep one.")
    if listed:
        read = partial(_read_tables, listed, edges, graph, config)
    elif graph:
        read = partial(graph_files.read_graph, graph, config)
    elif kb := read_image_folder(folder):
        return kb
    else:
        raise InputError(
            f"{folder} has no nodes file, such as nodes.jsonl or nodes.csv, to retrieve from. "
            "`avatar init` writes a task to copy."
        )
    files = [file_of(path) for path in (listed, edges, graph) if path]
    if sum(path.stat().st_size for path in files) < _WORTH_KEEPING:
        return read()
    how = _VERSION + config.model_dump_json(include={"columns", "candidates", "images"})
    kb = saved.build_cached(files, how, read)
    return read() if kb.nodes.has_images else kb  # they may have changed, though no table has


class NodeColumns(NamedTuple):
    """The `roles` that a table of nodes has a column for, and the `names` of all its columns."""

    roles: set[str]
    names: set[str]


def node_columns(path: Path, config: TaskConfig) -> NodeColumns:
    found = NodeColumns(set(), set())
    for row in stream_table(path, config.columns.over(_NODE_COLUMNS), ["node_id"]):
        found.roles.update(row.values)
        found.names.update(row.extra, row.names.values())
    return found


def read_nodes(path: Path, config: TaskConfig, is_whole: bool = True) -> KnowledgeBase:
    """With no edges. Unless the table `is_whole`, it may lack columns that task.toml names."""
    spool, cells = VectorSpool(), ImageCells(file_of(path).parent, config)
    try:
        stream = _with_regions(_nodes(path, config.columns, spool, cells, is_whole), path.parent)
        nodes, order = build_nodes(stream, config.candidates)
    except ImageError as error:
        raise cells.located(error) from None
    ready = NodeVectors.precomputed(spool.matrix(order), len(nodes)) if spool.width else None
    return from_columns(nodes, Edges.of([], [], len(nodes)), ready)


def _read_tables(
    path: Path, table: Path | None, triples: Path | None, config: TaskConfig
) -> KnowledgeBase:
    listed = read_nodes(path, config)
    nodes = listed.nodes
    if table:
        edges = graph_files.read_edges(table, config.columns, nodes)
    else:
        edges = graph_files.checked(graph_files.triples(triples) if triples else (), nodes)
    if nodes.fields and not nodes.texts.filled and nodes.names.key == nodes.ids.key:
        log.warning(
            '%s has no name column, so nodes go by their ids. Put name = "a column" under '
            "[columns] in task.toml.",
            path,
        )
    _warn_of_twins(path, "types", nodes.type_names)
    if (file := table or triples) and not len(edges):
        log.warning("%s has no rows, so the task has no edges of its own.", file)
    elif file:
        _warn_of_twins(file, "relations", edges.relations)
    return from_columns(nodes, edges, listed.ready_vectors)


def _with_regions(nodes: Iterable[Node], folder: Path) -> Iterable[Node]:
    if (table := find_table(folder, "regions")) is None:
        return nodes
    nodes = list(nodes)
    sources = {node.id: node.image for node in nodes if node.image}
    found = read_regions(table, sources) if sources else {}
    return (with_regions(node, found[node.id]) if node.id in found else node for node in nodes)


def _nodes(
    path: Path, names: ColumnNames, spool: VectorSpool, cells: ImageCells, is_whole: bool
) -> Iterator[Node]:
    chosen = [role for role in names.chosen(_NODE_COLUMNS) if role != IMAGE]  # or the examples'
    required = ["node_id", *(chosen if is_whole else ())]
    rows, seen, bare = partial(stream_table, path, names.over(_NODE_COLUMNS), required), set(), None
    for row in rows():
        if not (node_id := unrounded(row.where, row.text("node_id"))):
            raise row.error("the id is empty. Fill it in or remove the row.")
        if node_id in seen:
            first = next(each for each in rows() if each.text("node_id") == node_id)
            raise row.error(
                f"the id {node_id!r} is already used at {first.where}. Give each node its own id."
            )
        seen.add(node_id)
        if (vector := _vector(row, spool.width)) is None:
            bare = bare or row
        else:
            spool.add(vector)
        if bare and spool.width:
            raise bare.error(_BAD_VECTOR)
        yield _node(node_id, row, cells.source(row, path))
    if not seen:
        raise InputError(f"{path} has no rows. Add a row for each node.")


def write_knowledge(folder: Path, kb: KnowledgeBase) -> None:
    nodes, vectors = map(kb.nodes.__getitem__, range(len(kb.nodes))), kb.vectors_by_id() or {}
    rows = (_node_row(node, vectors.get(node.id)) | _copied_image(node, folder) for node in nodes)
    write_rows(folder / "nodes.jsonl", rows)
    if kb.edge_count:
        edges = (dict(zip(graph_files.COLUMNS, edge, strict=True)) for edge in kb.edges())
        write_rows(folder / "edges.jsonl", edges)


def _copied_image(node: Node, folder: Path) -> dict[str, str]:
    """Its cell."""
    return {IMAGE: write_image(node.image, folder)} if node.image else {}


def write_rows(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    with path.open("w", encoding="utf-8", newline="\n") as file:
        file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def _warn_of_twins(path: Path, kind: str, names: Iterable[str]) -> None:
    seen: dict[str, str] = {}
    for name in names:
        if (twin := seen.setdefault(text.spoken(name), name)) != name:
            log.warning("%s: %r and %r count as different %s.", path, twin, name, kind)
            return


def _node_row(node: Node, vector: Array | None) -> dict[str, Any]:
    row: dict[str, Any] = {"id": node.id, "type": node.type, "name": node.name, "text": node.text}
    if node.aliases:
        row["aliases"] = node.aliases
    if vector is not None:
        row["vector"] = vector.tolist()
    return row | dict(node.fields)


def _node(node_id: str, row: Row, image: str | None) -> Node:
    fields = {key: content for key, value in row.extra.items() if (content := as_text(value))}
    if not image and isinstance(cell := row.values.get(IMAGE), str | int | float) and as_text(cell):
        fields[row.names[IMAGE]] = as_text(cell)
    name, content = row.text("name"), row.text("text")
    return Node(
        id=node_id,
        type=row.text("type") or DEFAULT_TYPE,
        name=name if name or content or image else node_id,
        text=content,
        aliases=row.items("aliases", "|;\n"),
        fields=fields,
        image=image,
    )


def _vector(row: Row, width: int) -> Array | None:
    value = row.values.get("vector")
    if not isinstance(value, np.ndarray) and not value:
        return None
    try:
        listed = value.strip("[] ").replace(",", " ").split() if isinstance(value, str) else value
        vector = np.asarray(listed, np.float32)
    except (TypeError, ValueError):
        raise row.error(_BAD_VECTOR) from None
    if not vector.size or vector.shape != (width or vector.size,) or not np.isfinite(vector).all():
        raise row.error(_BAD_VECTOR)
    return vector
