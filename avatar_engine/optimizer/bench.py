"""Several systems on the same queries, each against one reference."""

from collections.abc import Mapping, Sequence

import numpy as np

from avatar_engine.actors.rollouts import scores
from avatar_engine.core.data import Data
from avatar_engine.core.metrics import REPORTED, rank_metric
from avatar_engine.core.stats import Difference, paired
from avatar_engine.core.trajectory import Trajectory
from avatar_engine.task.task import Task


class System(Data, frozen=True):
    """`metrics` are fractions. `gains` are over the reference, which has none itself."""

    name: str
    baseline: bool
    metrics: dict[str, float]
    gains: dict[str, Difference]


class Bench(Data, frozen=True):
    """`reference` names the baseline that did best on the validation split."""

    task: str
    split: str
    queries: int
    synthetic: bool
    metric: str
    reference: str
    systems: tuple[System, ...]


def compare(
    task: Task,
    split: str,
    baselines: Mapping[str, Sequence[Trajectory]],
    runs: Mapping[str, Sequence[Trajectory]],
    reference: str,
) -> Bench:
    base = _per_query(task, baselines[reference])

    def system(name: str, done: Sequence[Trajectory], baseline: bool) -> System:
        gains = {metric: paired(v, base[metric]) for metric, v in _per_query(task, done).items()}
        return System(
            name=name,
            baseline=baseline,
            metrics=means(task, done),
            gains={} if baseline and name == reference else gains,
        )

    return Bench(
        task=task.name,
        split=split,
        queries=len(baselines[reference]),
        synthetic=task.synthetic,
        metric=task.metric_name,
        reference=reference,
        systems=(
            *(system(name, done, True) for name, done in baselines.items()),
            *(system(name, done, False) for name, done in runs.items()),
        ),
    )


def means(task: Task, done: Sequence[Trajectory]) -> dict[str, float]:
    return {metric: float(np.mean(values)) for metric, values in _per_query(task, done).items()}


def _per_query(task: Task, done: Sequence[Trajectory]) -> dict[str, list[float]]:
    values = {name: [*map(rank_metric(name), (t.ranks for t in done))] for name in REPORTED}
    return values | {task.metric_name: scores(done)}
