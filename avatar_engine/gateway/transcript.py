"""One transcript from all of an episode's calls, each of which repeats the history before it."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from pydantic import BaseModel

from avatar_engine.core.messages import Message, Part, Thinking, ToolResult, from_openai
from avatar_engine.data.logged_parts import failed
from avatar_engine.gateway.chat_api import Answered
from avatar_engine.models.chat import ChatMessage


class Transcript:
    """A system prompt is repeated wherever it changes, so each reply follows the one it read."""

    def __init__(self) -> None:
        self.messages: list[Message] = []
        self._kept = Counter[str]()
        self._system: list[ChatMessage] = []
        self._unanswered: list[str] = []

    def add(self, sent: Sequence[ChatMessage], answered: Answered) -> None:
        system = [message for message in sent if message["role"] == "system"]
        if system != self._system:
            self.messages += from_openai(system)
        self._system = system
        new = self._new([message for message in sent if message["role"] != "system"])
        self.messages += with_faults(self._as_results(new))

        reply, [message] = answered.reply, from_openai([answered.message])
        thinking = [Thinking(reply.reasoning)] if reply.reasoning else []
        self.messages.append(
            Message("assistant", [*thinking, *message.content], reply.usage.tokens)
        )
        self._kept[_key(answered.message)] += 1
        self._unanswered = list(answered.call_ids)

    def end_turn(self) -> None:
        """The agent has answered, perhaps by a call. What the user says next is no result of it."""
        self._unanswered = []

    def _new(self, sent: list[ChatMessage]) -> list[ChatMessage]:
        """A request with no history opens a conversation of its own, which is kept whole."""
        counts, new = Counter[str](), []
        for message in sent:
            counts[key := _key(message)] += 1
            if counts[key] > self._kept[key]:
                new.append(message)
        self._kept |= counts
        return new if any(message["role"] != "user" for message in sent) else sent

    def _as_results(self, new: list[ChatMessage]) -> list[ChatMessage]:
        """Some frameworks restate the calls as text, and give their results as the user's words."""
        restated = [message["role"] for message in new[-2:]] == ["assistant", "user"]
        if not (self._unanswered and restated) or any(m["role"] == "tool" for m in new):
            return new
        content = new[-1]["content"]
        return [{"role": "tool", "tool_call_id": id, "content": content} for id in self._unanswered]


def _key(message: ChatMessage) -> str:
    calls = [call["id"] for call in message.get("tool_calls", ())]
    identity = calls or message.get("tool_call_id") or message["content"]
    return json.dumps([message["role"], identity])


def with_faults(chat: Sequence[ChatMessage | Message | BaseModel]) -> list[Message]:
    """Frameworks give a tool's error to the model as a result like any other."""

    def marked(part: Part) -> Part:
        if isinstance(part, ToolResult) and not part.error and failed(part.text):
            return replace(part, error="exception")
        return part

    plain = [each.model_dump() if isinstance(each, BaseModel) else each for each in chat]
    return [replace(each, content=tuple(map(marked, each.content))) for each in from_openai(plain)]
