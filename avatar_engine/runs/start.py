"""Optimizing a task, and the run that results."""

import logging
import platform
import secrets
import shlex
import shutil
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from importlib.metadata import PackageNotFoundError, version
from os import PathLike
from pathlib import Path
from typing import Any

from avatar_engine.agents.agent import Agent
from avatar_engine.agents.prompt import first_policy
from avatar_engine.config import Settings
from avatar_engine.core.data import digest
from avatar_engine.core.errors import AvatarError, InputError
from avatar_engine.core.policy import Policy
from avatar_engine.core.queries import query_key
from avatar_engine.core.record import Job, Outcome, RunRecord, TaskInfo
from avatar_engine.core.trajectory import Case
from avatar_engine.data.feedback import with_feedback
from avatar_engine.data.folder import tools_file
from avatar_engine.data.task import SPLITS, Task
from avatar_engine.models import keys
from avatar_engine.models.budget import Budget
from avatar_engine.models.endpoint import url_from_environment
from avatar_engine.models.manual import AwaitingReplyError
from avatar_engine.models.registry import ModelRegistry
from avatar_engine.optimizer.epoch import Trainer
from avatar_engine.optimizer.least_budget import warn_if_too_small
from avatar_engine.optimizer.loop import Loop
from avatar_engine.optimizer.recorder import RunRecorder
from avatar_engine.optimizer.rollouts import Acts, rollout
from avatar_engine.optimizer.run_folder import RunFolder, check_free, slug
from avatar_engine.report import rankings
from avatar_engine.report.terminal import Watcher
from avatar_engine.runs import students
from avatar_engine.runs.acting import models_for
from avatar_engine.runs.assembly import Assembly, decided
from avatar_engine.runs.options import layered
from avatar_engine.runs.origin import Origin
from avatar_engine.runs.reporting import write_report
from avatar_engine.runs.tasks import as_task, source_of
from avatar_engine.store.connection import prepare
from avatar_engine.store.reader import DEFAULT_STORE
from avatar_engine.store.recorder import Recorder
from avatar_engine.tools.tool import Tool
from avatar_engine.train.context import TrainingContext
from avatar_engine.train.rewards import Reward

log = logging.getLogger(__name__)

_PACKAGES = ("avatar-engine", "bm25s", "duckdb", "numpy", "onnxruntime", "PyStemmer", "scipy")
_IF_USED = ("accelerate", "dspy", "peft", "torch", "transformers", "vllm")


@dataclass(frozen=True, repr=False)
class Run:
    """A run's folder, its record (the contents of `run.json`) and its best policy."""

    path: Path
    record: RunRecord
    policy: Policy

    @property
    def test(self) -> Outcome | None:
        """Before and after on the test split, or None if that was not measured."""
        return self.record.test

    @property
    def status(self) -> str:
        """ "finished", or "waiting" for a manual comparator's reply."""
        return self.record.status

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"<Run {self.path}: {self.record.status}, {len(self.policy.playbook)} rules>"


def optimize(
    task: Task | str | Path,
    *,
    from_run: str | PathLike[str] | None = None,
    out: str | Path | None = None,
    store: str | Path | None = None,
    config: str | Path | None = None,
    progress: bool = True,
    **settings: Any,
) -> Run:
    """Improve an actor on a task, and measure it once on the test split.

    `settings` (`model`, `epochs`, `max_calls` and so on) override those in the TOML file `config`.
    With `from_run`, it starts from that run's or bundle's policy and settings, and also learns
    from the feedback on what it served. On Ctrl-C or a failure it saves the best policy so far,
    then re-raises.
    """
    if settings.get("student"):
        raise InputError("optimize trains no student. Use evolve.")
    started = time.monotonic()
    origin = Origin.of(from_run, wants_feedback=True) if from_run else None
    chosen = layered(config, settings, origin and origin.settings(False)).without_student()

    def prepared() -> tuple[Task, Settings]:
        return as_task(task, chosen.metric), chosen

    return start("optimize", task, prepared, out, store, progress, started, origin)


def start(
    job: Job,
    given: Task | str | Path,
    prepared: Callable[[], tuple[Task, Settings]],
    out: str | Path | None,
    store: str | Path | None,
    progress: bool,
    started: float,
    origin: Origin | None = None,
    reward: Reward | str | None = None,
    foreign: Callable[[ModelRegistry], Acts] | None = None,
) -> Run:
    watcher, store = Watcher(progress), Path(store or DEFAULT_STORE).expanduser()
    if out is not None:
        check_free(Path(out).expanduser())
    with watcher.bars():
        task, chosen, kind = decided(*prepared(), foreign is not None)
        heard = origin.feedback(store, task) if origin else []
        task, usable, counts = with_feedback(task, heard, kind)
        first = origin.first(task, kind, job) if origin else None
        own = students.own_reward(chosen, job, reward)
        budget, url = Budget(chosen.limits, started), origin.record.base_url if origin else None
        with closing(models_for(chosen, budget, task.metric == "judge", url)) as models:
            actor = foreign(models) if foreign else None
            assembly = Assembly(task, chosen, kind, models, first, actor)
            students.check(chosen, models)
            if kind != "program" and not chosen.student_model:
                has_tools = kind == "agent" and bool(task.agent_tools)
                warn_if_too_small(task, chosen, models, assembly.first, has_tools)
            prepare(store)  # a store that cannot be used should stop the run before it exists
            with RunFolder.create(out, task.name) as folder:
                record = new_record(assembly, source_of(given), folder, store)
                about: dict[str, Any] = {"job": job, "feedback": counts}
                about["base_url"] = record.base_url or url
                if origin:
                    about["parent"] = origin.record.id
                    about["test_uses"] = origin.test_uses(record.task)
                    origin.hand_down(folder, job)
                record = record.model_copy(update=about)
                folder.save_task(
                    task.kb, [*task.train, *task.val], origin.folder if origin else None
                )
                folder.save_feedback(heard)
                folder.save(record, assembly.first)
            with folder.exclusive():
                budget.keep_in(folder.ledger)
                return carry_out(assembly, folder, record, watcher, False, own, usable)


def carry_out(
    assembly: Assembly,
    folder: RunFolder,
    record: RunRecord,
    watcher: Watcher,
    resumed: bool,
    reward: Reward | None,
    heard: Sequence[Case],
) -> Run:
    models, store = assembly.models, Path(record.store)
    models.adapters = folder.adapters
    folder.unfinished.touch()
    if assembly.settings.cache:
        models.reply_cache.keep_in(folder.replies)
    if record.task.own_tools and (tools := tools_file(record.task.source)):
        shutil.copyfile(tools, folder.tools)
    recorder = RunRecorder(
        folder, Recorder(store, record.id), record, assembly.first, models.budget, watcher
    )
    if resumed:
        recorder.rewind(folder.checkpoint())
        watcher.resumed(recorder.record)
    again = f" To go on: avatar resume {shlex.quote(str(folder.path))}" * (not assembly.foreign)
    try:
        recorder.save()
        comparator = assembly.comparator(recorder, folder.manual, store)
        task, actor, settings = assembly.task, assembly.actor, assembly.settings
        trained: AbstractContextManager[Trainer | None] = nullcontext()
        if isinstance(actor, Agent) and settings.student_model:
            trained = students.training(
                TrainingContext(task, actor, models, settings, settings.seed, folder, recorder),
                settings.epochs,
                reward,
            )
        with trained as trainer:
            # The run that this one started from may have learned from some of the test queries.
            unseen = folder.unseen(task.test) if record.parent else task.test
            seen = len(task.test) - len(unseen)
            if seen:
                log.warning("The earlier run saw %d test queries, which are left out.", seen)
                task = replace(task, test=unseen)
            saved = assembly.saved_episodes()
            loop = Loop(task, actor, comparator, settings, recorder, models, trainer, heard, saved)
            loop.run(assembly.baselines, seen)
    except AwaitingReplyError as error:
        recorder.abandon("waiting", str(error))
    except (KeyboardInterrupt, Exception) as error:
        models.budget.close()
        if isinstance(error, KeyboardInterrupt):
            recorder.abandon("interrupted", "it was interrupted")
        else:
            recorder.abandon("failed", keys.scrub(str(error)).rstrip(".") or type(error).__name__)
        best = f" The best policy so far is in {folder.path}." * bool(recorder.record.baseline)
        log.warning("Stopped.%s%s", best, again)
        raise
    if assembly.task.leaderboard and recorder.record.test and not models.budget.spent.get("actor"):
        _enter(assembly, recorder.policy, folder)
    try:
        write_report(folder.path)
    except Exception as error:  # noqa: BLE001 - the run itself has succeeded
        log.warning("The run is saved, but its report could not be written: %s", error)
    folder.unfinished.unlink()
    return Run(folder.path, recorder.record, recorder.policy)


def _enter(assembly: Assembly, policy: Policy, folder: RunFolder) -> None:
    """Write the files for the task's leaderboard. `bench` does so for an actor that costs money."""
    task, name = assembly.task, folder.path.resolve().name
    try:
        for split, examples in task.leaderboard.splits.items() if task.leaderboard else ():
            label = f"Ranking the {split} queries"
            done = rollout(assembly.actor, policy, task, examples, label, k=rankings.DEPTH)
            rankings.write(folder.rankings, name, split, examples, done)
    except AvatarError as error:
        log.warning("The run is saved, but not its rankings: %s. Use avatar bench.", error)


def new_record(assembly: Assembly, source: str | None, folder: RunFolder, store: Path) -> RunRecord:
    task = assembly.task
    tools = task.agent_tools if assembly.kind == "agent" else []
    readable = assembly.kind == "program" and all(example.answer for example in task.examples)
    reading = first_policy(replace(task, metric="exact_match"), "reader") if readable else Policy()
    return RunRecord(
        id=f"{slug(task.name)}-{secrets.token_hex(4)}",
        started_at=datetime.now(UTC),
        folder=str(folder.path.resolve()),
        store=str(store.resolve()),
        task=TaskInfo(
            name=task.name,
            description=task.description,
            metric=task.metric_name,
            synthetic=task.synthetic,
            inputs=tuple(dict.fromkeys(name for e in task.train for name in e.inputs)),
            sample=task.train[0].query,
            nodes=len(task.kb.nodes) if task.kb else 0,
            edges=task.kb.edge_count if task.kb else 0,
            examples={split: len(task.split(split)) for split in SPLITS},
            on_answers=bool(task.on_answers),
            source=source,
            fingerprint=task.fingerprint,
            tools=tuple(tool if isinstance(tool, str) else Tool(tool).name for tool in tools),
            own_tools=tuple(Tool(tool).name for tool in tools if not isinstance(tool, str)),
            reading=reading.instructions or None,
            test_split=digest(sorted(set(map(query_key, task.test)))),
            lookalike_labels=task.lookalike_labels,
        ),
        settings=assembly.settings.model_dump(mode="json"),
        versions=_versions(),
        embedding_model=assembly.embedding_model,
        policy_id=assembly.first.id,
        actor=assembly.kind,
        base_url=url_from_environment() if assembly.models.endpoints else None,
    )


def _versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for name in (*_PACKAGES, *filter(sys.modules.get, _IF_USED)):
        with suppress(PackageNotFoundError):
            found[name] = version(name)
    return found
