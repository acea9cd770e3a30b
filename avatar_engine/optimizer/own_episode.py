"""One call of an actor's own `run`, made into a whole trajectory."""

import time
import zlib
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from pydantic import TypeAdapter

from avatar_engine.core.errors import AvatarError, InputError
from avatar_engine.core.example import UNRANKED, Example
from avatar_engine.core.failures import is_outage
from avatar_engine.core.messages import Message, Part, Thinking, from_openai, to_openai
from avatar_engine.core.policy import Policy
from avatar_engine.core.trajectory import Status, Trajectory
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

if TYPE_CHECKING:
    from avatar_engine.optimizer.actor import Actor

_TRAJECTORY = TypeAdapter(Trajectory)


class _Conversation:
    """What `chat` has sent and received for one example."""

    def __init__(self, seed: str | None) -> None:
        self.messages: list[Message] = []
        self.output_tokens, self._seed, self._calls = 0, seed, 0

    def next_seed(self) -> int | None:
        """Each call is a sample of its own, and the same one when the run is resumed."""
        self._calls += 1
        return zlib.crc32(f"{self._seed} {self._calls}".encode()) if self._seed else None

    def add(self, sent: Sequence[Message], reply: Reply) -> None:
        """A conversation that goes on repeats its history, which is kept once."""
        goes_on = to_openai(sent[: len(self.messages)]) == to_openai(self.messages)
        self.messages += sent[len(self.messages) :] if goes_on else sent
        parts: list[str | Part] = [Thinking(reply.reasoning)] if reply.reasoning else []
        self.messages.append(Message("assistant", [*parts, reply.text], reply.usage.tokens))
        self.output_tokens += reply.output_tokens or 0


_current = ContextVar[_Conversation]("conversation")


def chat(model: Model, messages: str | Sequence[Message | Mapping[str, Any]]) -> str:
    sent = from_openai([Message("user", messages)] if isinstance(messages, str) else messages)
    conversation = _current.get(None) or _Conversation(None)
    reply = model(Request(to_openai(sent), sample=conversation.next_seed()))
    conversation.add(sent, reply)
    return reply.text


def play(actor: "Actor", policy: Policy, k: int, example: Example) -> Trajectory:
    """Whatever `run` raises costs this one episode, unless the whole job must stop."""
    started, seed = time.perf_counter(), f"{actor.context.settings.seed} {example.id}"
    token = _current.set(conversation := _Conversation(seed if example.id else None))
    with metered() as meter:
        try:
            result = actor.run(policy, Example(example.id, example.query, inputs=example.inputs))
        except Exception as error:
            if (status := _status(error)) is None:
                raise
            cause = keys.scrub(f"{type(error).__name__}: {error}")[:500]
            result = Trajectory("", status=status, error=cause)
        finally:
            _current.reset(token)
    trajectory = _as_trajectory(actor, result)
    trajectory = replace(
        trajectory,
        query=example.prompt,
        messages=trajectory.messages or conversation.messages,
        output_tokens=trajectory.output_tokens or conversation.output_tokens,
        seconds=time.perf_counter() - started,
        usage=meter.usage if meter.usage.calls else trajectory.usage,
    )
    if actor.ranks and (encoders := actor.context.encoders):
        trajectory = _ranked(encoders.nodes, trajectory, example, k)
    return _scrubbed(trajectory)


def _as_trajectory(actor: "Actor", result: object) -> Trajectory:
    if isinstance(result, Trajectory):
        return result
    if actor.ranks and isinstance(result, list | tuple):
        return Trajectory("", ids=tuple(result))
    if not actor.ranks and isinstance(result, str | int | float):
        return Trajectory("", answer=str(result), reply=str(result))
    if result is None:
        return Trajectory("", status="format_error", error="run returned None")
    wanted = "a list of node ids" if actor.ranks else "the answer as a string"
    raise InputError(
        f"{actor.name}.run returned a {type(result).__name__}. For this task, return {wanted} "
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
