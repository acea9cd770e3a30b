"""Answering requests from a bounded queue, and logging each one. It knows no protocol."""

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
from avatar_engine.store import served
from avatar_engine.store.reader import Store
from avatar_engine.store.recorder import Feedback
from avatar_engine.store.spool import Served, Spool

log = logging.getLogger(__name__)

_EXPLAINED = 5
_GATHER_SECONDS = 0.004
_REUSED_CHARACTERS = 2_000
_STEP_BYTES = 500

Ask = Callable[[Sequence[Example], int], list[Trajectory]]

MAX_RESULTS = 1000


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


class RefusalError(Exception):
    """A request that gets an HTTP error. `code` is for programs, as in OpenAI's errors."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status, self.code = status, code


@dataclass(frozen=True)
class Deployed:
    """`check` refuses a bad query, and `why` is for a program. So many `workers` each take up to
    a `batch` of queries."""

    kb: KnowledgeBase | None
    check: Callable[[Example], Example]
    ask: Ask
    why: Callable[[str, Sequence[str]], Sequence[Sequence[Step]]] | None
    workers: int
    batch: int


@dataclass(frozen=True)
class _Job:
    example: Example
    question: Question
    at: datetime
    reply: Future[Answer] = field(default_factory=Future)


class Service:
    def __init__(self, actor: Deployed, spool: Spool, max_queue: int) -> None:
        self.record, self.spool, self._actor = spool.record, spool, actor
        self.queue = queue.Queue[_Job](max_queue)
        self.ranks = not self.record.task.on_answers and self.record.actor != "reader"
        self._scorer = Scorer(self.record.task, actor.kb, self.ranks)
        self._recent = ByteCache[str, Trajectory](48 * MB, _trajectory_bytes)
        for _ in range(actor.workers):
            threading.Thread(target=self._work, daemon=True).start()

    async def ask(self, question: Question) -> Answer:
        inputs = {keys.scrub(name): keys.scrub(text) for name, text in question.inputs.items()}
        try:
            if inputs and not self.record.task.inputs:
                raise InputError("this actor takes no inputs besides the query.")
            example = self._actor.check(Example("", keys.scrub(question.query), inputs=inputs))
            self.queue.put_nowait(job := _Job(example, question, datetime.now(UTC)))
        except InputError as error:
            raise RefusalError(400, "invalid_request", str(error)) from None
        except queue.Full:
            said = f"{self.queue.maxsize} requests are waiting already. Try again shortly."
            raise RefusalError(503, "queue_full", said) from None
        return await asyncio.wrap_future(job.reply)

    async def feedback(self, verdict: Verdict) -> Receipt:
        try:
            return await asyncio.to_thread(self._hear, verdict)
        except (AvatarError, OSError) as error:
            raise _refusal(error) from None

    def _hear(self, verdict: Verdict) -> Receipt:
        request, run_id = keys.scrub(verdict.id), self.record.id
        if (done := self._recent.get(request)) is None:
            if (found := served.request(Store(self.spool.store), request)) is None:
                raise RefusalError(404, "not_found", "no reply has this id. Send a reply's `id`.")
            run_id, done = found.row["run_id"], found.case[1]
        given = self._scorer(verdict, done, run_id)
        self.spool.add(given)
        return Receipt(id=request, score=given.score)

    def _work(self) -> None:
        crowd = 0
        while True:
            jobs = [self.queue.get()]
            with suppress(queue.Empty):  # under load, a moment's wait makes a much cheaper batch
                while len(jobs) < self._actor.batch:
                    expected = len(jobs) < crowd
                    jobs.append(self.queue.get(timeout=_GATHER_SECONDS if expected else 0))
            if wanted := [job for job in jobs if job.reply.set_running_or_notify_cancel()]:
                self._answer(wanted)
            crowd = len(jobs) + self.queue.qsize()

    def _answer(self, jobs: Sequence[_Job]) -> None:
        """If a batch fails, each query is tried alone, so that one cannot fail the others."""
        try:
            k = max(RANKED, *(job.question.k for job in jobs))
            done = self._actor.ask([job.example for job in jobs], k)
            for job, trajectory in zip(jobs, done, strict=True):
                job.reply.set_result(self._reply(job, trajectory))
        except Exception as error:  # noqa: BLE001 - a worker must outlive any request
            if len(jobs) == 1:
                jobs[0].reply.set_exception(_refusal(error))
                return
            for job in (job for job in jobs if not job.reply.done()):
                self._answer([job])

    def _reply(self, job: _Job, done: Trajectory) -> Answer:
        request, asked = f"req-{secrets.token_hex(12)}", job.question
        ids = done.ids[: asked.k]
        results = self._results(job.example.text, ids, asked.explain)
        kept = replace(done, ids=done.ids[:RANKED])
        self.spool.add(Served(replace(job.example, id=request), kept, job.at))
        self._recent.put(request, Trajectory("", kept.ids, done.answer, status=done.status))
        if done.status in UNSCORED:
            raise RefusalError(502, done.status, f"{done.error}.")
        steps = (Call.model_validate(step, from_attributes=True) for step in done.steps)
        return Answer(
            id=request,
            answer=done.answer,
            ids=list(ids),
            results=results,
            tool_calls=done.tool_calls,
            status=done.status,
            error=done.error,
            confidence=done.confidence,
            steps=list(steps) if asked.explain else None,
            prompt_tokens=done.usage.tokens - done.output_tokens,
            completion_tokens=done.output_tokens,
        )

    def _results(self, query: str, ids: Sequence[str], explain: bool) -> list[Result]:
        if (kb := self._actor.kb) is None:
            return []
        places = map(kb.nodes.position, ids)
        results = [
            Result(id=node, name=kb.nodes.label(place), type=kb.nodes[place].type)
            for node, place in zip(ids, places, strict=True)
        ]
        why = self._actor.why(query, ids[:_EXPLAINED]) if explain and self._actor.why else ()
        for result, parts in zip(results, why, strict=False):
            result.why = [Reason(rule=x.thought, score=x.contribution or 0) for x in parts]
        return results


def _refusal(error: Exception) -> RefusalError:
    said = keys.scrub(str(error))
    if isinstance(error, RefusalError):
        return error
    if isinstance(error, BudgetError):
        return RefusalError(429, "insufficient_quota", f"{said}. Serve again with a higher one.")
    if isinstance(error, AvatarError):
        return RefusalError(502, "actor_failed", said)
    log.warning("A request failed: %s: %s", type(error).__name__, said)
    return RefusalError(500, "server_error", "the request failed. The server's log says why.")


class Scorer:
    """No judge or user's metric runs here: hit@1 or an exact match stands in for those."""

    def __init__(self, task: TaskInfo, kb: KnowledgeBase | None, ranks: bool) -> None:
        self._kb, self._browser = kb, Browser(kb) if kb and ranks else None
        named = task.metric not in ("metric", answers.JUDGE)
        self._on_ranks = rank_metric(task.metric if named and ranks else "hit@1")
        self._on_words = answers.answer_metric(
            task.metric if named and task.on_answers else "exact_match", task.lookalike_labels
        )

    def __call__(self, verdict: Verdict, done: Trajectory, run_id: str) -> Feedback:
        (expected, ids), score = self._right(verdict), verdict.score
        places = sorted(done.ids.index(n) + 1 if n in done.ids else UNRANKED for n in ids)
        if score is None and self._browser and ids:
            score = self._on_ranks(places)
        elif score is None and expected:
            score = self._on_words(Example("", "", answer=expected), done.answer)
        elif score is None:
            raise RefusalError(400, "invalid_request", "this actor answers in words. Give answer.")
        return Feedback(
            run_id=run_id,
            example_id=verdict.id,
            score=None if done.status in UNSCORED else score,
            expected=expected,
            expected_ids=ids or None,
            rank=places[0] if places and places[0] < UNRANKED else None,
            feedback=keys.scrub(verdict.comment or "") or None,
        )

    def _right(self, verdict: Verdict) -> tuple[str | None, tuple[str, ...]]:
        """Where nodes are ranked, an answer in words is a node's name."""
        expected = keys.scrub(verdict.answer or "").strip() or None
        ids = tuple(dict.fromkeys(map(keys.scrub, verdict.answer_ids or ())))
        if unknown := [node for node in ids if self._kb is None or node not in self._kb.nodes]:
            raise RefusalError(400, "unknown_node", f"{unknown[0][:200]!r} is not a node's id.")
        if not (self._browser and expected) or ids:
            return expected, ids
        if len(named := self._browser.resolve(expected)) != 1:
            said = f"{len(named)} nodes have the name {expected[:200]!r}. Give answer_ids."
            raise RefusalError(400, "unknown_node", said)
        return None, tuple(named)


def remembering(ask: Ask) -> Ask:
    """For one thread, and an actor that always gives the same answer to the same query."""
    known = ByteCache[tuple[str, int], Trajectory](32 * MB, _trajectory_bytes)

    def remembered(examples: Sequence[Example], k: int) -> list[Trajectory]:
        found = {e.text: done for e in examples if (done := known.get((e.text, k)))}
        new = {e.text: e for e in examples if e.text not in found}
        for query, done in zip(new, ask(list(new.values()), k), strict=True):
            found[query] = done
            if len(query) <= _REUSED_CHARACTERS:
                known.put((query, k), replace(done, seconds=0.0))
        return [found[e.text] for e in examples]

    return remembered


def _trajectory_bytes(done: Trajectory) -> int:
    """Its steps, if it has any, are a program's, which quote no query."""
    return text_bytes([done.query, done.answer, *done.ids]) + _STEP_BYTES * (1 + len(done.steps))
