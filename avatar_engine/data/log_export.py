"""Logs as rows for fine-tuning, in the chat form that OpenAI and TRL read."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from avatar_engine.core.errors import InputError
from avatar_engine.core.example import Example
from avatar_engine.core.messages import Message, ToolCall, ToolResult, call_id, to_openai
from avatar_engine.core.trajectory import exchanges, success_bar
from avatar_engine.data.held_out import touches_held_out
from avatar_engine.data.logged import Logged
from avatar_engine.data.logged_parts import Unknown

OPENAI, TRL = "openai", "trl"


@dataclass(frozen=True)
class FineTuningRows:
    """`left_out` counts the other trajectories, by the reason."""

    lines: Sequence[str]
    left_out: dict[str, int]

    def write(self, path: Path) -> None:
        """The file appears only once it is whole."""
        draft = path.with_name(f".{path.name}")
        try:
            draft.write_text("".join(f"{line}\n" for line in self.lines), encoding="utf-8")
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def fine_tuning_rows(
    logs: Sequence[Logged],
    only_successes: bool,
    form: str,
    train: Sequence[Example] = (),
    held_out: Sequence[Example] = (),
) -> FineTuningRows:
    """None of them has a query that is `held_out` of a task."""
    bar = success_bar(each.trajectory.score for each in logs)
    hidden = touches_held_out([(x.example, x.trajectory) for x in logs], train, held_out)
    lines, left_out = dict[str, None](), Counter[str]()
    for logged, is_hidden in zip(logs, hidden, strict=True):
        messages = _own_messages(logged)
        if only_successes and not logged.trajectory.succeeded(bar):
            left_out["had no reward" if logged.trajectory.score is None else "did not succeed"] += 1
        elif is_hidden:
            left_out["are held out by the task"] += 1
        elif flaw := _flaw(messages, logged.history):
            left_out[flaw] += 1
        elif (line := json.dumps(_row(logged, messages, form), ensure_ascii=False)) in lines:
            left_out["repeat another"] += 1
        else:
            lines[line] = None
    if not lines:
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in left_out.items())
        hint = " To export every trajectory, add --export-all." if only_successes else ""
        raise InputError(f"there is nothing to export: {reasons}.{hint}")
    return FineTuningRows([*lines], dict(left_out))


def _own_messages(logged: Logged) -> list[Message]:
    """Without other agents', and without whatever followed the last reply."""
    messages = [message for message in logged.trajectory.messages if message.agent is None]
    while messages and messages[-1].role != "assistant":
        messages.pop()
    return messages


def _flaw(messages: Sequence[Message], history: int) -> str | None:
    """Why a trainer would refuse them, or learn the wrong thing from them."""
    if len(messages) <= history or not (messages[-1].text or messages[-1].calls):
        return "have no reply"
    if any(type(part) is Unknown for message in messages for part in message.content):
        return "hold a block of an unknown form"
    for exchange in exchanges(messages):
        is_last = exchange.places[0][0] == len(messages) - 1
        if not (exchange.call and exchange.call.raw is None and (exchange.result or is_last)):
            return "have a call that is malformed or lacks its result"
    return None


def _row(logged: Logged, messages: Sequence[Message], form: str) -> dict[str, Any]:
    chat = to_openai(_with_call_ids(messages))
    if form == TRL:  # chat templates take arguments as an object, and OpenAI as text
        for call in (call for message in chat for call in message.get("tool_calls", ())):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    else:  # the reward says nothing of the replies that came before a trace
        history = chat[: len(to_openai(messages[: logged.history]))]
        for message in (message for message in history if message["role"] == "assistant"):
            message["weight"] = 0
    return {"messages": chat, **({"tools": logged.tools} if logged.tools else {})}


def _with_call_ids(messages: Sequence[Message]) -> list[Message]:
    """Logs may lack the ids, or repeat them."""
    contents = [list(message.content) for message in messages]
    for number, exchange in enumerate(exchanges(messages)):
        id = call_id(*divmod(number, 100))
        for message, place in exchange.places:
            if isinstance(part := contents[message][place], ToolCall):
                contents[message][place] = replace(part, id=id)
            elif isinstance(part, ToolResult):
                contents[message][place] = replace(part, call_id=id)
    return [Message(m.role, content) for m, content in zip(messages, contents, strict=True)]
