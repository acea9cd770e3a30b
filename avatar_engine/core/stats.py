"""Paired comparisons of per-query scores."""

from collections.abc import Sequence

import numpy as np

from avatar_engine.core.data import Data

_RESAMPLES = 4000
_LEVEL = 0.05


class Difference(Data, frozen=True):
    """A mean paired difference, its 95% bootstrap interval, and a two-sided sign-flip test."""

    mean: float
    low: float
    high: float
    p_value: float
    significant: bool


def paired(after: Sequence[float], before: Sequence[float]) -> Difference:
    """Compare two systems on the same queries.

    The bootstrap is overconfident on a handful of queries, so a difference is significant only
    if the permutation test agrees with the interval.
    """
    delta = np.subtract(after, before, dtype=float)
    values, counts = np.unique(delta, return_counts=True)
    rng = np.random.default_rng(0)
    means = rng.multinomial(len(delta), counts / len(delta), _RESAMPLES) @ values / len(delta)
    low, high = np.quantile(means, [_LEVEL / 2, 1 - _LEVEL / 2])
    flipped = (2 * rng.binomial(counts, 0.5, (_RESAMPLES, len(counts))) - counts) @ values
    p_value = (1 + np.sum(np.abs(flipped) >= abs(delta.sum()) - 1e-9)) / (1 + _RESAMPLES)
    return Difference(
        mean=float(delta.mean()),
        low=float(low),
        high=float(high),
        p_value=float(p_value),
        significant=bool(p_value < _LEVEL and (low > 0 or high < 0)),
    )
