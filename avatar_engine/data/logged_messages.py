"""Logged messages, requests and replies, in any provider's or framework's form, as `Message`s.

What cannot be looked into raises one of `UNREADABLE`.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, cast, get_args

from avatar_engine.core.messages import Message, Part, Role, Text, Thinking, ToolCall, ToolResult
from avatar_engine.data.logged_parts import (
    Unknown,
    as_written,
    call_of,
    decoded,
    first,
    parts_of,
    result_of,
)
from avatar_engine.models import keys, parsing
from avatar_engine.models.chat import Reply

UNREADABLE = (AttributeError, LookupError, TypeError, ValueError, OverflowError, RecursionError)
ROLES = {
    "human": "user",
    "ai": "assistant",
    "gpt": "assistant",
    "developer": "system",
    "function": "tool",
    "observation": "tool",
}
_LOGGED_ROLES = ROLES | {"model": "assistant", "tool_call": "assistant", "tool_response": "user"}

ToolSchema = dict[str, Any]
"""A tool's definition, as in the `tools` of a chat completion."""

_CONTENTS = ("content", "contents", "parts", "value", "text", "refusal")
_ABOUT_MESSAGE = ("role", "type", "from", "id", "name", "finish_reason", "index")
_SYSTEM = ("system", "instructions", "system_instruction", "systemInstruction")
_ASKED = ("messages", "contents", "input", "prompts", "prompt", "query", "question", "task")
_REPLIED = ("answer", "response", "result", "text", "content")
_TAGGED_CALL = re.compile(r"<tool_call>\s*[{<\w].*?(?:</tool_call>|\Z)", re.S)
_TAGGED_RESULT = re.compile(r"<tool_response>\s*(.*?)\s*(?:</tool_response>|\Z)", re.S)
_ANY_TOOL = [{"function": {"name": ""}}]


def read_messages(given: Any, role: Role = "user") -> list[Message]:
    """A list of messages, or one. What is no message is the content of one, from `role`."""
    if _holds_messages(given):
        return joined(message for item in _listed(given) for message in _message(item))
    if given in (None, "", [], {}):
        return []
    parts = parts_of(given)
    is_data = any(type(part) is Unknown for part in parts) and not any(
        isinstance(block, dict) and "type" in block for block in _listed(given)
    )
    return [*_split(role, parts_of(as_written(given)) if is_data else parts)]


def read_request(given: Any) -> list[Message]:
    """What a model or an agent was asked: its messages, a request's body, or its arguments."""
    given = decoded(given)
    if not isinstance(given, dict) or _is_message(given):
        items = given if isinstance(given, list) else None
        return read_messages([m for m in items if not _offers_tool(m)] if items else given)
    if given.keys() == {"args", "kwargs"} and len(given["args"]) + len(given["kwargs"]) == 1:
        return read_request(given["kwargs"] or given["args"][0])
    if (asked := first(given, *_ASKED)) is None and len(given) == 1:
        [asked] = given.values()
    if asked is None:
        return read_messages(given)
    system = read_system(first(given, *_SYSTEM))
    return system + (read_messages(asked) if isinstance(asked, str) else read_request(asked))


def read_system(given: Any) -> list[Message]:
    """A system prompt that is given apart from the messages."""
    has_parts = isinstance(given, dict) and "parts" in given
    return read_messages(given["parts"] if has_parts else given, "system")


def read_reply(given: Any) -> list[Message]:
    """What a model or an agent gave: text, messages, or a response's body with its first choice.

    Any other JSON is the reply itself.
    """
    reply = decoded(given)
    if _holds_messages(reply) or isinstance(reply, str):
        return read_messages(reply, "assistant")
    if not isinstance(reply, dict):
        return read_messages(given, "assistant")
    choice = first(reply, "generations", "choices", "candidates")
    while isinstance(choice, list) and choice:
        choice = choice[0]
    if isinstance(choice, dict) and choice.keys() & {"message", "content", "text"}:
        message = first(choice, "message", "content", "text")
        return (
            read_reply(message)
            if isinstance(message, dict)
            else read_messages(message, "assistant")
        )
    for name in ("messages", "output", "message"):
        if _holds_messages(inner := reply.get(name)):
            return read_messages(inner, "assistant")
    if reply.keys() & {"tool_calls", "parts"}:
        return read_messages({**reply, "role": "assistant"})
    names = [name for name in reply if name not in _ASKED]
    if len(names) == 1 and names[0] in ("output", *(_REPLIED if reply is given else ())):
        return read_reply(reply[names[0]])
    return read_messages(given, "assistant")


def read_tools(given: Any) -> list[ToolSchema]:
    """The functions that were on offer, from a list of definitions or from a request."""
    given = decoded(given)
    listed = decoded(given.get("tools")) if isinstance(given, dict) else given
    schemas = []
    for tool in map(decoded, listed if isinstance(listed, list) else ()):
        tool = tool["content"] if _offers_tool(tool) else tool
        own = (tool.get("function") or tool) if isinstance(tool, dict) else None
        if isinstance(own, dict) and own.get("name") and not _is_message(tool):
            parameters = decoded(first(own, "parameters", "input_schema", "inputSchema"))
            function = {"name": own["name"], "description": own.get("description") or ""}
            function["parameters"] = parameters or {"type": "object", "properties": {}}
            schemas.append({"type": "function", "function": keys.scrub_data(function)})
    return schemas


def joined(messages: Iterable[Message]) -> list[Message]:
    """The Responses API logs a turn's reasoning, its text and each of its calls apart."""
    turns: list[Message] = []
    for message in messages:
        if turns and _continues(turns[-1], message):
            message = Message("assistant", [*turns.pop().content, *message.content])
        turns.append(message)
    return turns


def _continues(earlier: Message, message: Message) -> bool:
    if (earlier.role, message.role) != ("assistant", "assistant"):
        return False
    return not (earlier.text or earlier.calls) or not (message.text or message.thinking)


def _offers_tool(item: Any) -> bool:
    """Langfuse lists LangChain's tools among the messages."""
    content = item.get("content") if isinstance(item, dict) and item.get("role") == "tool" else None
    return isinstance(content, dict) and bool(content.keys() & {"function", "input_schema"})


def _listed(given: Any) -> list[Any]:
    items = given if isinstance(given, list) else [given]
    is_batch = len(items) == 1 and isinstance(items[0], list) and not _is_message(items[0])
    return items[0] if is_batch else items  # LangChain logs a batch of one


def _holds_messages(given: Any) -> bool:
    return any(map(_is_message, _listed(given)))


def _is_message(item: Any) -> bool:
    if isinstance(item, list):
        return len(item) == 2 and isinstance(item[0], str) and _role(item[0]) is not None
    if not isinstance(item, dict):
        return False
    kind = str(item.get("type"))
    is_item = kind in ("constructor", "reasoning") or kind.endswith(("_call", "_call_output"))
    has_role = _role(str(item.get("role"))) or item.keys() >= {"role", "content"}
    is_typed = _role(kind) and item.keys() & {"content", "data"}
    return bool(has_role or item.keys() >= {"from", "value"} or is_item or is_typed)


def _role(name: str) -> Role | None:
    """Also from the name of a LangChain class, such as AIMessageChunk."""
    plain = re.sub(r"message(chunk)?$|^messagerole\.", "", name.strip().lower()).replace("-", "_")
    plain = _LOGGED_ROLES.get(plain, plain)
    return cast(Role, plain) if plain in get_args(Role) else None


def _message(item: Any) -> Iterator[Message]:
    if not isinstance(item, dict):
        is_pair = _is_message(item)
        item = (
            {"role": item[0], "content": item[1]} if is_pair else {"role": "user", "content": item}
        )
    if item.get("type") == "constructor":
        item = {"type": item["id"][-1], **item["kwargs"]}
    elif isinstance(item.get("data"), dict) and "role" not in item:
        item = {**item["data"], "type": item.get("type")}
    name = str(first(item, "from", "role", "type"))
    if role := _role(name):
        yield from _split(role, _parts(role, item))
    elif name == "function_call" and "name" not in item:  # ShareGPT's
        called = json.loads(first(item, *_CONTENTS))
        yield Message("assistant", map(call_of, called if isinstance(called, list) else [called]))
    elif item.get("type") and not item.get("role"):  # an item of the Responses API
        yield from _split("assistant", parts_of([item]))
    else:
        yield Message("user", Unknown(as_written(item)))


def _parts(role: Role, item: Mapping[str, Any]) -> list[Part]:
    content = first(item, *_CONTENTS)
    parts = parts_of(content)
    if role in ("tool", "user") and isinstance(content, str) and _TAGGED_RESULT.match(content):
        results = [part for text in _TAGGED_RESULT.findall(content) for part in result_of({}, text)]
        return results + parts_of(_TAGGED_RESULT.sub("", content).strip())
    has_results = any(isinstance(part, ToolResult) for part in parts)
    if role == "tool" and not has_results and item.keys() & set(_CONTENTS):
        return result_of({**item, "id": item.get("tool_call_id")}, content)
    if role == "assistant":
        parts = _with_calls(item, parts)
    others = {
        name: x for name, x in item.items() if x and name not in (*_ABOUT_MESSAGE, *_CONTENTS)
    }
    if others and not parts and not isinstance(item.get("content"), str):
        parts = [Unknown(as_written(others))]
        return result_of({**item, "id": None}, others) if role == "tool" else parts
    return parts


def _with_calls(item: Mapping[str, Any], parts: list[Part]) -> list[Part]:
    """With the thinking and the calls that an assistant's message has beside its content."""
    fields = {**(item.get("additional_kwargs") or {}), **{k: v for k, v in item.items() if v}}
    listed = [*(decoded(fields.get("tool_calls")) or ()), *fields.get("invalid_tool_calls", ())]
    legacy = [fields["function_call"]] if fields.get("function_call") else []
    calls = [*map(call_of, listed or legacy)]
    ids = {call.id for call in calls}  # LangChain has each in both places
    parts = [part for part in parts if not (isinstance(part, ToolCall) and part.id in ids)]
    if thinking := as_written(first(fields, "reasoning_content")):
        parts = [Thinking(thinking), *(part for part in parts if not isinstance(part, Thinking))]
    if calls or any(isinstance(part, ToolCall) for part in parts):
        return [*parts, *calls]
    return [each for part in parts for each in _untagged(part)]


def _untagged(part: Part) -> Iterator[Part]:
    """Hermes and Qwen write their calls into the text."""
    if type(part) is not Text or "</tool_call>" not in part.text:
        yield part
        return
    yield from parts_of(_TAGGED_CALL.sub("", part.text).strip())
    for written in _TAGGED_CALL.findall(part.text):
        for name, arguments in parsing.parse(Reply(written), _ANY_TOOL).calls:
            yield call_of({"name": name or "unknown", "arguments": arguments})


def _split(role: Role, parts: list[Part]) -> Iterator[Message]:
    """Each result becomes a message of its own, in its place among the rest."""
    if role == "tool" and not any(isinstance(part, ToolResult) for part in parts):
        parts = [ToolResult(""), *parts]
    runs: list[list[Part]] = [[]]
    for part in parts:
        if isinstance(part, ToolResult):
            runs += [[part]] if role == "tool" else [[part], []]
        else:
            runs[-1].append(part)
    for run in runs:
        if run and isinstance(run[0], ToolResult):
            yield Message("tool", run)
        elif run or not parts:
            yield Message(role, _merged(run))


def _merged(parts: list[Part]) -> Iterator[Part]:
    """Its thinking as one part, its text as another, and then the rest."""
    for kind in (Thinking, Text):
        if texts := [p.text for p in parts if isinstance(p, Text | Thinking) and type(p) is kind]:
            yield kind("\n".join(texts))
    yield from (part for part in parts if type(part) not in (Thinking, Text))
