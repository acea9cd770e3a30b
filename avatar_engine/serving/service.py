"""The service behind both HTTP and MCP. It gives each request to the deployment of the moment."""

import asyncio
import logging
import queue
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from avatar_engine.core import workers
from avatar_engine.core.errors import AvatarError, InputError, described
from avatar_engine.core.example import Example
from avatar_engine.core.record import RunRecord
from avatar_engine.models import keys
from avatar_engine.models.budget import Budget
from avatar_engine.models.streaming import AnswerStream
from avatar_engine.serving.conversation import ChatReply, Conversations, Messages, received_image
from avatar_engine.serving.deployment import Deployment, Job
from avatar_engine.serving.schemas import (
    Answer,
    Question,
    Receipt,
    RequestError,
    Verdict,
    request_error,
)
from avatar_engine.store import trajectories

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.2


def new_request_id() -> str:
    return f"req-{secrets.token_hex(12)}"


class Service:
    """Answers requests, and knows no protocol. `deploy` loads what is at the served path now.

    After a reload, the deployment before it stays loaded, as the way back. An older one is closed
    once it has answered and stored all that it took. They all draw on one `budget`.
    """

    def __init__(self, deploy: Callable[[], Deployment], budget: Budget) -> None:
        self._deploy, self.budget, self._conversations = deploy, budget, Conversations()
        self.current = deploy()
        self._previous: Deployment | None = None
        self._open = [self.current]
        self._changing = threading.Lock()  # one reload or rollback at a time
        self._routing = threading.Lock()  # no job is queued for one that is no longer current
        self._storing = threading.Lock()  # no feedback is given to one that is being closed

    @property
    def queued(self) -> int:
        return sum(each.queue.qsize() for each in self._open)

    @property
    def unstored(self) -> int:
        return sum(each.spool.waiting for each in self._open)

    # Answering

    async def ask(self, request: Question) -> Answer:
        with _as_bad_request():
            image = request.image and await asyncio.to_thread(received_image, request.image)
        query = keys.scrub(request.query)
        example = Example("", query, inputs=request.inputs, where=request.where, image=image)
        job, _ = self._queued(Job(new_request_id(), example, request.k, request.explain))
        return (await asyncio.wrap_future(job.reply)).answer

    async def chat(
        self,
        request_id: str,
        messages: Messages,
        tools: Sequence[Mapping[str, Any]],
        inputs: Mapping[str, str],
        k: int,
        stream: AnswerStream | None = None,
    ) -> tuple[Answer, ChatReply]:
        """The actor's next turn. By its end, the `stream` has had all of its text."""
        with _as_bad_request():
            example = self._conversations.example(messages, tools, inputs)
        job, deployment = self._queued(Job(request_id, example, k, stream=stream))
        answer, trajectory = await asyncio.wrap_future(job.reply)
        ranked = deployment.actor.kb if deployment.actor.ranks else None
        reply = self._conversations.reply(job.example, trajectory, ranked, k)
        if stream:
            stream.finish(reply.text)
        return answer, reply

    def image_file(self, node: str) -> str:
        kb = self.current.actor.kb
        if kb and node in kb.nodes and kb.nodes.image_path(position := kb.nodes.position(node)):
            with suppress(InputError):
                return kb.nodes.unchanged_image(position)
        raise RequestError(404, "not_found", "no node with this id has an image here.")

    def _queued(self, job: Job) -> tuple[Job, Deployment]:
        inputs = {keys.scrub(name): keys.scrub(text) for name, text in job.example.inputs.items()}
        with self._routing, _as_bad_request():
            deployment = self.current
            if inputs and not deployment.record.task.inputs:
                raise InputError("this actor takes no inputs besides the query.")
            job = replace(job, example=deployment.actor.check(replace(job.example, inputs=inputs)))
            try:
                deployment.queue.put_nowait(job)
            except queue.Full:
                waiting = deployment.queue.maxsize
                message = f"{waiting} requests are waiting already. Try again shortly."
                raise RequestError(503, "queue_full", message) from None
        return job, deployment

    # Feedback

    async def feedback(self, request: Verdict) -> Receipt:
        try:
            return await asyncio.to_thread(self._record_feedback, request)
        except (AvatarError, OSError) as error:
            raise request_error(error) from None

    def _record_feedback(self, request: Verdict) -> Receipt:
        """It follows its reply through the same spool, so that it cannot reach the store first."""
        request_id = keys.scrub(request.id)
        recent = ((each.record.id, each.recent(request_id)) for each in self._open)
        run_id, trajectory = next((pair for pair in recent if pair[1]), ("", None))
        if trajectory is None:
            if (found := trajectories.served(self.current.spool.store, request_id)) is None:
                raise RequestError(404, "not_found", "no reply has this id. Send a reply's `id`.")
            run_id, trajectory = found.run_id, found.trajectory
        with self._storing:
            owner = next((each for each in self._open if each.record.id == run_id), self.current)
            given = owner.scorer(request, trajectory, run_id)
            owner.spool.add(given)
        return Receipt(id=request_id, score=given.score)

    # Changing the actor

    def reload(self) -> RunRecord:
        """Loading the same files again does not use up the way back."""
        with self._changing:
            try:
                new = self._deploy()
            except (Exception, SystemExit) as error:  # noqa: BLE001 - a bundle holds any code
                cause = str(error) if isinstance(error, AvatarError) else described(error)
                raise self._refusal("reload_failed", f"the reload failed: {cause}") from None
            with self._storing:
                self._open = [*self._open, new]
            if self._previous and new.actor.source == self.current.actor.source:
                return self._switch(new, self._previous, self.current)
            return self._switch(new, self.current, self._previous)

    def roll_back(self) -> RunRecord:
        """It goes back once: asking twice does not bring the withdrawn actor back."""
        with self._changing:
            if self._previous is None:
                raise self._refusal("nothing_to_roll_back", "there is no actor to go back to")
            return self._switch(self._previous, None, self.current)

    def close(self) -> None:
        with self._storing:
            closing, self._open = self._open, []
            for deployment in closing:
                deployment.close()

    def _switch(
        self, current: Deployment, previous: Deployment | None, retired: Deployment | None
    ) -> RunRecord:
        with self._routing:
            self.current, self._previous = current, previous
        if retired:
            workers.started(lambda: self._retire(retired))
        record = current.record
        message = "Now serving policy %s of %s. Requests are stored as %s."
        log.warning(message, record.policy_id, record.parent, record.id)
        return record

    def _retire(self, deployment: Deployment) -> None:
        deployment.drain()
        while True:
            with self._storing:
                if deployment not in self._open:
                    return
                if not deployment.spool.waiting:
                    self._open = [each for each in self._open if each is not deployment]
                    return deployment.close()
            time.sleep(_POLL_SECONDS)

    def _refusal(self, code: str, problem: str) -> RequestError:
        policy = self.current.record.policy_id
        message = f"{keys.scrub(problem).rstrip('.')}. Still serving policy {policy}."
        log.warning("%s", message[0].upper() + message[1:])
        return RequestError(409, code, message)


@contextmanager
def _as_bad_request() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise RequestError(400, "invalid_request", str(error)) from None
