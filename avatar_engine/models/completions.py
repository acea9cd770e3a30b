"""Reading a chat completion, whole or streamed, as any provider writes it."""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from avatar_engine.models.chat import Call, RefusedError, Reply, Request, TransientError
from avatar_engine.models.server_errors import (
    Meaning,
    ServerError,
    failure,
    finish_meaning,
    rejected_call,
)

_ENDING = ("finish_reason", "native_finish_reason", "error")

UNKNOWN_FORM = (LookupError, TypeError, AttributeError, ValueError)
"""What `read_completion` raises for a body that is no chat completion."""


def read_completion(name: str, content: Mapping[str, Any], request: Request) -> Reply:
    choice = content["choices"][0]
    reasons = [r for key in ("finish_reason", "native_finish_reason") if (r := choice.get(key))]
    if choice.get("error") and finish_meaning(*reasons) in (None, Meaning.OUTAGE):
        raise failure(name, ServerError.read(200, json.dumps(choice)), request)
    message = (choice.get("message") or {}) if reasons else choice["message"]
    text, reasoning = _message_texts(message)
    cut = finish_meaning(*reasons) is Meaning.CUT
    calls = tuple(read_call(call["function"], cut) for call in message.get("tool_calls") or ())
    reply = with_usage(Reply(text, calls, reasoning), content.get("usage"))
    return finished(name, reply, *reasons)


def gathered(
    chunks: Iterable[Mapping[str, Any]], on_text: Callable[[str], None]
) -> dict[str, Any] | None:
    """The completion that a stream adds up to, or None if that broke off."""
    text, reasoning, usage, ending = "", "", None, dict[str, Any]()
    calls: dict[object, dict[str, str]] = {}
    call_ids: dict[object, object] = {}
    for chunk in chunks:
        usage = chunk.get("usage") or usage
        choice = (chunk.get("choices") or [{}])[0]
        ending |= {name: choice[name] for name in _ENDING if choice.get(name)}
        delta = choice.get("delta") or {}
        said, thought = _message_texts(delta)
        text, reasoning = text + said, reasoning + thought
        for piece in delta.get("tool_calls") or ():  # some servers give every call the index 0
            index, function = piece.get("index"), piece.get("function") or {}
            call_ids[index] = piece.get("id") or call_ids.get(index)
            call = calls.setdefault((index, call_ids[index]), {"name": "", "arguments": ""})
            name, arguments = read_call(function, cut=True)
            call.update(name=call["name"] or name, arguments=call["arguments"] + arguments)
        on_text("" if calls else text)
    tool_calls = [{"function": call} for call in calls.values()]
    message = {"content": text, "reasoning": reasoning, "tool_calls": tool_calls}
    return {"choices": [{"message": message, **ending}], "usage": usage} if ending else None


def finished(name: str, reply: Reply, *reasons: object) -> Reply:
    """The reply as its finish reason leaves it. One that the server broke off is an error."""
    problem = f"{name} ended its reply with {', '.join(map(str, reasons))}"
    match finish_meaning(*reasons):
        case Meaning.FILTERED:
            raise RefusedError(problem, billed=True)
        case Meaning.OUTAGE:
            raise TransientError(problem, billed=True)
        case Meaning.MALFORMED_CALL:
            return replace(reply, text="", calls=(rejected_call(str(reasons[-1]), reply.text),))
        case Meaning.CUT:
            return replace(reply, cut=True)
    return reply


def token_count(usage: object, name: str) -> int | None:
    number = usage.get(name) if isinstance(usage, dict) else None
    return number if isinstance(number, int) and number >= 0 else None


def _message_texts(message: Mapping[str, Any]) -> tuple[str, str]:
    text, thinking = _texts(message.get("content") or message.get("refusal") or "")
    return text, str(message.get("reasoning") or message.get("reasoning_content") or thinking)


def _texts(content: Any) -> tuple[str, str]:
    """The answer and the thinking. Mistral sends both as a list of parts."""
    if not isinstance(content, list):
        return str(content), ""
    text = "".join(part.get("text") or "" for part in content)
    return text, "".join(_texts(part.get("thinking") or "")[0] for part in content)


def read_call(function: Mapping[str, Any], cut: bool) -> Call:
    """No arguments mean an empty object, unless the reply was cut before it came to them."""
    given = function.get("arguments") or ("" if cut else "{}")
    arguments = given if isinstance(given, str) else json.dumps(given)
    return Call(str(function.get("name") or ""), arguments)


def with_usage(reply: Reply, usage: object) -> Reply:
    if not isinstance(usage, dict):
        return reply
    details = usage.get("prompt_tokens_details")
    prompt, output = token_count(usage, "prompt_tokens"), token_count(usage, "completion_tokens")
    total = token_count(usage, "total_tokens")
    cached = (
        token_count(details, "cached_tokens")
        or token_count(usage, "prompt_cache_hit_tokens")  # DeepSeek
        or token_count(usage, "cache_read_input_tokens")  # Anthropic's name, kept by gateways
        or 0
    )
    written = (
        token_count(details, "cache_write_tokens")
        or token_count(usage, "cache_write_tokens")
        or token_count(usage, "cache_creation_input_tokens")
        or 0
    )
    if prompt is not None and prompt < cached + written:  # so they were counted apart
        prompt += cached + written
    if prompt and total:  # some servers count thinking in the total alone
        output = max(output or 0, total - prompt)
    return replace(
        reply,
        prompt_tokens=prompt,
        output_tokens=output,
        cached_tokens=cached,
        cache_write_tokens=written,
    )
