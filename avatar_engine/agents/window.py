"""Fitting a conversation into the model's context window."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from avatar_engine.core.messages import Message, Text, ToolResult
from avatar_engine.core.patterns import unlabelled
from avatar_engine.core.tokens import shorten
from avatar_engine.models.chat import ContextError, Reply, Request
from avatar_engine.models.model import Model

NO_REPLY = "(no reply)"
"""It stands for an empty reply, which servers refuse in a history."""

_SHORTEST = 100
_LABEL_CHARS = 10


@dataclass
class Window:
    """What a model is shown of an episode's messages.

    `max_chars` is the most of one tool result, or of one passage: a part of the user's message
    before the question. `short_system` is a system prompt without the demos, to fall back on.
    `demo_turns` follow the system prompt in each request, and are no part of the transcript.
    """

    max_chars: int
    short_system: str | None = None
    demo_turns: Sequence[Message] = ()
    dropped_demos: bool = False

    @property
    def shows_demos(self) -> bool:
        """In the system prompt."""
        return self.short_system is not None and not self.dropped_demos

    def ask(
        self, model: Model, new_request: Callable[[], Request], messages: Sequence[Message]
    ) -> Reply:
        """The reply, once the prompt has shrunk enough. How far it had to is cached too."""
        request = new_request()
        key = f"cuts {model.key(request)}"
        known, cuts = model.reply_cache.get(key) or 0, 0
        while True:
            try:
                if cuts >= known:
                    reply = model(request)
                    break
                self._shrink(messages)
            except ContextError:
                if not self._shrink(messages):
                    raise
            cuts, request = cuts + 1, new_request()
        if cuts > known:
            model.reply_cache.put(key, cuts)
        return reply

    def cut(self, result: ToolResult, has_label: bool) -> ToolResult:
        """A new result within the limit. Its label, such as #1, does not count."""
        if len(result.text) <= self.max_chars:
            return result
        text = unlabelled(result.text) if has_label else result.text
        label = result.text.removesuffix(text)
        return replace(result, text=label + shorten(text, self.max_chars))

    def recorded(self, messages: Sequence[Message]) -> list[Message]:
        """The messages with the system prompt and the passages that the model is shown."""
        recorded = []
        for message in messages:
            if message.role == "system" and self.dropped_demos:
                recorded += [Message("system", self.short_system)] if self.short_system else []
            elif passages := _passages(message):
                shortened = (shorten(passage, self.max_chars) for passage in passages)
                recorded.append(Message("user", [*message.images, *shortened, message.content[-1]]))
            else:
                recorded.append(message)
        return recorded

    def shown(self, messages: Sequence[Message], has_tools: bool) -> list[Message]:
        """The messages to send. Earlier results are cut again if the limit has fallen since."""
        recorded = self.recorded(messages)
        start = int(recorded[0].role == "system")
        recorded[start:start] = self.demo_turns
        return [*map(self._cut_again, recorded)] if has_tools else _without_calls(recorded)

    def _cut_again(self, message: Message) -> Message:
        result, most = next(iter(message.content), None), self.max_chars + _LABEL_CHARS
        if message.role == "tool" and isinstance(result, ToolResult) and len(result.text) > most:
            shorter = replace(result, text=shorten(result.text, most))
            return Message("tool", [shorter, *message.content[1:]])
        return message

    def _shrink(self, messages: Sequence[Message]) -> bool:
        """Halve the results and passages, or else drop the demos. False if nothing is left."""
        texts = [result.text for message in messages for result in message.results]
        texts += [passage for message in messages for passage in _passages(message)]
        if (longest := min(self.max_chars, max(map(len, texts), default=0))) >= 2 * _SHORTEST:
            self.max_chars = longest // 2
        elif self.shows_demos:
            self.dropped_demos = True
        elif self.demo_turns:
            self.demo_turns = ()
        else:
            return False
        return True


def _passages(message: Message) -> list[str]:
    if message.role != "user":
        return []
    return [part.text for part in message.content[:-1] if isinstance(part, Text)]


def _without_calls(messages: Sequence[Message]) -> list[Message]:
    """A request with no tools can hold no calls. A turn's first error comes as the user's words."""
    plain: list[Message] = []
    for message in messages:
        if message.calls:
            plain.append(Message("assistant", message.text or NO_REPLY))
        elif message.role != "tool":
            plain.append(message)
        elif plain[-1].role == "assistant":
            plain.append(Message("user", message.content))
        else:
            plain[-1] = Message("user", [*plain[-1].content, *message.content[1:]])
    return plain
