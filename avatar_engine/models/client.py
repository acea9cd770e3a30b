"""Posting JSON to an OpenAI-compatible server."""

import json
import re
import time
from collections.abc import Mapping
from dataclasses import replace
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from functools import cache
from ssl import SSLContext
from typing import Any

import httpx2

from avatar_engine.core.errors import InputError
from avatar_engine.core.tokens import shorten
from avatar_engine.models import keys
from avatar_engine.models.chat import Call, RefusedError, Reply, Request, TransientError
from avatar_engine.models.endpoint import OPENAI_URL, Endpoint
from avatar_engine.models.server_errors import (
    Meaning,
    ServerError,
    failure,
    finish_meaning,
    rejected_call,
)


class Connections:
    """Each request borrows a client with one connection.

    A shared pool looks over all of its connections for every request, which is slow with dozens.
    """

    def __init__(self, endpoint: Endpoint, name: str = "", key_header: str = "") -> None:
        self._url, key = endpoint.base_url or OPENAI_URL, endpoint.key()
        if self._url == OPENAI_URL and not key:
            raise InputError(
                f"{endpoint.model} needs a key in OPENAI_API_KEY, or for your own server its "
                "address, such as --base-url http://localhost:11434/v1."
            )
        self.name = f"{name or endpoint.model} at {self._url}"
        self._headers = {"Content-Type": "application/json"}
        if key:
            self._headers[key_header or "Authorization"] = key if key_header else f"Bearer {key}"
        self._variable = endpoint.api_key_env or "OPENAI_API_KEY"
        self._idle: list[httpx2.Client] = []

    def post(
        self, path: str, body: Mapping[str, Any], seconds: float, request: Request | None = None
    ) -> dict[str, Any]:
        """`request` is the chat request that the body stands for."""
        text = self.post_for_text(path, body, seconds, request)
        try:
            content = json.loads(text)
        except (ValueError, RecursionError):
            raise self.garbled(text) from None
        if not isinstance(content, dict) or content.get("error"):
            raise failure(self.name, ServerError.read(200, text), request, self._variable)
        return content

    def post_for_text(
        self, path: str, body: Mapping[str, Any], seconds: float, request: Request | None = None
    ) -> str:
        try:
            client = self._idle.pop()
        except IndexError:
            client = httpx2.Client(headers=self._headers, verify=_trust())
        try:
            timeout = httpx2.Timeout(seconds, connect=min(seconds, 10))
            deadline, url, parts = time.monotonic() + seconds, self._url + path, []
            with client.stream("POST", url, content=json.dumps(body), timeout=timeout) as response:
                for part in response.iter_bytes():
                    parts.append(part)
                    if time.monotonic() > deadline:  # keep-alive bytes restart the read time-out
                        raise httpx2.ReadTimeout("")
        except (httpx2.ConnectError, httpx2.ConnectTimeout) as error:
            raise TransientError(
                f"cannot reach {self.name}: {error}. Check that the server is running"
            ) from None
        except httpx2.HTTPError as error:
            cause = f"{self.name} gave no reply ({type(error).__name__})"
            raise TransientError(cause, billed=True) from None
        finally:
            self._idle.append(client)
        text = b"".join(parts).decode("utf-8", "replace")
        if response.status_code != 200:
            said = ServerError.read(response.status_code, text, _wait(response.headers))
            raise failure(self.name, said, request, self._variable)
        return text

    def garbled(self, body: object) -> TransientError:
        said = shorten(keys.scrub(str(body)), 200)
        return TransientError(f"{self.name} sent a reply of an unknown form: {said}", billed=True)

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()


def _wait(headers: Mapping[str, str]) -> float | None:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        if re.fullmatch(r"[0-9]+(\.[0-9]*)?", value := headers.get(name, "").strip()):
            return float(value) * unit
    try:
        return max(0.0, (parsedate_to_datetime(value) - datetime.now(UTC)).total_seconds())
    except (ValueError, TypeError):
        return None


@cache
def _trust() -> SSLContext:
    return httpx2.create_ssl_context()


UNKNOWN_FORM = (LookupError, TypeError, AttributeError, ValueError)
"""What `read` raises for a body that is no chat completion."""


def read(name: str, content: Mapping[str, Any], request: Request) -> Reply:
    choice = content["choices"][0]
    reasons = [r for key in ("finish_reason", "native_finish_reason") if (r := choice.get(key))]
    if choice.get("error") and finish_meaning(*reasons) in (None, Meaning.OUTAGE):
        raise failure(name, ServerError.read(200, json.dumps(choice)), request)
    message = (choice.get("message") or {}) if reasons else choice["message"]
    text, thinking = _texts(message.get("content") or message.get("refusal") or "")
    reasoning = str(message.get("reasoning") or message.get("reasoning_content") or thinking)
    cut = finish_meaning(*reasons) is Meaning.CUT
    calls = tuple(_call(call["function"], cut) for call in message.get("tool_calls") or ())
    return finished(name, _with_usage(Reply(text, calls, reasoning), content), *reasons)


def finished(name: str, reply: Reply, *reasons: object) -> Reply:
    """The reply as its finish reason leaves it. One that the server broke off is an error."""
    said = f"{name} ended its reply with {', '.join(map(str, reasons))}"
    match finish_meaning(*reasons):
        case Meaning.FILTERED:
            raise RefusedError(said, billed=True)
        case Meaning.OUTAGE:
            raise TransientError(said, billed=True)
        case Meaning.MALFORMED_CALL:
            return replace(reply, text="", calls=(rejected_call(str(reasons[-1]), reply.text),))
        case Meaning.CUT:
            return replace(reply, cut=True)
    return reply


def count(usage: object, name: str) -> int | None:
    number = usage.get(name) if isinstance(usage, dict) else None
    return number if isinstance(number, int) and number >= 0 else None


def _texts(content: Any) -> tuple[str, str]:
    """The answer and the thinking. Mistral sends both as a list of parts."""
    if not isinstance(content, list):
        return str(content), ""
    text = "".join(part.get("text") or "" for part in content)
    return text, "".join(_texts(part.get("thinking") or "")[0] for part in content)


def _call(function: Mapping[str, Any], cut: bool) -> Call:
    """No arguments mean an empty object, unless the reply was cut before it came to them."""
    given = function.get("arguments") or ("" if cut else "{}")
    arguments = given if isinstance(given, str) else json.dumps(given)
    return Call(str(function.get("name") or ""), arguments)


def _with_usage(reply: Reply, content: Mapping[str, Any]) -> Reply:
    usage = content.get("usage")
    if not isinstance(usage, dict):
        return reply
    details = usage.get("prompt_tokens_details")
    prompt, output, total = (count(usage, f"{n}_tokens") for n in ("prompt", "completion", "total"))
    cached = (
        count(details, "cached_tokens")
        or count(usage, "prompt_cache_hit_tokens")  # DeepSeek
        or count(usage, "cache_read_input_tokens")  # Anthropic's name, kept by gateways
        or 0
    )
    written = (
        count(details, "cache_write_tokens")
        or count(usage, "cache_write_tokens")
        or count(usage, "cache_creation_input_tokens")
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
