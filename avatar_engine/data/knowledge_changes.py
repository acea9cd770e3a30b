"""Changing a knowledge base by files of nodes and edges."""

import dataclasses
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from avatar_engine.core.data import Array
from avatar_engine.core.errors import InputError, suggest
from avatar_engine.data import graph_files
from avatar_engine.data.config import TaskConfig
from avatar_engine.data.image_files import read_image_folder
from avatar_engine.data.knowledge_files import NodeColumns, node_columns, read_nodes
from avatar_engine.data.rows import References
from avatar_engine.models.embedding import embed_cached
from avatar_engine.retrieval.knowledge.base import KnowledgeBase, from_columns
from avatar_engine.retrieval.knowledge.graph import Edges
from avatar_engine.retrieval.knowledge.nodes import Node, Nodes, build_nodes
from avatar_engine.retrieval.knowledge.vectors import NodeVectors
from avatar_engine.retrieval.signals import WHOLE

log = logging.getLogger(__name__)

_ROLES = ("type", "name", "text", "aliases", "image")


class Changes(NamedTuple):
    """Counts of nodes."""

    added: int
    changed: int
    removed: int
    unchanged: int


def changed_knowledge(
    old: KnowledgeBase, nodes: Path, edges: Path | None, config: TaskConfig, replace: bool | None
) -> tuple[KnowledgeBase, Changes]:
    """With `replace`, the files are the whole knowledge base. Without, they add to it.

    By default they replace it if they have most of its ids. Where no edges replace them, the old
    ones stay between the nodes that do. `nodes` may also be a folder of images.
    """
    folder = read_image_folder(nodes) if nodes.is_dir() else None
    for path in filter(None, (None if folder else nodes, edges)):
        if not path.is_file():
            raise InputError(f"there is no file {path}.")
    given = folder or read_nodes(
        nodes, config.model_copy(update={"candidates": ()}), is_whole=False
    )
    if folder:
        listed = list(_of_folder(old.nodes, folder.nodes))
    else:
        listed = list(_of_table(old.nodes, given.nodes, nodes, node_columns(nodes, config)))
    ids = {node.id for node in listed}
    replace = (
        2 * sum(map(old.nodes.__contains__, ids)) > len(old.nodes) if replace is None else replace
    )
    others = (node for node in _each(old.nodes) if node.id not in ids)
    whole = [*listed, *(node for node in others if not replace or (folder and not node.image))]
    types = {node.type for node in whole}
    new, _ = build_nodes(whole, [name for name in old.nodes.candidate_types if name in types])
    vectors = (given.vectors_by_id() or {}).values()
    brought = dict(zip((node.id for node in listed), vectors, strict=False))

    moved = np.array([new.position(node) if node in new else -1 for node in old.nodes.ids])
    stayed = np.flatnonzero(moved >= 0).tolist()
    same = np.array([n for n in stayed if _content(old.nodes, n) == _content(new, moved[n])], int)
    parts = [] if replace and edges else [(old.edge_list, moved)]
    if edges:
        parts.append((graph_files.read_edges(edges, config.columns, new), np.arange(len(new))))
    kb = from_columns(new, _joined(parts, len(new)), _ready_vectors(old, brought, new, same, moved))
    counts = (len(new) - len(stayed), len(stayed) - len(same), len(moved) - len(stayed), len(same))
    return kb, Changes(*counts)


def _of_table(old: Nodes, given: Nodes, path: Path, columns: NodeColumns) -> Iterator[Node]:
    """A known node keeps whatever the table has no column for. Its id may have lost its zeros."""
    named = References(old)
    if odd := [name for name in given.fields if name not in old.fields]:
        message = "%s: the run's nodes have no column %r, so no rule reads it.%s"
        log.warning(message, path, odd[0], suggest(odd[0], old.fields))
    for node in _each(given):
        known = named(str(path), node.id)
        if known not in old or (known != node.id and known in given):
            yield node
            continue
        was = old[old.position(known)]
        kept = {role: getattr(was, role) for role in _ROLES if role not in columns.roles}
        if node.name == node.id and not was.name:  # it stands in for a name that is blank
            kept["name"] = ""
        unlisted = {name: value for name, value in was.fields.items() if name not in columns.names}
        kept["fields"] = {**unlisted, **node.fields}
        has_same_image = "image" not in columns.roles or _image_key(given, node) == _image_key(
            old, was
        )
        regions = node.regions or (was.regions if has_same_image else ())
        yield dataclasses.replace(node, id=known, regions=regions, **kept)


def _of_folder(old: Nodes, given: Nodes) -> Iterator[Node]:
    """An image belongs to the nodes that have its place, its path as their id, or its bytes."""
    owners: dict[str | None, list[Node]] = {}
    for position in old.with_images.tolist():
        for mark in (old.image_keys[position], old.image(position), old.ids[position]):
            owners.setdefault(mark, []).append(old[position])
    found: dict[str, Node] = {}
    for node in _each(given):
        marks = (node.image, node.id, _image_key(given, node))
        for each in next(filter(None, map(owners.get, marks)), [node]):
            found[each.id] = dataclasses.replace(each, image=node.image)
    return iter(found.values())


def _image_key(nodes: Nodes, node: Node) -> str:
    return nodes.image_keys[nodes.position(node.id)]


def _content(nodes: Nodes, position: int) -> tuple[Node, str]:
    """An image counts by its bytes, wherever it lies."""
    return dataclasses.replace(nodes[position], image=None), nodes.image_keys[position]


def _each(nodes: Nodes) -> Iterator[Node]:
    return map(nodes.__getitem__, range(len(nodes)))


def _joined(parts: Iterable[tuple[Edges, Array]], size: int) -> Edges:
    """Each part comes with the new position of each of its nodes, or -1."""
    names, blocks = list[str](), []
    for edges, moved in parts:
        for name, ends in zip(edges.relations, edges.by_relation(), strict=True):
            source, target = moved[ends][:, (moved[ends] >= 0).all(axis=0)]
            blocks.append((source, np.full(len(source), len(names)), target))
            names.append(name)
    return Edges.of(blocks, names, size)


def _ready_vectors(
    old: KnowledgeBase, brought: dict[str, Array], new: Nodes, same: Array, moved: Array
) -> NodeVectors | None:
    """Where the nodes came with vectors, a new one that brings none is embedded by their model."""
    if not (old.has_ready_vectors and old.vectors):
        is_whole = len(brought) == len(new)
        return (
            NodeVectors.precomputed(np.stack([brought[node] for node in new.ids]), len(new))
            if is_whole
            else None
        )
    earlier = old.vectors.of_nodes()
    matrix = np.zeros((len(new), earlier.matrix.shape[1]), np.float32)
    matrix[moved[same]] = earlier.of(same)
    for node, vector in brought.items():
        if len(vector) != matrix.shape[1]:
            raise InputError(
                f"the new vectors have {len(vector)} numbers, and the old {matrix.shape[1]}."
            )
        matrix[new.position(node)] = vector
    lacking = np.setdiff1d(
        np.arange(len(new)), [*moved[same], *map(new.position, brought)]
    ).tolist()
    if texts := [new.column(WHOLE)[node] for node in lacking]:
        matrix[lacking] = embed_cached(old.vectors.embedder, texts, "Embedding new nodes")
    return NodeVectors.precomputed(matrix, len(new))
