"""Reading a chat completion, as any provider writes it."""

import json
from collections.abc import Mapping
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

UNKNOWN_FORM = (LookupError, TypeError, AttributeError, ValueError)
"""What `read_completion` raises for a body that is no chat completion."""


def read_completion(name: str, content: Mapping[str, Any], request: Request) -> Reply:
    choice = content["choices"][0]
    reasons = [r for key in ("finish_reason", "native_finish_reason") if (r := choice.get(key))]
    if choice.get("error") and finish_meaning(*reasons) in (None, Meaning.OUTAGE):
        raise failure(name, ServerError.read(200, json.dumps(choice)), request)
    message = (choice.get("message") or {}) if reasons else choice["message"]
    text, thinking = _texts(message.get("content") or message.get("refusal") or "")
    reasoning = str(message.get("reasoning") or message.get("reasoning_content") or thinking)
    cut = finish_meaning(*reasons) is Meaning.CUT
    calls = tuple(read_call(call["function"], cut) for call in message.get("tool_calls") or ())
    reply = with_usage(Reply(text, calls, reasoning), content.get("usage"))
    return finished(name, reply, *reasons)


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
