"""Comparisons of per-query scores."""

from collections.abc import Sequence

import numpy as np

from avatar_engine.core.data import Array, Data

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


def pulls(scores: Array, first: Array, second: Array, groups: Array) -> Array:
    """How far each group, numbered from 0, speaks for the `first` side scoring above the other."""
    both = first | second
    side, score = first[both] - first[both].mean(), scores[both] - scores[both].mean()
    return np.bincount(groups[both], side * score)


def grouped(scores: Array, first: Array, second: Array, groups: Array) -> Difference:
    """The mean score of one side less that of another, where rows of a group are not independent.

    Whole groups are resampled, and flipped. The test is one-sided: that `first` is higher.
    """
    rng, own = np.random.default_rng(0), pulls(scores, first, second, groups)
    flipped = rng.choice([-1.0, 1.0], (_RESAMPLES, len(own))) @ own
    p_value = (1 + np.sum(flipped >= own.sum() - 1e-9)) / (1 + _RESAMPLES)
    size = groups.max() + 1
    drawn = rng.multinomial(size, np.full(size, 1 / size), _RESAMPLES)
    with np.errstate(invalid="ignore"):
        above, below = (
            (drawn @ np.bincount(groups, side * scores)) / (drawn @ np.bincount(groups, side))
            for side in (first, second)
        )
    low, high = np.nanquantile(above - below, [_LEVEL / 2, 1 - _LEVEL / 2])
    return Difference(
        mean=float(scores[first].mean() - scores[second].mean()),
        low=float(low),
        high=float(high),
        p_value=float(p_value),
        significant=bool(p_value < _LEVEL and low > 0),
    )


def holm(differences: Sequence[Difference]) -> list[Difference]:
    """With p-values that allow for how many were tested."""
    adjusted, floor = list(differences), 0.0
    order = sorted(range(len(adjusted)), key=lambda n: adjusted[n].p_value)
    for place, n in enumerate(order):
        floor = min(1.0, max(floor, adjusted[n].p_value * (len(order) - place)))
        holds = adjusted[n].significant and floor < _LEVEL
        adjusted[n] = adjusted[n].model_copy(update={"p_value": floor, "significant": holds})
    return adjusted
