"""The metric `rubric`: a model says which of the task's criteria an episode meets."""

import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import NamedTuple

from avatar_engine.core import workers
from avatar_engine.core.answers import RUBRIC
from avatar_engine.core.errors import AvatarError, InputError
from avatar_engine.core.example import Example
from avatar_engine.core.trajectory import GOOD, Trajectory
from avatar_engine.data.rows import as_text
from avatar_engine.data.scoring import RATED, rating_of
from avatar_engine.data.task import Task
from avatar_engine.models.model import Model
from avatar_engine.models.prompts import render
from avatar_engine.models.registry import ModelRegistry
from avatar_engine.optimizer.judge import Scores, Verdict, ask_judge, yes_or_no

log = logging.getLogger(__name__)

_MOST_RATED = 100
_ENOUGH_RATED = 10
_MOST_NAMED = 5


class Agreement(NamedTuple):
    """`kappa` is Cohen's: 0 is chance, and 1 is full agreement. It needs ratings of both kinds."""

    share: float
    kappa: float | None


def graded(model: Model, task: Task, example: Example, trajectory: Trajectory) -> Trajectory:
    """The share of the criteria that are met. Without a verdict on each there is no score."""
    criteria = task.criteria
    prompt = render(
        __file__,
        "rubric",
        description=task.description,
        criteria=criteria.values(),
        example=example,
        trajectory=trajectory,
        as_json=partial(json.dumps, ensure_ascii=False, default=str),
    )
    fields = {str(n): {"type": "boolean"} for n in range(1, len(criteria) + 1)}
    shown = [image.url for image in example.asked.images]
    judged = ask_judge(model, prompt, fields, partial(_met, criteria), trajectory, shown)
    if judged.status != "ok":
        return judged
    unmet = [f"Not met: {criteria[name]}" for name, met in judged.parts.items() if not met]
    feedback = "\n".join([*unmet, judged.feedback or ""]).strip() if unmet else None
    return replace(judged, feedback=feedback, parts=judged.parts if len(criteria) > 1 else {})


def _met(criteria: Mapping[str, str], verdict: Verdict) -> Scores | None:
    found = {name: yes_or_no(verdict.get(str(n))) for n, name in enumerate(criteria, 1)}
    parts = {name: met for name, met in found.items() if met is not None}
    return (fmean(parts.values()), parts) if len(parts) == len(criteria) else None


def agreement(rated: Sequence[bool], judged: Sequence[bool]) -> Agreement:
    share = fmean(first == second for first, second in zip(rated, judged, strict=True))
    if len(set(rated)) < 2:
        return Agreement(share, None)
    chance = fmean(rated) * fmean(judged) + (1 - fmean(rated)) * (1 - fmean(judged))
    return Agreement(share, (share - chance) / (1 - chance))


def report_agreement(task: Task, models: ModelRegistry) -> None:
    """Put the rated answers to the judge. A run must not be spent on one that only guesses."""
    if task.metric != RUBRIC:
        return
    rows = [e for e in (*task.train, *task.val) if rating_of(e) is not None][:_MOST_RATED]
    if not rows:
        log.warning("No row has a %s and a rating, so the rubric's judge is not checked.", RATED)
        return

    def verdict(example: Example) -> Trajectory:
        answer = as_text(example.meta[RATED])
        return graded(models["judge"], task, example, Trajectory(example.prompt, answer=answer))

    verdicts = list(workers.each(verdict, rows, models.concurrency))
    scored = [(e, t) for e, t in zip(rows, verdicts, strict=True) if t.score is not None]
    if not scored:
        raise AvatarError(f"no rated answer could be judged: {verdicts[0].error}")
    rated = [(rating_of(example) or 0) >= GOOD for example, _ in scored]
    judged = [trajectory.succeeded() for _, trajectory in scored]
    differing = [e.id for (e, _), a, b in zip(scored, rated, judged, strict=True) if a != b]
    share, kappa = agreement(rated, judged)
    message = f"judge agrees with {len(scored) - len(differing)} of {len(scored)} rated answers "
    message += f"({share:.0%})." if kappa is None else f"({share:.0%}, Cohen's kappa {kappa:.2f})."
    if differing:
        more = " and others" if len(differing) > _MOST_NAMED else ""
        message += f" It differs on {', '.join(differing[:_MOST_NAMED])}{more}."
    if len(scored) < len(rows):
        message += f" It gave no verdict on {len(rows) - len(scored)} more."
    if kappa is not None and kappa < 1e-9 and len(scored) >= _ENOUGH_RATED:
        raise InputError(
            f"the {message} That is no better than chance. Reword the rubric, or try another "
            "--judge-model."
        )
    log.warning("The %s", message)
