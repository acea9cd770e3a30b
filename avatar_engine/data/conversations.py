"""Another agent's conversations with their rewards, as trajectories."""

import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from avatar_engine.core.data import digest
from avatar_engine.core.errors import InputError
from avatar_engine.core.example import Example
from avatar_engine.core.messages import (
    Fault,
    Message,
    Part,
    Text,
    Thinking,
    ToolCall,
    ToolResult,
    parse_call,
)
from avatar_engine.core.trajectory import Trajectory
from avatar_engine.data.chats import is_blocks, with_reply
from avatar_engine.data.rows import NoColumnError, Records, as_text, column_key
from avatar_engine.data.table import stream_table
from avatar_engine.data.text_files import json_records
from avatar_engine.models import keys
from avatar_engine.models.chat import ChatMessage

_MESSAGES = ("messages", "traj", "trajectory", "conversation", "conversations")
_INNER = ("request", "metadata")
_REWARDS = ("reward", "score", "success", "correct")
_TASKS = ("task_id", "example_id", "query_id")
_FORM = 'Give each conversation as {"messages": [...], "reward": 1}.'
_VERDICTS = {
    **dict.fromkeys(("true", "yes", "pass", "passed", "success", "correct"), 1),
    **dict.fromkeys(("false", "no", "fail", "failed", "failure", "incorrect"), 0),
}
_FAILED = re.compile(r'\s*(error\b|\w+(error|exception):|traceback \(|\{\s*"error":\s*["{t])', re.I)


class Logged(NamedTuple):
    """The example's id names the task, which several runs can share."""

    example: Example
    trajectory: Trajectory
    instructions: str = ""


def failed(observation: str) -> bool:
    return bool(_FAILED.match(observation))


def read(path: Path, content: str, rewards: tuple[float, float]) -> Iterator[Logged]:
    return _logged(json_records(path, content, may_be_torn=True), rewards)


def read_rows(path: Path, rewards: tuple[float, float]) -> Iterator[Logged]:
    """From a table, where a cell has the messages as a list or as JSON."""
    rows = stream_table(path, {"messages": _MESSAGES}, ["messages"])
    try:
        yield from _logged(((row.where, {**row.extra, **row.values}) for row in rows), rewards)
    except NoColumnError:
        raise NoColumnError(f"{path}: there is no 'messages' column. {_FORM}") from None


def _logged(records: Records, rewards: tuple[float, float]) -> Iterator[Logged]:
    for where, given in records:
        parts = [*(given[name] for name in _INNER if isinstance(given.get(name), dict)), given]
        row = {column_key(name): value for part in parts for name, value in part.items()}
        if (messages := _first(row, _MESSAGES)) is None:
            found = ", ".join([key for key in given if given[key] not in (None, "")][:12])
            raise InputError(f"{where}: there is no 'messages' (found: {found or 'none'}). {_FORM}")
        try:
            listed = json.loads(messages) if isinstance(messages, str) else messages
            system: list[ChatMessage] = (
                [{"role": "system", "content": row["system"]}] if row.get("system") else []
            )
            trajectory, instructions = _trajectory(system + with_reply(listed, row.get("response")))
        except (AttributeError, KeyError, TypeError, ValueError, RecursionError) as error:
            cause = f"one has no {error}" if isinstance(error, KeyError) else error
            raise InputError(
                f"{where}: these messages cannot be read ({cause}). Each needs a role and "
                "content, and each tool call a name."
            ) from None
        task = _text(as_text(_first(row, _TASKS))) or digest([trajectory.query])[:12]
        expected = _text(as_text(row.get("expected"))) or None
        score = _score(where, _first(row, _REWARDS), rewards)
        trajectory = replace(
            trajectory, score=score, feedback=_text(as_text(row.get("feedback"))) or None
        )
        yield Logged(Example(task, trajectory.query, answer=expected), trajectory, instructions)


def _first(row: Mapping[str, Any], names: Sequence[str]) -> Any:
    return next((row[name] for name in names if row.get(name) not in (None, "")), None)


def _score(where: str, reward: Any, rewards: tuple[float, float]) -> float | None:
    if reward is None:
        return None
    if (verdict := str(reward).strip().lower()) in _VERDICTS:
        return float(_VERDICTS[verdict])
    try:
        value = float(re.sub(r"^(-?\d+),(?!\d{3}$)|^(0),", r"\1\2.", verdict))  # a decimal comma
    except (TypeError, ValueError, OverflowError):
        raise InputError(f"{where}: the reward {str(reward)[:60]!r} is not a number.") from None
    low, high = rewards
    if math.isnan(value):
        return None
    if not low <= value <= high:
        raise InputError(
            f"{where}: the reward {value:g} is not from {low:g} to {high:g}. Give the worst and "
            "the best possible reward with --reward-range LOW HIGH."
        )
    return (value - low) / (high - low)


def _trajectory(chat: Iterable[ChatMessage]) -> tuple[Trajectory, str]:
    """The trajectory, whose query is the first user message, and its system prompts."""
    messages: list[Message] = []
    unanswered = 0
    for message in map(_message, chat):
        unanswered += len(message.calls) - len(message.results)
        if unanswered < 0:
            raise ValueError("a result has no call")
        if messages and _continues(messages[-1], message):
            message = Message("assistant", [*messages.pop().content, *message.content])
        messages.append(message)
    system, asked, answered = (
        [message.text for message in messages if message.role == role]
        for role in ("system", "user", "assistant")
    )
    if not asked:
        raise ValueError("none is from the user")
    answer = next(filter(None, reversed(answered)), "")
    last = next((message for message in reversed(messages) if message.role == "assistant"), None)
    reply = last.text if last and not last.calls else ""
    return Trajectory(asked[0], answer=answer, messages=messages, reply=reply), "\n\n".join(system)


def _continues(earlier: Message, message: Message) -> bool:
    """The Responses API logs a turn's reasoning, its text and each of its calls apart."""
    if (earlier.role, message.role) != ("assistant", "assistant"):
        return False
    return not (earlier.text or earlier.calls) or not (message.text or message.thinking)


def _message(given: ChatMessage) -> Message:
    role, text = given["role"], _text(given.get("content"))
    if role in ("system", "user"):
        return Message(role, text)
    if role == "tool":
        error: Fault | None = "exception" if given["failed"] or failed(text) else None
        return Message(role, ToolResult(text, _text(given.get("tool_call_id")), error))
    if role != "assistant":
        raise ValueError(f"the role {role!r}")
    parts: list[Part] = []
    if thinking := _text(given.get("reasoning_content")):
        parts.append(Thinking(thinking))
    if text:
        parts.append(Text(text))
    return Message(role, [*parts, *map(_call, given.get("tool_calls", ()))])


def _call(given: ChatMessage) -> ToolCall:
    name, arguments = given["function"]["name"], given["function"].get("arguments") or "{}"
    written = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    call = parse_call(_text(name), _text(written), _text(given.get("id")))
    if call.raw is not None:
        return call
    unescaped = _text(
        json.dumps(call.arguments, ensure_ascii=False)
    )  # JSON's escapes can hide a key
    return parse_call(call.name, unescaped, call.id)


def _text(content: Any) -> str:
    if is_blocks(content):
        content = "\n".join(str(part.get("text") or f"[{part['type']}]") for part in content)
    if not isinstance(content, str | None):
        content = json.dumps(content, ensure_ascii=False)
    return keys.scrub(content or "")
