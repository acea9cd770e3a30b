"""Changing a knowledge base by files of nodes and edges."""

import dataclasses
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from avatar_engine.core.data import Array
from avatar_engine.core.errors import InputError
from avatar_engine.data import graph_files
from avatar_engine.data.config import TaskConfig
from avatar_engine.data.image_files import read_image_folder
from avatar_engine.data.knowledge_files import read_tables
from avatar_engine.models.embedding import embed_cached
from avatar_engine.retrieval.knowledge.base import KnowledgeBase, from_columns
from avatar_engine.retrieval.knowledge.graph import Edges
from avatar_engine.retrieval.knowledge.nodes import Node, Nodes, build_nodes
from avatar_engine.retrieval.knowledge.vectors import NodeVectors
from avatar_engine.retrieval.signals import WHOLE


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
    given = read_image_folder(nodes) if nodes.is_dir() else None
    for path in filter(None, (None if given else nodes, edges)):
        if not path.is_file():
            raise InputError(f"there is no file {path}.")
    given = given or read_tables(nodes, None, None, config.model_copy(update={"candidates": ()}))
    known = sum(node in old.nodes for node in given.nodes.ids)
    replace = 2 * known > len(old.nodes) if replace is None else replace
    kept = () if replace else (node for node in _each(old.nodes) if node.id not in given.nodes)
    types = {*given.nodes.type_names, *(() if replace else old.nodes.type_names)}
    candidates = [name for name in old.nodes.candidate_types if name in types]
    new, _ = build_nodes(chain(_each(given.nodes), kept), candidates)

    moved = np.array([new.position(node) if node in new else -1 for node in old.nodes.ids])
    stayed = np.flatnonzero(moved >= 0).tolist()
    same = np.array([n for n in stayed if _content(old.nodes, n) == _content(new, moved[n])], int)
    parts = [] if replace and edges else [(old.edge_list, moved)]
    if edges:
        parts.append((graph_files.read_edges(edges, config.columns, new), np.arange(len(new))))
    kb = from_columns(new, _joined(parts, len(new)), _ready_vectors(old, given, new, same, moved))
    counts = (len(new) - len(stayed), len(stayed) - len(same), len(moved) - len(stayed), len(same))
    return kb, Changes(*counts)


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
    old: KnowledgeBase, given: KnowledgeBase, new: Nodes, same: Array, moved: Array
) -> NodeVectors | None:
    """Where the nodes came with vectors, a new one that brings none is embedded by their model."""
    brought = given.vectors_by_id() or {}
    if not (old.has_ready_vectors and old.vectors):
        is_whole = len(brought) == len(new)
        return (
            NodeVectors.precomputed(np.stack(list(brought.values())), len(new))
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
