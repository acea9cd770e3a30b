"""Tool calls and reasoning as plain text, for models whose server does not parse them."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from avatar_engine.models.chat import Call, Message, Reply, Request
from avatar_engine.models.prompts import render

_THINKING = re.compile(r"<think>(.*?)(?:</think>|\Z)", re.S)
_OPEN, _CLOSE, _RESULT = "<tool_call>", "</tool_call>", "<tool_response>"
_NAME = re.compile(r'"name"\s*:\s*"([^"]{1,64})"')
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


def written(call: Call) -> str:
    return f'{_OPEN}{{"name": {json.dumps(call.name)}, "arguments": {call.arguments}}}{_CLOSE}'


def parse(reply: Reply, tools: Sequence[Mapping[str, Any]]) -> Reply:
    """Move thinking out of the text, then any tool calls. A call inside thinking is no call."""
    text, thoughts = reply.text, [reply.reasoning]
    if "</think>" in text and "<think>" not in text:  # the template had opened the block
        text = f"<think>{text}"
    thoughts += _THINKING.findall(text)
    text, calls = _THINKING.sub("", text).strip(), reply.calls
    if tools and not calls:
        if _OPEN in text:
            # What follows a result that the model made up itself rests on nothing.
            text, *blocks = text.partition(_RESULT)[0].split(_OPEN)
            calls = tuple(call for block in blocks for call in _calls(block))
        elif bare := _bare_calls(text, {tool["function"]["name"] for tool in tools}):
            text, calls = "", bare
    reasoning = "\n".join(filter(None, map(str.strip, thoughts)))
    return replace(reply, text=text.strip(), calls=calls, reasoning=reasoning)


def first_object(text: str) -> dict[str, Any] | None:
    """The first JSON object in a text, whatever prose or code fence is around it."""
    for start in [match.start() for match in re.finditer(r'\{\s*["}]', text)][:50]:
        if isinstance(value := _value(text[start:]), dict):
            return value
    return None


def _calls(block: str) -> list[Call]:
    value = _value(block.strip())
    items = value if isinstance(value, list) else [value]
    if items and all(isinstance(i, dict) and isinstance(i.get("name"), str) for i in items):
        return [Call(item["name"], _arguments(item)) for item in items]
    name = _NAME.search(block)
    return [Call(name[1] if name else "", block.partition(_CLOSE)[0].strip())]


def _bare_calls(text: str, names: set[str]) -> tuple[Call, ...]:
    text = text.removeprefix("```json").strip("` \n")
    if text.startswith(("{", "[")) and re.search('"(arguments|parameters)"', text):
        calls = tuple(_calls(text))
        if all(call.name in names for call in calls):
            return calls
    return ()


def _arguments(item: Mapping[str, Any]) -> str:
    given = item.get("arguments", item.get("parameters", {}))
    return given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)


def _value(text: str) -> Any:
    try:
        return _decoder.raw_decode(text)[0]
    except (ValueError, RecursionError):
        return None
