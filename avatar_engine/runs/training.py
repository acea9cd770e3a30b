"""Training a student: the whole cycle, or one stage of it from an earlier run."""

import time
from collections.abc import Mapping
from contextlib import closing
from os import PathLike
from pathlib import Path
from typing import Any

from avatar_engine.agents.agent import Agent
from avatar_engine.config import Settings
from avatar_engine.core.errors import InputError
from avatar_engine.core.example import Example
from avatar_engine.core.policy import ADAPTER
from avatar_engine.core.record import Job
from avatar_engine.data.task import Task
from avatar_engine.models.budget import Budget
from avatar_engine.models.chat import Request
from avatar_engine.models.model import as_text
from avatar_engine.optimizer.run_folder import RunFolder, check_unused
from avatar_engine.runs import students
from avatar_engine.runs.acting import actor_for, models_for
from avatar_engine.runs.assembly import settled
from avatar_engine.runs.options import layered
from avatar_engine.runs.origin import Origin
from avatar_engine.runs.start import Run, start
from avatar_engine.runs.store import store_of
from avatar_engine.runs.tasks import as_task, task_of
from avatar_engine.store.experience import Stored
from avatar_engine.store.reader import DEFAULT_STORE
from avatar_engine.train import dataset
from avatar_engine.train.dataset import Pool
from avatar_engine.train.rewards import Reward

Place = str | Path | None


def evolve(
    task: Task | str | Path,
    *,
    from_run: str | PathLike[str] | None = None,
    out: Place = None,
    store: Place = None,
    config: Place = None,
    reward: Reward | str | None = None,
    progress: bool = True,
    **settings: Any,
) -> Run:
    """Train the model `student` on a task: epochs, with distillation and RL at intervals.

    The run's actor is the student with its adapter. `model`, if given, is the teacher. `reward`
    replaces RL's own: a function of an example and a trajectory, or "FILE.py:NAME".
    `from_run` is as in `optimize`.
    """
    if from_run:
        return _stage("evolve", from_run, task, out, store, config, reward, progress, settings)
    started, chosen = time.monotonic(), layered(config, settings)

    def prepared() -> tuple[Task, Settings]:
        return _prepared(as_task(task, chosen.metric), chosen, "evolve", reward)

    return start("evolve", task, prepared, out, store, progress, started, reward=reward)


def distill(
    run: str | PathLike[str],
    *,
    task: Task | str | Path | None = None,
    out: Place = None,
    store: Place = None,
    config: Place = None,
    progress: bool = True,
    **settings: Any,
) -> Run:
    """Refine what the store holds and fine-tune a student on it, as a new run.

    From a program's run it learns the program's routes. From an agent's run it learns that
    agent's successes, with its model as the teacher. From a student's run it trains on.
    """
    return _stage("distill", run, task, out, store, config, None, progress, settings)


def rl(
    run: str | PathLike[str],
    *,
    task: Task | str | Path | None = None,
    out: Place = None,
    store: Place = None,
    config: Place = None,
    reward: Reward | str | None = None,
    progress: bool = True,
    **settings: Any,
) -> Run:
    """Go on training a run's student by curriculum RL, as a new run."""
    return _stage("rl", run, task, out, store, config, reward, progress, settings)


def _stage(
    job: Job,
    run: str | PathLike[str],
    task: Task | str | Path | None,
    out: Place,
    store: Place,
    config: Place,
    reward: Reward | str | None,
    progress: bool,
    settings: Mapping[str, Any],
) -> Run:
    started, origin = time.monotonic(), Origin.of(run, wants_feedback=job == "evolve")
    folder, record, policy, _ = origin
    chosen = layered(config, settings, origin.settings(True))
    if job == "rl" and chosen.student_model is None:
        raise InputError(
            f"{folder.path} has no student to train. Name a run that `avatar distill` or "
            "`avatar evolve` wrote, or give --student."
        )
    adapter = policy[ADAPTER]
    if adapter and (chosen.student_model or "").partition(":")[2] != adapter.base:
        raise InputError(
            f"{folder.path} has an adapter for {adapter.base}. For another student, start "
            "from the run or the task that this one came from."
        )

    def prepared() -> tuple[Task, Settings]:
        loaded = task_of(record, task, chosen.metric)
        if record.actor == "agent" or not chosen.teacher_model:
            loaded = settled(loaded, record.task.on_answers)
        return _prepared(loaded, chosen, job, reward)

    source = task or record.task.source or ""
    if job != "evolve" and not store and record.store:
        store = store_of(folder, record)
    return start(job, source, prepared, out, store, progress, started, origin, reward)


def _prepared(
    task: Task, settings: Settings, job: Job, reward: Reward | str | None
) -> tuple[Task, Settings]:
    students.begin()
    task = settled(task, True)
    return task, students.for_student(task, students.with_reward(settings, reward), job)


def export(run: Path, folder: Path, task: Task | str | None, store: Path | None) -> dict[str, int]:
    """Write an agent's best training trajectories, in the form in which its model is called."""
    check_unused(folder, "--export")
    saved = RunFolder(run)
    record, policy = saved.record(), saved.policy()
    if record.actor != "agent":
        raise InputError(
            f"{run} has no agent's trajectories. Export the run that distilling it gives."
        )
    settings = layered(None, {"supervise": False}, record.settings).graduated()
    loaded = settled(task_of(record, task, settings.metric), record.task.on_answers)
    with closing(models_for(settings, Budget(), saved_url=record.base_url)) as models:
        agent = actor_for(
            "agent", loaded.kb, loaded.agent_tools, settings, models, record.task.on_answers
        )
        endpoint = models.endpoints["actor"]
    assert isinstance(agent, Agent)

    def written(example: Example, row: Stored) -> Request:
        request = dataset.conversation(agent.episodes(policy, [example])[0], row)
        return request if endpoint.native else as_text(request, endpoint)

    store = store or (store_of(saved, record) if record.store else DEFAULT_STORE)
    pool = Pool(Path(store), record, loaded, settings)
    if not any(map(pool.lesson, pool.examples)):
        raise InputError(f"the store has no successful training trajectory of {run} to export.")
    return dataset.export(pool, written, folder)
