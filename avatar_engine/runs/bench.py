"""Benchmarking runs beside the baselines."""

import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property, partial
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from avatar_engine.agents.comparators.baselines import reflexion, without_contrast
from avatar_engine.agents.comparators.editor import Editor
from avatar_engine.agents.prompt import first_policy
from avatar_engine.config import LIMITS, Settings
from avatar_engine.core.errors import AvatarError, InputError, suggest
from avatar_engine.core.example import Example
from avatar_engine.core.policy import Policy
from avatar_engine.core.trajectory import RANKED, Trajectory
from avatar_engine.data.task import Task
from avatar_engine.models.budget import Budget, BudgetError
from avatar_engine.models.registry import ModelRegistry
from avatar_engine.optimizer.actor import NEEDS_MODEL, Actor
from avatar_engine.optimizer.bench import NO_TOOLS, Bench, compare
from avatar_engine.optimizer.rollouts import evaluate, rollout
from avatar_engine.optimizer.run_folder import RunFolder, slug
from avatar_engine.report import rankings
from avatar_engine.report.terminal import Watcher
from avatar_engine.retrieval.encoders import NO_MODEL, Encoders
from avatar_engine.runs.actors import ActorSource, Given
from avatar_engine.runs.saved import SavedRun, load_models
from avatar_engine.runs.settings import for_use, layered, models_for
from avatar_engine.runs.tasks import TaskArgument, as_task, resolve_metric

log = logging.getLogger(__name__)

System = Callable[[], tuple[Actor, Policy]]
"""It is made only if it is measured, since some baselines must learn first."""

Key = tuple[str, str]
"""Whether a system is a run or a baseline, and its name."""


def bench(
    given: TaskArgument,
    runs: Sequence[str | PathLike[str]],
    actor: Given,
    split: str | None,
    baselines: Sequence[str] | None,
    out: str | Path | None,
    config: str | Path | None,
    progress: bool,
    overrides: Mapping[str, Any],
) -> Bench:
    if not all(isinstance(run, str | PathLike) for run in runs):
        raise InputError("give each run as an argument of its own: bench(task, run, other_run).")
    saved = [SavedRun(run) for run in runs]
    if actor is not None:  # among several runs, it is for those that cannot find their own
        alone = len(runs) == 1
        saved = [
            SavedRun(r, actor) if alone or s.lacks_actor else s
            for r, s in zip(runs, saved, strict=True)
        ]
    first = saved[0] if saved else None
    settings = for_use(config, overrides, _settings_for_baselines(first) if first else {})
    named_model = layered(config, overrides).actor_model is not None
    budget = Budget(settings.limits)
    with Watcher(progress).bars(), ExitStack() as stack:
        answering = named_model or bool(first and first.record.task.on_answers)
        task = resolve_metric(as_task(given, settings.metric), answering)
        split = split or ("test" if task.test else "val")
        examples = _examples(task, split, saved)
        if out is not None and task.on_answers:
            raise InputError(f"--out writes rankings, and {task.name} is answered in words.")
        encoders = {
            "embedding_model": settings.embedding_model or task.embedding_model,
            "image_model": settings.image_model or task.image_model,
        }
        settings = settings.model_copy(update=encoders)
        url = first.record.base_url if first else None
        models = models_for(settings, budget, url, judged=task.is_judged)
        stack.callback(models.close)

        standard = Baselines(task, settings, models)
        if task.on_answers and not (settings.actor_model or standard.own_starts(saved)):
            raise InputError(f"{task.name}: answering in words needs a model. {NEEDS_MODEL}")
        loaded, on_other_models = dict[str, tuple[Actor, Policy]](), set[str]()
        for run in saved:
            its, its_models = layered(config, overrides, run.settings_for_use(merged=False)), models
            if run is not first:
                its_models = models_for(its, budget, run.record.base_url)
                stack.callback(its_models.close)
            if its.actor_model != settings.actor_model:
                on_other_models.add(str(run.folder.path))
            loaded[str(run.folder.path)] = _on_task(run, task, its, its_models)
        offered = standard.offered(saved, [*loaded.values()], named_model)
        if unknown := [name for name in baselines or () if name not in offered]:
            raise InputError(
                f"there is no baseline {unknown[0]!r} here.{suggest(unknown[0], offered)} "
                f"Choose from {', '.join(offered)}."
            )
        names = list(baselines or offered)
        own = loaded[str(first.folder.path)][0] if first else None
        if own and own.brings_own_tools and not baselines:
            names = list(own.baselines(task))
        reference = (
            names[0] if baselines or task.on_answers or len(names) == 1 else standard.best_program()
        )
        systems: dict[Key, System] = {
            ("run", name): partial(_ready, *x) for name, x in loaded.items()
        }
        systems |= {("baseline", name): offered[name] for name in (reference, *names)}
        if out is None and task.leaderboard:
            out = (first.folder if first else RunFolder(".")).rankings
        depth = rankings.DEPTH if out else RANKED
        results, failure = _measure(systems, task, examples, models, depth)

    files = _written(Path(out).expanduser(), split, examples, results) if out else []
    result = compare(
        task,
        split,
        examples,
        {name: results["baseline", name] for name in names if ("baseline", name) in results},
        {name: each for (kind, name), each in results.items() if kind == "run"},
        reference,
        [name for kind, name in systems if (kind, name) not in results],
        on_other_models,
    )
    more = {"error": failure, "spent": budget.total._asdict(), "files": tuple(map(str, files))}
    if board := task.leaderboard if split == "test" else None:
        more |= {"published": dict(board.published), "published_in": board.source}
    return result.model_copy(update=more)


class Baselines:
    """The untuned actors, and the earlier methods, that runs are measured against."""

    def __init__(self, task: Task, settings: Settings, models: ModelRegistry) -> None:
        self._task, self._settings, self._models = task, settings, models
        self._encoders = None
        if task.kb:
            self._encoders = Encoders(
                task.kb, models, settings.embedding_model, settings.ray, settings.image_model
            )

    @staticmethod
    def own_starts(runs: Sequence[SavedRun]) -> bool:
        """Whether the first run's actor is the user's, which no standard baseline is a form of."""
        return bool(runs and runs[0].record.actor_source)

    def offered(
        self, runs: Sequence[SavedRun], loaded: Sequence[tuple[Actor, Policy]], named_model: bool
    ) -> dict[str, System]:
        """For answers in words, the first is the reference: the untuned form of the runs."""
        task, found = self._task, dict[str, System]()
        if self.own_starts(runs):
            actor = loaded[0][0]
            found |= {name: partial(_ready, actor, p) for name, p in actor.baselines(task).items()}
        if task.kb and not task.on_answers:
            found |= {n: partial(_ready, self._program, p) for n, p in self._programs.items()}
        prompted = any(actor.prompt_tokens(policy) is not None for actor, policy in loaded)
        if not ("actor" in self._models and (named_model or prompted or task.on_answers)):
            return found
        reads = task.kb and task.on_answers and not task.is_interactive
        reader: dict[str, System] = {"bm25+reader": self._reader} if reads else {}
        if not (task.tools or any(actor.tools for actor, _ in loaded)):
            found |= reader
        if task.agent_tools or task.environment:
            found["react"] = self._react
            found |= {"react+supervisor": self._supervised} if self._settings.supervised else {}
        if self._settings.constrained:  # the others need a model that can write freely
            return found
        found |= {} if task.environment else {NO_TOOLS: self._no_tools}
        found |= {"reflexion": self._reflexion, "avatar-c": self._blind} if task.train else {}
        return found | reader

    def best_program(self) -> str:
        task = self._task

        def score(name: str) -> float:
            trajectories = evaluate(self._program, self._programs[name], task, task.val, name)
            return float(np.nanmean(task.values(task.val, trajectories)))

        return max(self._programs, key=score) if task.val else next(iter(self._programs))

    @cached_property
    def _program(self) -> Actor:
        return self._made("program", self._encoders)

    @cached_property
    def _programs(self) -> Mapping[str, Policy]:
        return self._program.baselines(self._task)

    def _made(self, name: str, encoders: Encoders | None) -> Actor:
        return ActorSource.of(name).for_task(self._task, self._settings, self._models, encoders)

    def _without_vectors(self) -> Encoders | None:
        kb = self._task.kb
        return Encoders(kb, self._models, NO_MODEL, self._settings.ray) if kb else None

    def _reader(self) -> tuple[Actor, Policy]:
        reader = self._made("reader", self._without_vectors())
        return reader, reader.initial_policy(self._task)

    def _no_tools(self) -> tuple[Actor, Policy]:
        context = self._made("agent", self._without_vectors()).context
        agent = ActorSource.of("agent").make(replace(context, tools=()))
        return agent, first_policy(self._task)

    def _supervised(self) -> tuple[Actor, Policy]:
        agent = self._made("agent", self._encoders)
        return agent, agent.initial_policy(self._task)

    def _react(self) -> tuple[Actor, Policy]:
        agent, first = self._supervised()
        return agent, first.but(supervisor=None)

    def _reflexion(self) -> tuple[Actor, Policy]:
        agent, first = self._react()
        run = partial(self._learn, agent)
        return agent, reflexion(self._task, run, first, self._models["actor"])

    def _blind(self) -> tuple[Actor, Policy]:
        agent, first = self._react()
        guard = ActorSource.of("agent").guard(agent, self._task, first)
        run, editor = partial(self._learn, agent), Editor(agent.tools, guard)
        return agent, without_contrast(self._task, run, first, self._models["actor"], editor)

    def _learn(self, actor: Actor, policy: Policy, examples: Sequence[Example]) -> list[Trajectory]:
        return evaluate(actor, policy, self._task, examples, "Training a baseline")


def _ready(actor: Actor, policy: Policy) -> tuple[Actor, Policy]:
    return actor, policy


def _settings_for_baselines(run: SavedRun) -> dict[str, Any]:
    """The run's models and metric, without what it learned."""
    settings = layered(None, {}, run.record.settings).graduated().model_dump(exclude=set(LIMITS))
    return settings | {"embedding_model": run.record.embedding_model or NO_MODEL}


def _on_task(
    run: SavedRun, task: Task, settings: Settings, models: ModelRegistry
) -> tuple[Actor, Policy]:
    """A program is given a reader if answers are wanted, and a reader loses it if ids are."""
    record, path, source = run.record, run.folder.path, run.source()
    size = (len(task.kb.nodes), task.kb.edge_count) if task.kb else (0, 0)
    if (record.task.nodes, record.task.edges) != size:
        log.warning(
            "%s was optimized on another knowledge base (%s); here it runs on this task's.",
            *(path, record.task.name),
        )
    models.adapters = run.folder.adapters
    encoders = run.encoders(task.kb, models, settings) if task.kb else None
    reading = first_policy(task, passages=True).instructions if task.on_answers else None
    actor = source.for_task(task, settings, models, encoders, reading)
    if record.actor_source and actor.name != record.actor:
        raise InputError(f"{path} was optimized with the actor {record.actor}, not {actor.name}.")
    if record.task.on_answers != task.on_answers and not actor.gives_ids_or_words:
        raise InputError(f"{path} does not give the kind of answer that {task.metric_name} needs.")
    run.warn_if_changed(actor)
    load_models(actor, policy := actor.adapt(run.policy))
    return actor, policy


def _examples(task: Task, split: str, runs: Sequence[SavedRun]) -> Sequence[Example]:
    if not (examples := task.split(split)):
        raise InputError(f"the task {task.name} has no {split} split. Try --split val.")
    for run in runs:
        examples = _fair_to(run.folder, split, examples)
    return examples


def _fair_to(run: RunFolder, split: str, examples: Sequence[Example]) -> Sequence[Example]:
    """A test has no query that a run was optimized on. Train and val are what was asked for."""
    unseen = run.unseen(examples)
    if len(unseen) == len(examples):
        return examples
    message = f"{run.path} was optimized on {len(examples) - len(unseen)} of these {len(examples)}"
    if split in ("train", "val"):
        log.warning("%s queries, so its figures are optimistic.", message)
        return examples
    if not unseen:
        raise InputError(f"{message} queries, so they cannot test it. Give the task new ones.")
    log.warning("%s queries. They are left out for every system.", message)
    return unseen


def _written(
    folder: Path, split: str, examples: Sequence[Example], results: Mapping[Key, list[Trajectory]]
) -> list[Path]:
    files, names = [], Counter[str]()
    for (kind, name), each in results.items():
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
    results: dict[Key, list[Trajectory]] = {}
    try:
        for (kind, name), system in systems.items():
            actor, policy = system()
            run = partial(actor.run_many, policy, scored=True)
            results[kind, name] = rollout(run, task, examples, name, models, k=k)
    except BudgetError as error:
        log.warning("Not every system was measured: %s.", error)
    except AvatarError as error:
        if isinstance(error, InputError) or not results:
            raise
        return results, f"{name}: {error}"
    return results, None
