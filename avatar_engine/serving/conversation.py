"""A caller's conversation as an example for the actor, and its trajectory as the next message."""

import re
import secrets
import string
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any

from pydantic_core import PydanticSerializationError, to_json

from avatar_engine.core import images
from avatar_engine.core.data import digest
from avatar_engine.core.errors import InputError
from avatar_engine.core.example import Example
from avatar_engine.core.memo import MB, ByteCache
from avatar_engine.core.messages import Message, ToolCall, from_openai, to_openai
from avatar_engine.core.trajectory import NO_MATCH, Trajectory
from avatar_engine.models import keys
from avatar_engine.retrieval.knowledge.base import KnowledgeBase

_MOST_TOOLS = 128  # as at OpenAI
_MOST_IMAGES = 20
_ID_LENGTH = 9  # Mistral's template wants nine letters or digits

Messages = Sequence[Mapping[str, Any] | Message]


@dataclass(frozen=True)
class ChatReply:
    """An actor's turn: what it says, and the `tool_calls` that are for its caller to run."""

    text: str
    tool_calls: tuple[ToolCall, ...]
    trajectory: Trajectory = field(repr=False)

    @property
    def message(self) -> dict[str, Any]:
        """The turn in OpenAI's form, to add to the conversation."""
        [message] = to_openai([Message("assistant", [self.text, *self.tool_calls])])
        return message | {"content": None} if self.tool_calls and not self.text else message


class Conversations:
    """Callers send the whole conversation each time, but never see the actor's own tool calls.

    Those that led up to a call for the caller are kept here, under that call's random id, so that
    the actor does not make them again when the result comes back.
    """

    def __init__(self) -> None:
        self._steps = ByteCache[str, list[Message]](64 * MB, lambda steps: 2 * len(repr(steps)))

    def example(
        self, messages: Messages, tools: Sequence[Mapping[str, Any]], inputs: Mapping[str, str]
    ) -> Example:
        """Without secrets. A lone user message is a plain query."""
        try:
            turns, schemas = _turns(messages), keys.scrub_data(list(tools))
            to_json([turns, schemas])
        except (RecursionError, PydanticSerializationError):
            problem = "the messages or tools are nested too deeply, or are not JSON in Unicode."
            raise InputError(problem) from None
        asked = next(turn for turn in reversed(turns) if turn.role == "user")
        image = asked.images[-1].url if asked.images else None
        whole = [each for turn in turns for each in (*self._steps_before(turn), turn)]
        history = tuple(whole) if len(whole) > 1 or len(asked.images) > 1 else ()
        example = Example(
            "", asked.text, inputs=inputs, messages=history, caller_tools=schemas, image=image
        )
        _check_names(example.caller_tool_names)
        return example

    def reply(
        self, example: Example, trajectory: Trajectory, ranked: KnowledgeBase | None, k: int
    ) -> ChatReply:
        """An actor that ranks the nodes of a knowledge base names the best `k`, a line each."""
        if trajectory.status != "ok":
            return ChatReply(f"No answer: {trajectory.error}.", (), trajectory)
        theirs = _calls_for_caller(example, trajectory)
        if calls := tuple(replace(call, id=_new_id()) for call in theirs):
            self._steps.put(calls[0].id, _own_steps(example, trajectory))
            said = trajectory.messages[-1].text if ranked else trajectory.answer
            return ChatReply(said, calls, trajectory)
        if ranked and trajectory.ids:
            return ChatReply(_ranking(ranked, trajectory.ids[:k]), (), trajectory)
        return ChatReply(trajectory.answer or (NO_MATCH if ranked else ""), (), trajectory)

    def _steps_before(self, turn: Message) -> list[Message]:
        return [step for call in turn.calls for step in self._steps.get(call.id) or ()]


def group_of(example: Example, trajectory: Trajectory) -> str | None:
    """The same for each turn of a conversation. None for a query that stands by itself."""
    turns = [turn for turn in example.messages if turn.role != "system"]
    if len(turns) <= 1 and not _calls_for_caller(example, trajectory):
        return None
    return digest([turns[0].text if turns else example.query])


def _calls_for_caller(example: Example, trajectory: Trajectory) -> list[ToolCall]:
    last = trajectory.messages[-1].calls if trajectory.messages else []
    return [call for call in last if call.name in example.caller_tool_names]


def received_image(url: str) -> str:
    """A caller's image, checked. A path would let them read this machine's files."""
    if not (isinstance(url, str) and images.is_inline(url)):
        raise InputError("send an image as a data: URL, such as data:image/png;base64,...")
    return images.for_model(url)


def _turns(given: Messages) -> list[Message]:
    """Up to the last that awaits a reply."""
    if isinstance(given, str | Mapping | Message):
        raise InputError('messages must be a list, such as [{"role": "user", "content": "Hi"}].')
    chat = [each for m in given for each in (to_openai([m]) if isinstance(m, Message) else [m])]
    turns = list(from_openai(keys.scrub_data(chat)))
    parts = (part for m in chat if isinstance(m.get("content"), list) for part in m["content"])
    if any(part["type"] not in ("text", "image_url") for part in parts):
        raise InputError("this actor reads only text and images.")
    if sum(len(turn.images) for turn in turns) > _MOST_IMAGES:
        raise InputError(f"a conversation can have up to {_MOST_IMAGES} images.")
    if any(turn.images for turn in turns if turn.role not in ("user", "tool")):
        raise InputError("only a user's or a tool's message can have an image.")
    turns = [turn.with_image_urls(received_image) for turn in turns]
    if all(turn.role != "user" for turn in turns):
        raise InputError("no message is from the user.")
    _check_results(turns)
    last = max(place for place, turn in enumerate(turns) if turn.role in ("user", "tool"))
    return [turn for place, turn in enumerate(turns) if place <= last or turn.role == "system"]


def _check_results(turns: Iterable[Message]) -> None:
    """Each call is followed by its result. Models' servers refuse any other conversation."""
    waiting: set[str] = set()
    for turn in turns:
        if turn.role == "tool":
            if (answered := turn.results[0].call_id) not in waiting:
                raise InputError(f"no tool call before it has the tool_call_id {answered[:64]!r}.")
            waiting.remove(answered)
        elif waiting:
            break
        elif turn.calls:
            waiting = {call.id for call in turn.calls}
            if turn.role != "assistant" or len(waiting) < len(turn.calls):
                raise InputError("tool calls are the assistant's, and each needs its own id.")
    if waiting:
        raise InputError(f"the tool call {min(waiting)[:64]!r} needs a tool message as its result.")


def _check_names(names: Sequence[str]) -> None:
    if len(names) > _MOST_TOOLS:
        raise InputError(f"a request can have up to {_MOST_TOOLS} tools.")
    for name in names:
        if names.count(name) > 1 or not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name):
            raise InputError(
                f"the tool {name[:64]!r} needs a name of its own, of up to 64 letters, digits, "
                "underscores and hyphens."
            )


def _own_steps(example: Example, trajectory: Trajectory) -> list[Message]:
    """The calls and results between the caller's last message and the actor's last."""
    given = {call.id for turn in example.messages for call in turn.calls}

    def is_new(message: Message) -> bool:
        if message.role == "user":
            return bool(message.results)
        return all(result.call_id not in given for result in message.results)

    new = reversed([*takewhile(is_new, reversed(trajectory.messages[:-1]))])
    steps = (message for message in new if message.calls or message.role == "tool")
    return [
        Message("tool", [*step.results, *step.images]) if step.results else step for step in steps
    ]


def _ranking(kb: KnowledgeBase, ids: Sequence[str]) -> str:
    names = (" ".join(kb.nodes.label(kb.nodes.position(node)).split()) for node in ids)
    lines = (f"{name} [{node}]" for name, node in zip(names, ids, strict=True))
    return "\n".join(f"{rank}. {line}" for rank, line in enumerate(lines, 1))


def _new_id() -> str:
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(_ID_LENGTH))
