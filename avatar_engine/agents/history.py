"""The messages that an episode starts from: one query, or a caller's conversation so far."""

from collections.abc import Sequence

from avatar_engine.core.example import Example
from avatar_engine.core.messages import Message


def system_prompt(own: str, example: Example) -> str:
    """The policy's prompt, then the caller's. Many models take only one system message."""
    given = (message.text for message in example.messages if message.role == "system")
    return "\n\n".join(filter(None, [own, *given]))


def turns(example: Example) -> list[Message]:
    """All but the system messages. The example's inputs join the last user turn."""
    messages = [
        _with_text(message, message.text) if is_user_turn(message) else message
        for message in example.messages
        if message.role != "system"
    ]
    if not any(map(is_user_turn, messages)):
        return [example.asked, *messages]
    if example.inputs:
        last = last_user_turn(messages)
        messages[last] = _with_text(messages[last], example.prompt)
    return messages


def is_user_turn(message: Message) -> bool:
    """The loop's own error notes are sent in the user's role too."""
    return message.role == "user" and not message.results


def last_user_turn(messages: Sequence[Message]) -> int:
    return max(n for n, message in enumerate(messages) if is_user_turn(message))


def _with_text(message: Message, text: str) -> Message:
    """One text, at the end: the window takes any before it for passages, which it may shorten."""
    return Message("user", [*message.images, text])
