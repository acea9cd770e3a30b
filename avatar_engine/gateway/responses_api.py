"""OpenAI's Responses API, as a server speaks it, in terms of Chat Completions."""

import time
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel

from avatar_engine.gateway import chat_api
from avatar_engine.gateway.chat_api import Answered, Asked, Json, RequestError
from avatar_engine.models.chat import ChatMessage

_SAME_NAME = ("temperature", "top_p", "parallel_tool_calls")


class _Text(BaseModel):
    format: Json = {}
    verbosity: str | None = None


class _Request(BaseModel):
    input: str | list[Json] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    tools: list[Json] | None = None
    tool_choice: str | Json | None = None
    text: _Text | None = None
    reasoning: Json | None = None
    max_output_tokens: int | None = None
    conversation: None = None
    prompt: None = None


class Stored:
    """What an episode's later requests may name by id: its responses, and the items in them."""

    def __init__(self) -> None:
        self.conversations: dict[str, list[ChatMessage]] = {}
        self.items: dict[str, Json] = {}

    def add(self, whole: Json, asked: Asked, body: Json, answered: Answered) -> None:
        """Instructions are not carried over."""
        earlier = asked.messages[1 if body.get("instructions") else 0 :]
        self.conversations[whole["id"]] = [*earlier, answered.message]
        self.items |= {item["id"]: item for item in whole["output"]}


def read(body: Json, stored: Stored) -> Asked:
    request = _Request.model_validate(body)
    messages: list[Json] = []
    if request.instructions:
        messages.append({"role": "system", "content": request.instructions})
    if previous := request.previous_response_id:
        if previous not in stored.conversations:
            raise RequestError(f"this episode has had no response {previous[:80]!r}.", 404)
        messages += map(dict, stored.conversations[previous])
    given = request.input
    for item in [{"role": "user", "content": given}] if isinstance(given, str) else given:
        is_reference = item.get("type") == "item_reference"
        _add(stored.items.get(str(item.get("id")), item) if is_reference else item, messages)
    text, choice = request.text or _Text(), request.tool_choice
    return chat_api.read(
        {
            **{name: body.get(name) for name in _SAME_NAME},
            "messages": messages,
            "tools": [*map(_function, request.tools or ())],
            "tool_choice": _function(choice) if isinstance(choice, dict) else choice,
            "max_tokens": request.max_output_tokens,
            "response_format": _response_format(text.format),
            "verbosity": text.verbosity,
            "reasoning_effort": (request.reasoning or {}).get("effort"),
        }
    )


def _add(item: Json, messages: list[Json]) -> None:
    match item.get("type", "message"):
        case "message":
            messages.append({"role": item.get("role"), "content": item.get("content")})
        case "function_call":
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant"})
            function = {"name": item.get("name"), "arguments": item.get("arguments") or "{}"}
            call = {"id": item.get("call_id"), "function": function}
            messages[-1]["tool_calls"] = [*messages[-1].get("tool_calls", ()), call]
        case "function_call_output":
            result = {"tool_call_id": item.get("call_id"), "content": item.get("output")}
            messages.append({"role": "tool", **result})
        case "reasoning":
            pass
        case other:
            raise RequestError(f"the gateway cannot pass on an input of the type {other!r}.")


def _function(tool: Json) -> Json:
    if tool.get("type") != "function":
        raise RequestError(f"the gateway offers function tools alone, not {tool.get('type')!r}.")
    return {"type": "function", "function": _without_type(tool)}


def _response_format(form: Json) -> Json | None:
    if form.get("type") == "json_schema":
        return {"type": "json_schema", "json_schema": _without_type(form)}
    return form if form.get("type") == "json_object" else None


def _without_type(given: Json) -> Json:
    return {name: value for name, value in given.items() if name != "type"}


def response(answered: Answered, model: str, body: Json) -> Json:
    reply, status = answered.reply, "incomplete" if answered.reply.cut else "completed"
    output: list[Json] = []
    if reply.text or not reply.calls:
        part = {"type": "output_text", "text": reply.text, "annotations": [], "logprobs": []}
        message = {"type": "message", "id": f"msg_{answered.id}", "role": "assistant"}
        output.append(message | {"status": status, "content": [part]})
    for id, call in zip(answered.call_ids, reply.calls, strict=True):
        about = {"type": "function_call", "id": f"fc_{id}", "call_id": id, "status": status}
        output.append(about | call._asdict())
    return {
        "id": f"resp_{answered.id}",
        "object": "response",
        "created_at": int(time.time()),
        "model": model,
        "status": status,
        "error": None,
        "incomplete_details": {"reason": "max_output_tokens"} if reply.cut else None,
        "output": output,
        "parallel_tool_calls": body.get("parallel_tool_calls") is not False,
        "tool_choice": body.get("tool_choice") or "auto",
        "tools": body.get("tools") or [],
        "usage": {
            "input_tokens": reply.prompt_tokens or 0,
            "input_tokens_details": {
                "cached_tokens": reply.cached_tokens,
                "cache_write_tokens": reply.cache_write_tokens,
            },
            "output_tokens": reply.output_tokens or 0,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": reply.usage.tokens,
        },
    }


def events(whole: Json) -> Iterator[Json]:
    """A response as a stream."""
    for number, (kind, fields) in enumerate(_events(whole)):
        yield {"type": f"response.{kind}", "sequence_number": number, **fields}


def _events(whole: Json) -> Iterator[tuple[str, dict[str, Any]]]:
    begun: Json = whole | {"status": "in_progress", "output": [], "usage": None}
    yield "created", {"response": begun}
    yield "in_progress", {"response": begun}
    for index, item in enumerate(whole["output"]):
        at, opened = (
            {"output_index": index, "item_id": item["id"]},
            item | {"status": "in_progress"},
        )
        if item["type"] == "message":
            [part], at = item["content"], at | {"content_index": 0}
            yield "output_item.added", {"output_index": index, "item": opened | {"content": []}}
            yield "content_part.added", at | {"part": part | {"text": ""}}
            yield "output_text.delta", at | {"delta": part["text"], "logprobs": []}
            yield "output_text.done", at | {"text": part["text"], "logprobs": []}
            yield "content_part.done", at | {"part": part}
        else:
            called = {"name": item["name"], "arguments": item["arguments"]}
            yield "output_item.added", {"output_index": index, "item": opened | {"arguments": ""}}
            yield "function_call_arguments.delta", at | {"delta": item["arguments"]}
            yield "function_call_arguments.done", at | called
        yield "output_item.done", {"output_index": index, "item": item}
    yield whole["status"], {"response": whole}
