"""Dense retrieval: the nodes' embeddings, cosine similarity and nearest-neighbour search."""

import tempfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from sys import getsizeof
from typing import Any

import numpy as np
from scipy import sparse

from avatar_engine.core import text
from avatar_engine.core.data import Array, digest
from avatar_engine.core.errors import InputError
from avatar_engine.core.memo import MB, ByteCache
from avatar_engine.core.metrics import top
from avatar_engine.core.progress import progress
from avatar_engine.models.cache import cached, cached_array, unnoted, unsealed_array
from avatar_engine.models.cache_space import cache_folder
from avatar_engine.models.embedding import Embedder, embed_cached, is_unit, unit
from avatar_engine.retrieval.knowledge.graph import Edges
from avatar_engine.retrieval.knowledge.nodes import BATCH, Nodes
from avatar_engine.retrieval.knowledge.sparse import find_sorted
from avatar_engine.retrieval.signals import NEIGHBOURS, WHOLE

Known = Iterable[tuple[str, Array]]
"""Texts with their vectors."""

_FEW_QUERIES, _BLOCK = 16, 32
_WORTH_AN_INDEX = 25_000

_VERSION = "1"  # raise when the index is built in another way
_LISTS_PER_ROOT = 2
_TRAINING_PER_LIST = 40
_PROBES = 48


@dataclass(frozen=True)
class NodeVectors:
    """A matrix of unit vectors, with a row for each of `size` nodes or only for the `owners`.

    The other nodes' vectors are 0. A large matrix is searched through an approximate index.
    """

    matrix: Array
    key: str
    size: int
    owners: Array | None = None

    @classmethod
    def precomputed(cls, matrix: Array, size: int, owners: Array | None = None) -> "NodeVectors":
        return cls(matrix, digest([matrix.data, str(matrix.shape)]), size, owners)

    def of(self, nodes: Array) -> Array:
        if self.owners is None:
            return self.matrix.take(nodes, axis=0)
        rows = find_sorted(self.owners, nodes.astype(self.owners.dtype))
        return self.matrix[rows] * (rows >= 0)[:, None]

    def cosines(self, queries: Array, among: Array | None = None) -> Array:
        if among is not None:  # not by BLAS, whose rounding would depend on a node's place
            return np.einsum("qd,nd->qn", queries, self.of(among))
        if self.owners is None:
            return cosines(queries, self.matrix)
        scores = np.zeros((len(queries), self.size), np.float32)
        scores[:, self.owners] = cosines(queries, self.matrix)
        return scores

    def nearest(self, queries: Array, k: int) -> tuple[Array, Array]:
        """For each query, about the `k` nearest nodes and about their cosines."""
        k = min(k, len(self.matrix))
        if self._index is not None:
            rows, scores = _search_index(self._index, queries, k)
        else:
            every = cosines(queries, self.matrix)
            rows = np.array([top(each, k) for each in every])
            scores = np.take_along_axis(every, rows, axis=1)
        return (rows if self.owners is None else self.owners[rows]).astype(np.int32), scores

    def warm(self) -> "NodeVectors":
        _ = self._index
        return self

    @cached_property
    def _index(self) -> Any:
        if len(self.matrix) < _WORTH_AN_INDEX:
            return None
        return _faiss_index(self.matrix, self.key)


class Vectors:
    """The embeddings of queries and nodes under one model.

    Each field is embedded when it is first used. `precomputed` stands in for whole nodes' vectors.
    A text that the `earlier` version of the knowledge base had keeps its vector.
    """

    def __init__(
        self, nodes: Nodes, edges: Edges, embedder: Embedder, precomputed: NodeVectors | None
    ) -> None:
        self._nodes, self._edges, self.embedder = nodes, edges, embedder
        self.earlier: Vectors | None = None
        self._fields: dict[str, NodeVectors] = {}
        self._queries = ByteCache[str, Array](96 * MB, getsizeof)
        if precomputed is not None:
            given, width = precomputed.matrix.shape[1], self.of_texts(["width"]).shape[1]
            if given != width:
                raise InputError(
                    f"the nodes' vectors have {given} numbers but the embedding model "
                    f"gives {width}. Set --embedding-model to the model that made them."
                )
            self._fields[WHOLE] = precomputed

    def of_texts(self, texts: Sequence[str]) -> Array:
        """Queries' vectors are remembered in memory only, unless they were paid for."""
        return np.stack(self._queries.many(texts, self._embed))

    def _embed(self, texts: list[str]) -> list[Array]:
        """Each row is a copy, since a view would keep its whole batch in memory."""
        if self.embedder.paid:
            return [row.copy() for row in embed_cached(self.embedder, texts, None)]
        return [row.copy() for row in self.embedder.embed(texts)]

    def of_nodes(self, field: str = WHOLE) -> NodeVectors:
        if field == NEIGHBOURS and field not in self._fields:
            key = digest([NEIGHBOURS, self.of_nodes().key, self._edges.key])
            matrix = cached_array("vectors", key, self._of_neighbours)
            self._fields[field] = NodeVectors(matrix, key, len(matrix))
        if field not in self._fields:
            column = self._nodes.column(field)
            label = "nodes" if field == WHOLE else f"each node's {field}"
            key = digest([self.embedder.key, column.key])

            def known(old: Vectors) -> Known:
                return zip(old._nodes.column(field), old.of_nodes(field).matrix, strict=True)

            self._fields[field] = NodeVectors(
                self._matrix(column, key, label, known), key, len(column)
            )
        return self._fields[field]

    def similarity(
        self, texts: Sequence[str], field: str = WHOLE, among: Array | None = None
    ) -> Array:
        return self.of_nodes(field).cosines(self.of_texts(texts), among)

    def nearest_named(self, queries: Array, k: int) -> tuple[Array, Array]:
        """For each query, the nodes of the `k` nearest names and aliases, and about the cosines.

        Each name is read together with its node's content. Large bases' names are not embedded.
        """
        if self._nodes.is_large:
            return self.of_nodes().nearest(queries, k)
        rows, scores = self._named.nearest(queries, k)
        return self._nodes.all_names.owners[rows], scores

    @cached_property
    def _named(self) -> NodeVectors:
        texts, owners = self._nodes.all_names

        def known(old: Vectors) -> Known:
            texts, owners = old._nodes.all_names
            return zip(texts, unit(2 * old._named.matrix - old.of_nodes().of(owners)), strict=True)

        def build() -> Array:
            names = self._embedded(texts, "names and aliases", known)
            return (names + self.of_nodes().of(owners)) / 2

        key = digest([self.of_nodes().key, self.embedder.key, texts.key])
        return NodeVectors(cached_array("vectors", key, build), key, len(texts))

    def best_chunk(self, texts: Sequence[str], whole: Array | None = None) -> Array:
        """Multi-vector search: each node's best similarity over the chunks of its content.

        A short node is its own chunk; pass `whole` if `similarity` is already at hand.
        """
        long, starts, matrix = self._chunks
        scores = self.similarity(texts) if whole is None else whole.copy()
        if len(long):
            scores[:, long] = np.maximum.reduceat(cosines(self.of_texts(texts), matrix), starts, 1)
        return scores

    def _of_neighbours(self) -> Array:
        size = len(self._nodes)
        links = sparse.csr_array((np.ones(len(self._edges), "f4"), self._edges.ends), (size, size))
        return unit(((links + links.T) > 0).astype("f4") @ self.of_nodes().of(np.arange(size)))

    @cached_property
    def _chunks(self) -> tuple[Array, Array, Array]:
        """The nodes with several chunks, where each one's start, and the chunks' vectors."""
        pieces = [text.chunks(document) for document in self._nodes.column(WHOLE)]
        long = np.flatnonzero([len(parts) > 1 for parts in pieces])
        flat = [part for node in long for part in pieces[node]]
        starts = np.cumsum([0, *(len(pieces[node]) for node in long)])[:-1]
        key = digest([self.embedder.key, *flat])

        def known(old: Vectors) -> Known:
            each = (text.chunks(document) for document in old._nodes.column(WHOLE))
            return zip(
                (p for parts in each if parts[1:] for p in parts), old._chunks[2], strict=True
            )

        return long, starts, self._matrix(flat, key, "passages", known) if flat else np.empty(0)

    def _matrix(
        self, texts: Sequence[str], key: str, label: str, known: Callable[["Vectors"], Known]
    ) -> Array:
        def build() -> Array:
            shipped = unsealed_array("vectors", key)  # making it again could take a server
            if shipped is not None and shipped.shape[:-1] == (len(texts),) and is_unit(shipped):
                return shipped
            return self._embedded(texts, label, known)

        return cached_array("vectors", key, build)

    def _embedded(
        self, texts: Sequence[str], label: str, known: Callable[["Vectors"], Known]
    ) -> Array:
        label = f"Embedding {label} (once)"
        if self.earlier is None:
            return embed_cached(self.embedder, texts, label)
        with unnoted():
            found = dict(known(self.earlier))
        if new := [each for each in texts if each not in found]:
            found |= zip(new, embed_cached(self.embedder, new, label), strict=True)
        return np.stack([found[each] for each in texts])


class VectorSpool:
    """Gathers vectors of one length on disk, at unit length."""

    def __init__(self) -> None:
        self.width, self._count = 0, 0
        self._waiting: list[Array] = []
        self._file: Any = None

    def add(self, vector: Array) -> None:
        self.width, self._count = len(vector), self._count + 1
        self._waiting.append(vector)
        if len(self._waiting) == BATCH:
            self._flush()

    def matrix(self, order: Array | None = None) -> Array:
        """Call it once. Row n is the vector that came at place `order[n]`."""
        self._flush()
        with self._file:
            matrix = np.asarray(np.memmap(self._file, "f4", "r", shape=(self._count, self.width)))
        if order is None or (order[1:] > order[:-1]).all():
            return matrix
        ordered = VectorSpool()
        for row in order:
            ordered.add(matrix[row])
        return ordered.matrix()

    def _flush(self) -> None:
        self._file = self._file or tempfile.TemporaryFile(dir=cache_folder("scratch"))  # noqa: SIM115
        if self._waiting:
            self._file.write(unit(np.stack(self._waiting)).data)
            self._file.flush()
        self._waiting = []


def cosines(queries: Array, nodes: Array) -> Array:
    """For a few queries, BLAS spends most of its time repacking the nodes, unless they are few."""
    whole = len(nodes) - len(nodes) % _BLOCK
    if not (1 < len(queries) <= _FEW_QUERIES and whole):
        return queries @ nodes.T
    blocks = nodes[:whole].reshape(-1, _BLOCK, nodes.shape[1]) @ np.ascontiguousarray(queries.T)
    scores = np.empty((len(queries), len(nodes)), blocks.dtype)
    scores[:, :whole], scores[:, whole:] = blocks.reshape(whole, -1).T, queries @ nodes[whole:].T
    return scores


def _faiss_index(matrix: Array, key: str) -> Any:
    """An approximate index: Faiss's inverted lists, with a byte for each number."""
    import faiss

    def write(folder: Path) -> None:
        lists = round(_LISTS_PER_ROOT * len(matrix) ** 0.5)
        index = faiss.index_factory(matrix.shape[1], f"IVF{lists},SQ8", faiss.METRIC_INNER_PRODUCT)
        count = min(len(matrix), _TRAINING_PER_LIST * lists)
        sample = np.random.default_rng(0).choice(len(matrix), count, replace=False)
        with progress("Indexing vectors (once)", len(matrix)) as advance:
            index.train(matrix[np.sort(sample)])
            for start in range(0, len(matrix), BATCH):
                index.add(block := matrix[start : start + BATCH])
                advance(len(block))
        try:
            faiss.write_index(index, str(folder / "index.faiss"))
        except RuntimeError as error:
            raise OSError(f"cannot write the vector index in {folder}") from error

    def read(folder: Path) -> Any:
        try:
            index: Any = faiss.read_index(str(folder / "index.faiss"), faiss.IO_FLAG_MMAP_IFC)
        except RuntimeError as error:
            raise ValueError(str(error)) from None
        index.nprobe = _PROBES
        return index

    return cached("nearest", digest([_VERSION, key]), write, read)


def _search_index(index: Any, queries: Array, k: int) -> tuple[Array, Array]:
    """Rows and scores. Where fewer than `k` are found, row 0 fills in with a score of 0.

    Queries go one by one: in a batch, rounding could make one's result depend on the others.
    """
    found = [index.search(query[None], k) for query in queries]
    scores, rows = map(np.concatenate, zip(*found, strict=True))
    return np.maximum(rows, 0), np.where(rows >= 0, scores, 0)
