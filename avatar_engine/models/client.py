"""Posting JSON to a server through the `openai` client.

That package is slow to import, so import this module only where a server is about to be called.
"""

import json
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from functools import cache
from ssl import SSLContext
from typing import Any

import httpx2
import openai

from avatar_engine.core.errors import AvatarError, InputError
from avatar_engine.core.tokens import shorten
from avatar_engine.models import keys
from avatar_engine.models.chat import Request, TransientError
from avatar_engine.models.completions import UNKNOWN_FORM
from avatar_engine.models.endpoint import OPENAI_URL, Endpoint
from avatar_engine.models.server_errors import ServerError, failure

Gather = Callable[[Iterable[Mapping[str, Any]]], dict[str, Any] | None]
"""From a stream's events to the body that they add up to, or to None if they broke off."""

_CONNECT_SECONDS = 10
_LEFT_OUT = ("Authorization", "x-stainless-retry-count", "x-stainless-read-timeout")


@dataclass
class _TimedBody(httpx2.SyncByteStream):
    """A response's body that must end by a deadline. Keep-alive bytes restart a read time-out."""

    stream: httpx2.SyncByteStream
    deadline: float

    def __iter__(self) -> Iterator[bytes]:
        for part in self.stream:
            if time.monotonic() > self.deadline:
                raise httpx2.ReadTimeout("")
            yield part

    def close(self) -> None:
        self.stream.close()


class _OpenAI(openai.OpenAI):
    """A client that does not retry, follows no redirect, and takes no header from the environment.

    The server can be anyone's, so OPENAI_ORG_ID, OPENAI_CUSTOM_HEADERS and the like are not for it.
    """

    def __init__(self, url: str, headers: Mapping[str, str]) -> None:
        hooks = {"response": [self._limit_body]}
        http = httpx2.Client(verify=_ssl_context(), follow_redirects=False, event_hooks=hooks)
        super().__init__(api_key="unused", base_url=url, max_retries=0, http_client=http)
        self._own_headers: dict[str, str | openai.Omit] = dict.fromkeys(_LEFT_OUT, openai.omit)
        self._own_headers |= headers
        self._deadline = 0.0

    @property
    def default_headers(self) -> dict[str, str | openai.Omit]:
        return {"Content-Type": "application/json"}

    def exchange(self, url: str, body: Mapping[str, Any], seconds: float) -> httpx2.Response:
        """Post, one request at a time, and give the whole response."""
        content, options = json.dumps(body).encode(), self._begin(seconds)
        return self.post(url, cast_to=httpx2.Response, content=content, options=options)

    def events(self, url: str, body: Mapping[str, Any], seconds: float) -> openai.Stream[Any]:
        """The same, with the response's body left to be read."""
        return self.post(
            url,
            cast_to=object,
            content=json.dumps(body).encode(),
            options=self._begin(seconds),
            stream=True,
            stream_cls=openai.Stream[object],
        )

    def _begin(self, seconds: float) -> openai.RequestOptions:
        self._deadline = time.monotonic() + seconds
        timeout = httpx2.Timeout(seconds, connect=min(seconds, _CONNECT_SECONDS))
        return {"headers": self._own_headers, "timeout": timeout}

    def _limit_body(self, response: httpx2.Response) -> None:
        assert isinstance(response.stream, httpx2.SyncByteStream)
        response.stream = _TimedBody(response.stream, self._deadline)


class Client:
    """One server, for any number of threads. It raises the errors of `chat`.

    Each request borrows an `openai` client with one connection: a shared pool looks over all of its
    connections for every request, which is slow with dozens. Bodies are plain JSON both ways, since
    the typed methods take far more CPU time, and know only OpenAI's own fields.
    """

    def __init__(self, endpoint: Endpoint, name: str = "", key_header: str = "") -> None:
        self._url, key = endpoint.base_url or OPENAI_URL, endpoint.key()
        if self._url == OPENAI_URL and not key:
            raise InputError(
                f"{endpoint.model} needs a key in OPENAI_API_KEY, or for your own server its "
                "address, such as --base-url http://localhost:11434/v1."
            )
        self.name = f"{name or endpoint.model} at {self._url}"
        self._headers: dict[str, str] = {}
        if key and key_header:
            self._headers[key_header] = key
        elif key:
            self._headers["Authorization"] = f"Bearer {key}"
        self._variable = endpoint.api_key_env or "OPENAI_API_KEY"
        self._idle: list[_OpenAI] = []

    def post(
        self, path: str, body: Mapping[str, Any], seconds: float, request: Request | None = None
    ) -> dict[str, Any]:
        """`request` is the chat request that the body stands for."""
        return self._parsed(self.post_for_text(path, body, seconds, request), request)

    def post_for_text(
        self, path: str, body: Mapping[str, Any], seconds: float, request: Request | None = None
    ) -> str:
        with self._borrowed(request) as client:
            response = client.exchange(self._url + path, body, seconds)
        if response.status_code != 200:
            raise self._refusal(response, request)
        return _text(response)

    def stream(
        self, path: str, body: Mapping[str, Any], seconds: float, request: Request, gather: Gather
    ) -> dict[str, Any]:
        """As `post`, for a body that asks for a stream. A server may answer it in one piece."""
        with (
            self._borrowed(request) as client,
            client.events(self._url + path, body, seconds) as events,
        ):
            if "text/event-stream" not in events.response.headers.get("content-type", ""):
                return self._parsed(_text(events.response), request)
            try:
                content = gather(events)
            except UNKNOWN_FORM as error:
                raise self.garbled(error) from None
        if content is None:
            raise TransientError(f"{self.name} broke off its reply", billed=True)
        return self._checked(content, request)

    @contextmanager
    def _borrowed(self, request: Request | None) -> Iterator[_OpenAI]:
        try:
            client = self._idle.pop()
        except IndexError:
            client = _OpenAI(self._url, self._headers)
        try:
            yield client
        except openai.APIStatusError as error:
            raise self._refusal(error.response, request) from None
        except (openai.APIConnectionError, httpx2.RequestError) as error:
            cause = error.__cause__ if isinstance(error, openai.APIError) else None
            raise self._unanswered(cause or error) from None
        except openai.APIError as error:  # an event of a stream
            raise self._failure({"error": error.body}, request) from None
        finally:
            self._idle.append(client)

    def _parsed(self, text: str, request: Request | None) -> dict[str, Any]:
        try:
            return self._checked(json.loads(text), request)
        except (ValueError, RecursionError):
            raise self.garbled(text) from None

    def _checked(self, content: object, request: Request | None) -> dict[str, Any]:
        if not isinstance(content, dict) or content.get("error"):
            raise self._failure(content, request)
        return content

    def _failure(self, content: object, request: Request | None) -> AvatarError:
        """For an error inside a 200."""
        error = ServerError.read(200, json.dumps(content, ensure_ascii=False))
        return failure(self.name, error, request, self._variable)

    def _refusal(self, response: httpx2.Response, request: Request | None) -> AvatarError:
        wait = _retry_after(response.headers)
        error = ServerError.read(response.status_code, _text(response), wait)
        return failure(self.name, error, request, self._variable)

    def garbled(self, body: object) -> TransientError:
        """The error for a body of an unknown form."""
        text = shorten(keys.scrub(str(body)), 200)
        return TransientError(f"{self.name} sent a reply of an unknown form: {text}", billed=True)

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    def _unanswered(self, cause: BaseException) -> TransientError:
        if isinstance(cause, httpx2.ConnectError | httpx2.ConnectTimeout):
            return TransientError(
                f"cannot reach {self.name}: {cause}. Check that the server is running"
            )
        return TransientError(f"{self.name} gave no reply ({type(cause).__name__})", billed=True)


def _text(response: httpx2.Response) -> str:
    return response.read().decode("utf-8", "replace")


def _retry_after(headers: Mapping[str, str]) -> float | None:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        if re.fullmatch(r"[0-9]+(\.[0-9]*)?", value := headers.get(name, "").strip()):
            return float(value) * unit
    try:
        return max(0.0, (parsedate_to_datetime(value) - datetime.now(UTC)).total_seconds())
    except (ValueError, TypeError):
        return None


@cache
def _ssl_context() -> SSLContext:
    return httpx2.create_ssl_context()
