"""The service behind both HTTP and MCP: its requests and responses, its queue, and feedback.

Worker threads answer queries from a bounded queue, in batches. Every reply and all feedback go to
the store, for the next run to learn from.
"""

import asyncio
import logging
import queue
import secrets
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Any, Self

from pydantic import BaseModel, Field, model_validator

from avatar_engine.core import answers
from avatar_engine.core.errors import AvatarError, InputError
from avatar_engine.core.example import UNRANKED, Example
from avatar_engine.core.memo import MB, ByteCache, text_bytes
from avatar_engine.core.metrics import rank_metric
from avatar_engine.core.record import TaskInfo
from avatar_engine.core.trajectory import RANKED, UNSCORED, Status, Step, Trajectory
from avatar_engine.models import keys
from avatar_engine.models.budget import BudgetError
from avatar_engine.retrieval.knowledge.base import KnowledgeBase
from avatar_engine.retrieval.tools.kb_tools import Browser
from avatar_engine.store import trajectories
from avatar_engine.store.recorder import Feedback
from avatar_engine.store.spool import Served, Spool

log = logging.getLogger(__name__)

_MAX_EXPLAINED = 5
_GATHER_SECONDS = 0.004
_REUSED_CHARACTERS = 2_000
_STEP_BYTES = 500

Ask = Callable[[Sequence[Example], int], list[Trajectory]]

MAX_RESULTS = 1000


# Generated clients know the names of these classes from the OpenAPI document, so they stay.
class Question(BaseModel, extra="forbid"):
    query: str = ""
    inputs: dict[str, str] = Field(default={}, description="The task's further inputs, by name.")
    k: int = Field(default=RANKED, ge=1, le=MAX_RESULTS, description="The nodes to give.")
    explain: bool = Field(default=False, description="Give the steps, and why the top nodes won.")


class Reason(BaseModel):
    rule: str
    score: float


class Result(BaseModel):
    id: str
    name: str
    type: str
    why: list[Reason] | None = Field(default=None, description="The parts of a program's score.")


class Call(BaseModel):
    thought: str
    tool: str
    arguments: dict[str, Any]
    observation: str


class Answer(BaseModel):
    id: str = Field(description="Names this request in feedback.")
    answer: str
    ids: list[str]
    results: list[Result]
    tool_calls: int
    status: Status
    error: str | None = None
    confidence: float | None = None
    steps: list[Call] | None = None
    prompt_tokens: int = 0
    completion_tokens: int = 0


class Verdict(BaseModel, extra="forbid", coerce_numbers_to_str=True, allow_inf_nan=False):
    id: str = Field(description="Of the reply, from either route.")
    score: float | None = Field(default=None, ge=0, le=1)
    answer: str | None = Field(default=None, min_length=1, description="The right answer.")
    answer_ids: list[str] | None = Field(default=None, min_length=1, description="The right nodes.")
    comment: str | None = None

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if self.score is None and not ((self.answer or "").strip() or self.answer_ids):
            raise ValueError("give a score from 0 to 1, the right answer, or the right answer_ids")
        return self


class Receipt(BaseModel):
    id: str
    score: float | None = Field(description="As given, or by the metric from the right answer.")


class RequestError(Exception):
    """A request that gets an HTTP error. `code` is for programs, as in OpenAI's errors."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status, self.code = status, code


@dataclass(frozen=True)
class Deployed:
    """`check` refuses a bad query, and `why` explains any scores. So many `workers` each take up to
    a `batch` of queries."""

    kb: KnowledgeBase | None
    ranks: bool
    check: Callable[[Example], Example]
    ask: Ask
    why: Callable[[str, Sequence[str]], Sequence[Sequence[Step]]]
    workers: int
    batch: int


@dataclass(frozen=True)
class _Job:
    example: Example
    request: Question
    at: datetime
    reply: Future[Answer] = field(default_factory=Future)


class Service:
    """Answers requests with a deployed actor. It knows no protocol."""

    def __init__(self, actor: Deployed, spool: Spool, max_queue: int) -> None:
        self.record, self.spool, self._actor = spool.record, spool, actor
        self.queue = queue.Queue[_Job](max_queue)
        self.ranks = actor.ranks
        self._scorer = FeedbackScorer(self.record.task, actor.kb, self.ranks)
        self._recent = ByteCache[str, Trajectory](48 * MB, _trajectory_bytes)
        for _ in range(actor.workers):
            threading.Thread(target=self._work, daemon=True).start()

    async def ask(self, request: Question) -> Answer:
        inputs = {keys.scrub(name): keys.scrub(text) for name, text in request.inputs.items()}
        try:
            if inputs and not self.record.task.inputs:
                raise InputError("this actor takes no inputs besides the query.")
            example = self._actor.check(Example("", keys.scrub(request.query), inputs=inputs))
            self.queue.put_nowait(job := _Job(example, request, datetime.now(UTC)))
        except InputError as error:
            raise RequestError(400, "invalid_request", str(error)) from None
        except queue.Full:
            message = f"{self.queue.maxsize} requests are waiting already. Try again shortly."
            raise RequestError(503, "queue_full", message) from None
        return await asyncio.wrap_future(job.reply)

    async def feedback(self, request: Verdict) -> Receipt:
        try:
            return await asyncio.to_thread(self._record_feedback, request)
        except (AvatarError, OSError) as error:
            raise _request_error(error) from None

    def _record_feedback(self, request: Verdict) -> Receipt:
        request_id, run_id = keys.scrub(request.id), self.record.id
        if (trajectory := self._recent.get(request_id)) is None:
            if (found := trajectories.served(self.spool.store, request_id)) is None:
                raise RequestError(404, "not_found", "no reply has this id. Send a reply's `id`.")
            run_id, trajectory = found.run_id, found.trajectory
        given = self._scorer(request, trajectory, run_id)
        self.spool.add(given)
        return Receipt(id=request_id, score=given.score)

    def _work(self) -> None:
        load = 0
        while True:
            jobs = [self.queue.get()]
            with suppress(queue.Empty):  # under load, a moment's wait makes a much cheaper batch
                while len(jobs) < self._actor.batch:
                    expected = len(jobs) < load
                    jobs.append(self.queue.get(timeout=_GATHER_SECONDS if expected else 0))
            if wanted := [job for job in jobs if job.reply.set_running_or_notify_cancel()]:
                self._answer(wanted)
            load = len(jobs) + self.queue.qsize()

    def _answer(self, jobs: Sequence[_Job]) -> None:
        """If a batch fails, each query is tried alone, so that one cannot fail the others."""
        try:
            k = max(RANKED, *(job.request.k for job in jobs))
            trajectories = self._actor.ask([job.example for job in jobs], k)
            for job, trajectory in zip(jobs, trajectories, strict=True):
                job.reply.set_result(self._reply(job, trajectory))
        except Exception as error:  # noqa: BLE001 - a worker must outlive any request
            if len(jobs) == 1:
                jobs[0].reply.set_exception(_request_error(error))
                return
            for job in (job for job in jobs if not job.reply.done()):
                self._answer([job])

    def _reply(self, job: _Job, trajectory: Trajectory) -> Answer:
        request_id, request = f"req-{secrets.token_hex(12)}", job.request
        ids = trajectory.ids[: request.k]
        results = self._results(job.example.text, ids, request.explain)
        kept = replace(trajectory, ids=trajectory.ids[:RANKED])
        self.spool.add(Served(replace(job.example, id=request_id), kept, job.at))
        self._recent.put(
            request_id, Trajectory("", kept.ids, trajectory.answer, status=trajectory.status)
        )
        if trajectory.status in UNSCORED:
            raise RequestError(502, trajectory.status, f"{trajectory.error}.")
        steps = (Call.model_validate(step, from_attributes=True) for step in trajectory.steps)
        return Answer(
            id=request_id,
            answer=trajectory.answer,
            ids=list(ids),
            results=results,
            tool_calls=trajectory.tool_calls,
            status=trajectory.status,
            error=trajectory.error,
            confidence=trajectory.confidence,
            steps=list(steps) if request.explain else None,
            prompt_tokens=trajectory.usage.tokens - trajectory.output_tokens,
            completion_tokens=trajectory.output_tokens,
        )

    def _results(self, query: str, ids: Sequence[str], explain: bool) -> list[Result]:
        if (kb := self._actor.kb) is None:
            return []
        places = map(kb.nodes.position, ids)
        results = [
            Result(id=node, name=kb.nodes.label(place), type=kb.nodes[place].type)
            for node, place in zip(ids, places, strict=True)
        ]
        why = self._actor.why(query, ids[:_MAX_EXPLAINED]) if explain else ()
        for result, parts in zip(results, why, strict=False):
            result.why = [Reason(rule=x.thought, score=x.contribution or 0) for x in parts]
        return results


def _request_error(error: Exception) -> RequestError:
    message = keys.scrub(str(error))
    if isinstance(error, RequestError):
        return error
    if isinstance(error, BudgetError):
        return RequestError(429, "insufficient_quota", f"{message}. Serve again with a higher one.")
    if isinstance(error, AvatarError):
        return RequestError(502, "actor_failed", message)
    log.warning("A request failed: %s: %s", type(error).__name__, message)
    return RequestError(500, "server_error", "the request failed. The server's log says why.")


class FeedbackScorer:
    """Turns a client's feedback on a reply into a score and a right answer.

    No judge or user's metric runs here: hit@1 or an exact match stands in for those.
    """

    def __init__(self, task: TaskInfo, kb: KnowledgeBase | None, ranks: bool) -> None:
        self._kb, self._browser = kb, Browser(kb) if kb and ranks else None
        named = task.metric not in ("metric", answers.JUDGE, *answers.WITHOUT_ANSWERS)
        self._rank_metric = rank_metric(task.metric if named and ranks else "hit@1")
        self._answer_metric = answers.answer_metric(
            task.metric if named and task.on_answers else "exact_match", task.lookalike_labels
        )

    def __call__(self, feedback: Verdict, trajectory: Trajectory, run_id: str) -> Feedback:
        (expected, ids), score = self._expected(feedback), feedback.score
        places = sorted(
            trajectory.ids.index(n) + 1 if n in trajectory.ids else UNRANKED for n in ids
        )
        if score is None and self._browser and ids:
            score = self._rank_metric(places)
        elif score is None and expected:
            score = self._answer_metric(Example("", "", answer=expected), trajectory.answer)
        elif score is None:
            raise RequestError(400, "invalid_request", "this actor answers in words. Give answer.")
        return Feedback(
            run_id=run_id,
            example_id=feedback.id,
            score=None if trajectory.status in UNSCORED else score,
            expected=expected,
            expected_ids=ids or None,
            rank=places[0] if places and places[0] < UNRANKED else None,
            feedback=keys.scrub(feedback.comment or "") or None,
        )

    def _expected(self, feedback: Verdict) -> tuple[str | None, tuple[str, ...]]:
        """Where nodes are ranked, an answer in words is a node's name."""
        expected = keys.scrub(feedback.answer or "").strip() or None
        ids = tuple(dict.fromkeys(map(keys.scrub, feedback.answer_ids or ())))
        if unknown := [node for node in ids if self._kb is None or node not in self._kb.nodes]:
            raise RequestError(400, "unknown_node", f"{unknown[0][:200]!r} is not a node's id.")
        if not (self._browser and expected) or ids:
            return expected, ids
        if len(named := self._browser.resolve(expected)) != 1:
            message = f"{len(named)} nodes have the name {expected[:200]!r}. Give answer_ids."
            raise RequestError(400, "unknown_node", message)
        return None, tuple(named)


def remembering(ask: Ask) -> Ask:
    """`ask` with a cache. For one thread, and an actor whose answer to a query never changes."""
    known = ByteCache[tuple[str, int], Trajectory](32 * MB, _trajectory_bytes)

    def remembered(examples: Sequence[Example], k: int) -> list[Trajectory]:
        found = {e.text: trajectory for e in examples if (trajectory := known.get((e.text, k)))}
        new = {e.text: e for e in examples if e.text not in found}
        for query, trajectory in zip(new, ask(list(new.values()), k), strict=True):
            found[query] = trajectory
            if len(query) <= _REUSED_CHARACTERS:
                known.put((query, k), replace(trajectory, seconds=0.0))
        return [found[e.text] for e in examples]

    return remembered


def _trajectory_bytes(trajectory: Trajectory) -> int:
    """Its steps, if it has any, are a program's, which quote no query."""
    return text_bytes([trajectory.query, trajectory.answer, *trajectory.ids]) + _STEP_BYTES * (
        1 + len(trajectory.steps)
    )
