"""A sample of a run's queries, each with a trajectory that succeeded and one that failed."""

from typing import Any, NamedTuple

from avatar_engine.core.record import RunRecord
from avatar_engine.store import whole
from avatar_engine.store.reader import Store

# Each split and outcome gets an equal share of the sample, so that rare ones are all there.
_CASES = """
WITH own AS (
    SELECT *, coalesce(policy_id = $2::VARCHAR, false) AS is_first,
           trajectory_id + if(policy_id = $3, 2e15, if(is_first, 1e15, 0))::BIGINT AS standing
    FROM trajectories WHERE run_id = $1 AND operation IS NULL
), cases AS (
    SELECT split, example_id, arg_max(trajectory_id, standing) AS last,
           arg_max(trajectory_id, standing) FILTER (score = 1) AS positive,
           arg_max(trajectory_id, standing) FILTER (score < 1) AS negative,
           max(score) FILTER (is_first) AS before, arg_max(score, standing) AS after,
           CASE WHEN after IS NULL THEN 'unscored' WHEN after > before THEN 'fixed'
                WHEN after < before THEN 'broken'
                WHEN $2 IS NULL AND positive IS NOT NULL AND negative IS NOT NULL THEN 'mixed'
                WHEN after = 1 THEN 'right' ELSE 'missed' END AS outcome
    FROM own GROUP BY split, example_id
)
SELECT split, outcome, last, positive, negative,
       count(*) OVER (PARTITION BY split, outcome) AS alike
FROM cases
ORDER BY row_number() OVER (PARTITION BY split, outcome ORDER BY hash(example_id)), split, outcome
LIMIT $4
"""
_FIRST = "SELECT policy_id FROM policies WHERE run_id = ? AND origin = ?"


class Sample(NamedTuple):
    """Each case has its `split` and `outcome`, the count of queries `alike` in both, and the ids
    of its `last`, `positive` and `negative` trajectories. `first` is the baseline's id."""

    cases: list[dict[str, Any]]
    trajectories: dict[int, whole.Whole]
    first: str | None


def sample(store: Store, run: RunRecord, most: int, characters: int) -> Sample:
    first = next((row["policy_id"] for row in store.query(_FIRST, [run.id, run.baseline])), None)
    cases = store.query(_CASES, [run.id, first, run.policy_id, most])
    ids = {case[side] for case in cases for side in ("last", "positive", "negative")} - {None}
    return Sample(cases, whole.read(store, sorted(ids), characters), first)
