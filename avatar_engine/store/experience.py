"""Reading back agents' training trajectories whole, for the flywheel."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from avatar_engine.core.record import RunRecord
from avatar_engine.core.trajectory import GOOD, Step
from avatar_engine.store.connection import reading

SMART_RUN = "contains(coalesce(r.settings ->> 'smart', ''), 'true')"
"""Whether the run `r` made chains. They fit its own student, and no other model."""

# Of each kind, the best few rows for a query are enough. Other runs give only their successes,
# and constrained ones none, since theirs may be luck.
_ROWS = f"""
WITH chosen AS (
    SELECT t.* FROM trajectories t JOIN _runs r USING (run_id)
    WHERE t.split = 'train' AND t.score IS NOT NULL AND r.actor = 'agent'
    AND t.operation IS DISTINCT FROM 'probe' AND (
        run_id = $run OR t.score >= $good AND (r.started_at < $started OR run_id = $parent)
        AND NOT coalesce((r.settings ->> 'constrained')::BOOLEAN, false)
        AND (t.operation IN ('replay', 'follow', 'teach', 'label') OR NOT {SMART_RUN})
    ) AND t.query IN (SELECT unnest($queries::VARCHAR[]))
    QUALIFY row_number() OVER (
        PARTITION BY run_id = $run, t.query, t.score >= $good, t.operation
        ORDER BY if(t.score >= $good, [-t.score, t.tool_calls], []), trajectory_id DESC
    ) <= 2
)
SELECT trajectory_id, run_id = $run, operation, query, score, coalesce(reply, ''), coalesce(
    list((thought, tool, arguments, observation, s.error, original) ORDER BY step)
    FILTER (step IS NOT NULL AND parent_step IS NULL), []
)
FROM chosen LEFT JOIN steps s USING (trajectory_id, run_id) GROUP BY ALL ORDER BY trajectory_id
"""
_TRIED = """
SELECT DISTINCT operation, query, parent_id FROM trajectories
WHERE run_id = ? AND operation IS NOT NULL AND score IS NOT NULL
"""


@dataclass(frozen=True)
class Stored:
    """`own`: it is this run's. With no `operation`, an actor made it in an epoch."""

    id: int
    own: bool
    operation: str | None
    query: str
    score: float
    reply: str
    steps: tuple[Step, ...]

    @property
    def good(self) -> bool:
        return self.score >= GOOD


def experience(
    path: Path, run: RunRecord, queries: list[str]
) -> tuple[list[Stored], set[tuple[str, str, int | None]]]:
    """The rows that ask exactly these queries, and each operation that this run has tried: on
    which query, and on which parent."""
    given: dict[str, object] = {"good": GOOD, "run": run.id, "parent": run.parent}
    given |= {"queries": queries, "started": run.started_at.replace(tzinfo=None)}
    with reading(path) as db:
        rows, tried = db.execute(_ROWS, given).fetchall(), db.execute(_TRIED, [run.id]).fetchall()
    return [_stored(*row) for row in rows], set(tried)


def _stored(
    number: int, own: bool, how: str | None, query: str, score: float, reply: str, steps: list[Any]
) -> Stored:
    made = (
        Step(thought, tool, json.loads(given), seen, error=error, original=original)
        for thought, tool, given, seen, error, original in steps
    )
    return Stored(number, own, how, query, score, reply, tuple(made))
