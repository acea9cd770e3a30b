"""Optimizing a task, and the run that results."""

import logging
import platform
import secrets
import time
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from avatar_engine.actors.program.actor import ProgramActor
from avatar_engine.actors.program.baselines import baselines
from avatar_engine.api.knowledge import with_vectors
from avatar_engine.api.tasks import as_task
from avatar_engine.core.errors import InputError, invalid
from avatar_engine.core.policy import Policy
from avatar_engine.core.record import Outcome, RunRecord, TaskInfo
from avatar_engine.optimizer.blind import BlindComparator
from avatar_engine.optimizer.comparators import EvidenceComparator
from avatar_engine.optimizer.journal import Journal
from avatar_engine.optimizer.loop import Loop
from avatar_engine.report.terminal import Watcher
from avatar_engine.runs.folder import RunFolder, check_unused, slug
from avatar_engine.runs.settings import Settings
from avatar_engine.store.connection import prepare
from avatar_engine.store.reader import DEFAULT_STORE
from avatar_engine.store.recorder import Recorder
from avatar_engine.task.config import read_toml
from avatar_engine.task.task import SPLITS, Task, query_key

log = logging.getLogger(__name__)

_PACKAGES = ("avatar-engine", "bm25s", "duckdb", "numpy", "onnxruntime", "PyStemmer", "scipy")


@dataclass(frozen=True, repr=False)
class Run:
    """A run's folder, its record (the contents of `run.json`) and its best policy."""

    path: Path
    record: RunRecord
    policy: Policy

    @property
    def test(self) -> Outcome | None:
        """Before and after on the test split, or None if the task has none."""
        return self.record.test

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"<Run {self.path}: {self.record.status}, {len(self.policy.playbook)} rules>"


def optimize(
    task: Task | str | Path,
    *,
    out: str | Path | None = None,
    store: str | Path | None = None,
    config: str | Path | None = None,
    progress: bool = True,
    **settings: Any,
) -> Run:
    """Learn a retrieval program for a task, and measure it once on the test split.

    `settings` (`epochs`, `seed`, `max_time`, `priors`, `embedding_model` and so on) override those
    in the TOML file `config`. On Ctrl-C it saves the best policy so far, then re-raises.
    """
    started, chosen, watcher = time.monotonic(), _settings(config, settings), Watcher(progress)
    store = Path(store or DEFAULT_STORE).expanduser()
    if out is not None:
        check_unused(Path(out).expanduser())
    with watcher.bars():
        task = as_task(task)
        kb, model = with_vectors(task.kb, chosen.embedding_model or task.embedding_model)
        prepare(store)  # a store that cannot be used should stop the run before it exists
        actor, starts = ProgramActor(kb), baselines(kb)
        kind = BlindComparator if chosen.comparator == "blind" else EvidenceComparator
        comparator = kind(actor, task, chosen.priors)
        with RunFolder.create(out, task.name) as folder:
            record = _record(task, folder, store, chosen, model, starts["bm25"])
            folder.save_task(task.kb, map(query_key, [*task.train, *task.val]))
            folder.save(record, starts["bm25"])
        journal = Journal(folder, Recorder(store, record.id), record, starts["bm25"], watcher)
        try:
            journal.save()
            Loop(task, actor, comparator, chosen, journal, started).run(starts)
        except KeyboardInterrupt:
            journal.abandon("interrupted", "it was interrupted")
            log.warning("Interrupted. The best policy so far is in %s.", folder.path)
            raise
        except Exception as error:
            journal.abandon("failed", str(error).rstrip(".") or type(error).__name__)
            log.warning("The best policy so far is in %s.", folder.path)
            raise
    return Run(folder.path, journal.record, journal.policy)


def _settings(config: str | Path | None, given: dict[str, Any]) -> Settings:
    if "metric" in given:
        raise InputError("the metric belongs to the task: set it in task.toml or Task(metric=...).")
    values: dict[str, Any] = {}
    for source, layer in ((config, read_toml(Path(config)) if config else {}), ("options", given)):
        values |= {key: value for key, value in layer.items() if value is not None}
        try:
            settings = Settings.model_validate(values)
        except ValidationError as error:
            raise invalid(source, error) from None
    return settings


def _record(
    task: Task, folder: RunFolder, store: Path, settings: Settings, model: str | None, first: Policy
) -> RunRecord:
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
            inputs=tuple(task.train[0].inputs),
            sample=task.train[0].query,
            nodes=len(task.kb.nodes),
            edges=task.kb.edge_count,
            examples={split: len(task.split(split)) for split in SPLITS},
        ),
        settings=settings.model_dump(),
        versions={"python": platform.python_version(), **{p: version(p) for p in _PACKAGES}},
        embedding_model=model,
        policy_id=first.id,
    )
