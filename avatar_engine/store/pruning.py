"""Deleting runs from the store."""

from collections.abc import Sequence
from pathlib import Path

from avatar_engine.store.connection import writing
from avatar_engine.store.schema import TABLES

CHOSEN = """
SELECT run_id, job, runs.status, started_at, count(trajectory_id) AS trajectories,
       count(*) FILTER (job = 'serve' AND (score IS NOT NULL OR feedback IS NOT NULL)) AS feedback
FROM runs LEFT JOIN trajectories USING (run_id)
WHERE list_contains($1::VARCHAR[], run_id) OR runs.status NOT IN ('running', 'waiting')
  AND epoch(now()) - epoch(coalesce(finished_at, started_at)) > 86400 * $2::DOUBLE
GROUP BY ALL ORDER BY started_at
"""


def delete(path: Path, runs: Sequence[str]) -> None:
    with writing(path) as db:
        for table in TABLES:
            db.execute(f"DELETE FROM {table} WHERE list_contains(?::VARCHAR[], run_id)", [runs])
        db.commit()
