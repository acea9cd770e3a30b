"""Retrieval metrics as STaRK defines them, computed from the ranks of the right answers."""

import re
from collections.abc import Callable, Iterable, Sequence
from math import log2

import numpy as np

from avatar_engine.core.data import Array
from avatar_engine.core.errors import InputError

REPORTED = ("hit@1", "hit@5", "recall@20", "mrr", "map", "r-precision")

RankMetric = Callable[[Sequence[int]], float]
"""Takes the rank of every right answer, ascending and from 1."""

_WITHOUT_CUTOFF: dict[str, RankMetric] = {
    "mrr": lambda ranks: 1 / ranks[0],
    "map": lambda ranks: sum(j / rank for j, rank in enumerate(ranks, 1)) / len(ranks),
    "r-precision": lambda ranks: sum(rank <= len(ranks) for rank in ranks) / len(ranks),
}


def rank_metric(name: str, grades: Sequence[float] = ()) -> RankMetric:
    """`grades` go with the ranks. Only nDCG uses them, as its gains, which trec_eval does too."""
    if name in _WITHOUT_CUTOFF:
        return _WITHOUT_CUTOFF[name]
    if match := re.fullmatch(r"(hit|recall|ndcg)@([1-9][0-9]{0,8})", name):
        k = int(match[2])
        if match[1] == "hit":
            return lambda ranks: float(ranks[0] <= k)
        if match[1] == "ndcg":
            return lambda ranks: _ndcg(ranks, grades or [1.0] * len(ranks), k)
        return lambda ranks: sum(rank <= k for rank in ranks) / len(ranks)
    raise InputError(
        f"unknown metric {name!r}. Use hit@K, recall@K, ndcg@K, mrr, map or r-precision."
    )


def _ndcg(ranks: Sequence[int], grades: Sequence[float], k: int) -> float:
    def discounted(found: Iterable[tuple[int, float]]) -> float:
        return sum(grade / log2(1 + rank) for rank, grade in found if rank <= k)

    ideal = enumerate(sorted(grades, reverse=True), 1)
    return discounted(zip(ranks, grades, strict=True)) / discounted(ideal)


def top(scores: Array, k: int) -> Array:
    """Positions of the `k` best scores, best first. A tie goes to the lower position."""
    best = leading(scores, k)
    return best[np.argsort(-scores[best], kind="stable")]


def leading(scores: Array, k: int) -> Array:
    """The same positions, in ascending order."""
    if k >= len(scores):
        return np.arange(len(scores))
    # Partitioning is slow on the long runs of equal scores that sparse signals give; the k-th
    # best of the maxima of a few groups is a cheap lower bound that leaves few to sort.
    groups = min(len(scores), max(4 * k, 512))
    peaks = scores[: len(scores) - len(scores) % groups].reshape(-1, groups).max(axis=0)
    floor = np.sort(peaks)[-k]
    above = np.flatnonzero(scores > floor)
    if len(above) < k:
        level = np.flatnonzero(scores[: 64 * k] == floor)
        level = level if len(level) >= k else np.flatnonzero(scores == floor)
    else:
        values = scores[above]
        floor = np.sort(values)[-k]
        above, level = above[values > floor], above[values == floor]
    return np.sort(np.concatenate([above, level[: k - len(above)]]))


def ranks_of(scores: Array, positions: Sequence[int]) -> tuple[int, ...]:
    """The rank, from 1, that each of the `positions` has in the order of `top`."""
    if len(positions) > 16:
        rivals = np.flatnonzero(scores >= scores[list(positions)].min())
        rank = np.argsort(np.argsort(-scores[rivals], kind="stable")) + 1
        return tuple(rank[rivals.searchsorted(positions)].tolist())
    ahead = (
        np.count_nonzero(scores[:p] >= scores[p]) + np.count_nonzero(scores[p:] > scores[p])
        for p in positions
    )
    return tuple(int(count) + 1 for count in ahead)
