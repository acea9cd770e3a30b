"""Messages as Anthropic, the Responses API, LangChain and ShareGPT write them, in chat's form."""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

Message = Mapping[str, Any]

_ROLES = {
    "human": "user",
    "ai": "assistant",
    "gpt": "assistant",
    "developer": "system",
    "function": "tool",
    "observation": "tool",
}
_THOUGHTS = ("thinking", "redacted_thinking", "reasoning")


def with_reply(messages: Iterable[Message], response: Any) -> list[Message]:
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


def as_chat(message: Message) -> Iterator[Message]:
    """Malformed ones raise the errors of looking into them."""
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


def _from_blocks(role: str, message: Message) -> Iterator[Message]:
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


def _result(call: object, content: object, failed: object = False) -> Message:
    return {"role": "tool", "tool_call_id": call, "content": content, "failed": failed}


def _call(given: Message) -> Message:
    function = given.get("function") or given
    arguments = function.get("arguments") or function.get("args") or function.get("input")
    named = {"name": function["name"], "arguments": arguments}
    return {"id": given.get("call_id") or given.get("id"), "function": named}
