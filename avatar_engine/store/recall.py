"""Reading back the best training trajectories, of this run and of earlier ones."""

import json
from dataclasses import dataclass
from pathlib import Path

from avatar_engine.core.record import RunRecord
from avatar_engine.core.trajectory import GOOD
from avatar_engine.store.connection import reading
from avatar_engine.store.experience import SMART_RUN

_MOST = 5000

# Other runs count only if they ended before this one began, so a resumed epoch sees the same rows.
_BEST = f"""
WITH best AS (
    SELECT t.* FROM trajectories t JOIN _runs r USING (run_id)
    WHERE t.split = 'train' AND t.status = 'ok' AND t.score >= $good AND r.actor = $actor
      AND NOT coalesce((r.settings ->> 'constrained')::BOOLEAN, false) AND NOT {SMART_RUN}
      AND (run_id = $run AND t.epoch <= $epoch OR run_id <> $run AND r.finished_at < $started)
    QUALIFY row_number() OVER (
        PARTITION BY run_id, t.query ORDER BY score DESC, tool_calls, trajectory_id
    ) = 1
    ORDER BY run_id <> $run, r.task <> $task, trajectory_id DESC LIMIT $most
)
SELECT trajectory_id, query, expected, expected_ids, answer, score, tool_calls,
       coalesce(list((tool, arguments, observation) ORDER BY step)
                FILTER (step IS NOT NULL AND s.error IS NULL AND parent_step IS NULL), [])
FROM best LEFT JOIN steps s USING (trajectory_id, run_id)
GROUP BY ALL ORDER BY score DESC, tool_calls, trajectory_id
"""


@dataclass(frozen=True)
class Recalled:
    """`steps` has each call's tool, arguments and result. It leaves out the calls that failed."""

    trajectory_id: int
    query: str
    expected: str | None
    answer_ids: tuple[str, ...]
    answer: str
    steps: tuple[tuple[str, str, str], ...]


def best_training_rows(path: Path, run: RunRecord, epoch: int) -> list[Recalled]:
    """From actors of this run's kind: the best-scored first, then those with the fewest calls."""
    given: dict[str, object] = {"good": GOOD, "most": _MOST, "actor": run.actor, "epoch": epoch}
    given |= {"run": run.id, "task": run.task.name, "started": run.started_at.replace(tzinfo=None)}
    with reading(path) as db:
        rows = db.execute(_BEST, given).fetchall()
    return [
        Recalled(number, query, expected, tuple(ids), answer, tuple(map(_move, steps)))
        for number, query, expected, ids, answer, _, _, steps in rows
    ]


def _move(step: tuple[str, str, str]) -> tuple[str, str, str]:
    arguments = json.dumps(json.loads(step[1]), ensure_ascii=False)
    return step[0], arguments, step[2]
