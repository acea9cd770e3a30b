"""Chat messages as OpenAI, Anthropic, LangChain and ShareGPT write them, and a task's rows that
are such messages."""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from avatar_engine.data.rows import Row, as_text, nested
from avatar_engine.models.chat import ChatMessage

_ROLES = {
    "human": "user",
    "ai": "assistant",
    "gpt": "assistant",
    "developer": "system",
    "function": "tool",
    "observation": "tool",
}
_THOUGHTS = ("thinking", "redacted_thinking", "reasoning")


def with_reply(messages: Iterable[ChatMessage], response: Any) -> list[ChatMessage]:
    """A log of requests keeps the last reply apart: as text, or as the API returned it."""
    chat = [each for message in messages for each in as_chat(message)]
    if response in (None, "") or (chat and chat[-1]["role"] == "assistant"):
        return chat
    replies = [{"role": "assistant", "content": response}]
    if isinstance(response, dict):
        if "choices" in response:
            replies = [{"role": "assistant", **one["message"]} for one in response["choices"][:1]]
        elif "role" in response:
            replies = [response]
        elif is_blocks(response.get("output")):
            replies = response["output"]
    return chat + [each for reply in replies for each in as_chat(reply)]


def as_chat(message: ChatMessage) -> Iterator[ChatMessage]:
    """In the form of chat completions. A malformed one raises the error of looking into it."""
    if "from" in message:
        role, message = message["from"], {"content": message["value"]}
    elif isinstance(message.get("data"), dict):
        role, message = message["type"], message["data"]
    else:
        role = message["type" if "type" in message and "role" not in message else "role"]
    role = role.strip().lower()
    if role == "function_call":
        called = message if "name" in message else json.loads(message["content"])
        calls = called if isinstance(called, list) else [called]
        yield {"role": "assistant", "tool_calls": list(map(_call, calls))}
    elif role == "function_call_output":
        yield _result(message.get("call_id"), message["output"])
    elif role == "reasoning":
        yield {"role": "assistant", "reasoning_content": message.get("summary")}
    else:
        yield from _from_blocks(_ROLES.get(role) or role, message)


def _from_blocks(role: str, message: ChatMessage) -> Iterator[ChatMessage]:
    content = message.get("content")
    blocks: Any = content if is_blocks(content) else []
    kinds = [block["type"] for block in blocks]
    for block in blocks:
        if block["type"] == "tool_result":
            yield _result(block.get("tool_use_id"), block.get("content"), block.get("is_error"))
    rest = [b for b in blocks if b["type"] not in ("tool_use", "tool_result", *_THOUGHTS)]
    if "tool_result" in kinds and not rest:
        return
    legacy = [message["function_call"]] if message.get("function_call") else []
    calls = message.get("tool_calls") or legacy or [b for b in blocks if b["type"] == "tool_use"]
    thoughts = "\n".join(block["thinking"] for block in blocks if block["type"] == "thinking")
    yield {
        "role": role,
        "content": rest if blocks else content,
        "tool_call_id": message.get("tool_call_id"),
        "failed": message.get("status") == "error",
        "reasoning_content": message.get("reasoning_content") or thoughts,
        "tool_calls": list(map(_call, calls)),
    }


def is_blocks(content: Any) -> bool:
    return isinstance(content, list) and all(
        isinstance(block, dict) and "type" in block for block in content
    )


def _result(call: object, content: object, failed: object = False) -> ChatMessage:
    return {"role": "tool", "tool_call_id": call, "content": content, "failed": failed}


def _call(given: ChatMessage) -> ChatMessage:
    function = given.get("function") or given
    arguments = function.get("arguments") or function.get("args") or function.get("input")
    named = {"name": function["name"], "arguments": arguments}
    return {"id": given.get("call_id") or given.get("id"), "function": named}


Turn = tuple[str, str]
"""A role, and what was said."""

SYSTEM = "system"
_REPLIES = ("ideal", "completion")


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
        messages = [each for message in nested(cell) for each in as_chat(_filled(message))]
    except (AttributeError, KeyError, TypeError, ValueError):
        raise row.error("these messages cannot be read. Each needs a role and content.") from None
    turns = [(message["role"], _text(row, message.get("content"))) for message in messages]
    return [(role, said) for role, said in turns if said]


def _filled(message: dict[str, Any]) -> dict[str, Any]:
    """Parquet gives each message the keys of all the others."""
    return {key: value for key, value in message.items() if value is not None}


def _text(row: Row, content: Any) -> str:
    if not is_blocks(content):
        return as_text(content)
    if others := [part["type"] for part in content if part.get("text") is None]:
        raise row.error(f"a message holds {others[0]!r}, and only text can be read. Remove it.")
    return "\n".join(as_text(part["text"]) for part in content)
