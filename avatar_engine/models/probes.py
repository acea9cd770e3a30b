"""A few small calls that show what a model and its server can do."""

import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Literal

from avatar_engine.core.data import Data
from avatar_engine.core.errors import AvatarError
from avatar_engine.models.chat import (
    Call,
    ContextError,
    ModelError,
    NeedsResponsesError,
    OutageError,
    Reply,
    Request,
)
from avatar_engine.models.model import Model
from avatar_engine.models.parsing import first_object

ModelFactory = Callable[..., Model]
"""The role's model, with some of its endpoint's settings changed."""

_CAP = 16
_BRIEF = 100
_WINDOW_WORDS = 6000
_WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "The weather in a city now.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string"}},
            "required": ["city"],
        },
    },
}
_SUM = {"type": "object", "properties": {"sum": {"type": "integer"}}, "required": ["sum"]}


class Check(Data, frozen=True):
    """The result of one probe. `advice` says what to change."""

    name: str
    status: Literal["ok", "warning", "failed"]
    found: str
    advice: str | None = None


def probe(role: str, model_with: ModelFactory) -> Iterator[Check]:
    where = f"under [roles.{role}] in the --config file"
    checks = {"output cap": _cap, "tool calls": _tools, "JSON": _json, "window": _window}
    for name, check in checks.items():
        if name == "tool calls" and role != "actor":
            continue
        try:
            found, advice = check(model_with, where)
            yield Check(name=name, status="warning" if advice else "ok", found=found, advice=advice)
        except AvatarError as error:
            if check is _cap:
                yield Check(name="connection", status="failed", found=str(error))
                return
            yield Check(name=name, status="failed", found=str(error))


def _briefly(model: Model, request: Request) -> Reply:
    """A weak model would ramble up to the role's cap, which only one that thinks first needs."""
    reply = model(replace(request, max_tokens=_BRIEF))
    return model(request) if reply.cut and not reply.text else reply


def _cap(model_with: ModelFactory, where: str) -> tuple[str, str | None]:
    prompt = "Count from 1 to 200, separated by commas."
    reply = model_with()(Request.of(prompt, max_tokens=_CAP))
    found = f"{reply.output_tokens} tokens came back for a cap of {_CAP}"
    if (reply.output_tokens or 0) > _CAP + 4:
        return found, "The server ignores the cap. Upgrade it, or rely on --max-calls as the limit."
    if not reply.text:
        advice = f"It thinks before it answers. Set max_output_tokens to 8192 or more {where}."
        return f"{found}, none of them an answer", advice
    return found, None


def _tools(model_with: ModelFactory, where: str) -> tuple[str, str | None]:
    def calls(protocol: str) -> bool:
        prompt = "What is the weather in Oslo now? Use the tool."
        reply = _briefly(model_with(tool_protocol=protocol), Request.of(prompt, tools=[_WEATHER]))
        return any(call.name == "get_weather" and _has_arguments(call) for call in reply.calls)

    endpoint, refusal = model_with().endpoint, ""
    native = endpoint.kind == "openai" and endpoint.tool_protocol != "text"
    try:
        if native and calls("native"):
            by_responses = model_with(tool_protocol="native").api == "responses"
            return "it called the tool" + (", by the Responses API" if by_responses else ""), None
    except NeedsResponsesError as error:
        if endpoint.api == "chat":
            return str(error), f'Remove api = "chat" {where}.'
        refusal = "the server refuses tools; "
    except (ModelError, OutageError):
        refusal = "the server refuses tools; "
    if not calls("text"):
        return f"{refusal}it made no valid call", (
            "For an agent, use a model trained for tools. This one can still be a plain prompt "
            "or a reader."
        )
    if not native:
        return "it called the tool, in text", None
    return f"{refusal}it called the tool only through the text protocol", (
        f'Set tool_protocol = "text" {where}, or have the server parse calls (vLLM: '
        "--enable-auto-tool-choice --tool-call-parser NAME; llama.cpp: --jinja)."
    )


def _has_arguments(call: Call) -> bool:
    try:
        return bool(json.loads(call.arguments, strict=False))
    except ValueError:
        return False


def _json(model_with: ModelFactory, where: str) -> tuple[str, str | None]:
    request = Request.of(
        f"Add 2 and 3. Reply with JSON alone, like {json.dumps({'sum': 0})}.", schema=_SUM
    )
    if "sum" in (first_object(_briefly(model_with(), request).text) or {}):
        return "it wrote the object asked for", None
    if model_with().endpoint.kind == "openai":
        reply = _briefly(model_with(json_schema=True), request)
        if "sum" in (first_object(reply.text) or {}):
            return "it wrote JSON only under a schema", f"Set json_schema = true {where}."
    return "it wrote no valid JSON", "Use another model as the comparator or judge."


def _window(model_with: ModelFactory, where: str) -> tuple[str, str | None]:
    model = model_with()
    raise_it = (
        "A comparator's prompt needs up to 12,000. Raise it (OLLAMA_CONTEXT_LENGTH for Ollama, "
        f"--ctx-size for llama.cpp, --max-model-len for vLLM), or set window {where}."
    )
    if not model.endpoint.remote:
        found = f"{model.window:,} tokens" if model.window else "the model states no limit"
        return found, None
    words = min(_WINDOW_WORDS, (model.window or 10**9) // 2)
    prompt = "one two red cat " * (words // 4) + "\nReply with OK."
    try:
        read = model(Request.of(prompt, max_tokens=_CAP)).prompt_tokens
    except ContextError as error:
        return str(error), raise_it
    return f"it read a prompt of {read:,} tokens", None
