"""Typed, directed edges as sparse matrices, followed for many sets of nodes at once."""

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
from avatar_engine.retrieval.knowledge.sparse import gather, places, product, rows_of, spans
from avatar_engine.retrieval.signals import Hop

_VERSION = "1"  # raise when `Adjacency` changes
_MINED_EDGES = 20_000
_TABLE_CELLS = 30_000_000


@dataclass(frozen=True)
class Edges:
    """`ends` has a row of sources' positions and one of targets'. The edges are distinct and
    sorted, and those of `relations[n]` run from `bounds[n]` to `bounds[n + 1]`."""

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
    """A *fan* is all the edges that leave one node under one label.

    A label's row of `kinds` has its relation, 1 if it runs backwards, and the type that it
    reaches. Fans are sorted by their `keys`, node * labels + label. Those of node n start at
    `first[n]`, and fan f leads to the `sizes[f]` nodes of `ends` from `starts[f]` on.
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
    size, types = len(nodes), nodes.types
    ways, kinds = [], list[tuple[int, int, int]]()
    for relation, (source, target) in enumerate(edges.by_relation()):
        mirrored = target.astype(np.int64) * size + source
        mirrored.sort()
        twinned = np.array_equal(mirrored, source.astype(np.int64) * size + target)
        for inverse, (start, end) in enumerate([(source, target), (target, source)][: 2 - twinned]):
            reached = np.bincount(types[end]) > 0
            ways.append((start, end, len(kinds) + reached.cumsum(dtype=np.int32) - 1))
            kinds += [(relation, inverse, kind) for kind in np.flatnonzero(reached).tolist()]
    width, total = max(1, len(kinds)), sum(len(start) for start, _, _ in ways)
    if size * width * size >= 2**63 or total >= 2**31:
        raise InputError("the graph has too many relations or edges to index. Use fewer.")
    keys, filled = np.empty(total, np.int64), 0
    for start, end, label_by_type in ways:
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
        self._size, self._types = len(nodes), nodes.types
        key = digest([_VERSION, edges.key, nodes.types_key])
        self._fans = Adjacency(
            *cached_arrays("graph", key, Adjacency._fields, lambda: build_adjacency(nodes, edges))
        )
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
