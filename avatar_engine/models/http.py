"""Posting JSON to an OpenAI-compatible server, and telling its failures apart."""

import json
import re
import time
from collections.abc import Mapping
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from functools import cache
from ssl import SSLContext
from typing import Any

import httpx2

from avatar_engine.core.errors import AvatarError, InputError
from avatar_engine.core.tokens import shorten
from avatar_engine.models import keys
from avatar_engine.models.chat import ContextError, ModelError, RefusedError, TransientError
from avatar_engine.models.endpoint import OPENAI_URL, Endpoint

_OVERFLOW = re.compile(
    r"context[ _](length|size|window)|maximum (model |context )length|max_model_len"
    r"|prompt is too long|too many (input )?tokens",
    re.I,
)
_SURE_OVERFLOW = re.compile("exceed_context_size_error|context_length_exceeded")
_NO_CREDIT = re.compile("insufficient_quota|not enough credits|credit balance is too low", re.I)
_WINDOW = re.compile(
    r'(?:context length is(?: only)?|"n_ctx":|model length of|max_model_len=)\s*(\d{2,8})'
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

    def post(self, path: str, body: Mapping[str, Any], seconds: float) -> dict[str, Any]:
        text = self.post_for_text(path, body, seconds)
        try:
            content = json.loads(text)
        except (ValueError, RecursionError):
            content = None
        if not isinstance(content, dict) or content.get("error"):
            raise self.garbled(text)
        return content

    def post_for_text(self, path: str, body: Mapping[str, Any], seconds: float) -> str:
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
            wait = _wait(response.headers)
            raise failure(self.name, response.status_code, text, wait, self._variable)
        return text

    def garbled(self, body: object) -> TransientError:
        said = shorten(keys.scrub(str(body)), 200)
        return TransientError(f"{self.name} sent a reply of an unknown form: {said}", billed=True)

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()


def failure(
    name: str, status: int, body: str, wait: float | None, variable: str = "OPENAI_API_KEY"
) -> AvatarError:
    """The message is the server's own, with what to do about it."""
    said = f"{name} answered {status}: {shorten(keys.scrub(_message(body)), 400).rstrip('.')}"
    if status == 402 or _NO_CREDIT.search(body):
        return ModelError(f"{said}. Its quota is used up (insufficient_quota): add credit.")
    if status in (401, 403):
        return ModelError(f"{said}. Check the key in {variable}.")
    if status in (404, 405) or status < 400:
        return ModelError(f"{said}. Check the model's name, and that --base-url ends in /v1.")
    # A 5xx about context can mean that parallel requests filled a cache that they share.
    overflow = _OVERFLOW if status < 500 else _SURE_OVERFLOW
    if status == 413 or (status != 429 and overflow.search(body)):
        window = _WINDOW.search(body)
        return ContextError(f"{said}.", int(window[1]) if window else None)
    if status in (408, 409, 429) or (status >= 500 and status != 501):
        return TransientError(said, wait)
    return RefusedError(said)


def _message(body: str) -> str:
    try:
        error = json.loads(body)
        error = error[0] if isinstance(error, list) and error else error
        error = error.get("error", error)
        return str(error if isinstance(error, str) else error["message"])
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return " ".join(body.split()) or "no reason given"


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
