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
from avatar_engine.core.trajectory import Step, Trajectory, transcript
from avatar_engine.data.message_forms import Message, is_blocks, with_reply
from avatar_engine.data.rows import NoColumnError, Records, as_text, column_key
from avatar_engine.data.table import stream_table
from avatar_engine.data.text_files import json_records
from avatar_engine.models import keys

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
    done: Trajectory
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
            system: list[Message] = (
                [{"role": "system", "content": row["system"]}] if row.get("system") else []
            )
            done, instructions = _trajectory(system + with_reply(listed, row.get("response")))
        except (AttributeError, KeyError, TypeError, ValueError, RecursionError) as error:
            cause = f"one has no {error}" if isinstance(error, KeyError) else error
            raise InputError(
                f"{where}: these messages cannot be read ({cause}). Each needs a role and "
                "content, and each tool call a name."
            ) from None
        task = _text(as_text(_first(row, _TASKS))) or digest([done.query])[:12]
        expected = _text(as_text(row.get("expected"))) or None
        score = _score(where, _first(row, _REWARDS), rewards)
        done = replace(done, score=score, feedback=_text(as_text(row.get("feedback"))) or None)
        yield Logged(Example(task, done.query, answer=expected), done, instructions)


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


def _trajectory(messages: Iterable[Mapping[str, Any]]) -> tuple[Trajectory, str]:
    """The first user message is the query. Later talk goes into the next step's thought."""
    query, answer, system, talk = None, "", list[str](), list[str]()
    steps: list[Step] = []
    unanswered: list[tuple[object, int]] = []
    for message in messages:
        role, said = message["role"], _text(message.get("content"))
        if role == "system":
            system.append(said)
        elif role == "user" and query is None:
            query = said
        elif role == "user":
            talk.append(f"User: {said}")
        elif role == "assistant":
            talk += filter(None, [_text(message.get("reasoning_content")), said])
            answer = said or answer
            for call in message.get("tool_calls", ()):
                unanswered.append((call.get("id"), len(steps)))
                steps.append(_step("\n".join(talk), call["function"]))
                talk = []
        elif role == "tool" and unanswered:
            own = [pair for pair in unanswered if pair[0] == message.get("tool_call_id")]
            unanswered.remove(pair := (own or unanswered)[0])
            step = steps[pair[1]]
            error = step.error or ("exception" if message["failed"] or failed(said) else None)
            steps[pair[1]] = replace(step, observation=said, error=error)
        else:
            raise ValueError("a result has no call" if role == "tool" else f"the role {role!r}")
    if query is None:
        raise ValueError("none is from the user")
    reply = "\n".join(talk)
    return Trajectory(query, (), answer, transcript(query, steps, reply), reply=reply), "\n\n".join(
        system
    )


def _step(thought: str, function: Mapping[str, Any]) -> Step:
    name, given = _text(function["name"]), function.get("arguments") or "{}"
    raw = _text(given) if isinstance(given, str) else _text(json.dumps(given, ensure_ascii=False))
    try:
        parsed = json.loads(raw, parse_constant=str)
        arguments = json.loads(_text(json.dumps(parsed, ensure_ascii=False, allow_nan=False)))
    except (ValueError, RecursionError):
        arguments = None
    if isinstance(arguments, dict):
        return Step(thought, name, arguments, "")
    return Step(thought, name, {}, "", error="malformed", raw=raw)


def _text(content: Any) -> str:
    if is_blocks(content):
        content = "\n".join(str(part.get("text") or f"[{part['type']}]") for part in content)
    if not isinstance(content, str | None):
        content = json.dumps(content, ensure_ascii=False)
    return keys.scrub(content or "")
