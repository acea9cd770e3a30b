"""Tool calls and reasoning as plain text, for models whose server does not parse them."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from avatar_engine.models import thinking, written_calls
from avatar_engine.models.chat import Call, Message, Reply, Request
from avatar_engine.models.prompts import render

_OPEN, _CLOSE, _RESULT = "<tool_call>", "</tool_call>", "<tool_response>"
_decoder = json.JSONDecoder(strict=False)


def flatten(request: Request) -> Request:
    guide = render(__file__, "tools", tools=[json.dumps(t["function"]) for t in request.tools])
    return flattened(request, guide, written, f"{_RESULT}\n{{}}\n</tool_response>")


def flattened(request: Request, guide: str, write: Callable[[Call], str], result: str) -> Request:
    """The same conversation with no `tools`, `tool_calls` or tool messages."""
    if not request.tools:
        return request
    messages: list[Message] = [{"role": "system", "content": guide}]
    for message in request.messages:
        role, content = message["role"], message["content"] or ""
        if role == "system":
            messages[0] = {"role": role, "content": f"{content}\n\n{guide}"}
            continue
        if role == "tool":
            role, content = "user", result.format(content)
        for call in message.get("tool_calls", ()):
            content = f"{content}\n{write(Call(**call['function']))}".lstrip()
        if messages[-1]["role"] == role:  # some templates insist that roles alternate
            content = f"{messages.pop()['content']}\n{content}"
        messages.append({"role": role, "content": content})
    return replace(request, messages=messages, tools=())


def without_system(request: Request) -> Request:
    """The same conversation, with the system text at the start of the first user turn."""
    system = [m["content"] for m in request.messages if m["role"] == "system"]
    first, *others = (m for m in request.messages if m["role"] != "system")
    joined = {**first, "content": "\n\n".join([*system, first["content"]])}
    return replace(request, messages=[joined, *others])


def written(call: Call) -> str:
    return f'{_OPEN}{{"name": {json.dumps(call.name)}, "arguments": {call.arguments}}}{_CLOSE}'


def parse(reply: Reply, tools: Sequence[Mapping[str, Any]]) -> Reply:
    """Move thinking out of the text, then any tool calls. A call inside thinking is no call."""
    text, thoughts = thinking.split(reply)
    calls = reply.calls
    if tools and not calls:
        text, calls = written_calls.split(text, tools)
    reasoning = "\n".join(filter(None, map(str.strip, [reply.reasoning, *thoughts])))
    return replace(reply, text=text.strip(), calls=calls, reasoning=reasoning)


def first_object(text: str) -> dict[str, Any] | None:
    """The first JSON object in a text, whatever prose or code fence is around it."""
    for start in [match.start() for match in re.finditer(r'\{\s*["}]', text)][:50]:
        if isinstance(value := _value(text[start:]), dict):
            return value
    return None


def _value(text: str) -> Any:
    try:
        return _decoder.raw_decode(text)[0]
    except (ValueError, RecursionError):
        return None
