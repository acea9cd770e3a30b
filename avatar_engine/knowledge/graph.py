"""Typed, directed edges as sparse matrices, followed for many sets of nodes at once."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
from scipy import sparse

from avatar_engine.core import text
from avatar_engine.core.data import Array
from avatar_engine.core.signals import Hop
from avatar_engine.knowledge.nodes import Nodes


class Graph:
    """Every edge can be followed both ways, each way under its own `Hop`.

    Hops are numbered by *label*. A relation whose edges all have a reverse twin gets no inverse.
    A *fan* is all the edges that leave one node under one label.
    """

    def __init__(self, nodes: Nodes, edges: Array, relations: Sequence[str]) -> None:
        """`edges` has a row (source position, index into `relations`, target position) each."""
        self.relations = list(relations)
        self._size = size = len(nodes)
        source, relation, target = np.asarray(edges, dtype=np.int64).reshape(-1, 3).T
        keys, first = np.unique((relation * size + source) * size + target, return_index=True)
        self._edges = source, relation, target = source[first], relation[first], target[first]
        twinned = np.isin((relation * size + target) * size + source, keys)
        one_way = np.isin(relation, relation[~twinned])

        start = np.concatenate([source, target[one_way]])
        end = np.concatenate([target, source[one_way]])
        way = np.concatenate([2 * relation, 2 * relation[one_way] + 1])
        types = len(nodes.type_names)
        kinds, label = np.unique(way * types + nodes.types[end], return_inverse=True)
        self.hops = [
            Hop(
                relation=relations[kind // types // 2],
                inverse=bool(kind // types % 2),
                to=nodes.type_names[kind % types] if types > 1 else None,
            )
            for kind in kinds.tolist()
        ]
        self.labels = {hop: number for number, hop in enumerate(self.hops)}
        self._width = max(1, len(self.hops))

        self._fan_keys, fan, sizes = np.unique(
            start * self._width + label, return_inverse=True, return_counts=True
        )
        self._fans = _matrix(np.ones(len(fan)), fan, end, (len(sizes), size))
        self._fan_sizes = _matrix(
            sizes, *np.divmod(self._fan_keys, self._width), (size, self._width)
        )
        self.degree = np.bincount(start, minlength=size)
        self._leaving: dict[int, Array] = {}

    def __len__(self) -> int:
        return len(self._edges[0])

    @cached_property
    def phrases(self) -> frozenset[tuple[str, ...]]:
        """Every run of stems in a relation's name."""
        names = (tuple(text.stems(text.spoken(name))) for name in self.relations)
        return frozenset(n[a:b] for n in names for a in range(len(n)) for b in range(a, len(n) + 1))

    def edges(self) -> Iterator[tuple[int, str, int]]:
        source, relation, target = (column.tolist() for column in self._edges)
        return zip(source, (self.relations[code] for code in relation), target, strict=True)

    def sets(self, nodes: Array | Sequence[int]) -> sparse.csr_array:
        """One single-node set per row."""
        return _matrix(np.ones(len(nodes)), np.arange(len(nodes)), nodes, (len(nodes), self._size))

    def exits(self, sets: sparse.csr_array) -> tuple[Array, Array, Array]:
        """Every way out of every set: its row, the label, and the number of edges."""
        counts = (sets @ self._fan_sizes).tocsr()
        counts.sort_indices()
        return rows_of(counts), counts.indices, counts.data

    def follow(
        self, sets: sparse.csr_array, labels: Array | int, widest: int | None = None
    ) -> sparse.csr_array:
        """Take each row one hop along its label. Values add up; label -1 leads nowhere.

        With `widest`, fans of more edges than that are left alone.
        """
        row = rows_of(sets)
        label = np.broadcast_to(labels, sets.shape[0])[row]
        keys = sets.indices.astype(np.int64) * self._width + label
        fan = np.searchsorted(self._fan_keys, keys)
        found = (label >= 0) & (fan < len(self._fan_keys))
        found[found] = self._fan_keys[fan[found]] == keys[found]
        if widest is not None:
            found[found] = self._fan_sizes.data[fan[found]] <= widest
        starts = np.searchsorted(row[found], np.arange(sets.shape[0] + 1)).astype(np.int32)
        parts = (sets.data[found].astype(np.float32), fan[found].astype(np.int32), starts)
        taken = sparse.csr_array(parts, (sets.shape[0], len(self._fan_keys)))
        taken.sort_indices()  # the order of the sums then does not depend on that of the sets
        return taken @ self._fans

    def leaving(self, label: int) -> Array:
        """The nodes that have an edge with this label."""
        if label not in self._leaving:
            self._leaving[label] = self._fan_keys[self._fan_sizes.indices == label] // self._width
        return self._leaving[label]

    def around(self, node: int) -> tuple[Array, Array]:
        """The label and the far end of each of a node's edges, ordered by label."""
        first, last = self._fan_sizes.indptr[node : node + 2]
        bounds = self._fans.indptr[first : last + 1]
        labels = np.repeat(self._fan_sizes.indices[first:last], np.diff(bounds))
        return labels, self._fans.indices[bounds[0] : bounds[-1]]

    def paths(self, start: int, ends: Sequence[int], reach: int = 200) -> set[tuple[int, ...]]:
        """The label sequences, of up to three hops, that lead from `start` to any of `ends`.

        The search meets in the middle, and goes through at most `reach` neighbours of the start,
        those with the fewest edges.
        """
        last: dict[int, set[int]] = {}
        for end in ends:
            for near in np.unique(self.around(end)[1])[: 10 * reach].tolist():
                last.setdefault(near, set()).add(end)
        final: dict[int, list[int]] = {}

        def into_ends(node: int) -> list[int]:
            if node not in final:
                labels, others = self.around(node)
                final[node] = sorted({int(x) for end in last[node] for x in labels[others == end]})
            return final[node]

        near_an_end = np.zeros(self._size, bool)
        near_an_end[list(last)] = True
        found: set[tuple[int, ...]] = {(x,) for x in into_ends(start)} if start in last else set()
        labels, others = self.around(start)
        for edge in np.argsort(self.degree[others], kind="stable")[:reach].tolist():
            first, middle = int(labels[edge]), int(others[edge])
            if middle in last:
                found.update((first, x) for x in into_ends(middle))
            seconds, beyond = self.around(middle)
            for hit in np.flatnonzero(near_an_end[beyond])[:reach].tolist():
                found.update((first, int(seconds[hit]), x) for x in into_ends(int(beyond[hit])))
        return found


def rows_of(matrix: sparse.csr_array) -> Array:
    """The row of each stored entry."""
    return np.repeat(np.arange(matrix.shape[0]), np.diff(matrix.indptr))


def _matrix(
    values: Array, rows: Array, columns: Array | Sequence[int], shape: tuple[int, int]
) -> sparse.csr_array:
    where = (np.asarray(rows, np.int32), np.asarray(columns, np.int32))
    return sparse.csr_array((np.asarray(values, np.float32), where), shape)
