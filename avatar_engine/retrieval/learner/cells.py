"""The nodes that matter for each query, and the ranking loss over them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import expit

from avatar_engine.core.data import Array
from avatar_engine.core.metrics import rank_metric


@dataclass(frozen=True)
class Cells:
    """A cell is a query and a node; cells are ordered by query, then node.

    A query's cells are its answers (a sample, if there are many), its wrong winners, and a sample
    of the other nodes. A sampled cell `stands_for` several. Every query has an answer among them.
    """

    query: Array
    gold: Array
    stands_for: Array
    metric: str

    def __len__(self) -> int:
        return len(self.query)

    def __getitem__(self, cells: Array) -> "Cells":
        """Take all the cells of some queries."""
        return Cells(self.query[cells], self.gold[cells], self.stands_for[cells], self.metric)

    @cached_property
    def starts(self) -> Array:
        return np.flatnonzero(np.diff(self.query, prepend=-1))

    @cached_property
    def counts(self) -> Array:
        return np.diff(self.starts, append=len(self))

    @cached_property
    def _golds(self) -> tuple[Array, Array, Array]:
        """The gold cells, the place of each one's query, and where each query's begin."""
        cells = np.flatnonzero(self.gold)
        owner = np.searchsorted(self.starts, cells, "right") - 1
        return cells, owner, np.flatnonzero(np.diff(owner, prepend=-1))

    def loss(self, scores: Array) -> float:
        return self.contrast(scores, slopes=False)[0]

    def contrast(self, scores: Array, slopes: bool = True) -> tuple[float, Array]:
        """The loss, and its slope in each cell's score.

        A query's loss is the mean, over its answers, of -log P(that answer beats all wrong nodes).
        """
        golds, owner, first = self._golds
        wrong = scores.copy()
        wrong[golds] = -1e4
        peak = np.maximum.reduceat(wrong, self.starts)
        wrong -= np.repeat(peak, self.counts)
        wrong = np.exp(np.maximum(wrong, -60, out=wrong), out=wrong) * self.stands_for
        total = np.add.reduceat(wrong, self.starts)
        lead = scores[golds] - (peak + np.log(total))[owner]
        share = self.stands_for[golds] / np.bincount(owner, self.stands_for[golds])[owner]
        loss, pull = share @ np.logaddexp(0, -lead), share * expit(-lead)
        if slopes:
            wrong *= np.repeat(np.add.reduceat(pull, first) / total, self.counts)
            wrong[golds] = -pull
        return float(loss), wrong

    def results(self, scores: Array) -> Array:
        """The metric that these scores would earn on each query."""
        golds, owner, first = self._golds
        sizes = self.counts[owner]
        ends = np.cumsum(sizes)
        rival = np.arange(ends[-1]) + np.repeat(self.starts[owner] - (ends - sizes), sizes)
        gold = np.repeat(golds, sizes)
        ahead = np.where(rival < gold, scores[rival] >= scores[gold], scores[rival] > scores[gold])
        ranks = (1 + np.add.reduceat(ahead * self.stands_for[rival], ends - sizes)).round()
        found: list[list[int]] = [[] for _ in first]
        columns = (owner, ranks.astype(int), self.stands_for[golds].round().astype(int))
        for query, rank, copies in zip(*(column.tolist() for column in columns), strict=True):
            found[query] += range(rank, rank + copies)
        metric = rank_metric(self.metric)
        return np.array([metric(sorted(each)) for each in found])
