"""Logs in which a row is a whole conversation, or a request with its response."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from avatar_engine.core.data import digest
from avatar_engine.core.errors import InputError
from avatar_engine.core.example import Example
from avatar_engine.core.messages import Message
from avatar_engine.core.usage import Usage
from avatar_engine.data.logged import (
    BadRows,
    Logged,
    RewardRange,
    Tokens,
    reward_of,
    system_prompt,
    trajectory_of,
)
from avatar_engine.data.logged_messages import (
    joined,
    read_messages,
    read_reply,
    read_request,
    read_system,
    read_tools,
)
from avatar_engine.data.logged_parts import as_written, decoded, first
from avatar_engine.data.rows import as_text, column_key
from avatar_engine.data.text_files import json_records

MESSAGES = ("messages", "traj", "trajectory", "conversation", "conversations")
REQUESTS = ("input", "inputs", "contents")
REWARDS = ("reward", "score", "success", "correct")
FORM = 'Give each conversation as {"messages": [...], "reward": 1}.'
_RESPONSES = ("response", "output", "outputs")
_INNER = ("body", "request", "metadata")
_TASKS = ("task_id", "example_id", "query_id")


def read(path: Path, content: str, rewards: RewardRange) -> Iterator[Logged]:
    """The conversations in JSON text. Bad rows are named and left out."""
    bad = BadRows()
    for where, row in json_records(path, content, may_be_torn=True):
        with bad.at(where):
            yield read_row(where, row, rewards)
    bad.report()


def is_conversation(given: Mapping[str, Any]) -> bool:
    return first(_flat(given), *MESSAGES, *REQUESTS) is not None


def read_row(where: str, given: Mapping[str, Any], rewards: RewardRange) -> Logged:
    if not is_conversation(given):
        found = ", ".join([key for key in given if given[key] not in (None, "")][:12])
        raise InputError(f"there is no 'messages' (found: {found or 'none'}). {FORM}")
    row = _flat(given)
    messages = _messages(row)
    tokens = Tokens.of({"usage": row["usage"]} if row.get("usage") else first(row, *_RESPONSES))
    calls = sum(message.role == "assistant" for message in messages)
    trajectory = replace(
        trajectory_of(messages),
        score=reward_of(where, first(row, *REWARDS), rewards),
        feedback=_cell(row, "feedback") or None,
        usage=Usage(calls if row.get("usage") else 1, sum(tokens)) if any(tokens) else Usage(),
        output_tokens=tokens.output,
    )
    task = _cell(row, *_TASKS) or digest([trajectory.query])[:12]
    example = Example(task, trajectory.query, answer=_cell(row, "expected") or None)
    return Logged(example, trajectory, system_prompt(messages), read_tools(row))


def _flat(given: Mapping[str, Any]) -> dict[str, Any]:
    parts = [*(given[name] for name in _INNER if isinstance(given.get(name), dict)), given]
    return {column_key(name): value for part in parts for name, value in part.items()}


def _cell(row: Mapping[str, Any], *names: str) -> str:
    return as_written(as_text(first(row, *names)))


def _messages(row: Mapping[str, Any]) -> list[Message]:
    """A log of requests keeps the last reply apart: as text, or as the API returned it."""
    if (listed := first(row, *MESSAGES)) is None:
        system = read_system(first(row, "system", "instructions", "system_instruction"))
        messages = read_request(first(row, *REQUESTS))
    else:
        system = read_system(row.get("system"))
        listed = json.loads(listed) if isinstance(listed, str) else listed
        messages = read_messages(listed, "assistant")  # so that one with no role is no query
    if not messages or messages[-1].role != "assistant":
        response = decoded(row.get("response"))
        is_wrapped = isinstance(response, dict) and "body" in response  # as the Batch API does
        reply = read_reply(response["body"] if is_wrapped else first(row, *_RESPONSES))
        repeats_request = reply[:1] == messages[:1]  # as the state of a graph does
        messages = reply if repeats_request else messages + reply
    return joined(system + messages)
