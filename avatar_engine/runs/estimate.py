"""What a run would cost, worked out without calling any model."""

import json
from os import PathLike
from pathlib import Path
from statistics import fmean
from typing import Any

from avatar_engine.agents import prompt
from avatar_engine.config import LIMITS, Settings
from avatar_engine.core import tokens
from avatar_engine.core.record import ActorKind
from avatar_engine.data.task import Task
from avatar_engine.models.budget import Budget
from avatar_engine.models.endpoint import MANUAL, Endpoint
from avatar_engine.models.registry import ModelRegistry
from avatar_engine.report.estimate import Estimate, Spending
from avatar_engine.retrieval.signals import WHOLE
from avatar_engine.retrieval.tools import toolbox
from avatar_engine.runs import students
from avatar_engine.runs.acting import models_for
from avatar_engine.runs.assembly import LEARNED_TOKENS, decided, settled
from avatar_engine.runs.options import layered
from avatar_engine.runs.origin import Origin
from avatar_engine.runs.tasks import as_task

Load = tuple[float, float, float]
"""Calls, prompt tokens and output tokens."""


def estimate(
    task: Task | str | Path,
    *,
    from_run: str | PathLike[str] | None = None,
    config: str | Path | None = None,
    **settings: Any,
) -> Estimate:
    """The calls, tokens and dollars that `optimize`, or `evolve` if given a `student`, would spend.

    `likely` assumes 4 epochs of 1.5 proposals and short replies; `high` has every epoch, proposal
    and step used, and every reply at its cap. Neither is a limit: set those with `max_cost` etc.
    """
    evolving = bool(layered(config, settings).student_model)
    return estimated(task, evolving, from_run, config, **settings)


def estimated(
    task: Task | str | Path,
    evolving: bool,
    from_run: str | PathLike[str] | None,
    config: str | Path | None,
    **settings: Any,
) -> Estimate:
    saved = Origin.of(from_run, False).settings(evolving) if from_run else None
    chosen = layered(config, settings, saved)
    task = as_task(task, chosen.metric)
    if evolving:
        chosen = students.for_student(task := settled(task, True), chosen, "evolve")
    task, chosen, kind = decided(task, chosen if evolving else chosen.without_student())
    models = models_for(chosen, Budget(), task.metric == "judge")
    likely, high = (
        {
            role: _priced(models.endpoints[role], load, worst and role != "embedding")
            for role, load in _loads(task, chosen, kind, models, worst).items()
        }
        for worst in (False, True)
    )
    limits = {name: limit for name in LIMITS if (limit := getattr(chosen, name)) is not None}
    return Estimate(task=task.name, actor=kind, likely=likely, high=high, limits=limits)


def _loads(
    task: Task, settings: Settings, kind: ActorKind, models: ModelRegistry, high: bool
) -> dict[str, Load]:
    def output(role: str, usual: int) -> int:
        cap = models.endpoints[role].max_output_tokens or usual
        return cap if high else min(cap, usual)

    epochs = settings.epochs if high else min(settings.epochs, 4)
    train = min(len(task.train), settings.sample or 0)
    rollouts = len(task.val) + (1 + bool(epochs)) * len(task.test)
    rollouts += round(epochs * (train + (4 if high else 1.5) * len(task.val)))
    query = fmean(tokens.estimate(example.prompt) for example in task.train[:500])
    documents = task.kb.nodes.column(WHOLE) if task.kb else [""]
    passage = fmean(map(tokens.estimate, documents[:: 1 + len(documents) // 500]))
    loads: dict[str, Load] = {}
    if kind != "program":
        tools = toolbox.for_agent(
            task.agent_tools if kind == "agent" else (), task.kb, models, None
        )
        learned = (
            0 if not epochs else (settings.max_prompt_tokens or LEARNED_TOKENS) if high else 200
        )
        first = query + prompt.size(prompt.first_policy(task, kind)) + learned + 16
        first += sum(tokens.estimate(json.dumps(tool.schema())) for tool in tools)
        first += settings.passages * passage * (kind == "reader")
        turns = (settings.max_steps + 1 if high else 3) if tools else 1
        wrote, saw = output("actor", 80), settings.max_observation / 4 if high else 250
        read = turns * first + turns * (turns - 1) / 2 * (min(wrote, 200) + saw)
        if settings.student_model:
            cycles, wheel, rl = (
                settings.epochs // (settings.every or 1) + 1,
                settings.flywheel,
                settings.rl,
            )
            rollouts += (
                cycles * rl.rounds * rl.passes * rl.group * min(len(task.train), rl.pool or 128)
            )
        if "teacher" in models:  # it answers, and at most also corrects, hints, prunes and reviews
            taught = min(len(task.train), cycles * wheel.rounds * wheel.attempts)
            taught *= 5 * wheel.rounds if high else 2
            loads["teacher"] = (
                taught * turns,
                taught * read,
                taught * turns * output("teacher", 80),
            )
        loads["actor"] = (rollouts * turns, rollouts * read, rollouts * turns * wrote)
    elif "actor" in models:  # it writes code, which may call it for every query
        calls = epochs * (3 if high else 1.5)
        asked = high * 4 * (rollouts + epochs * train)
        read = calls * 4000 + asked * min(3000, settings.shortlist * passage)
        loads["actor"] = (calls + asked, read, calls * output("actor", 400) + asked * 200)
    if "comparator" in models and models.endpoints["comparator"].model != MANUAL:
        calls = epochs * (1 + high)
        loads["comparator"] = (
            calls,
            calls * (12_000 if high else 6000),
            calls * output("comparator", 600),
        )
    if "supervisor" in models and kind == "agent":  # at most, it is asked about every step
        calls = rollouts * (turns - 1) * (1 if high else 0.25)
        loads["supervisor"] = (calls, calls * (saw + 800), calls * output("supervisor", 200))
    if "user" in models and kind == "agent":
        calls = rollouts * (turns - 1 if high else 1)
        loads["user"] = (calls, calls * (query + 200), calls * output("user", 40))
    if "judge" in models:
        loads["judge"] = (rollouts, rollouts * (query + 250), rollouts * output("judge", 40))
    if "embedding" in models and task.kb:
        texts = 3 * len(documents) + 2 * len(task.examples)
        read = 2.4 * passage * len(documents) + 2 * query * len(task.examples)
        loads["embedding"] = (texts / (1 if high and kind == "agent" else 50) + 8, read, 0)
    return loads


def _priced(endpoint: Endpoint, load: Load, cache_writes: bool) -> Spending:
    calls, read, wrote = map(round, load)
    known = not endpoint.remote or endpoint.input_price is not None
    price = endpoint.highest_cost if cache_writes else endpoint.cost
    cost = price(read, wrote) if known else None
    return Spending(model=str(endpoint.model), calls=calls, tokens=read + wrote, cost=cost)
