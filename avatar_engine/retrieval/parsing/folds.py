"""Models that were fitted out of fold."""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from avatar_engine.core.data import Array
from avatar_engine.retrieval.components import Fold


class CrossFitted:
    """A training query gets the one model that never saw it. Any other gets the mean of all.

    So training queries are as hard as new ones, and what is counted on them holds for new ones.
    """

    def __init__(self, folds: Sequence[Fold]) -> None:
        self._models = [reduce(np.matmul, (each.array() for each in f.factors)) for f in folds]
        self._mean = sum(self._models[1:], self._models[0]) / np.float32(len(folds))
        self._fold_of = {mark: n for n, fold in enumerate(folds) for mark in fold.held_out.split()}

    def for_query(self, typed: str) -> Array:
        fold = self._fold_of.get(Fold.mark(typed))
        return self._mean if fold is None else self._models[fold]
