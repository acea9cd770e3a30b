"""Comparisons of per-query scores."""

from collections.abc import Sequence

import numpy as np

from avatar_engine.core.data import Array, Data

_RESAMPLES = 4000
_BATCHES = 20
_LEVEL = 0.05


class Difference(Data, frozen=True):
    """A mean paired difference, with its 95% interval and the p-value of a sign-flip test."""

    mean: float
    low: float
    high: float
    p_value: float
    significant: bool


def paired(
    after: Sequence[float], before: Sequence[float], units: Array | None = None
) -> Difference:
    """Compare two systems on the same queries. Those of one of the `units` count once.

    The interval holds every gain that the test does not reject, so it excludes zero just when the
    difference is significant. Its ends are quantiles of the means of random subsets of the units
    (Hartigan, 1969). Five units or fewer can reject nothing.
    """
    delta = np.subtract(after, before, dtype=float)
    if not delta.any():
        return Difference(mean=0, low=0, high=0, p_value=1, significant=False)
    numbers = np.arange(len(delta)) if units is None else np.unique(units, return_inverse=True)[1]
    each = np.column_stack([np.bincount(numbers, delta).round(12), np.bincount(numbers)])
    kinds, counts = np.unique(each, axis=0, return_counts=True)
    drawn = np.random.default_rng(0).binomial(counts, 0.5, (_RESAMPLES, len(counts)))
    sums, sizes = (drawn @ kinds).T
    means = np.append((sums / np.where(sizes, sizes, np.nan)).round(12), np.nan)
    tail = int(np.ceil(_LEVEL / 2 * len(means))) - 1
    lows = np.sort(np.nan_to_num(means, nan=-1.0))  # an empty subset speaks for no gain
    highs = np.sort(np.nan_to_num(means, nan=1.0))[::-1]
    p_value = min(1.0, 2 * min(np.mean(lows <= 0), np.mean(highs >= 0)))
    # Even if every unit gained alike, a share of queries that was never drawn may gain nothing.
    mean = float(delta.mean())
    surest = mean * (_LEVEL / 2) ** (1 / len(each))
    low, high = float(min(lows[tail], surest, mean)), float(max(highs[tail], surest, mean))
    return Difference(
        mean=mean, low=low, high=high, p_value=float(p_value), significant=low > 0 or high < 0
    )


def mean_and_error(delta: Array, units: Array) -> tuple[float, float]:
    """The mean, and its standard error if only the `units` are independent."""
    spread = np.linalg.norm(np.bincount(units, delta - delta.mean()))
    return float(delta.mean()), float(spread / len(delta))


def z_score(gains: Array) -> float:
    """The sum of the units' gains, in standard deviations of that sum under random signs."""
    return float(gains.sum() / max(float(np.linalg.norm(gains)), 1e-12))


def null_z_scores(steps: Array) -> Array:
    """The z-scores that a search reaches by luck alone.

    A row of `steps` is one try: what a candidate gained over the incumbent on each unit. The search
    is replayed many times with each unit's sign flipped at random, keeping the tries that raise its
    z-score. So tries that touch the same units count as fewer, and tries that add up count as more.
    """
    steps = steps[:, steps.any(axis=0)]
    rng, shape = np.random.default_rng(0), (_RESAMPLES // _BATCHES, steps.shape[1])
    gains = np.vstack([rng.choice([-1.0, 1.0], shape) @ steps.T for _ in range(_BATCHES)])
    overlaps = steps @ steps.T
    kept, best = np.zeros_like(gains), np.full(_RESAMPLES, -np.inf)
    for alone in np.eye(len(steps)):
        for chosen in (kept + alone, np.broadcast_to(alone, kept.shape)):
            variance = np.sum(chosen @ overlaps * chosen, axis=1)
            z_scores = np.sum(chosen * gains, axis=1) / np.sqrt(np.maximum(variance, 1e-12))
            better = z_scores > best
            kept[better], best[better] = chosen[better], z_scores[better]
    return best


def group_contrasts(scores: Array, first: Array, second: Array, groups: Array) -> Array:
    """How far each group, numbered from 0, speaks for the `first` side scoring above the other."""
    both = first | second
    side, score = first[both] - first[both].mean(), scores[both] - scores[both].mean()
    return np.bincount(groups[both], side * score)


def grouped(scores: Array, first: Array, second: Array, groups: Array) -> Difference:
    """The mean score of one side less that of another, where rows of a group are not independent.

    Whole groups are resampled, and flipped. The test is one-sided: that `first` is higher.
    """
    rng, own = np.random.default_rng(0), group_contrasts(scores, first, second, groups)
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
