"""Tool calls as `name("value", other=2)`, in a quarter of the tokens of the JSON form."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from avatar_engine.models import text_protocol
from avatar_engine.models.chat import Call, Reply, Request
from avatar_engine.models.prompts import render

Tools = Sequence[Mapping[str, Any]]

_OPENING = re.compile(r"^[ \t]*([\w-]+)\(", re.M)
_KEYWORD = re.compile(r"\s*(?:(\w+)\s*=\s*)?")
_AFTER = re.compile(r"\s*(,\s*\)|[,)])")
_decoder = json.JSONDecoder(strict=False)


def flatten(request: Request) -> Request:
    """A model that picks among choices needs no descriptions, which would cost most tokens."""
    known = _parameters(request.tools)
    lines = [
        (_signature(tool["function"]), " ".join(tool["function"]["description"].split()))
        for tool in request.tools
    ]
    guide = render(__file__, "compact", tools=lines, described=not request.choices)
    return text_protocol.flattened(request, guide, partial(_written, known), "{}")


def written(name: str, /, *values: object, **named: object) -> str:
    def shown(value: object) -> str:
        return json.dumps(value, ensure_ascii=False)

    parts = [*map(shown, values), *(f"{key}={shown(value)}" for key, value in named.items())]
    return f"{name}({', '.join(parts)})"


def parse(reply: Reply, tools: Tools) -> Reply:
    """The first line that opens with a tool's name is the call. What follows it is dropped."""
    reply, known = text_protocol.parse(reply, tools), _parameters(tools)
    opening = next((m for m in _OPENING.finditer(reply.text) if m[1] in known), None)
    if reply.calls or opening is None:
        return reply
    arguments = _arguments(reply.text, opening.end(), known[opening[1]])
    if arguments is None:
        call = Call(opening[1], reply.text[opening.start() :].strip())
    else:
        call = Call(opening[1], json.dumps(arguments, ensure_ascii=False))
    return replace(reply, text=reply.text[: opening.start()].strip(), calls=(call,))


def _arguments(text: str, at: int, names: Sequence[str]) -> dict[str, Any] | None:
    found: dict[str, Any] = {}
    ended = text[at:].lstrip().startswith(")")
    while not ended:
        keyword = _KEYWORD.match(text, at)
        assert keyword is not None
        try:
            value, at = _decoder.raw_decode(text, keyword.end())
            found[keyword[1] or names[len(found)]] = value
        except (ValueError, IndexError, RecursionError):
            return None
        if not (after := _AFTER.match(text, at)):
            return None
        at, ended = after.end(), after[1].endswith(")")
    return found


def _written(known: Mapping[str, Sequence[str]], call: Call) -> str:
    named, values = json.loads(call.arguments), []
    for name in known.get(call.name, ()):
        if name not in named:
            break
        values.append(named.pop(name))
    return written(call.name, *values, **named)


def _parameters(tools: Tools) -> dict[str, list[str]]:
    return {t["function"]["name"]: [*t["function"]["parameters"]["properties"]] for t in tools}


def _signature(function: Mapping[str, Any]) -> str:
    def part(name: str, schema: Mapping[str, Any]) -> str:
        values = ": " + " | ".join(map(json.dumps, schema["enum"])) if "enum" in schema else ""
        return name + values + (f"={json.dumps(schema['default'])}" if "default" in schema else "")

    parts = (part(*each) for each in function["parameters"]["properties"].items())
    return f"{function['name']}({', '.join(parts)})"
