"""Typed, directed edges as sparse matrices, followed for many sets of nodes at once."""

from collections.abc import Sequence
from functools import cached_property, lru_cache

import numpy as np
from scipy import sparse

from avatar_engine.core import text
from avatar_engine.core.data import Array, digest
from avatar_engine.models.cache import cached_arrays
from avatar_engine.retrieval.knowledge.edges import Edges, Fans, fans
from avatar_engine.retrieval.knowledge.nodes import Nodes
from avatar_engine.retrieval.knowledge.sparse import gather, product, rows_of, spans
from avatar_engine.retrieval.knowledge.terms import places
from avatar_engine.retrieval.signals import Hop

_VERSION = "1"  # raise when `Fans` changes
_MINED_EDGES = 20_000
_TABLE_CELLS = 30_000_000


class Graph:
    """Every edge can be followed both ways, each way under its own `Hop`.

    Hops are numbered by *label*. A relation whose edges all have a reverse twin gets no inverse.
    """

    def __init__(self, nodes: Nodes, edges: Edges) -> None:
        self.relations, self._count = list(edges.relations), len(edges)
        self._size, self._types = len(nodes), nodes.types
        key = digest([_VERSION, edges.key, nodes.types_key])
        self._fans = Fans(*cached_arrays("graph", key, Fans._fields, lambda: fans(nodes, edges)))
        types = nodes.type_names if len(nodes.type_names) > 1 else [None]
        self.hops = [
            Hop(relation=self.relations[relation], inverse=bool(inverse), to=types[kind])
            for relation, inverse, kind in self._fans.kinds.tolist()
        ]
        self.labels = {hop: number for number, hop in enumerate(self.hops)}
        self._width, self.degree = max(1, len(self.hops)), self._fans.degree
        parts = (self._fans.sizes, self._fans.labels, self._fans.first)
        self._fan_sizes = sparse.csr_array(parts, (self._size, self._width))
        self._fans_of = lru_cache(maxsize=max(16, _TABLE_CELLS // self._size))(self._fan_table)

    def __len__(self) -> int:
        return self._count

    @cached_property
    def prominence(self) -> Array:
        """Each node's degree on a log scale, from 0 to 1."""
        degree = np.log1p(self.degree, dtype=np.float32)
        return degree / max(degree.max(), 1)

    @cached_property
    def phrases(self) -> frozenset[tuple[str, ...]]:
        """Every run of stems in a relation's name."""
        names = (tuple(text.stems(text.spoken(name))) for name in self.relations)
        return frozenset(n[a:b] for n in names for a in range(len(n)) for b in range(a, len(n) + 1))

    def sets(self, nodes: Array | Sequence[int]) -> sparse.csr_array:
        """One single-node set per row."""
        return _rows(np.asarray(nodes, np.int32), np.ones(len(nodes), np.int32), self._size)

    def exits(self, sets: sparse.csr_array) -> tuple[Array, Array, Array]:
        """Every way out of every set: its row, the label, and the number of edges."""
        counts = (sets @ self._fan_sizes).tocsr()
        counts.sort_indices()
        return rows_of(counts), counts.indices, counts.data

    def follow(
        self,
        sets: sparse.csr_array,
        labels: Array | int,
        widest: int | None = None,
        most: int | None = None,
    ) -> sparse.csr_array:
        """Take each row one hop along its label. Values add up; label -1 leads nowhere.

        With `widest`, fans of more edges than that are left alone. With `most`, a row follows no
        more edges than that: those of its nodes with the largest values, and then the fewest edges.
        """
        row = rows_of(sets)
        if isinstance(labels, np.ndarray):
            keys = sets.indices.astype(np.int64) * self._width + labels[row]
            fan = np.where(labels[row] >= 0, places(self._fans.keys, keys), -1)
        else:
            fan = self._fans_of(labels)[sets.indices]
        taken = np.flatnonzero(fan >= 0)
        if widest is not None:
            taken = taken[self._fans.sizes[fan[taken]] <= widest]
        if most is not None and (edges := self._fans.sizes[fan[taken]].astype(int)).sum() > most:
            order = np.lexsort((fan[taken], edges, -sets.data[taken], row[taken]))
            taken, spent = taken[order], np.append(0, edges[order].cumsum())
            taken = taken[spent[1:] - spent[row[taken].searchsorted(row[taken])] <= most]
        # Sorted, so that the order of the sums does not depend on that of the sets.
        taken = taken[np.argsort(row[taken] * len(self._fans.keys) + fan[taken])]
        starts = self._fans.starts[fan[taken]]
        sizes = self._fans.starts[fan[taken] + 1] - starts
        counts = np.bincount(row[taken], minlength=sets.shape[0])
        weights = _rows(np.arange(len(taken), dtype=np.int32), counts, len(taken), sets.data[taken])
        return product(weights, _rows(gather(self._fans.ends, starts, sizes), sizes, self._size))

    def leaving(self, label: int) -> Array:
        """The nodes that have an edge with this label."""
        return np.flatnonzero(self._fans_of(label) >= 0)

    def leaves(self, nodes: Array, label: int) -> Array:
        """Whether each node has an edge with this label."""
        return self._fans_of(label)[nodes] >= 0

    def around(self, node: int) -> tuple[Array, Array]:
        """The label and the far end of each of a node's edges, ordered by label."""
        first, last = self._fans.first[node : node + 2]
        bounds = self._fans.starts[first : last + 1]
        labels = np.repeat(self._fans.labels[first:last], np.diff(bounds))
        return labels, self._fans.ends[bounds[0] : bounds[-1]]

    def paths(self, start: int, ends: Sequence[int], reach: int = 200) -> set[tuple[int, ...]]:
        """The label sequences, of up to three hops, that lead from `start` to any of `ends`.

        The search meets in the middle. It goes through at most `reach` neighbours of the start,
        those with the fewest edges, and stops before hubs.
        """
        sides = [(*self.around(end), self._types[end]) for end in ends]
        near = np.concatenate([others for _, others, _ in sides])
        back = np.concatenate([self._back[labels, kind] for labels, _, kind in sides])
        order = np.argsort(near, kind="stable")
        near, back = near[order], back[order]
        near_an_end = np.zeros(self._size, bool)
        near_an_end[near] = True

        def finished(nodes: Array, *before: Array) -> set[tuple[int, ...]]:
            hit = np.flatnonzero(near_an_end[nodes])
            first = near.searchsorted(nodes[hit])
            counts = near.searchsorted(nodes[hit], "right") - first
            steps = [*(np.repeat(each[hit], counts) for each in before), back[spans(first, counts)]]
            shape = (self._width,) * len(steps)
            distinct = np.unravel_index(np.unique(np.ravel_multi_index(steps, shape)), shape)
            return set(zip(*(step.tolist() for step in distinct), strict=True))

        labels, others = self.around(start)
        found = finished(np.array([start], np.int32)) | finished(others, labels)
        taken = np.argsort(self.degree[others], kind="stable")[:reach]
        taken = taken[self.degree[others[taken]].cumsum() <= _MINED_EDGES]
        first = self._fans.first[others[taken]]
        fan = spans(first, self._fans.first[others[taken] + 1] - first)
        sizes = self._fans.starts[fan + 1] - self._fans.starts[fan]
        beyond = gather(self._fans.ends, self._fans.starts[fan], sizes)
        firsts = np.repeat(labels[taken], self.degree[others[taken]])
        return found | finished(beyond, firsts, np.repeat(self._fans.labels[fan], sizes))

    @cached_property
    def _back(self) -> Array:
        """By label and type of the node that it left, the label that leads back to that node."""
        relation, inverse, kind = self._fans.kinds.T
        one_way = np.isin(relation, relation[inverse == 1])
        table = np.full((len(self.relations), 2, self._types.max() + 1), -1)
        table[relation, inverse, kind] = np.arange(len(relation))
        return table[relation, inverse ^ one_way]

    def _fan_table(self, label: int) -> Array:
        """Each node's fan under this label, or -1."""
        table, own = np.full(self._size, -1, np.int32), np.flatnonzero(self._fans.labels == label)
        table[self._fans.keys[own] // self._width] = own
        return table


def _rows(
    columns: Array, sizes: Array, width: int, values: Array | None = None
) -> sparse.csr_array:
    starts = np.zeros(len(sizes) + 1, np.int32)
    np.cumsum(sizes, out=starts[1:])
    data = np.ones(len(columns), np.float32) if values is None else values.astype(np.float32)
    return sparse.csr_array((data, columns, starts), (len(sizes), width))
