"""A knowledge base's edges as one array, and their index by the node that they leave."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from avatar_engine.core.data import Array, digest
from avatar_engine.core.errors import InputError
from avatar_engine.retrieval.knowledge.nodes import Nodes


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


class Fans(NamedTuple):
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


def fans(nodes: Nodes, edges: Edges) -> Fans:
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
    return Fans(
        kinds=np.array(kinds, np.int32).reshape(-1, 3),
        keys=keys,
        labels=(keys % width).astype(np.int32),
        sizes=np.diff(bounds).astype(np.float32),
        starts=bounds.astype(np.int32),
        ends=ends,
        first=first.astype(np.int32),
        degree=np.diff(bounds[first]).astype(np.int32),
    )
