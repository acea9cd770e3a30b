"""Writing what a model reads: prompts from templates, and tool calls as plain text.

A prompt is a Jinja file in a `templates` folder beside the code that uses it. The text protocol
and the compact one are for models whose server does not parse tool calls.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial
from itertools import groupby
from pathlib import Path
from typing import Any

import jinja2

from avatar_engine.core.tokens import shorten
from avatar_engine.models.chat import (
    Call,
    ChatMessage,
    Content,
    Parameters,
    Request,
    images_of,
    joined,
    parameters,
    text_of,
)
from avatar_engine.models.parsing import first_object

_RESULTS_IMAGES = "The images of those results:"
_NOT_SHOWN = "[An image is left out here.]"


def render(beside: str, template: str, /, **values: object) -> str:
    """Values are only ever inserted: text that looks like a template stays text."""
    return _environment(beside).get_template(f"{template}.j2").render(values).strip()


@cache
def _environment(beside: str) -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(beside).with_name("templates")),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.filters["shorten"] = shorten
    return environment


def flatten(request: Request) -> Request:
    """The conversation in the text protocol, where a call is JSON between tags."""
    guide = render(__file__, "tools", tools=[json.dumps(t["function"]) for t in request.tools])
    return _flattened(request, guide, tagged_call, "<tool_response>\n{}\n</tool_response>")


def tagged_call(call: Call) -> str:
    name = json.dumps(call.name)
    return f'<tool_call>{{"name": {name}, "arguments": {call.arguments}}}</tool_call>'


def flatten_compact(request: Request) -> Request:
    """The conversation in the compact protocol, whose calls take a quarter of the tokens.

    A model that picks among choices needs no descriptions, which would cost most tokens.
    """
    lines = [
        (_signature(tool["function"]), " ".join(tool["function"]["description"].split()))
        for tool in request.tools
    ]
    guide = render(__file__, "compact", tools=lines, described=not request.choices)
    return _flattened(request, guide, partial(_compacted, parameters(request.tools)), "{}")


def compact_call(name: str, /, *values: object, **named: object) -> str:
    """A call as `name("value", other=2)`."""

    def shown(value: object) -> str:
        return json.dumps(value, ensure_ascii=False)

    parts = [*map(shown, values), *(f"{key}={shown(value)}" for key, value in named.items())]
    return f"{name}({', '.join(parts)})"


def without_system(request: Request) -> Request:
    """The same conversation, with the system text at the start of the first user turn."""
    system = [m["content"] for m in request.messages if m["role"] == "system"]
    first, *others = (m for m in request.messages if m["role"] != "system")
    opening = {**first, "content": joined("\n\n".join(system), "\n\n", first["content"])}
    return replace(request, messages=[opening if system else first, *others])


def with_results_as_text(request: Request) -> Request:
    """Chat Completions takes images from the user alone, so their turn follows the results."""
    messages: list[ChatMessage] = []
    for are_results, group in groupby(request.messages, lambda message: message["role"] == "tool"):
        own = list(group)
        shown = [part for message in own for part in images_of(message)] if are_results else []
        if shown:
            own = [{**message, "content": text_of(message)} for message in own]
            own.append({"role": "user", "content": joined(_RESULTS_IMAGES, "", shown)})
        elif messages and messages[-1]["role"] == own[0]["role"] == "user":
            content = joined(messages.pop()["content"], "\n\n", own[0]["content"])
            own[0] = {"role": "user", "content": content}
        messages += own
    return replace(request, messages=messages)


def without_images(request: Request) -> Request:
    """For a model that cannot see. It is told where one was."""

    def plain(message: ChatMessage) -> ChatMessage:
        notes = [_NOT_SHOWN] * len(images_of(message))
        return {**message, "content": "\n".join([*notes, text_of(message)])} if notes else message

    return replace(request, messages=[*map(plain, request.messages)])


def _flattened(request: Request, guide: str, write: Callable[[Call], str], result: str) -> Request:
    """The same conversation with no `tools`, `tool_calls` or tool messages."""
    if not request.tools:
        return request
    messages: list[ChatMessage] = [{"role": "system", "content": guide}]
    for message in request.messages:
        role, content = message["role"], text_of(message)
        if role == "system":
            messages[0] = {"role": role, "content": f"{content}\n\n{guide}"}
            continue
        if role == "tool":
            role, content = "user", result.format(content)
        for call in message.get("tool_calls", ()):
            content = f"{content}\n{write(Call(**call['function']))}".lstrip()
        whole: Content = message["content"] if images_of(message) else content
        if messages[-1]["role"] == role:  # some templates insist that roles alternate
            whole = joined(messages.pop()["content"], "\n", whole)
        messages.append({"role": role, "content": whole})
    return replace(request, messages=messages, tools=())


def _compacted(known: Parameters, call: Call) -> str:
    named, values = first_object(call.arguments) or {}, []
    for name in known.get(call.name, ()):
        if name not in named:
            break
        values.append(named.pop(name))
    return compact_call(call.name, *values, **named)


def _signature(function: Mapping[str, Any]) -> str:
    def part(name: str, schema: Mapping[str, Any]) -> str:
        values = ": " + " | ".join(map(json.dumps, schema["enum"])) if "enum" in schema else ""
        return name + values + (f"={json.dumps(schema['default'])}" if "default" in schema else "")

    parts = (part(*each) for each in function["parameters"]["properties"].items())
    return f"{function['name']}({', '.join(parts)})"
