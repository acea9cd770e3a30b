"""Benchmarking runs beside the baselines."""

import logging
from os import PathLike
from pathlib import Path

from avatar_engine.actors.program.actor import ProgramActor
from avatar_engine.actors.program.baselines import baselines
from avatar_engine.actors.rollouts import rollout, scores
from avatar_engine.api.actor import for_policy
from avatar_engine.api.knowledge import NO_MODEL, with_vectors
from avatar_engine.api.tasks import as_task
from avatar_engine.core.errors import InputError
from avatar_engine.optimizer.bench import Bench, compare
from avatar_engine.report.terminal import Watcher
from avatar_engine.runs.folder import RunFolder
from avatar_engine.task.task import Task, query_key

log = logging.getLogger(__name__)


def bench(
    task: Task | str | Path,
    *runs: str | PathLike[str],
    split: str | None = None,
    embedding_model: str | None = None,
    progress: bool = True,
) -> Bench:
    """Measure the baselines and any runs on a split of a task; by default on its test split.

    The baselines use the first run's embedding model unless another is given.
    """
    if not all(isinstance(run, str | PathLike) for run in runs):
        raise InputError("give each run as an argument of its own: bench(task, run, other_run).")
    folders = [RunFolder(Path(run)) for run in runs]
    loaded = [(folder, folder.record(), folder.policy()) for folder in folders]
    with Watcher(progress).bars():
        task = as_task(task)
        split = split or ("test" if task.test else "val")
        if not (examples := task.split(split)):
            raise InputError(f"the task {task.name} has no {split} split. Try --split val.")
        if embedding_model is None and loaded:
            embedding_model = loaded[0][1].embedding_model or NO_MODEL
        kb, model = with_vectors(task.kb, embedding_model or task.embedding_model)
        actor, starts = ProgramActor(kb), baselines(kb)

        val = {name: rollout(actor, p, task, task.val, name) for name, p in starts.items()}
        reference = max(val, key=lambda name: sum(scores(val[name])))
        base = val
        if split != "val":
            base = {name: rollout(actor, p, task, examples, name) for name, p in starts.items()}

        results = {}
        for folder, record, policy in loaded:
            if (record.task.nodes, record.task.edges) != (len(kb.nodes), kb.edge_count):
                log.warning(
                    "%s was optimized on another knowledge base (%s); here it runs on this task's.",
                    *(folder.path, record.task.name),
                )
            if seen := folder.count_seen(map(query_key, examples)):
                log.warning(
                    "%s was optimized on %d of these %d queries, so its figures are optimistic.",
                    *(folder.path, seen, len(examples)),
                )
            own = actor
            if record.embedding_model != model:
                own = ProgramActor(for_policy(task.kb, policy, record.embedding_model))
            results[str(folder.path)] = rollout(own, policy, task, examples, folder.path.name)
    return compare(task, split, base, results, reference)
