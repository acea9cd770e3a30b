"""Comparing systems on the same queries: a benchmark, and the test at the end of a run."""

import logging
from collections.abc import Collection, Mapping, Sequence
from functools import reduce

import numpy as np
from pydantic import Field

from avatar_engine.core import answers, failures, metrics, patterns, stats
from avatar_engine.core.data import Array, Data
from avatar_engine.core.errors import AvatarError
from avatar_engine.core.example import UNRANKED, Example
from avatar_engine.core.policy import Policy
from avatar_engine.core.queries import units
from avatar_engine.core.record import Failures, Outcome
from avatar_engine.core.stats import Difference
from avatar_engine.core.trajectory import Trajectory
from avatar_engine.data.task import Task
from avatar_engine.optimizer.gate import Run

log = logging.getLogger(__name__)

Results = Mapping[str, Sequence[Trajectory]]

NO_TOOLS = "no-tools"
_SUPPORT = "recall@5"
_NOT_IN_WORDS = ("numeric", "choice", *answers.WITHOUT_ANSWERS)


class System(Data, frozen=True):
    """`metrics` are fractions. `gains` are over the reference, which has none itself.

    `tokens`, `model_calls` and `tool_calls` are means per query, as are `seconds` if time has a
    price. `unscored` queries met an outage or were refused; where the reference has a score for
    one, it counts as a miss. `failures` counts the episodes that went wrong. Only a system in which
    a model answers has `behaviour`.

    `tokens` include the supervisor's, which are also given as `supervisor_tokens`. `overuse` is the
    share of queries on which it called a tool although `no-tools` got them right.
    """

    name: str
    baseline: bool
    metrics: dict[str, float]
    gains: dict[str, Difference]
    tokens: float
    model_calls: float
    tool_calls: float
    unscored: int
    behaviour: dict[str, float] = Field(default_factory=dict)
    tokens_per_correct: float | None = None
    supervisor_tokens: float = 0.0
    overuse: float | None = None
    failures: Failures = Failures()
    seconds: float | None = None


class Bench(Data, frozen=True):
    """`reference` names a baseline. `skipped` systems were cut off by the budget or `error`.

    `files` hold the rankings. `published` are other systems' Hit@1, which was not measured here.
    """

    task: str
    split: str
    queries: int
    synthetic: bool
    metric: str
    reference: str
    systems: tuple[System, ...]
    skipped: tuple[str, ...] = ()
    error: str | None = None
    spent: dict[str, int | float] = Field(default_factory=dict)
    files: tuple[str, ...] = ()
    published: dict[str, float] = Field(default_factory=dict)
    published_in: str | None = None


def compare(
    task: Task,
    split: str,
    examples: Sequence[Example],
    baselines: Results,
    runs: Results,
    reference: str,
    skipped: Sequence[str],
    on_other_models: Collection[str],
) -> Bench:
    def system(name: str, trajectories: Sequence[Trajectory], baseline: bool) -> System:
        if not (scored := [t for t in trajectories if t.score is not None]):
            raise AvatarError(f"{name} could not be scored on any query: {trajectories[0].error}")
        any_model = any(t.output_tokens for t in scored)
        measured, changes = means(task, examples, trajectories), {}
        if reference in baselines and not (baseline and name == reference):
            paired = failures.paired(examples, baselines[reference], trajectories)
            counted = dict(enumerate(trajectories)) | dict(
                zip(paired.positions, paired.after, strict=True)
            )
            measured, changes = means(task, examples, list(counted.values())), gains(task, paired)
        conduct = [patterns.measures(t) for t in scored if any_model]
        spent, right = sum(t.usage.tokens for t in scored), sum(t.score or 0 for t in scored)
        unaided = baselines.get(NO_TOOLS) if any_model and name not in on_other_models else None
        watching = sum(each.usage.tokens for t in scored for each in t.interventions)
        return System(
            name=name,
            baseline=baseline,
            metrics=measured | {n: x for n, x in _parts(scored).items() if n not in measured},
            gains=changes,
            failures=reduce(Failures.plus, trajectories, Failures()),
            tokens=float(np.mean([t.usage.tokens for t in scored])),
            model_calls=float(np.mean([t.usage.calls for t in scored])),
            tool_calls=float(np.mean([t.tool_calls for t in scored])),
            unscored=len(trajectories) - len(scored),
            behaviour={
                name: float(np.mean([each[name] for each in conduct]))
                for name in patterns.MEASURES * any_model
            },
            tokens_per_correct=spent / right if spent and right else None,
            supervisor_tokens=watching / len(scored),
            overuse=patterns.overuse(trajectories, unaided) if unaided else None,
            seconds=float(np.mean([t.seconds for t in scored])) if task.time_price else None,
        )

    return Bench(
        task=task.name,
        split=split,
        queries=len(examples),
        synthetic=task.synthetic,
        metric=task.metric_name,
        reference=reference,
        systems=(
            *(system(name, trajectories, True) for name, trajectories in baselines.items()),
            *(system(name, trajectories, False) for name, trajectories in runs.items()),
        ),
        skipped=tuple(skipped),
    )


def means(
    task: Task, examples: Sequence[Example], trajectories: Sequence[Trajectory]
) -> dict[str, float]:
    found = _per_query(task, examples, trajectories)
    return {metric: float(np.nanmean(values)) for metric, values in found.items()}


def _parts(trajectories: Sequence[Trajectory]) -> dict[str, float]:
    """Each over the queries to which it applies."""
    names = sorted({name for t in trajectories for name in t.parts})
    return {n: float(np.mean([t.parts[n] for t in trajectories if n in t.parts])) for n in names}


def gains(task: Task, paired: failures.Paired) -> dict[str, Difference]:
    """The change in each metric that both sides have."""
    if not paired.examples:
        raise AvatarError("no query was scored for both systems, so they cannot be compared.")
    before, after = (_per_query(task, paired.examples, x) for x in (paired.before, paired.after))
    numbers = units(paired.examples)
    return {
        name: stats.paired(values.tolist(), before[name].tolist(), numbers)
        for name, values in after.items()
        if name in before
    }


def _per_query(
    task: Task, examples: Sequence[Example], trajectories: Sequence[Trajectory]
) -> dict[str, Array]:
    values: dict[str, list[float]] = {}
    if not task.on_answers:
        ranks = [t.ranks or (UNRANKED,) for t in trajectories]  # an outage leaves none
        values = {m: [*map(metrics.rank_metric(m), ranks)] for m in metrics.REPORTED}
    elif task.metric not in _NOT_IN_WORDS and all(e.answer for e in examples):
        for name in answers.REPORTED[: 1 if answers.labels(task.train) else None]:
            metric = task.answer_metric(name)
            values[name] = [
                metric(e, t.answer) for e, t in zip(examples, trajectories, strict=True)
            ]
    if task.on_answers and all(t.ranks for t in trajectories):
        values[_SUPPORT] = [metrics.rank_metric(_SUPPORT)(t.ranks) for t in trajectories]
    for name in _part_names(task):  # an episode that gave no answer has none of them right
        values[name] = [t.parts.get(name, t.score or 0.0) for t in trajectories]
    own = task.values(examples, trajectories)
    gaps = np.where(np.isnan(own), np.nan, 0)
    return {name: gaps + each for name, each in values.items()} | {task.metric_name: own}


def _part_names(task: Task) -> list[str]:
    """The parts of a score that every query has."""
    if task.metric == answers.RUBRIC and len(task.criteria) > 1:
        return list(task.criteria)
    return task.field_scorer.names if task.metric == answers.JSON_SCHEMA else []


def final_test(
    task: Task, run: Run, first: Policy, plain: Policy, last: Policy, some: Sequence[int]
) -> Outcome:
    """The one use of the test split. The `first` policy gets only `some` of the queries.

    `plain` is the last policy that used no priors.
    """
    some = range(len(task.test)) if first in (plain, last) else some
    sample = [task.test[n] for n in some]
    results = {
        policy: run(policy, task.test if policy in (plain, last) else sample)
        for policy in dict.fromkeys([first, plain, last])
    }
    paired = failures.paired(sample, results[first], [results[last][n] for n in some])
    if not any(
        None not in (t.score, results[last][n].score)
        for n, t in zip(some, results[first], strict=True)
    ):
        cause = next(t.error for each in results.values() for t in each if t.score is None)
        raise AvatarError(f"no test query could be scored: {cause}")
    if task.price:
        log.warning("Cost on the test split: %s.", task.price.change(paired.before, paired.after))
    beyond = sorted(set(range(len(task.test))) - set(some))
    examples = [*paired.examples, *(task.test[n] for n in beyond)]
    after = [*paired.after, *(results[last][n] for n in beyond)]
    return Outcome(
        before=means(task, paired.examples, paired.before),
        after=means(task, examples, after),
        gain=gains(task, paired)[task.metric_name],
        without_priors=(
            None if plain is last else float(np.nanmean(task.values(task.test, results[plain])))
        ),
        unscored=len(task.test) - sum(t.score is not None for t in after),
        compared=len(paired.examples) if beyond else None,
    )
