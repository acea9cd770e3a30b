"""Writing one run to the store, a batch at a time."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa

from avatar_engine.core import images
from avatar_engine.core.data import digest
from avatar_engine.core.example import UNRANKED, Example
from avatar_engine.core.messages import Image, Message, Part, Pattern, ToolCall, ToolResult
from avatar_engine.core.playbook import Tally
from avatar_engine.core.policy import ADAPTER, Policy
from avatar_engine.core.record import Comparison, RunRecord, TaskInfo
from avatar_engine.core.trajectory import LIVE, UNSCORED, Place, Step, Trajectory, exchanges
from avatar_engine.store.connection import reading, writing

_OF_A_TRAJECTORY = ("_trajectories", "_steps", "_parts", "_interventions")
_KEPT_ONCE = {"_texts": "run_id, text_id", "_images": "image_id"}
_LONG_TEXT = 200
"""A text of so many characters, such as a system prompt, is stored once for each run."""


@dataclass(frozen=True)
class Feedback:
    """What was said of a served trajectory. A part that is None stays as it was."""

    run_id: str
    example_id: str
    score: float | None = None
    expected: str | None = None
    expected_ids: tuple[str, ...] | None = None
    rank: int | None = None
    feedback: str | None = None


_FEEDBACK = f"""
UPDATE _trajectories t SET score = coalesce(f.score, t.score),
    expected = coalesce(f.expected::VARCHAR, t.expected),
    expected_ids = coalesce(f.expected_ids::VARCHAR[], t.expected_ids),
    rank = if(f.expected_ids IS NULL, t.rank, f.rank),
    feedback = coalesce(f.feedback::VARCHAR, t.feedback)
FROM given f WHERE t.run_id = f.run_id AND t.example_id = f.example_id AND t.split = '{LIVE}'
"""
_TESTS = """
SELECT greatest(count(*), max((record ->> 'test_uses')::INTEGER)) FROM _runs
WHERE run_id <> $1 AND test_after IS NOT NULL
  AND ((record ->> '$.task.test_split') = $2 OR (record ->> '$.task.fingerprint') = $3)
"""


class Recorder:
    """Rows wait in memory until `commit`, which stores all of them or none."""

    def __init__(self, path: Path, run_id: str) -> None:
        self._path, self._run_id, self._image_ids = path, run_id, set[str]()
        self._rows: dict[str, list[dict[str, Any]]] = defaultdict(list)
        self._scored: set[tuple[str, str, str]] = set()
        self._made: set[tuple[str, int, str, str]] = set()
        self._text_ids: dict[str, str] = {}
        self._feedback: dict[str, dict[str, Any]] = {}
        self._replaced: list[int] = []

    def policy(
        self, policy: Policy, epoch: int, origin: str, accepted: bool, val_score: float | None
    ) -> None:
        self._add(
            "_policies",
            policy_id=policy.id,
            parent_id=policy.parent,
            epoch=epoch,
            origin=origin,
            accepted=accepted,
            val_score=val_score,
            playbook=[rule.text for rule in policy.playbook],
            policy=policy.to_json(),
            adapter=adapter.id if (adapter := policy[ADAPTER]) else None,
        )

    def comparison(self, comparison: Comparison) -> None:
        verdict, evidence = comparison.verdict, comparison.evidence
        if trial := comparison.trial:
            fixes, breaks = len(trial.fixed), len(trial.broken)
            evidence = Tally(misses=len(trial.failures), fixes=fixes, breaks=breaks)
        self._add(
            "_comparisons",
            comparison_id=comparison.id,
            epoch=comparison.epoch,
            incumbent_id=comparison.incumbent,
            policy_id=comparison.candidate,
            positives=comparison.positives,
            negatives=comparison.negatives,
            diagnosis=comparison.diagnosis,
            added=[str(rule) for rule in comparison.added],
            removed=[rule.text for rule in comparison.removed],
            fixes=evidence.fixes if evidence else None,
            breaks=evidence.breaks if evidence else None,
            accepted=verdict.accepted,
            reason=verdict.reason,
            val_before=verdict.before,
            val_after=verdict.after,
            val_examples=verdict.examples,
            origin=comparison.origin,
            notes=comparison.notes,
            prompt_tokens=comparison.prompt_tokens,
        )

    def trajectory(
        self,
        policy_id: str,
        epoch: int,
        split: str,
        example: Example,
        trajectory: Trajectory,
        operation: str | None = None,
        parent: int | None = None,
        asked_at: datetime | None = None,
    ) -> bool:
        """A policy's own scored trajectory for an example is stored once, however often it is used.

        One that training made has an `operation`, and perhaps a stored `parent`. One that was
        served has `asked_at`, and keeps its query and inputs apart. Returns whether it is new.
        """
        if (key := (policy_id, split, example.id)) in self._scored and not operation:
            return False
        if trajectory.score is not None and not operation and split != LIVE:
            self._scored.add(key)
        number = len(self._rows["_trajectories"]) + 1  # `commit` moves it past the stored ones
        rank = min(trajectory.ranks, default=UNRANKED)
        self._add(
            "_trajectories",
            trajectory_id=number,
            policy_id=policy_id,
            epoch=epoch,
            split=split,
            example_id=example.id,
            status=trajectory.status,
            score=trajectory.score,
            query=example.query if asked_at else trajectory.query,
            inputs=json.dumps(dict(example.inputs)) if asked_at and example.inputs else None,
            asked_at=_utc(asked_at),
            answer=trajectory.answer,
            ids=trajectory.ids,
            expected_ids=example.answer_ids,
            rank=rank if rank < UNRANKED else None,
            tool_calls=trajectory.tool_calls,
            seconds=trajectory.seconds,
            feedback=trajectory.feedback,
            expected=example.answer,
            reply=trajectory.reply,
            error=trajectory.error,
            model_calls=trajectory.usage.calls,
            tokens=trajectory.usage.tokens,
            cost=trajectory.usage.cost,
            parent_id=parent,
            operation=operation,
            pattern=trajectory.pattern,
            output_tokens=trajectory.output_tokens,
            confidence=trajectory.confidence,
            example_group=example.group,
            image=example.image and self._image(images.for_model(example.image)),
            tools=self._contents(number, trajectory),
        )
        return True

    def mended(
        self, policy_id: str, epoch: int, example: Example, trajectory: Trajectory, operation: str
    ) -> None:
        key = (policy_id, epoch, example.id, operation)
        if key not in self._made and trajectory.status not in UNSCORED:
            self._made.add(key)
            self.trajectory(policy_id, epoch, "train", example, trajectory, operation)

    def _contents(self, number: int, trajectory: Trajectory) -> list[str]:
        """Add its steps and messages, and return the tools used.

        Those of agents that were called are numbered after the caller's own.
        """
        steps: list[tuple[Step, int | None]] = [(p.as_step(), None) for p in trajectory.explanation]
        transcripts: list[tuple[Sequence[Message], int | None]] = [(trajectory.messages, None)]
        earlier = 0
        for messages, parent in transcripts:  # the list grows on the way
            step_at: dict[Place, int] = {}
            for exchange in exchanges(messages):
                steps.append((exchange.as_step(), parent))
                step_at |= dict.fromkeys(exchange.places, len(steps))
                if exchange.result and exchange.result.inner:
                    transcripts.append((exchange.result.inner, len(steps)))
            for position, message in enumerate(messages):
                for place, part in enumerate(message.content or [None]):
                    self._add(
                        "_parts",
                        trajectory_id=number,
                        message=earlier + position + 1,
                        role=message.role,
                        tokens=message.tokens,
                        confidence=message.confidence,
                        agent=message.agent,
                        parent_step=parent,
                        part=place + 1,
                        step=step_at.get((position, place)),
                        **self._part(part),
                    )
            earlier += len(messages)
        for position, (step, parent) in enumerate(steps, 1):
            self._step(number, position, step, parent)
        return sorted({step.tool for step, _ in steps})

    def _part(self, part: Part | None) -> dict[str, str | None]:
        """A message with no content is stored as one part of no type."""
        columns: dict[str, str | None] = dict.fromkeys(("type", "text", "text_id", "call_id"))
        if part is None:
            return columns
        columns["type"] = part.type
        if isinstance(part, ToolCall | ToolResult):
            columns["call_id"] = part.id if isinstance(part, ToolCall) else part.call_id
            return columns
        text = self._image(part.url) if isinstance(part, Image) else part.text
        if len(text) < _LONG_TEXT:
            columns["text"] = text
            return columns
        if text not in self._text_ids:
            self._text_ids[text] = digest([text])
            self._add("_texts", text_id=self._text_ids[text], text=text)
        columns["text_id"] = self._text_ids[text]
        return columns

    def _image(self, url: str) -> str:
        """Its id in `_images`. An address, or whatever else a log had, stays as it is."""
        try:
            media_type, data = images.split_inline(url)
        except images.ImageError:
            return url
        if (image_id := f"image:{images.hash_of(data)}") not in self._image_ids:
            self._image_ids.add(image_id)
            self._rows["_images"].append(
                {"image_id": image_id, "media_type": media_type, "data": data}
            )
        return image_id

    def _step(self, number: int, position: int, step: Step, parent: int | None) -> None:
        self._add(
            "_steps",
            trajectory_id=number,
            step=position,
            thought=step.thought,
            tool=step.tool,
            arguments=json.dumps(step.arguments),
            observation=step.observation,
            contribution=step.contribution,
            rules=step.rules,
            tokens=step.tokens,
            seconds=step.seconds,
            error=step.error,
            raw=step.raw,
            pattern=step.pattern,
            original=step.original,
            agent=step.agent,
            parent_step=parent,
            confidence=step.confidence,
        )
        for each in step.interventions:
            self._add(
                "_interventions",
                trajectory_id=number,
                step=position,
                trigger=each.trigger,
                action=each.action,
                note=each.note or None,
                model_calls=each.usage.calls,
                tokens=each.usage.tokens,
                cost=each.usage.cost,
                removed=each.removed,
                saving=each.saving,
            )

    def feedback(self, given: Feedback) -> None:
        known = self._feedback.setdefault(given.example_id, asdict(given))
        known |= {name: value for name, value in asdict(given).items() if value is not None}
        known |= {"rank": given.rank} if given.expected_ids else {}

    def replaces(self, trajectory_id: int) -> None:
        """The next `commit` deletes this trajectory, of whichever run."""
        self._replaced.append(trajectory_id)

    def relabel(self, flaws: Sequence[tuple[int, int | None, Pattern]]) -> None:
        """Say where stored trajectories first went wrong: each one's id, step and pattern."""
        if not flaws:
            return
        names = ("id", "step", "pattern")
        with writing(self._path) as db:
            db.register("flaws", pa.table(dict(zip(names, zip(*flaws, strict=True), strict=True))))
            db.execute(
                "UPDATE _steps s SET pattern = if(s.step = f.step, f.pattern, NULL) FROM flaws f "
                "WHERE trajectory_id = id AND s.error IS NULL "
                "AND (s.step = f.step OR s.pattern <> 'redundant_call')"
            )
            db.execute(
                "UPDATE _trajectories SET pattern = f.pattern FROM flaws f WHERE trajectory_id = id"
            )
            db.commit()

    def rewind(self, epoch: int, undone: Sequence[str] = ()) -> None:
        """Before resuming: forget the verdicts that will be reached again. Those are of later
        epochs, and the `undone` comparisons."""
        with writing(self._path) as db:
            chosen = "FROM _comparisons WHERE run_id = $1 AND list_contains($2, comparison_id)"
            for statement in (
                "DELETE FROM _policies WHERE run_id = $1 "
                f"AND policy_id IN (SELECT policy_id {chosen})",
                f"DELETE {chosen}",
            ):
                db.execute(statement, [self._run_id, list(undone)])
            for table in ("_policies", "_comparisons"):
                db.execute(
                    f"DELETE FROM {table} WHERE run_id = ? AND epoch > ?", [self._run_id, epoch]
                )
            stored = db.execute(
                "SELECT policy_id, split, example_id FROM _trajectories "
                "WHERE run_id = ? AND score IS NOT NULL AND operation IS NULL",
                [self._run_id],
            )
            self._scored = set(stored.fetchall())
            made = db.execute(
                "SELECT policy_id, epoch, example_id, operation FROM _trajectories "
                "WHERE run_id = ? AND operation IS NOT NULL AND epoch > ?",
                [self._run_id, epoch],
            )
            self._made = set(made.fetchall())
            db.commit()

    def earlier_tests(self, task: TaskInfo) -> int:
        """How often other runs have used this task's test split."""
        with reading(self._path) as db:
            given = [self._run_id, task.test_split, task.fingerprint]
            return int(db.execute(_TESTS, given).fetchall()[0][0])

    def commit(self, record: RunRecord, wait: bool = True, merge: bool = True) -> None:
        rows = {**self._rows, "_runs": [_run_row(record)]}
        batches = {table: pa.Table.from_pylist(batch) for table, batch in rows.items() if batch}
        with writing(self._path, wait, merge) as db:
            db.execute("DELETE FROM _runs WHERE run_id = ?", [self._run_id])
            for table in _OF_A_TRAJECTORY if self._replaced else ():
                chosen = "trajectory_id IN (SELECT unnest(?::BIGINT[]))"
                db.execute(f"DELETE FROM {table} WHERE {chosen}", [self._replaced])
            for table, batch in batches.items():
                _insert(db, table, batch)
            added = len(rows.get("_trajectories", ()))
            db.execute("UPDATE _meta SET last_trajectory = last_trajectory + ?", [added])
            if self._feedback:
                db.register("given", pa.Table.from_pylist(list(self._feedback.values())))
                db.execute(_FEEDBACK)
            db.commit()
            self._rows.clear()  # still inside, where Ctrl-C is held back
            self._text_ids.clear()
            self._image_ids.clear()
            self._feedback.clear()
            self._replaced.clear()

    def _add(self, table: str, **row: Any) -> None:
        self._rows[table].append({"run_id": self._run_id, **row})


def _insert(db: duckdb.DuckDBPyConnection, table: str, batch: pa.Table) -> None:
    db.register("batch", batch)
    columns = "*"
    if "trajectory_id" in batch.column_names:
        columns += " REPLACE (trajectory_id + (SELECT last_trajectory FROM _meta) AS trajectory_id)"
    new = f"batch ANTI JOIN {table} USING ({_KEPT_ONCE[table]})" if table in _KEPT_ONCE else "batch"
    db.execute(f"INSERT INTO {table} BY NAME SELECT {columns} FROM {new}")
    db.unregister("batch")


def _utc(moment: datetime | None) -> datetime | None:
    return moment.replace(tzinfo=None) if moment else None


def _run_row(record: RunRecord) -> dict[str, Any]:
    metric, test = record.task.metric, record.test
    return {
        "run_id": record.id,
        "task": record.task.name,
        "status": record.status,
        "started_at": _utc(record.started_at),
        "finished_at": _utc(record.finished_at),
        "folder": record.folder,
        "seed": record.settings.get("seed"),
        "metric": metric,
        "synthetic": record.task.synthetic,
        "epochs": record.epochs,
        "baseline": record.baseline,
        "policy_id": record.policy_id,
        "val_before": record.baselines.get(record.baseline or ""),
        "val_after": record.val,
        "test_before": test.before[metric] if test else None,
        "test_after": test.after[metric] if test else None,
        "settings": json.dumps(record.settings),
        "record": record.model_dump_json(),
        "actor": record.actor,
        "drawn_on": record.drawn_on,
        **record.total._asdict(),
    }
