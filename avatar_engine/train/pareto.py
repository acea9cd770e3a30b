"""ET-Agent's Pareto sampling: the questions whose rollouts vary most, in correctness and calls."""

import numpy as np

from avatar_engine.core.data import Array


def pareto_select(spreads: Array, most: int) -> list[int]:
    """Up to `most` rows: whole fronts while they fit, then the least crowded of the next.

    A row holds a question's spread of correctness and of calls. One with neither teaches nothing.
    """
    left, chosen = np.flatnonzero(spreads.any(axis=1)), list[int]()
    while len(left) and len(chosen) < most:
        points = spreads[left]
        above = points[:, None] - points
        beaten = ((above >= 0).all(axis=2) & (above > 0).any(axis=2)).any(axis=0)
        front, left = left[~beaten], left[beaten]
        order = np.argsort(-crowding(spreads[front]), kind="stable")
        chosen += front[order[: most - len(chosen)]].tolist()
    return chosen


def crowding(front: Array) -> Array:
    distance = np.zeros(len(front))
    for values in front.T:
        if span := np.ptp(values):
            order = np.argsort(values, kind="stable")
            distance[order[1:-1]] += (values[order[2:]] - values[order[:-2]]) / span
            distance[order[[0, -1]]] = np.inf
    return distance
