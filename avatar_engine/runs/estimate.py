"""What a run would cost, worked out without calling any model."""

import logging
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from statistics import fmean
from typing import Any

from avatar_engine.config import LIMITS, Settings
from avatar_engine.core import tokens
from avatar_engine.core.usage import Load, Workload
from avatar_engine.data.task import Task
from avatar_engine.models.budget import Budget
from avatar_engine.models.endpoint import MANUAL, Endpoint
from avatar_engine.optimizer import trial
from avatar_engine.optimizer.actor import Actor
from avatar_engine.optimizer.guards import LEARNED_TOKENS
from avatar_engine.report.results import Estimate, Spending
from avatar_engine.retrieval.encoders import NO_MODEL
from avatar_engine.retrieval.signals import WHOLE
from avatar_engine.runs import students
from avatar_engine.runs.actors import Given
from avatar_engine.runs.saved import SavedRun, choose_actor
from avatar_engine.runs.settings import layered, models_for, resolve
from avatar_engine.runs.tasks import TaskArgument, as_task, resolve_metric, source_of

log = logging.getLogger(__name__)


def estimate(
    given: TaskArgument,
    actor: Given,
    from_run: str | PathLike[str] | None,
    config: str | Path | None,
    overrides: Mapping[str, Any],
    evolving: bool | None = None,
) -> Estimate:
    if evolving is None:
        evolving = bool(layered(config, overrides).student_model)
    origin = SavedRun(from_run) if from_run else None
    settings = layered(config, overrides, origin.settings_to_inherit(evolving) if origin else None)
    task = as_task(given, settings.metric)
    if evolving:
        task = resolve_metric(task, True)
        source = students.choose_agent(actor, task, source_of(given), settings, origin)
        task, settings = resolve(task, students.for_student(task, settings, "evolve", source))
    else:
        task, settings = resolve(task, settings.without_student())
        source = choose_actor(actor, task, source_of(given), settings, origin)
    models = models_for(settings, Budget(), judged=task.is_judged)
    made = source.for_task(
        task, settings.model_copy(update={"embedding_model": NO_MODEL, "ray": None}), models
    )
    made.check(task)
    if source.reference and "actor" in models:
        message = "This reckons with %g model calls for each query (%s.calls_per_episode)."
        log.warning(message, made.calls_per_episode, made.name)
    likely, high = (
        {
            role: _priced(models.endpoints[role], load, worst and role != "embedding")
            for role, load in _loads(task, made, _workload(task, made, worst)).items()
        }
        for worst in (False, True)
    )
    limits = {name: limit for name in LIMITS if (limit := getattr(settings, name)) is not None}
    return Estimate(task=task.name, actor=made.name, likely=likely, high=high, limits=limits)


def _workload(task: Task, actor: Actor, high: bool) -> Workload:
    settings, endpoints = actor.context.settings, actor.context.models.endpoints
    epochs = settings.epochs if high else min(settings.epochs, 4)
    sample = min(len(task.train), settings.sample or actor.sample_size)
    rollouts = _optimizing(task, actor, epochs, high) or len(task.val) + len(task.test)
    if settings.student_model:
        rl = settings.rl
        pool = min(len(task.train), rl.pool or 128)
        rollouts += _cycles(settings) * rl.rounds * rl.passes * rl.group * pool
    documents = task.kb.nodes.column(WHOLE) if task.kb else [""]
    learned = (settings.max_prompt_tokens or LEARNED_TOKENS) if high else 200
    return Workload(
        high=high,
        epochs=epochs,
        sample=sample,
        rollouts=rollouts,
        query_tokens=fmean(tokens.estimate(example.prompt) for example in task.train[:500]),
        passage_tokens=fmean(map(tokens.estimate, documents[:: 1 + len(documents) // 500])),
        learned_tokens=learned if epochs else 0,
        texts_to_embed=3 * len(documents) + 2 * len(task.examples),
        output_caps={role: endpoint.max_output_tokens for role, endpoint in endpoints.items()},
    )


def _optimizing(task: Task, actor: Actor, epochs: int, high: bool) -> int:
    """The episodes of a search with so many epochs, and of its test."""
    sample = min(len(task.train), actor.context.settings.sample or actor.sample_size)
    each = sample + (4 if high else 1.5) * len(task.val) + min(sample, actor.mending_episodes(high))
    if len(task.val) > trial.ROLLOUTS:
        each += (8 if high else 2) * min(sample, trial.ROLLOUTS)
    return len(task.val) + 2 * len(task.test) + round(epochs * each) if epochs else 0


def _loads(task: Task, actor: Actor, work: Workload) -> dict[str, Load]:
    """The actor's own, and those of the models around it."""
    settings, models, loads = actor.context.settings, actor.context.models, actor.cost(task, work)
    if "teacher" in models:  # it answers, and at most also corrects, hints, prunes and reviews
        wheel = settings.flywheel
        episodes = min(len(task.train), _cycles(settings) * wheel.rounds * wheel.attempts)
        episodes *= 5 * wheel.rounds if work.high else 2
        episodes += _optimizing(task, actor, settings.teacher_epochs or 0, work.high)
        calls, read, _ = loads["actor"].times(episodes / work.rollouts)
        loads["teacher"] = work.calls("teacher", calls, read / max(calls, 1), 80)
    if "comparator" in models and models.endpoints["comparator"].model != MANUAL:
        calls, size = (2 * work.epochs, 12_000) if work.high else (work.epochs, 6000)
        loads["comparator"] = work.calls("comparator", calls, size, 600)
    if "judge" in models:
        loads["judge"] = work.calls("judge", work.rollouts, work.query_tokens + 250, 40)
    if "embedding" in models and task.kb:
        calls = max(work.texts_to_embed / 50, loads.get("embedding", Load(0, 0, 0)).calls) + 8
        read = 2.4 * work.passage_tokens * len(task.kb.nodes)
        loads["embedding"] = Load(calls, read + 2 * work.query_tokens * len(task.examples), 0)
    return loads


def _cycles(settings: Settings) -> int:
    return settings.epochs // (settings.every or 1) + 1


def _priced(endpoint: Endpoint, load: Load, cache_writes: bool) -> Spending:
    calls, read, wrote = map(round, load)
    known = not endpoint.remote or endpoint.input_price is not None
    price = endpoint.highest_cost if cache_writes else endpoint.cost
    cost = price(read, wrote) if known else None
    return Spending(model=str(endpoint.model), calls=calls, tokens=read + wrote, cost=cost)
