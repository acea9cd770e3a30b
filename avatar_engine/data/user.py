"""The user of a conversation: an environment's `reply`, a row's script, or a model with a brief."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from avatar_engine.core.errors import InputError
from avatar_engine.core.example import Example
from avatar_engine.core.messages import Message
from avatar_engine.data.rows import as_text, literal_list
from avatar_engine.models.chat import ContextError, RefusedError, Request
from avatar_engine.models.model import Model
from avatar_engine.models.prompts import render

if TYPE_CHECKING:
    from avatar_engine.data.environment import World

TURNS = "user_turns"
"""The column of what the user says after the query, turn by turn."""
BRIEF = "user_brief"
"""The column of what the user knows and wants, for a model to play them."""
NEEDS_MODEL = f"the column {BRIEF} is for a model that plays the user. Give one with --user-model."

_DONE = "[DONE]"


def script_of(example: Example) -> list[str]:
    """A cell holds a list, or text with a turn on each line or between bars."""
    turns = example.meta.get(TURNS)
    if not isinstance(turns, list | tuple):
        text = as_text(turns)
        turns = listed if (listed := literal_list(text)) is not None else re.split(r"[|\n]", text)
    return [text for turn in turns if (text := as_text(turn))]


def brief_of(example: Example) -> str:
    return as_text(example.meta.get(BRIEF))


def next_turn(
    example: Example,
    messages: Sequence[Message],
    world: "World | None",
    model: Model | None,
    max_turns: int,
) -> str | None:
    """What the user says after `messages`, which end with the agent's reply. None ends it.

    An environment that speaks is the only voice. Otherwise the script comes first, and is never
    cut short, and then the model. `max_turns` counts the user's turns after the query.
    """
    taken = _user_turns(messages) - max(1, _user_turns(example.messages))
    if world and world.speaks:
        return world.reply(messages[-1].text) if taken < max_turns else None
    if taken < len(script := script_of(example)):
        return script[taken]
    if not (brief := brief_of(example)) or taken >= max_turns:
        return None
    if model is None:
        raise InputError(NEEDS_MODEL)
    prompt = render(__file__, "user", brief=brief, heard=_heard(messages), done=_DONE)
    try:
        said = model(Request.of(prompt, sample=0)).text.strip()
    except ContextError as error:  # it is not the agent's failure, so it gets no score
        raise RefusedError(f"the user's model failed: {error}") from None
    return None if _DONE in said.upper() else said or None


def _user_turns(messages: Sequence[Message]) -> int:
    return sum(message.role == "user" and not message.results for message in messages)


def _heard(messages: Sequence[Message]) -> list[Message]:
    """A user sees neither the system prompt nor the tools at work."""
    return [
        message
        for message in messages
        if message.role in ("user", "assistant") and not (message.calls or message.results)
    ]
