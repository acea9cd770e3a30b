"""Finding served trajectories, and the feedback on them."""

from avatar_engine.core.record import RunRecord
from avatar_engine.core.trajectory import Case
from avatar_engine.store import whole
from avatar_engine.store.reader import Store

_REQUEST = """
SELECT trajectory_id FROM trajectories JOIN runs USING (run_id)
WHERE example_id = ? AND job = 'serve'
"""
_HEARD = """
WITH RECURSIVE line (run_id) AS (
    SELECT unnest(?::VARCHAR[]) UNION SELECT parent_id FROM runs JOIN line USING (run_id)
)
SELECT trajectory_id FROM trajectories t JOIN runs r USING (run_id)
WHERE job = 'serve' AND r.parent_id IN (FROM line)
  AND (score IS NOT NULL OR expected IS NOT NULL OR len(expected_ids) > 0)
"""


def request(store: Store, request_id: str) -> whole.Whole | None:
    ids = [row["trajectory_id"] for row in store.query(_REQUEST, [request_id])]
    return next(iter(whole.read(store, ids).values())) if ids else None


def with_feedback(store: Store, run: RunRecord) -> list[Case]:
    """What was served by this run or by those that it came from, oldest first."""
    ids = [
        row["trajectory_id"] for row in store.query(_HEARD, [[run.id, run.parent, run.continues]])
    ]
    return [found.case for found in whole.read(store, ids).values()]
