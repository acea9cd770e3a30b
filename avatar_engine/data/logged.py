"""What every reader of logs gives: a trajectory with its reward, or the reason for having none."""

import logging
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from avatar_engine.core.data import encodable
from avatar_engine.core.errors import InputError
from avatar_engine.core.example import Example
from avatar_engine.core.messages import Message, Text
from avatar_engine.core.trajectory import Trajectory
from avatar_engine.data.logged_messages import UNREADABLE, ToolSchema
from avatar_engine.data.logged_parts import Unknown, decoded, first

log = logging.getLogger(__name__)

RewardRange = tuple[float, float]
"""The worst and the best possible reward."""

_MOST_NAMED = 10
_VERDICTS = {
    **dict.fromkeys(("true", "yes", "pass", "passed", "success", "correct"), 1.0),
    **dict.fromkeys(("false", "no", "fail", "failed", "failure", "incorrect"), 0.0),
}
_USAGE = ("usage", "usage_metadata", "token_usage", "usageMetadata")
_READ = ("input_tokens", "prompt_tokens", "input", "promptTokens", "promptTokenCount")
_WRITTEN = ("output_tokens", "completion_tokens", "output", "completionTokens")


class Logged(NamedTuple):
    """A conversation's example has the id of its task, which several attempts can share.

    A trace's example has the trace's id, and its task as `group`. Its first `history` messages were
    there before it began. `tools` are those that the model was offered.
    """

    example: Example
    trajectory: Trajectory
    instructions: str = ""
    tools: Sequence[ToolSchema] = ()
    history: int = 0
    is_trace: bool = False

    @property
    def task(self) -> str:
        return self.example.group or self.example.id


class Tokens(NamedTuple):
    input: int = 0
    output: int = 0

    @classmethod
    def of(cls, given: Any) -> "Tokens":
        """From a usage object in any provider's form, or from a response that holds one."""
        if not isinstance(given := decoded(given), Mapping):
            return cls()
        if usage := first(given, *_USAGE):
            return cls.of(usage)
        written = first(given, *_WRITTEN, "candidatesTokenCount")
        return cls(count(first(given, *_READ)), count(written))


def count(value: Any) -> int:
    """A number of tokens, which may be written as text. Anything else is none."""
    return int(float(value)) if re.fullmatch(r"\d{1,9}(\.0*)?", str(value)) else 0


class ScaleError(InputError):
    """A reward is out of range. The other rows' rewards may be misread too, so nothing goes on."""


class BadRows:
    """The rows that are left out, each with its place and the reason."""

    def __init__(self) -> None:
        self.problems: list[str] = []

    @contextmanager
    def at(self, where: str) -> Iterator[None]:
        try:
            yield
        except ScaleError:
            raise
        except InputError as error:
            self.problems.append(f"{where}: {error}")
        except UNREADABLE as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            self.problems.append(f"{where}: this cannot be read ({cause}).")

    def report(self) -> None:
        for problem in self.problems[:_MOST_NAMED]:
            log.warning("Left out %s", encodable(problem))
        if len(self.problems) > _MOST_NAMED:
            log.warning("Left out %d more.", len(self.problems) - _MOST_NAMED)


def reward_of(where: str, reward: Any, rewards: RewardRange) -> float | None:
    """From 0 to 1. It is given as a number in the range, or as a verdict such as "pass"."""
    if reward is None:
        return None
    if (verdict := str(reward).strip().lower()) in _VERDICTS:
        return _VERDICTS[verdict]
    try:
        value = float(re.sub(r"^(-?\d+),(?!\d{3}$)|^(0),", r"\1\2.", verdict))  # a decimal comma
    except ValueError:
        raise InputError(f"the reward {str(reward)[:60]!r} is not a number.") from None
    low, high = rewards
    if math.isnan(value):
        return None
    if not low <= value <= high:
        raise ScaleError(
            f"{where}: the reward {value:g} is not from {low:g} to {high:g}. Give the worst and "
            "the best possible reward with --reward-range LOW HIGH."
        )
    return (value - low) / (high - low)


def words_of(message: Message) -> str:
    """Its text, without the blocks of unknown form."""
    return "\n\n".join(part.text for part in message.content if type(part) is Text)


def user_turns(messages: Sequence[Message]) -> list[str]:
    """What the user said. If that is only in unknown forms, they stand in."""
    asked = [message for message in messages if message.role == "user"]
    known = [m for m in asked if words_of(m) or not any(type(p) is Unknown for p in m.content)]
    return [*map(words_of, known)] or [message.text for message in asked]


def system_prompt(messages: Sequence[Message]) -> str:
    return "\n\n".join(message.text for message in messages if message.role == "system")


def trajectory_of(messages: Sequence[Message]) -> Trajectory:
    """Its query is the first user message, and its answer the assistant's last words."""
    if not (asked := user_turns(messages)):
        raise InputError("none of its messages is from the user. Each needs a role and content.")
    replies = [message for message in messages if message.role == "assistant"][::-1]
    answer = next(filter(None, [*map(words_of, replies), *(each.text for each in replies)]), "")
    reply = replies[0].text if replies and not replies[0].calls else ""
    return Trajectory(asked[0], answer=answer, messages=messages, reply=reply)
