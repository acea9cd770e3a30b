"""The content of a logged message, in any provider's or framework's form, as typed parts.

All text passes through `as_written` here, which strikes keys from it.
"""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from avatar_engine.core.messages import (
    Image,
    Part,
    Text,
    Thinking,
    ToolCall,
    ToolResult,
    parse_call,
)
from avatar_engine.models import keys

_FAILED = re.compile(
    r'\s*(error\b|\w+(error|exception):|traceback \(|\{\s*"error":\s*["{t]'
    r"|an error occurred while (running the tool|parsing tool arguments))",
    re.I,
)
_TEXTS = ("text", "input_text", "output_text", "summary_text", "reasoning_text", "refusal")
_THOUGHTS = ("thinking", "reasoning", "redacted_thinking")
_CALLS = ("tool_use", "tool_call", "function_call", "invalid_tool_call", "custom_tool_call")
_CALLS_AT_SERVER = ("server_tool_use", "mcp_tool_use", "server_tool_call")
_RESULTS = ("tool_result", "_call_response", "_call_output", "function_response")
_CALL_IDS = ("call_id", "tool_call_id", "tool_use_id", "toolCallId", "toolUseId", "id")
_OUTPUTS = ("content", "response", "result", "output", "server_tool_call_response")
_WRAPPERS = {  # Gemini and Bedrock name a part by its key
    **dict.fromkeys(("functionCall", "function_call", "toolUse"), "tool_call"),
    **dict.fromkeys(("functionResponse", "function_response", "toolResult"), "tool_result"),
}
_ABOUT_ITEM = ("type", "id", "call_id", "status")
_OUTCOMES = ("output", "outputs", "result", "results", "error")


@dataclass(frozen=True, slots=True)
class Unknown(Text):
    """A message or a block of a form that is not known, kept whole as JSON."""


def failed(observation: str) -> bool:
    return bool(_FAILED.match(observation))


def first(row: Mapping[str, Any], *names: str) -> Any:
    """The first of these fields that is filled in."""
    return next((row[name] for name in names if row.get(name) not in (None, "")), None)


def decoded(value: Any) -> Any:
    """Exports often hold a list, an object or a string as JSON text."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{", '"')):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def as_written(value: Any) -> str:
    """Text as it is, and any other value as JSON."""
    if not isinstance(value, str | None):
        value = json.dumps(keys.scrub_data(value), ensure_ascii=False, default=str)
    return keys.scrub(value or "")


def parts_of(content: Any) -> list[Part]:
    if isinstance(content, list):
        return [part for block in content for part in _block(block)]
    if isinstance(content, dict) and content.get("type") in _TEXTS:
        return [*_block(content)]
    return [Text(text)] if (text := as_written(content)) else []


def _block(block: Any) -> Iterator[Part]:
    if not isinstance(block, dict):
        yield from [Text(as_written(block))] if block not in (None, "") else ()
        return
    kind = str(block.get("type") or "").replace("-", "_")
    if key := next((key for key in _WRAPPERS if isinstance(block.get(key), dict)), None):
        kind, block = _WRAPPERS[key], block[key]
    text = next(
        (block[k] for k in (kind, "text", "content") if isinstance(block.get(k), str)), None
    )
    if kind in _THOUGHTS or block.get("thought") is True:
        yield from _thinking(text or block.get("summary") or block.get("content"))
    elif text is not None and (kind in _TEXTS or "text" in block):
        yield from parts_of(text)
    elif kind in (*_CALLS, *_CALLS_AT_SERVER) and _name(block):
        yield call_of(block)
        if kind == "tool_use" and "result" in block:  # Inspect's, of a tool at the server
            yield from result_of(block, block["result"])
    elif kind.endswith(_RESULTS) and any(name in block for name in _OUTPUTS):
        yield from result_of(block, first(block, *_OUTPUTS))
    elif kind.endswith("_call") and kind not in (*_CALLS, *_CALLS_AT_SERVER):
        yield from _hosted_call(kind.removesuffix("_call"), block)
    elif url := _image_url(kind, block):
        yield Image(as_written(url))
    else:
        yield Unknown(as_written(block))


def _thinking(content: Any) -> Iterator[Thinking]:
    """Encrypted thinking has no words."""
    if text := "\n".join(part.text for part in parts_of(content) if isinstance(part, Text)):
        yield Thinking(text)


def _name(call: Mapping[str, Any]) -> Any:
    return first(call, "name", "toolName", "function")


def call_of(given: Mapping[str, Any]) -> ToolCall:
    inner = first(given, "function", "custom")
    function = inner if isinstance(inner, dict) else given
    id = as_written(first(given, *_CALL_IDS))
    if not (name := _name(function)):
        return ToolCall("", {}, id, raw=as_written(given))
    arguments = first(function, "arguments", "args", "input", "server_tool_call") or {}
    if given.get("type") in ("custom", "custom_tool_call"):  # it takes free text
        arguments = {"input": arguments}
    call = parse_call(as_written(name), as_written(arguments), id)
    if call.raw is not None:
        return call
    return parse_call(call.name, as_written(call.arguments), id)  # JSON's escapes can hide a key


def result_of(about: Mapping[str, Any], content: Any) -> list[Part]:
    """The result, and then any images in it. `about` has the call's id and any mark of failure."""
    if isinstance(content, dict) and content.keys() == {"type", "value"} and "toolCallId" in about:
        about = {**about, "is_error": str(content["type"]).startswith("error")}
        content = content["value"]  # the Vercel AI SDK wraps it
    parts = parts_of(content)
    is_blocks = isinstance(content, list) and all(isinstance(block, dict) for block in content)
    if parts and all(type(part) in (Text, Image) for part in parts) and is_blocks:
        text = "\n".join(part.text for part in parts if isinstance(part, Text))
    else:  # the tool's own data
        text, parts = as_written(content), []
    error = about.get("error")
    text = text or as_written(error.get("message", error) if isinstance(error, dict) else error)
    is_marked = error or about.get("is_error") or about.get("status") in ("error", "failed")
    of_server = isinstance(content, dict) and str(content.get("type")).endswith("result_error")
    is_failure = is_marked or of_server or failed(text)
    id = as_written(first(about, *_CALL_IDS))
    images = (part for part in parts if isinstance(part, Image))
    return [ToolResult(text, id, "exception" if is_failure else None), *images]


def _hosted_call(name: str, item: Mapping[str, Any]) -> Iterator[Part]:
    """An item of the Responses API such as `web_search_call`. The server ran it, unless it has a
    `call_id` for the client to answer."""
    left_out = (*_ABOUT_ITEM, *_OUTCOMES)
    fields = {key: value for key, value in item.items() if key not in left_out and value}
    arguments = first(item, "arguments", "action") or fields
    id = first(item, *_CALL_IDS)
    yield call_of({"id": id, "name": item.get("name") or name, "arguments": arguments})
    if not item.get("call_id"):
        yield from result_of(item, first(item, *_OUTCOMES, "status"))


def _image_url(kind: str, block: Mapping[str, Any]) -> Any:
    if "image" not in kind and block.get("modality") != "image":
        return None
    source = first(block, "image_url", "image", "source") or block
    if not isinstance(source, dict):
        return source
    if data := first(source, "data", "base64", "content"):
        return f"data:{first(source, 'media_type', 'mime_type') or 'image/*'};base64,{data}"
    return first(source, "url", "uri")
