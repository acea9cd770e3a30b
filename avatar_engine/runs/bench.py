"""Benchmarking runs beside the baselines."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from os import PathLike
from pathlib import Path
from typing import Any

from avatar_engine.core.errors import AvatarError, InputError, suggest
from avatar_engine.core.example import Example
from avatar_engine.core.trajectory import RANKED, Trajectory
from avatar_engine.data.task import Task
from avatar_engine.models.budget import Budget, BudgetError
from avatar_engine.models.registry import ModelRegistry
from avatar_engine.optimizer.bench import Bench, compare
from avatar_engine.optimizer.rollouts import rollout
from avatar_engine.optimizer.run_folder import RunFolder, slug
from avatar_engine.report import rankings
from avatar_engine.report.terminal import Watcher
from avatar_engine.runs.acting import models_for
from avatar_engine.runs.assembly import NEEDS_MODEL, settled
from avatar_engine.runs.knowledge import NO_MODEL
from avatar_engine.runs.options import for_use, layered, learned, reused
from avatar_engine.runs.systems import Baselines, System, saved_run
from avatar_engine.runs.tasks import as_task

log = logging.getLogger(__name__)

Key = tuple[str, str]
"""Whether a system is a run or a baseline, and its name."""


def bench(
    task: Task | str | Path,
    *runs: str | PathLike[str],
    split: str | None = None,
    baselines: Sequence[str] | None = None,
    out: str | Path | None = None,
    config: str | Path | None = None,
    progress: bool = True,
    **settings: Any,
) -> Bench:
    """Measure the baselines and any runs on a split of a task; by default on its test split.

    The baselines use the first run's metric and models unless `settings` give others. `baselines`
    picks some by name, and the first is then the reference. Each system's rankings are written to
    the folder `out`; on a task with a leaderboard, by default to the first run's `rankings`.
    """
    if not all(isinstance(run, str | PathLike) for run in runs):
        raise InputError("give each run as an argument of its own: bench(task, run, other_run).")
    folders = [RunFolder(Path(run)) for run in runs]
    records = [folder.record() for folder in folders]
    first = records[0] if records else None
    saved = reused(first) | {"embedding_model": first.embedding_model or NO_MODEL} if first else {}
    chosen, kinds = for_use(config, settings, saved), {record.actor for record in records}
    named_model = layered(config, settings).actor_model is not None
    budget = Budget(chosen.limits)
    with Watcher(progress).bars(), ExitStack() as stack:
        answering = named_model or bool(first and first.task.on_answers)
        task = settled(as_task(task, chosen.metric), answering)
        split = split or ("test" if task.test else "val")
        if not (examples := task.split(split)):
            raise InputError(f"the task {task.name} has no {split} split. Try --split val.")
        for folder in folders:
            examples = _fair_to(folder, split, examples)
        if out is not None and task.on_answers:
            raise InputError(f"--out writes rankings, and {task.name} is answered in words.")
        if task.on_answers and not chosen.actor_model:
            raise InputError(f"{task.name}: answering in words needs a model. {NEEDS_MODEL}")
        embedding = chosen.embedding_model or task.embedding_model
        chosen = chosen.model_copy(update={"embedding_model": embedding})
        models = models_for(
            chosen, budget, task.metric == "judge", first.base_url if first else None
        )
        stack.callback(models.close)

        field = Baselines(task, chosen, models)
        with_model = named_model or bool(kinds - {"program"})
        offered = field.offered(with_model, agents_first="agent" in kinds or bool(task.tools))
        if unknown := [name for name in baselines or () if name not in offered]:
            raise InputError(
                f"there is no baseline {unknown[0]!r} here.{suggest(unknown[0], offered)} "
                f"Choose from {', '.join(offered)}."
            )
        names = list(baselines or offered)
        reference = names[0] if baselines or task.on_answers else field.best_program()

        systems, others = dict[Key, System](), set[str]()
        for folder, record in zip(folders, records, strict=True):
            its, its_models = (
                layered(config, settings, reused(record) | learned(folder.policy())),
                models,
            )
            if record is not first:
                its_models = models_for(its, budget, saved_url=record.base_url)
                stack.callback(its_models.close)
            others |= {str(folder.path)} if its.actor_model != chosen.actor_model else set()
            systems["run", str(folder.path)] = saved_run(folder, task, its, its_models)
        systems |= {("baseline", name): offered[name] for name in (reference, *names)}
        if out is None and task.leaderboard:
            out = (folders[0] if folders else RunFolder(".")).rankings
        done, failure = _measure(systems, task, examples, models, rankings.DEPTH if out else RANKED)
    files = _written(Path(out).expanduser(), split, examples, done) if out else []
    board = task.leaderboard if split == "test" else None
    result = compare(
        task,
        split,
        examples,
        {name: done["baseline", name] for name in names if ("baseline", name) in done},
        {name: each for (kind, name), each in done.items() if kind == "run"},
        reference,
        [name for kind, name in systems if (kind, name) not in done],
        others,
    )
    more = {"error": failure, "spent": budget.total._asdict(), "files": tuple(map(str, files))}
    if board:
        more |= {"published": dict(board.published), "published_in": board.source}
    return result.model_copy(update=more)


def _fair_to(run: RunFolder, split: str, examples: Sequence[Example]) -> Sequence[Example]:
    """A test has no query that a run was optimized on. Train and val are what was asked for."""
    unseen = run.unseen(examples)
    if len(unseen) == len(examples):
        return examples
    said = f"{run.path} was optimized on {len(examples) - len(unseen)} of these {len(examples)}"
    if split in ("train", "val"):
        log.warning("%s queries, so its figures are optimistic.", said)
        return examples
    if not unseen:
        raise InputError(f"{said} queries, so they cannot test it. Give the task new ones.")
    log.warning("%s queries. They are left out for every system.", said)
    return unseen


def _written(
    folder: Path, split: str, examples: Sequence[Example], done: Mapping[Key, list[Trajectory]]
) -> list[Path]:
    files, names = [], Counter[str]()
    for (kind, name), each in done.items():
        name = slug(Path(name).resolve().name if kind == "run" else name)
        names[name] += 1
        label = name if names[name] == 1 else f"{name}-{names[name]}"
        files += rankings.write(folder, label, split, examples, each)
    return files


def _measure(
    systems: Mapping[Key, System],
    task: Task,
    examples: Sequence[Example],
    models: ModelRegistry,
    k: int,
) -> tuple[dict[Key, list[Trajectory]], str | None]:
    """What was measured has been paid for, so it is returned along with any later failure."""
    done: dict[Key, list[Trajectory]] = {}
    try:
        for (kind, name), system in systems.items():
            done[kind, name] = rollout(*system(), task, examples, name, models, k=k)
    except BudgetError as error:
        log.warning("Not every system was measured: %s.", error)
    except AvatarError as error:
        if isinstance(error, InputError) or not done:
            raise
        return done, f"{name}: {error}"
    return done, None
