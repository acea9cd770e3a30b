"""OpenAI's Chat Completions, as a server speaks it: reading a request, and writing the reply."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import BaseModel, Field

from avatar_engine.models.chat import ChatMessage, Reply, Tools

Json = dict[str, Any]

_OPTIONS = {"stop", "tool_choice", "parallel_tool_calls", "response_format", "top_p", "verbosity"}
_OPTIONS |= {"frequency_penalty", "presence_penalty", "reasoning_effort", "logit_bias"}


class RequestError(Exception):
    """A request that the gateway turns down, and the HTTP status that says so."""

    def __init__(self, message: str, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code = status, code


@dataclass(frozen=True)
class Asked:
    """An agent's request, in either API, as messages of Chat Completions."""

    messages: list[ChatMessage]
    tools: Tools = ()
    max_tokens: int | None = None
    temperature: float | None = None
    options: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Answered:
    """The model's reply, with an id of its own and one for each of its tool calls."""

    id: str
    reply: Reply
    call_ids: tuple[str, ...]

    @property
    def message(self) -> Json:
        message: Json = {"role": "assistant", "content": self.reply.text}
        if self.reply.calls:
            message["tool_calls"] = [
                {"id": id, "type": "function", "function": call._asdict()}
                for id, call in zip(self.call_ids, self.reply.calls, strict=True)
            ]
        return message


class _Function(BaseModel):
    name: str
    arguments: str = "{}"


class _Call(BaseModel):
    id: str = ""
    type: Literal["function"] = "function"
    function: _Function


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Json] | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None


class _Schema(BaseModel):
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class _Tool(BaseModel):
    type: Literal["function"]
    function: _Schema


class _Request(BaseModel):
    messages: list[_Message] = Field(min_length=1)
    tools: list[_Tool] | None = None
    max_tokens: int | None = Field(default=None, ge=1)
    max_completion_tokens: int | None = Field(default=None, ge=1)
    temperature: float | None = Field(default=None, ge=0, le=2)
    stop: str | list[str] | None = None
    n: Literal[1] | None = None
    functions: None = None


def read(body: Json) -> Asked:
    request = _Request.model_validate(body)
    return Asked(
        [*map(_message, request.messages)],
        [*map(_tool, request.tools or ())],
        request.max_completion_tokens or request.max_tokens,
        request.temperature,
        {name: value for name, value in body.items() if name in _OPTIONS and value is not None},
    )


def _message(given: _Message) -> Json:
    role = "system" if given.role == "developer" else given.role
    message: Json = {"role": role, "content": _content(role, given.content)}
    if given.tool_calls:
        message["tool_calls"] = [call.model_dump() for call in given.tool_calls]
    if role == "tool":
        message["tool_call_id"] = given.tool_call_id or ""
    return message


def _tool(given: _Tool) -> Json:
    function = given.function.model_dump(exclude_none=True)
    parameters = {"type": "object", "properties": {}} | function.get("parameters", {})
    about = {"name": given.function.name, "description": ""} | function
    return {"type": "function", "function": about | {"parameters": parameters}}


def _content(role: str, content: str | list[Json] | None) -> str | list[Json]:
    """One string, unless it has an image."""
    if not isinstance(content, list):
        return content or ""
    parts = [_part(role, part) for part in content]
    return "\n".join(p["text"] for p in parts) if all("text" in p for p in parts) else parts


def _part(role: str, part: Json) -> Json:
    """Of either API."""
    if isinstance(text := part.get("text", part.get("refusal")), str):
        return {"type": "text", "text": text}
    if part.get("type") not in ("image_url", "input_image") or role not in ("user", "tool"):
        raise RequestError(
            f"the gateway passes on text, and users' or tools' images; not {part.get('type')!r}."
        )
    given = part.get("image_url")
    image = given if isinstance(given, dict) else {"url": given, "detail": part.get("detail")}
    if not str(image.get("url")).startswith(("data:image/", "https://", "http://")):
        raise RequestError("an image must be a data: URL or a web address.")
    kept = {name: image[name] for name in ("url", "detail") if image.get(name)}
    return {"type": "image_url", "image_url": kept}


def completion(answered: Answered, model: str) -> Json:
    reply, message = answered.reply, answered.message
    if reply.calls and not reply.text:
        message["content"] = None
    reason = "length" if reply.cut else "tool_calls" if reply.calls else "stop"
    return {
        "id": f"chatcmpl-{answered.id}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": model,
        "choices": [{"index": 0, "message": message, "finish_reason": reason}],
        "usage": {
            "prompt_tokens": reply.prompt_tokens or 0,
            "completion_tokens": reply.output_tokens or 0,
            "total_tokens": reply.usage.tokens,
            "prompt_tokens_details": {"cached_tokens": reply.cached_tokens},
        },
    }


def chunks(whole: Json, body: Json) -> Iterator[Json]:
    """A completion as a stream."""
    [choice] = whole["choices"]
    head = {name: whole[name] for name in ("id", "created", "model")}
    head["object"] = "chat.completion.chunk"
    delta = dict(choice["message"])
    if calls := delta.get("tool_calls"):
        delta["tool_calls"] = [{"index": n, **call} for n, call in enumerate(calls)]
    yield head | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
    yield head | {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]}
    options = body.get("stream_options")
    if isinstance(options, dict) and options.get("include_usage"):
        yield head | {"choices": [], "usage": whole["usage"]}
