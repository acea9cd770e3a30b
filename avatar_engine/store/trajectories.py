"""Reading stored trajectories back. `read` builds them, and the other functions choose which."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import duckdb

from avatar_engine.core.example import Example
from avatar_engine.core.images import inline
from avatar_engine.core.messages import (
    Image,
    Intervention,
    Message,
    Part,
    Text,
    Thinking,
    ToolCall,
    ToolResult,
)
from avatar_engine.core.record import RunRecord
from avatar_engine.core.trajectory import GOOD, Case, ScorePart, Trajectory
from avatar_engine.core.usage import Usage
from avatar_engine.store.connection import reading
from avatar_engine.store.reader import Store

Row = dict[str, Any]


@dataclass(frozen=True)
class StoredTrajectory:
    """A trajectory with its example, and what the view `trajectories` adds about it."""

    id: int
    run_id: str
    policy_id: str
    epoch: int
    split: str
    operation: str | None
    parent_id: int | None
    rank: int | None
    example: Example
    trajectory: Trajectory

    @property
    def case(self) -> Case:
        return self.example, self.trajectory


_CHOSEN = "trajectory_id IN (SELECT unnest($1::BIGINT[]))"
_TRAJECTORIES = f"FROM _trajectories WHERE {_CHOSEN}"
_PARTS = f"FROM _parts WHERE {_CHOSEN} ORDER BY trajectory_id, message, part"
_TEXTS = f"FROM _texts SEMI JOIN (FROM _parts WHERE {_CHOSEN}) USING (run_id, text_id)"
_IMAGES = f"""
FROM _images WHERE image_id IN (
    SELECT image FROM _trajectories WHERE {_CHOSEN}
    UNION SELECT text FROM _parts WHERE type = 'image' AND {_CHOSEN}
)
"""
_INTERVENTIONS = f"FROM _interventions WHERE {_CHOSEN} ORDER BY rowid"
_STEPS = f"""
SELECT * REPLACE (
    coalesce(left(observation, $2), observation) AS observation,
    coalesce(left(original, $2), original) AS original
) FROM _steps WHERE {_CHOSEN} ORDER BY trajectory_id, step
"""
_FACTS = ("run_id", "policy_id", "epoch", "split", "operation", "parent_id", "rank")
_OUTCOME = ("query", "answer", "status", "seconds", "score", "feedback", "reply", "error")
_OUTCOME_OF_AGENTS = ("output_tokens", "pattern", "confidence")


def read(path: Path, ids: Sequence[int], max_chars: int | None = None) -> list[StoredTrajectory]:
    """Those of `ids` that are stored, in that order, with each result cut to `max_chars`."""
    if not ids:
        return []
    chosen = [list(ids)]
    with reading(path) as db:
        rows = {row["trajectory_id"]: row for row in _rows(db, _TRAJECTORIES, chosen)}
        parts = _grouped(_rows(db, _PARTS, chosen))
        steps = _grouped(_rows(db, _STEPS, [*chosen, max_chars]))
        interventions = _grouped(_rows(db, _INTERVENTIONS, chosen))
        texts = {row["text_id"]: row["text"] for row in _rows(db, _TEXTS, chosen)}
        shown = _rows(db, _IMAGES, chosen)
        texts |= {row["image_id"]: inline(row["media_type"], row["data"]) for row in shown}
    return [
        _stored(rows[n], _Contents(parts[n], steps[n], interventions[n], texts))
        for n in ids
        if n in rows
    ]


def _rows(db: duckdb.DuckDBPyConnection, sql: str, parameters: object = None) -> list[Row]:
    result = db.execute(sql, parameters)
    names = [column[0] for column in result.description]
    return [dict(zip(names, row, strict=True)) for row in result.fetchall()]


def _grouped(rows: Iterable[Row]) -> dict[int, list[Row]]:
    by_trajectory = defaultdict(list)
    for row in rows:
        by_trajectory[row["trajectory_id"]].append(row)
    return by_trajectory


class _Contents(NamedTuple):
    """The rows that hold one trajectory's transcript or explanation.

    `texts` has the long texts, and the URLs of the images, by their ids.
    """

    parts: list[Row]
    steps: list[Row]
    interventions: list[Row]
    texts: Mapping[str, str]

    def explanation(self) -> tuple[ScorePart, ...]:
        return tuple(
            ScorePart(
                reason=step["thought"],
                tool=step["tool"],
                arguments=json.loads(step["arguments"]),
                value=step["observation"],
                contribution=step["contribution"],
                rules=tuple(step["rules"]),
            )
            for step in self.steps
            if step["contribution"] is not None
        )

    def messages(self, parent_step: int | None = None) -> tuple[Message, ...]:
        """Its own, or those of the agent that a step called."""
        own = (row for row in self.parts if row["parent_step"] == parent_step)
        return tuple(self._message(list(rows)) for _, rows in groupby(own, itemgetter("message")))

    def _message(self, rows: Sequence[Row]) -> Message:
        parts, first = [self._part(row) for row in rows if row["type"]], rows[0]
        return Message(first["role"], parts, first["tokens"], first["confidence"], first["agent"])

    def _part(self, row: Row) -> Part:
        if row["step"] is None:
            text = self.texts[row["text_id"]] if row["text_id"] else row["text"]
            if row["type"] == "image":
                return Image(self.texts.get(text, text))
            return Thinking(text) if row["type"] == "thinking" else Text(text)
        step = self.steps[row["step"] - 1]
        if row["type"] == "tool_call":
            arguments = json.loads(step["arguments"])
            return ToolCall(step["tool"], arguments, row["call_id"], step["raw"], step["pattern"])
        own = (each for each in self.interventions if each["step"] == row["step"])
        return ToolResult(
            text=step["observation"],
            call_id=row["call_id"],
            error=step["error"],
            seconds=step["seconds"],
            original=step["original"],
            interventions=tuple(map(_intervention, own)),
            inner=self.messages(row["step"]),
            pattern=None if step["tool"] else step["pattern"],
        )


def _intervention(row: Row) -> Intervention:
    usage, removed = Usage(row["model_calls"], row["tokens"], row["cost"]), row["removed"]
    reads = (row["saving"] + usage.tokens) // removed if removed else 1
    return Intervention(row["trigger"], row["action"], row["note"] or "", usage, removed, reads)


def _stored(row: Row, contents: _Contents) -> StoredTrajectory:
    example = Example(
        id=row["example_id"],
        query=row["query"],
        answer_ids=row["expected_ids"],
        answer=row["expected"],
        inputs=json.loads(row["inputs"] or "{}"),
        group=row["example_group"],
        image=contents.texts.get(row["image"]),
    )
    trajectory = Trajectory(
        ids=row["ids"],
        messages=contents.messages(),
        explanation=contents.explanation(),
        usage=Usage(row["model_calls"], row["tokens"], row["cost"]),
        **{name: row[name] for name in (*_OUTCOME, *_OUTCOME_OF_AGENTS)},
    )
    facts = {name: row[name] for name in _FACTS}
    return StoredTrajectory(row["trajectory_id"], example=example, trajectory=trajectory, **facts)


def _select(
    path: Path, sql: str, parameters: object, max_chars: int | None = None
) -> list[StoredTrajectory]:
    """The trajectories whose ids a query gives."""
    with reading(path) as db:
        return read(path, [row[0] for row in db.execute(sql, parameters).fetchall()], max_chars)


class StoredRun(NamedTuple):
    """What a caller chooses by, among the runs whose trajectories it might use."""

    id: str
    actor: str
    started_at: datetime
    finished_at: datetime | None
    settings: Mapping[str, Any]


def runs(path: Path) -> list[StoredRun]:
    with reading(path) as db:
        rows = db.execute("SELECT run_id, actor, started_at, finished_at, settings FROM runs")
        return [
            StoredRun(run, actor, started.replace(tzinfo=UTC), _utc(finished), json.loads(settings))
            for run, actor, started, finished, settings in rows.fetchall()
        ]


def _utc(moment: datetime | None) -> datetime | None:
    return moment.replace(tzinfo=UTC) if moment else None


_MOST_SUCCESSES = 5000
_SUCCESSES = f"""
SELECT trajectory_id FROM (
    SELECT t.* FROM trajectories t JOIN runs r USING (run_id)
    WHERE t.split = 'train' AND t.status = 'ok' AND t.score >= $bar
      AND list_contains($runs::VARCHAR[], run_id)
      AND (run_id <> $run OR t.epoch < $epoch OR t.epoch = $epoch AND t.policy_id = $policy)
      AND t.query IN (SELECT unnest($queries::VARCHAR[]))
    QUALIFY row_number() OVER (
        PARTITION BY run_id, t.query ORDER BY score DESC, tool_calls, trajectory_id
    ) = 1
    ORDER BY run_id <> $run, r.task <> $task, trajectory_id DESC LIMIT {_MOST_SUCCESSES}
) ORDER BY score DESC, tool_calls, trajectory_id
"""


def best_successes(
    path: Path,
    run: RunRecord,
    queries: Sequence[str],
    epoch: int,
    policy_id: str,
    run_ids: Sequence[str],
    bar: float = GOOD,
) -> list[StoredTrajectory]:
    """Of each of these runs, the best success on each of these queries; of `run`, up to an epoch,
    and in that epoch only by this policy.

    The best-scored come first, and then those with the fewest calls.
    """
    given = {"run": run.id, "task": run.task.name, "epoch": epoch, "runs": [*run_ids], "bar": bar}
    return _select(path, _SUCCESSES, given | {"queries": [*queries], "policy": policy_id})


_ATTEMPTS = """
SELECT trajectory_id FROM trajectories
WHERE split = 'train' AND score IS NOT NULL AND operation IS DISTINCT FROM 'probe'
  AND query IN (SELECT unnest($queries::VARCHAR[]))
  AND (run_id = $run OR score >= $bar AND (
      list_contains($runs::VARCHAR[], run_id)
      OR list_contains($limited::VARCHAR[], run_id)
         AND list_contains($operations::VARCHAR[], operation)
  ))
QUALIFY row_number() OVER (
    PARTITION BY run_id = $run, query, example_id, score >= $bar, operation
    ORDER BY if(score >= $bar, [-score, tool_calls], []), trajectory_id DESC
) <= 2
ORDER BY trajectory_id
"""
_SCORES = """
SELECT DISTINCT score FROM trajectories
WHERE split = 'train' AND score IS NOT NULL AND operation IS DISTINCT FROM 'probe'
  AND list_contains(?::VARCHAR[], run_id) AND query IN (SELECT unnest(?::VARCHAR[]))
"""
_OPERATIONS = """
SELECT DISTINCT operation, query, example_id, parent_id FROM trajectories
WHERE run_id = ? AND operation IS NOT NULL AND score IS NOT NULL
"""


def attempts(
    path: Path,
    run_id: str,
    queries: Sequence[str],
    other_runs: Sequence[str] = (),
    limited_runs: Sequence[str] = (),
    operations: Sequence[str] = (),
    bar: float = GOOD,
) -> list[StoredTrajectory]:
    """A run's attempts at these training queries, and the successes of `other_runs`, oldest first.

    Of `limited_runs`, only the successes that these `operations` made count. For each query and
    operation, it gives the two best successes and the two latest failures.
    """
    given = {"run": run_id, "queries": [*queries], "runs": [*other_runs], "bar": bar}
    given |= {"limited": [*limited_runs], "operations": [*operations]}
    return _select(path, _ATTEMPTS, given)


def training_scores(path: Path, run_ids: Sequence[str], queries: Sequence[str]) -> list[float]:
    """The distinct scores of these runs' attempts at these training queries."""
    if not run_ids:
        return []
    with reading(path) as db:
        return [score for (score,) in db.execute(_SCORES, [[*run_ids], [*queries]]).fetchall()]


def operations_tried(path: Path, run_id: str) -> set[tuple[str, str, str, int | None]]:
    """Each operation that a run's training has tried: on which query, example and parent."""
    with reading(path) as db:
        return set(db.execute(_OPERATIONS, [run_id]).fetchall())


_SERVED_CHARS = 4000
_REQUEST = """
SELECT trajectory_id FROM trajectories JOIN runs USING (run_id)
WHERE example_id = ? AND job = 'serve' ORDER BY trajectory_id
"""
_WITH_FEEDBACK = """
WITH RECURSIVE line (run_id) AS (
    SELECT unnest(?::VARCHAR[]) UNION SELECT parent_id FROM runs JOIN line USING (run_id)
)
SELECT trajectory_id FROM trajectories t JOIN runs r USING (run_id)
WHERE job = 'serve' AND r.parent_id IN (FROM line)
  AND (score IS NOT NULL OR expected IS NOT NULL OR len(expected_ids) > 0)
ORDER BY trajectory_id
"""


def served(path: Path, request_id: str) -> StoredTrajectory | None:
    return next(iter(_select(path, _REQUEST, [request_id], _SERVED_CHARS)), None)


def with_feedback(path: Path, run: RunRecord) -> list[StoredTrajectory]:
    """What was served by this run or by those that it came from, and got feedback; oldest first."""
    return _select(path, _WITH_FEEDBACK, [[run.id, run.parent, run.continues]], _SERVED_CHARS)


_MOST_SCORED, _SCORED_CHARS = 3000, 4000
_SCORED = """
SELECT trajectory_id FROM (FROM trajectories WHERE {where}
) JOIN runs USING (run_id)
JOIN (SELECT trajectory_id, example_group FROM _trajectories) USING (trajectory_id)
WHERE list_contains($1, run_id) AND split <> 'test' AND score IS NOT NULL AND operation IS NULL
ORDER BY hash(if(job = 'import', coalesce(example_group, example_id), query)), trajectory_id
LIMIT $2
"""


def scored(
    store: Store, run_ids: Sequence[str], where: str | None = None
) -> list[StoredTrajectory]:
    """A sample of these runs' scored trajectories, none of the test split, oldest first.

    `where` is a user's condition on the view `trajectories`.
    """
    found = store.query(_SCORED.replace("{where}", where or "true"), [[*run_ids], _MOST_SCORED])
    return read(store.path, sorted(row["trajectory_id"] for row in found), _SCORED_CHARS)


class StoredTrace(NamedTuple):
    """What tells whether a trace has changed since it was imported."""

    id: int
    run_id: str
    task: str
    size: tuple[int, int]
    score: float | None
    feedback: str | None


_TRACES = """
SELECT example_id, trajectory_id, run_id, task, [tool_calls, model_calls], score, feedback
FROM _trajectories JOIN runs USING (run_id)
WHERE job = 'import' AND example_group IS NOT NULL AND example_id IN (SELECT unnest(?::VARCHAR[]))
"""


def traces(path: Path, trace_ids: Sequence[str]) -> dict[str, StoredTrace]:
    """Those that were imported, by their own ids. `size` counts tool calls and model calls."""
    with reading(path) as db:
        rows = db.execute(_TRACES, [[*trace_ids]]).fetchall()
    return {
        trace: StoredTrace(id, run, task, tuple(size), score, feedback)
        for trace, id, run, task, size, score, feedback in rows
    }
