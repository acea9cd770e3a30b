"""Reading trajectories back with their steps."""

import json
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from avatar_engine.core.example import Example
from avatar_engine.core.trajectory import Case, ScorePart, Step, Trajectory, transcript
from avatar_engine.core.usage import Usage
from avatar_engine.store.reader import Store

_CHOSEN = "trajectory_id IN (SELECT unnest($1::BIGINT[]))"
_STEPS = f"""
SELECT trajectory_id, thought, tool, arguments, left(observation, $2) AS observation, contribution,
       error, raw, pattern
FROM steps WHERE {_CHOSEN} AND parent_step IS NULL ORDER BY trajectory_id, step
"""
_SAME = ("query", "status", "score", "feedback", "reply", "error", "pattern")


class Whole(NamedTuple):
    """`row` is that of the view `trajectories`."""

    row: dict[str, Any]
    case: Case


def read(store: Store, ids: Sequence[int], characters: int = 4000) -> dict[int, Whole]:
    """In the order of their ids, with each observation cut to so many `characters`."""
    steps = defaultdict[int, list[Step]](list)
    for row in store.query(_STEPS, [list(ids), characters]):
        number = row.pop("trajectory_id")
        steps[number].append(Step(**row | {"arguments": json.loads(row["arguments"])}))
    rows = store.query(f"FROM trajectories WHERE {_CHOSEN} ORDER BY trajectory_id", [list(ids)])
    return {r["trajectory_id"]: Whole(r, _case(r, steps[r["trajectory_id"]])) for r in rows}


def _case(row: dict[str, Any], steps: Sequence[Step]) -> Case:
    inputs = json.loads(row["inputs"] or "{}")
    example = Example(row["example_id"], row["query"], row["expected_ids"], row["expected"], inputs)
    calls = [step for step in steps if step.contribution is None]
    return example, Trajectory(
        ids=tuple(row["ids"]),
        answer=row["answer"],
        messages=transcript(row["query"], calls, row["reply"]) if calls or row["reply"] else (),
        explanation=tuple(
            ScorePart(s.thought, s.tool, s.arguments, s.observation, s.contribution)
            for s in steps
            if s.contribution is not None
        ),
        usage=Usage(row["model_calls"], row["tokens"], row["cost"]),
        **{name: row[name] for name in _SAME},
    )
