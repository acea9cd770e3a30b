"""A task's rows that are chat messages, as OpenAI, Anthropic and ShareGPT write them."""

from collections.abc import Iterator, Sequence
from typing import Any

from avatar_engine.data.logged_messages import ROLES
from avatar_engine.data.rows import Row, as_text, nested

Turn = tuple[str, str]
"""A role, and what was said."""

SYSTEM = "system"
_REPLIES = ("ideal", "completion")
_UNSPOKEN = ("function_call", "reasoning", "redacted_thinking", "thinking", "tool_use")
"""Roles and blocks that are no part of a query."""


def is_chat(cell: Any) -> bool:
    return (
        isinstance(messages := nested(cell), list)
        and bool(messages)
        and all(
            isinstance(message, dict)
            and (message.keys() >= {"role", "content"} or message.keys() >= {"from", "value"})
            for message in messages
        )
    )


def read_chat(row: Row) -> Row:
    """The assistant's last word is never part of the query. With no other answer, it is that."""
    if not is_chat(row.values.get("query")):
        return row
    turns = _turns(row, row.values["query"])
    system = "\n\n".join(said for role, said in turns if role == SYSTEM)
    turns = [turn for turn in turns if turn[0] != SYSTEM]
    if not (asked := [n for n, (role, _) in enumerate(turns) if role == "user"]):
        raise row.error("none of these messages is from the user.")
    turns, replies = turns[: asked[-1] + 1], turns[asked[-1] + 1 :]
    values: dict[str, Any] = {SYSTEM: system, "query": turns[0][1]}
    if len(turns) > 1:
        values["query"] = "\n\n".join(f"{role.capitalize()}: {said}" for role, said in turns)
    column = next((name for name in _REPLIES if name in row.extra), "")
    answer = row.values.get("answer", row.extra.get(column))
    if is_chat(answer):
        answer, replies = None, _turns(row, answer)
    if answer is None and replies and replies[-1][0] == "assistant":
        answer = replies[-1][1]
    if answer is not None:
        values["answer"] = answer
    return row.updated(values, without=[column])


def shared_system_prompt(rows: Sequence[Row]) -> str:
    """One that every row has is the task's instructions. Otherwise each query keeps its own."""
    prompts = {row.text(SYSTEM) for row in rows}
    return prompts.pop() if len(prompts) == 1 else ""


def _turns(row: Row, cell: Any) -> list[Turn]:
    try:
        contents = [each for message in nested(cell) for each in _contents(_filled(message))]
    except (AttributeError, KeyError, TypeError, ValueError):
        raise row.error("these messages cannot be read. Each needs a role and content.") from None
    turns = [(role, _text(row, content)) for role, content in contents]
    return [(role, said) for role, said in turns if said]


def _contents(message: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """The message's role and content, after those of any tool results that it holds."""
    role = message["from" if "from" in message else "role"].strip().lower()
    content: Any = message["value"] if "from" in message else message.get("content")
    if _is_blocks(content):
        yield from (("tool", b.get("content")) for b in content if b["type"] == "tool_result")
        content = [block for block in content if block["type"] not in ("tool_result", *_UNSPOKEN)]
    if role not in _UNSPOKEN:
        yield ROLES.get(role, role), content


def _is_blocks(content: Any) -> bool:
    return isinstance(content, list) and all(
        isinstance(block, dict) and "type" in block for block in content
    )


def _filled(message: dict[str, Any]) -> dict[str, Any]:
    """Parquet gives each message the keys of all the others."""
    return {key: value for key, value in message.items() if value is not None}


def _text(row: Row, content: Any) -> str:
    if not _is_blocks(content):
        return as_text(content)
    if others := [part["type"] for part in content if part.get("text") is None]:
        raise row.error(f"a message holds {others[0]!r}, and only text can be read. Remove it.")
    return "\n".join(as_text(part["text"]) for part in content)
