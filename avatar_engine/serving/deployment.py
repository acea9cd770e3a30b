"""One loaded actor at work: its queue, its threads, and its own run in the store.

Worker threads answer queries from a bounded queue, in batches. Every reply goes to the store, for
the next run to learn from.
"""

import queue
import threading
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import NamedTuple
from urllib.parse import quote

from avatar_engine.core.example import Example
from avatar_engine.core.memo import MB, ByteCache, text_bytes
from avatar_engine.core.trajectory import RANKED, UNSCORED, Step, Trajectory
from avatar_engine.models.streaming import AnswerStream
from avatar_engine.retrieval.knowledge.base import KnowledgeBase
from avatar_engine.serving.conversation import group_of
from avatar_engine.serving.feedback import FeedbackScorer
from avatar_engine.serving.schemas import Answer, Call, Reason, RequestError, Result, request_error
from avatar_engine.store.spool import Served, Spool

_MAX_EXPLAINED = 5
_GATHER_SECONDS = 0.004
_REUSED_CHARACTERS = 2_000
_STEP_BYTES = 500

Ask = Callable[[Sequence[Example], int], list[Trajectory]]


@dataclass(frozen=True)
class Deployed:
    """What a deployment needs of a loaded actor.

    `check` refuses a bad query, and `why` explains any scores. Inside `streaming`, the answer to
    that example goes to the stream. So many `workers` each take up to a `batch` of queries.
    Actors with the same `source` were loaded from the same files.
    """

    kb: KnowledgeBase | None
    ranks: bool
    check: Callable[[Example], Example]
    ask: Ask
    streaming: Callable[[Example, AnswerStream], AbstractContextManager[None]]
    why: Callable[[str | Example, Sequence[str]], Sequence[Sequence[Step]]]
    close: Callable[[], None]
    source: Hashable
    workers: int
    batch: int


class Answered(NamedTuple):
    answer: Answer
    trajectory: Trajectory


@dataclass(frozen=True)
class Job:
    id: str
    example: Example
    k: int
    explain: bool = False
    stream: AnswerStream | None = None
    at: datetime = field(default_factory=lambda: datetime.now(UTC))
    reply: Future[Answered] = field(default_factory=Future)


class Deployment:
    """Answers the jobs that are put in its `queue`."""

    def __init__(self, actor: Deployed, spool: Spool, max_queue: int) -> None:
        self.actor, self.spool, self.record = actor, spool, spool.record
        self.queue = queue.Queue[Job | None](max_queue)
        self.scorer = FeedbackScorer(self.record.task, actor.kb, actor.ranks)
        self._recent = ByteCache[str, Trajectory](48 * MB, _trajectory_bytes)
        for _ in range(actor.workers):
            threading.Thread(target=self._work, daemon=True).start()

    def recent(self, request_id: str) -> Trajectory | None:
        """As much of a reply as feedback needs, which may not have reached the store yet."""
        return self._recent.get(request_id)

    def drain(self) -> None:
        """Wait for every job, and end the threads. No job may be added from now on."""
        self.queue.join()
        for _ in range(self.actor.workers):
            self.queue.put(None)

    def close(self) -> None:
        self.spool.close()
        self.actor.close()

    def _work(self) -> None:
        load = 0
        while first := self.queue.get():
            jobs = [first]
            with suppress(queue.Empty):  # under load, a moment's wait makes a much cheaper batch
                while len(jobs) < self.actor.batch:
                    job = self.queue.get(timeout=_GATHER_SECONDS if len(jobs) < load else 0)
                    assert job is not None
                    jobs.append(job)
            if wanted := [job for job in jobs if job.reply.set_running_or_notify_cancel()]:
                self._answer(wanted)
            load = len(jobs) + self.queue.qsize()
            for _ in jobs:
                self.queue.task_done()

    def _answer(self, jobs: Sequence[Job]) -> None:
        """If a batch fails, each query is tried alone, so that one cannot fail the others."""
        try:
            k, stream = max(RANKED, *(job.k for job in jobs)), len(jobs) == 1 and jobs[0].stream
            with self.actor.streaming(jobs[0].example, stream) if stream else nullcontext():
                trajectories = self.actor.ask([job.example for job in jobs], k)
            for job, trajectory in zip(jobs, trajectories, strict=True):
                job.reply.set_result(Answered(self._reply(job, trajectory), trajectory))
        except Exception as error:  # noqa: BLE001 - a worker must outlive any request
            if len(jobs) == 1:
                jobs[0].reply.set_exception(request_error(error))
                return
            for job in (job for job in jobs if not job.reply.done()):
                self._answer([job])

    def _reply(self, job: Job, trajectory: Trajectory) -> Answer:
        ids = trajectory.ids[: job.k]
        results = self._results(
            job.example if job.example.image else job.example.text, ids, job.explain
        )
        kept = replace(trajectory, ids=trajectory.ids[:RANKED], scores=())
        example = replace(job.example, id=job.id, group=group_of(job.example, trajectory))
        self.spool.add(Served(example, kept, job.at))
        self._recent.put(
            job.id, Trajectory("", kept.ids, trajectory.answer, status=trajectory.status)
        )
        if trajectory.status in UNSCORED:
            raise RequestError(502, trajectory.status, f"{trajectory.error}.")
        steps = (Call.model_validate(step, from_attributes=True) for step in trajectory.steps)
        return Answer(
            id=job.id,
            answer=trajectory.answer,
            ids=list(ids),
            scores=list(trajectory.scores[: job.k]),
            results=results,
            tool_calls=trajectory.tool_calls,
            status=trajectory.status,
            error=trajectory.error,
            confidence=trajectory.confidence,
            steps=list(steps) if job.explain else None,
            prompt_tokens=trajectory.usage.tokens - trajectory.output_tokens,
            completion_tokens=trajectory.output_tokens,
        )

    def _results(self, query: str | Example, ids: Sequence[str], explain: bool) -> list[Result]:
        if (kb := self.actor.kb) is None:
            return []
        places = map(kb.nodes.position, ids)
        results = [
            Result(
                id=node,
                name=kb.nodes.label(place),
                type=kb.nodes.type_names[kb.nodes.types[place]],
                image=f"/v1/images/{quote(node, safe='')}" if kb.nodes.image_keys[place] else None,
            )
            for node, place in zip(ids, places, strict=True)
        ]
        why = self.actor.why(query, ids[:_MAX_EXPLAINED]) if explain else ()
        for result, parts in zip(results, why, strict=False):
            result.why = [Reason(rule=x.thought, score=x.contribution or 0) for x in parts]
        return results


def remembering(ask: Ask) -> Ask:
    """`ask` with a cache. For an actor whose answer to a query never changes."""
    known = ByteCache[Hashable, Trajectory](32 * MB, _trajectory_bytes)

    def remembered(examples: Sequence[Example], k: int) -> list[Trajectory]:
        keys = [(k, e.text, e.image_key, repr(e.where), *e.conversation_key) for e in examples]
        found = {key: trajectory for key in keys if (trajectory := known.get(key))}
        new = {key: e for key, e in zip(keys, examples, strict=True) if key not in found}
        for key, trajectory in zip(new, ask(list(new.values()), k), strict=True):
            found[key] = trajectory
            if len(new[key].text) <= _REUSED_CHARACTERS:
                known.put(key, replace(trajectory, seconds=0.0))
        return [found[key] for key in keys]

    return remembered


def _trajectory_bytes(trajectory: Trajectory) -> int:
    """Its steps, if it has any, are a program's, which quote no query."""
    return text_bytes([trajectory.query, trajectory.answer, *trajectory.ids]) + _STEP_BYTES * (
        1 + len(trajectory.steps)
    )
