"""The knowledge base's graph: its edge list, an adjacency index, and traversal.

A set of nodes is a row of a sparse matrix, so one hop for many sets is one matrix product.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
from scipy import sparse

from avatar_engine.core import text
from avatar_engine.core.data import Array, digest
from avatar_engine.core.errors import InputError
from avatar_engine.models.cache import cached_arrays
from avatar_engine.retrieval.knowledge.nodes import Nodes
from avatar_engine.retrieval.knowledge.sparse import (
    concat_ranges,
    find_sorted,
    gather,
    row_indices,
)
from avatar_engine.retrieval.signals import Hop

_VERSION = "1"  # raise when `Adjacency` changes
_MAX_PATH_EDGES = 20_000
_TABLE_CELLS = 30_000_000


@dataclass(frozen=True)
class Edges:
    """The edge list. `ends` has a row of sources' positions and one of targets'.

    The edges are distinct and sorted, and those of `relations[n]` run from `bounds[n]` to `bounds[n
    + 1]`.
    """

    ends: Array
    relations: Sequence[str]
    bounds: Sequence[int]
    key: str

    @classmethod
    def of(
        cls, blocks: Iterable[tuple[Array, Array, Array]], names: Sequence[str], size: int
    ) -> "Edges":
        """A block has sources, indexes into `names`, and targets. `names` may grow meanwhile."""
        packed: dict[str, list[Array]] = {}
        for source, relation, target in blocks:
            order = np.argsort(relation.astype(np.min_scalar_type(len(names))), kind="stable")
            keys, counts = (source.astype(np.int64) * size + target)[order], np.bincount(relation)
            for code, part in enumerate(np.split(keys, counts.cumsum()[:-1])):
                if len(part):
                    packed.setdefault(names[code], []).append(part.copy())
        relations, parts = sorted(packed), [np.empty((2, 0), np.int32)]
        for name in relations:
            keys = np.concatenate(packed.pop(name))
            keys.sort()
            keys = keys[np.append(True, keys[1:] != keys[:-1])]
            parts.append(np.array([keys // size, keys % size], np.int32))
        bounds = np.cumsum([part.shape[1] for part in parts]).tolist()
        ends = np.concatenate(parts, axis=1)
        return cls(ends, relations, bounds, cls.key_of(ends, bounds))

    @staticmethod
    def key_of(ends: Array, bounds: Sequence[int]) -> str:
        return digest([ends.ravel().data, str(bounds)])

    def __len__(self) -> int:
        return self.ends.shape[1]

    def __iter__(self) -> Iterator[tuple[int, str, int]]:
        for name, (sources, targets) in zip(self.relations, self.by_relation(), strict=True):
            for source, target in zip(sources.tolist(), targets.tolist(), strict=True):
                yield source, name, target

    def by_relation(self) -> Iterator[Array]:
        return (self.ends[:, self.bounds[n] : end] for n, end in enumerate(self.bounds[1:]))


class Adjacency(NamedTuple):
    """The edges in compressed sparse row form, in *groups* that share a source node and a label.

    A label is a kind of hop: its row of `kinds` has its relation, 1 if it runs backwards, and the
    node type that it reaches. Groups are sorted by their `keys`, node * labels + label. Those of
    node n start at `first[n]`, and group g leads to the `sizes[g]` nodes of `ends` from `starts[g]`
    on.

    The fields' names are also those of files in the cache.
    """

    kinds: Array
    keys: Array
    labels: Array
    sizes: Array
    starts: Array
    ends: Array
    first: Array
    degree: Array


def build_adjacency(nodes: Nodes, edges: Edges) -> Adjacency:
    """Index every edge in both directions, by one sort of (source, label, target) as an integer."""
    size, types = len(nodes), nodes.types
    directions, kinds = [], list[tuple[int, int, int]]()
    for relation, (source, target) in enumerate(edges.by_relation()):
        mirrored = target.astype(np.int64) * size + source
        mirrored.sort()
        symmetric = np.array_equal(mirrored, source.astype(np.int64) * size + target)
        ends_of = [(source, target)] if symmetric else [(source, target), (target, source)]
        for inverse, (start, end) in enumerate(ends_of):
            reached = np.bincount(types[end]) > 0
            directions.append((start, end, len(kinds) + reached.cumsum(dtype=np.int32) - 1))
            kinds += [(relation, inverse, kind) for kind in np.flatnonzero(reached).tolist()]
    width, total = max(1, len(kinds)), sum(len(start) for start, _, _ in directions)
    if size * width * size >= 2**63 or total >= 2**31:
        raise InputError("the graph has too many relations or edges to index. Use fewer.")
    keys, filled = np.empty(total, np.int64), 0
    for start, end, label_by_type in directions:
        part = keys[filled : (filled := filled + len(start))]
        np.multiply(start, width, out=part, dtype=np.int64)
        part += label_by_type[types[end]]
        part *= size
        part += end
    keys.sort()
    ends = np.remainder(keys, size, out=np.empty(total, np.int32), casting="unsafe")
    keys //= size
    bounds = np.append(np.flatnonzero(np.append(True, keys[1:] != keys[:-1])[:total]), total)
    keys = keys[bounds[:-1]]
    first = keys.searchsorted(np.arange(size + 1) * width)
    return Adjacency(
        kinds=np.array(kinds, np.int32).reshape(-1, 3),
        keys=keys,
        labels=(keys % width).astype(np.int32),
        sizes=np.diff(bounds).astype(np.float32),
        starts=bounds.astype(np.int32),
        ends=ends,
        first=first.astype(np.int32),
        degree=np.diff(bounds[first]).astype(np.int32),
    )


class Graph:
    """Every edge can be followed both ways, each way under its own `Hop`.

    Hops are numbered by *label*. A relation whose edges all have a reverse twin gets no inverse.
    """

    def __init__(self, nodes: Nodes, edges: Edges) -> None:
        self.relations, self._count = list(edges.relations), len(edges)
        self._size, self._types, self._is_large = len(nodes), nodes.types, nodes.is_large
        key = digest([_VERSION, edges.key, nodes.types_key])
        self._adjacency = Adjacency(
            *cached_arrays("graph", key, Adjacency._fields, lambda: build_adjacency(nodes, edges))
        )
        types = nodes.type_names if len(nodes.type_names) > 1 else [None]
        self.hops = [
            Hop(relation=self.relations[relation], inverse=bool(inverse), to=types[kind])
            for relation, inverse, kind in self._adjacency.kinds.tolist()
        ]
        self.labels = {hop: number for number, hop in enumerate(self.hops)}
        self._width, self.degree = max(1, len(self.hops)), self._adjacency.degree
        parts = (self._adjacency.sizes, self._adjacency.labels, self._adjacency.first)
        self._group_sizes = sparse.csr_array(parts, (self._size, self._width))
        self._groups_of = lru_cache(maxsize=max(16, _TABLE_CELLS // self._size))(self._group_table)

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
        counts = (sets @ self._group_sizes).tocsr()
        counts.sort_indices()
        return row_indices(counts), counts.indices, counts.data

    def follow(
        self,
        sets: sparse.csr_array,
        labels: Array | int,
        max_fanout: int | None = None,
        max_edges: int | None = None,
    ) -> sparse.csr_array:
        """Take each row one hop along its label. Values add up; label -1 leads nowhere.

        Groups of more than `max_fanout` edges are left alone. A row follows at most `max_edges`
        edges: those of its nodes with the largest values, and then the fewest edges.
        """
        row = row_indices(sets)
        if isinstance(labels, np.ndarray):
            keys = sets.indices.astype(np.int64) * self._width + labels[row]
            group = np.where(labels[row] >= 0, find_sorted(self._adjacency.keys, keys), -1)
        else:
            group = self._groups_of(labels)[sets.indices]
        taken = np.flatnonzero(group >= 0)
        if max_fanout is not None:
            taken = taken[self._adjacency.sizes[group[taken]] <= max_fanout]
        if (
            max_edges is not None
            and (edges := self._adjacency.sizes[group[taken]].astype(int)).sum() > max_edges
        ):
            order = np.lexsort((group[taken], edges, -sets.data[taken], row[taken]))
            taken, spent = taken[order], np.append(0, edges[order].cumsum())
            taken = taken[spent[1:] - spent[row[taken].searchsorted(row[taken])] <= max_edges]
        # Sorted, so that the order of the sums does not depend on that of the sets.
        taken = taken[np.argsort(row[taken] * len(self._adjacency.keys) + group[taken])]
        counts = np.bincount(row[taken], minlength=sets.shape[0])
        if not self._is_large:
            ends = self._group_ends
            return (
                _rows(group[taken].astype(np.int32), counts, ends.shape[0], sets.data[taken]) @ ends
            )
        starts = self._adjacency.starts[group[taken]]
        sizes = self._adjacency.starts[group[taken] + 1] - starts
        ends, values = (
            gather(self._adjacency.ends, starts, sizes),
            np.repeat(sets.data[taken], sizes),
        )
        rows = np.repeat(row[taken], sizes)
        if counts.max(initial=0) > 1:  # two nodes of a set may lead to the same one
            cells, cell = np.unique(rows * self._size + ends, return_inverse=True)
            (rows, ends), values = np.divmod(cells, self._size), np.bincount(cell, values)
        return _rows(
            ends.astype(np.int32), np.bincount(rows, minlength=len(counts)), self._size, values
        )

    def leaving(self, label: int) -> Array:
        """The nodes that have an edge with this label."""
        return np.flatnonzero(self._groups_of(label) >= 0)

    def counts(self, labels: Sequence[int]) -> Array:
        """How many edges with these labels each node has."""
        return self._group_sizes @ np.isin(np.arange(self._width), labels).astype(np.float32)

    def leaves(self, nodes: Array, label: int) -> Array:
        """Whether each node has an edge with this label."""
        return self._groups_of(label)[nodes] >= 0

    def around(self, node: int) -> tuple[Array, Array]:
        """The label and the far end of each of a node's edges, ordered by label."""
        first, last = self._adjacency.first[node : node + 2]
        bounds = self._adjacency.starts[first : last + 1]
        labels = np.repeat(self._adjacency.labels[first:last], np.diff(bounds))
        return labels, self._adjacency.ends[bounds[0] : bounds[-1]]

    def paths(
        self, start: int, ends: Sequence[int], max_neighbours: int = 200
    ) -> set[tuple[int, ...]]:
        """The label sequences, of up to three hops, that lead from `start` to any of `ends`.

        The search meets in the middle. It goes through at most `max_neighbours` of the start's
        neighbours, those with the fewest edges, and stops before hubs.
        """
        sides = [(*self.around(end), self._types[end]) for end in ends]
        near = np.concatenate([others for _, others, _ in sides])
        back = np.concatenate([self._reverse_labels[labels, kind] for labels, _, kind in sides])
        order = np.argsort(near, kind="stable")
        near, back = near[order], back[order]
        near_an_end = np.zeros(self._size, bool)
        near_an_end[near] = True

        def finished(nodes: Array, *before: Array) -> set[tuple[int, ...]]:
            hit = np.flatnonzero(near_an_end[nodes])
            first = near.searchsorted(nodes[hit])
            counts = near.searchsorted(nodes[hit], "right") - first
            steps = [
                *(np.repeat(each[hit], counts) for each in before),
                back[concat_ranges(first, counts)],
            ]
            shape = (self._width,) * len(steps)
            distinct = np.unravel_index(np.unique(np.ravel_multi_index(steps, shape)), shape)
            return set(zip(*(step.tolist() for step in distinct), strict=True))

        labels, others = self.around(start)
        found = finished(np.array([start], np.int32)) | finished(others, labels)
        taken = np.argsort(self.degree[others], kind="stable")[:max_neighbours]
        taken = taken[self.degree[others[taken]].cumsum() <= _MAX_PATH_EDGES]
        first = self._adjacency.first[others[taken]]
        group = concat_ranges(first, self._adjacency.first[others[taken] + 1] - first)
        sizes = self._adjacency.starts[group + 1] - self._adjacency.starts[group]
        beyond = gather(self._adjacency.ends, self._adjacency.starts[group], sizes)
        firsts = np.repeat(labels[taken], self.degree[others[taken]])
        return found | finished(beyond, firsts, np.repeat(self._adjacency.labels[group], sizes))

    @cached_property
    def _group_ends(self) -> sparse.csr_array:
        """A row per edge group. A product with it clears arrays as long as there are nodes."""
        return _rows(self._adjacency.ends, np.diff(self._adjacency.starts), self._size)

    @cached_property
    def _reverse_labels(self) -> Array:
        """By label and type of the node that it left, the label that leads back to that node."""
        relation, inverse, kind = self._adjacency.kinds.T
        one_way = np.isin(relation, relation[inverse == 1])
        table = np.full((len(self.relations), 2, self._types.max() + 1), -1)
        table[relation, inverse, kind] = np.arange(len(relation))
        return table[relation, inverse ^ one_way]

    def _group_table(self, label: int) -> Array:
        """Each node's edge group under this label, or -1."""
        table, own = (
            np.full(self._size, -1, np.int32),
            np.flatnonzero(self._adjacency.labels == label),
        )
        table[self._adjacency.keys[own] // self._width] = own
        return table


def _rows(
    columns: Array, sizes: Array, width: int, values: Array | None = None
) -> sparse.csr_array:
    starts = np.zeros(len(sizes) + 1, np.int32)
    np.cumsum(sizes, out=starts[1:])
    data = np.ones(len(columns), np.float32) if values is None else values.astype(np.float32)
    return sparse.csr_array((data, columns, starts), (len(sizes), width))
