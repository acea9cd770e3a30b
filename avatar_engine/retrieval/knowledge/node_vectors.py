"""A matrix of unit vectors for the nodes, and finding the nearest of them."""

import tempfile
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from avatar_engine.core.data import Array, digest
from avatar_engine.core.metrics import top
from avatar_engine.models.cache_space import cache_folder
from avatar_engine.models.embedding import unit
from avatar_engine.retrieval.knowledge import approximate
from avatar_engine.retrieval.knowledge.columns import BATCH
from avatar_engine.retrieval.knowledge.terms import places

_FEW_QUERIES, _BLOCK = 16, 32
_WORTH_AN_INDEX = 50_000


def cosines(queries: Array, nodes: Array) -> Array:
    """For a few queries, BLAS spends most of its time repacking the nodes, unless they are few."""
    whole = len(nodes) - len(nodes) % _BLOCK
    if not (1 < len(queries) <= _FEW_QUERIES and whole):
        return queries @ nodes.T
    blocks = nodes[:whole].reshape(-1, _BLOCK, nodes.shape[1]) @ np.ascontiguousarray(queries.T)
    scores = np.empty((len(queries), len(nodes)), blocks.dtype)
    scores[:, :whole], scores[:, whole:] = blocks.reshape(whole, -1).T, queries @ nodes[whole:].T
    return scores


@dataclass(frozen=True)
class NodeVectors:
    """A row for each of `size` nodes, or only for the `owners`. The others' vectors are 0."""

    matrix: Array
    key: str
    size: int
    owners: Array | None = None

    @classmethod
    def ready(cls, matrix: Array, size: int, owners: Array | None = None) -> "NodeVectors":
        return cls(matrix, digest([matrix.data, str(matrix.shape)]), size, owners)

    def of(self, nodes: Array) -> Array:
        if self.owners is None:
            return self.matrix.take(nodes, axis=0)
        rows = places(self.owners, nodes.astype(self.owners.dtype))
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
            rows, scores = approximate.search(self._index, queries, k)
        else:
            every = np.array([self.matrix @ query for query in queries])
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
        return approximate.index_of(self.matrix, self.key)


class Spool:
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
        ordered = Spool()
        for row in order:
            ordered.add(matrix[row])
        return ordered.matrix()

    def _flush(self) -> None:
        self._file = self._file or tempfile.TemporaryFile(dir=cache_folder("scratch"))  # noqa: SIM115
        if self._waiting:
            self._file.write(unit(np.stack(self._waiting)).data)
            self._file.flush()
        self._waiting = []
