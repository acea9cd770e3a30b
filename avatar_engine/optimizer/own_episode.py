"""One call of an actor's own `run`, made into a whole trajectory."""

import threading
import time
import zlib
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import replace
from itertools import count

from pydantic import TypeAdapter

from avatar_engine.core.errors import AvatarError, InputError, described
from avatar_engine.core.example import UNRANKED, Example
from avatar_engine.core.failures import is_outage
from avatar_engine.core.messages import Message, Part, Thinking, to_openai
from avatar_engine.core.trajectory import Status, Trajectory
from avatar_engine.core.usage import Usage
from avatar_engine.models import keys
from avatar_engine.models.chat import (
    ContextError,
    OutageError,
    RefusedError,
    Reply,
    Request,
    TruncatedError,
)
from avatar_engine.models.model import Model, metered
from avatar_engine.retrieval.knowledge.nodes import Nodes
from avatar_engine.tools.tool import resolve_async

_TRAJECTORY = TypeAdapter(Trajectory)


class Conversation:
    """What `chat` has sent and received for one example, on any thread.

    `unmetered` counts the calls made on the user's own threads, which the episode's meter misses.
    """

    def __init__(self, seed: str | None) -> None:
        self.messages: list[Message] = []
        self.output_tokens, self.unmetered = 0, Usage()
        self._seed, self._calls, self._lock = seed, count(1), threading.Lock()

    def chat(self, model: Model, sent: Sequence[Message]) -> Reply:
        """Each call is a sample of its own, and the same one when the run is resumed."""
        seed = zlib.crc32(f"{self._seed} {next(self._calls)}".encode()) if self._seed else None
        reply = model(Request(to_openai(sent), sample=seed))
        parts: list[str | Part] = [Thinking(reply.reasoning)] if reply.reasoning else []
        with self._lock:
            # A conversation that goes on repeats its history, which is kept once.
            goes_on = to_openai(sent[: len(self.messages)]) == to_openai(self.messages)
            self.messages += sent[len(self.messages) :] if goes_on else sent
            self.messages.append(Message("assistant", [*parts, reply.text], reply.usage.tokens))
            self.output_tokens += reply.output_tokens or 0
            if current_conversation.get(None) is not self:
                self.unmetered = self.unmetered.plus(reply.usage)
        return reply


current_conversation = ContextVar[Conversation]("conversation")


def play(
    run: Callable[[Conversation, Example], object],
    seed: int,
    nodes: Nodes | None,
    k: int,
    example: Example,
) -> Trajectory:
    """Whatever `run` raises costs this one episode, unless the whole job must stop.

    It is to rank the `nodes`, if there are any, and otherwise to answer in words.
    """
    started, conversation = (
        time.perf_counter(),
        Conversation(f"{seed} {example.id}" if example.id else None),
    )
    token = current_conversation.set(conversation)
    asked = example.without_gold()
    with metered() as meter:
        try:
            result = resolve_async(run(conversation, asked))
        except Exception as error:  # noqa: BLE001 - it is the user's code
            result = ended_by(error, Trajectory())
        finally:
            current_conversation.reset(token)
    trajectory, usage = (
        _as_trajectory(result, nodes is not None),
        meter.usage.plus(conversation.unmetered),
    )
    trajectory = replace(
        trajectory,
        query=example.prompt,
        messages=trajectory.messages or conversation.messages,
        output_tokens=trajectory.output_tokens or conversation.output_tokens,
        seconds=time.perf_counter() - started,
        usage=usage if usage.calls else trajectory.usage,
    )
    if nodes is not None:
        trajectory = _ranked(nodes, trajectory, example, k)
    return _scrubbed(trajectory)


def ended_by(error: Exception, trajectory: Trajectory) -> Trajectory:
    """The trajectory with this error as its outcome. One that ends the whole job is raised."""
    if (status := _status(error)) is None:
        raise error
    return replace(trajectory, status=status, error=keys.scrub(described(error))[:500])


def _as_trajectory(result: object, ranks: bool) -> Trajectory:
    if isinstance(result, Trajectory):
        return result
    if ranks and isinstance(result, list | tuple):
        return Trajectory(ids=tuple(result))
    if not ranks and isinstance(result, str | int | float):
        return Trajectory(answer=str(result), reply=str(result))
    if result is None:
        return Trajectory(status="exception", error="run returned None")
    wanted = "a list of node ids" if ranks else "the answer as a string"
    raise InputError(
        f"the actor's run returned a {type(result).__name__}. For this task, return {wanted} "
        "or a Trajectory."
    )


def _ranked(nodes: Nodes, trajectory: Trajectory, example: Example, k: int) -> Trajectory:
    """With the ranks of the right nodes among those that the actor gave."""
    ids = list(dict.fromkeys(map(str, trajectory.ids)))
    if unknown := [node for node in ids if node not in nodes]:
        error = f"it ranked {unknown[0][:100]!r}, which is no node's id"
        trajectory, ids = replace(trajectory, status="format_error", error=error), []
    ids = [node for node in ids if nodes.is_candidate(nodes.position(node))]
    ids = [node for node in ids if node not in example.excluded_ids]
    places = {node: rank for rank, node in enumerate(ids, 1)}
    ranks, grades = example.graded(
        [places.get(node, UNRANKED + n) for n, node in enumerate(example.answer_ids)]
    )
    answer = trajectory.answer or (nodes.label(nodes.position(ids[0])) if ids else "")
    return replace(trajectory, ids=tuple(ids[:k]), answer=answer, ranks=ranks, grades=grades)


def _scrubbed(trajectory: Trajectory) -> Trajectory:
    """The user's code may have put a key anywhere in it."""
    written = _TRAJECTORY.dump_python(trajectory, mode="json", fallback=str, warnings=False)
    clean = keys.scrub_data(written)
    if clean == written and not trajectory.steps:  # a call's arguments may not have been JSON
        return trajectory
    return _TRAJECTORY.validate_python(clean)


def _status(error: Exception) -> Status | None:
    """None for what ends the whole job, such as a spent budget or a wrong key."""
    if isinstance(error, ContextError):
        return "truncated" if isinstance(error, TruncatedError) else "context_error"
    if isinstance(error, OutageError):
        return "refused" if isinstance(error, RefusedError) else "outage"
    if isinstance(error, AvatarError):
        return None
    return "outage" if is_outage(error) else "exception"
