"""Running the comparator over stored trajectories."""

from collections.abc import Sequence
from contextlib import closing
from os import PathLike
from pathlib import Path
from typing import Any

from avatar_engine.agents.comparators import diagnosis
from avatar_engine.core.errors import InputError
from avatar_engine.core.queries import same_query
from avatar_engine.models.budget import Budget
from avatar_engine.models.endpoint import MANUAL
from avatar_engine.optimizer.advisor import Advisor
from avatar_engine.runs.settings import for_use, models_for
from avatar_engine.runs.store import open_store
from avatar_engine.store import trajectories
from avatar_engine.store.reader import Store

_MOST = 3000
_MAX_CHARS = 4000
_LEAST_TASKS = 6
_ROWS = """
SELECT trajectory_id, if(job = 'import', example_id, NULL) AS task
FROM (FROM trajectories WHERE {where}
) JOIN runs USING (run_id)
WHERE list_contains($1, run_id) AND split <> 'test' AND score IS NOT NULL AND operation IS NULL
ORDER BY hash(if(job = 'import', example_id, query)), trajectory_id LIMIT $2
"""


def diagnose(
    *runs: str | PathLike[str],
    where: str | None = None,
    store: str | Path | None = None,
    config: str | Path | None = None,
    **settings: Any,
) -> diagnosis.Diagnosis:
    """What separates success from failure in stored runs: each a folder, an id or a task's name.

    By default they are the newest run's task's. `where` is a SQL condition on `trajectories`.
    `settings` are `seed`, and `comparator_model` with its address and limits. Test queries are
    never read.
    """
    chosen, opened = for_use(config, settings), open_store(store)
    ids = _run_ids(opened, runs)
    found = opened.query(_ROWS.replace("{where}", where or "true"), [ids, _MOST])
    logged = {row["trajectory_id"]: row["task"] for row in found}
    distinct = {}  # a log can repeat a run word for word, which is no further evidence
    for stored in trajectories.read(opened.path, sorted(logged), _MAX_CHARS):
        example, trajectory = stored.case
        task = logged[stored.id] or example.group or same_query(trajectory.query)
        calls = [(s.tool, s.arguments, s.raw, s.observation, s.error) for s in trajectory.steps]
        words = trajectory.query, trajectory.dialogue, trajectory.reply
        key = repr((task, words, calls, trajectory.ids, trajectory.score))
        distinct[key] = diagnosis.Row(stored.id, task, stored.case)
    rows = list(distinct.values())
    _check(rows, ", ".join(ids) + (f" where {where}" if where else ""))
    with closing(models_for(chosen, Budget(chosen.limits))) as models:
        if "comparator" in models and models.endpoints["comparator"].model == MANUAL:
            raise InputError("diagnose takes a model as its comparator, or none; not manual.")
        model = models.get("comparator")
        result = diagnosis.diagnose(rows, Advisor(model) if model else None, chosen.seed)
    return result.model_copy(update={"runs": tuple(ids)})


def _run_ids(store: Store, runs: Sequence[str | PathLike[str]]) -> list[str]:
    stored = store.query("SELECT run_id, task FROM runs ORDER BY started_at")
    ids: list[str] = []
    for run in runs or [row["task"] for row in stored[-1:]]:
        ids += [row["run_id"] for row in stored if row["task"] == run] or [store.run_id(run)]
    if not ids:
        raise InputError(f"{store.path} holds no runs. Fill it with `avatar import`.")
    return list(dict.fromkeys(ids))


def _check(rows: Sequence[diagnosis.Row], source: str) -> None:
    if (tasks := len({row.task for row in rows})) < _LEAST_TASKS:
        raise InputError(
            f"a diagnosis needs scored trajectories of at least {_LEAST_TASKS} tasks, and there "
            f"are {tasks} in {source}. Test queries and those with no reward do not count."
        )
    if len(scores := {row.case[1].score for row in rows}) == 1:
        raise InputError(f"every score is {scores.pop():g}, so there is nothing to contrast.")
