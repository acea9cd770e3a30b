"""What a request must pass before it is parsed: the key, the host, the rate and the size."""

import asyncio
import hmac
import ipaddress
import time
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from avatar_engine.serving.forms import RefusalError

KEY = "AVATAR_API_KEY"
_BODY_SECONDS = 60
_OPEN = ("/health", "/docs", "/openapi.json")


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def refused(error: RefusalError) -> JSONResponse:
    """In the form of OpenAI's errors."""
    kind = "invalid_request_error" if error.status < 500 else "server_error"
    said = {"message": str(error), "type": kind, "param": None, "code": error.code}
    headers = {"WWW-Authenticate": "Bearer"} if error.status == 401 else {}
    headers |= {"Retry-After": "1"} if error.code in ("queue_full", "rate_limit_exceeded") else {}
    return JSONResponse({"error": said}, error.status, headers)


class Guard:
    def __init__(self, app: ASGIApp, key: str | None, max_bytes: int, max_rate: int) -> None:
        self._app, self._key, self._max_bytes, self._max_rate = app, key, max_bytes, max_rate
        self._allowed, self._last = float(max_rate), time.monotonic()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        try:
            self._admit(scope["path"], Headers(scope=scope))
            if scope["method"] == "POST":
                self._count()
            unread = [{"type": "http.request", "body": await self._body(Request(scope, receive))}]
        except RefusalError as error:
            return await refused(error)(scope, receive, send)
        except ClientDisconnect:
            return None

        async def again() -> Message:
            return unread.pop() if unread else await receive()

        return await self._app(scope, again, send)

    def _admit(self, path: str, headers: Headers) -> None:
        if self._key is None:
            # Otherwise a web page could reach it, through a name that resolves to this machine.
            places = (f"//{headers.get('host', 'localhost')}", headers.get("origin", "//localhost"))
            if not all(is_loopback(_host(place)) for place in places):
                raise RefusalError(403, "forbidden", f"to be reached by that name, set {KEY}.")
        elif path not in _OPEN:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            right = hmac.compare_digest(given.strip().encode(), self._key.encode())
            if not right or scheme.lower() != "bearer":
                raise RefusalError(401, "invalid_api_key", "send Authorization: Bearer KEY.")

    def _count(self) -> None:
        """All clients share one allowance, which holds a second's worth."""
        earned = ((now := time.monotonic()) - self._last) * self._max_rate
        self._allowed, self._last = min(self._max_rate, self._allowed + earned), now
        if self._allowed < 1:
            said = f"the limit is {self._max_rate:,} requests a second (--max-rate)."
            raise RefusalError(429, "rate_limit_exceeded", said)
        self._allowed -= 1

    async def _body(self, request: Request) -> bytes:
        body = bytearray()
        try:
            async with asyncio.timeout(_BODY_SECONDS):
                async for part in request.stream():
                    body += part
                    if len(body) > self._max_bytes:
                        said = f"a request can have up to {self._max_bytes:,} bytes (--max-bytes)."
                        raise RefusalError(413, "request_too_large", said)
        except TimeoutError:
            said = f"send the whole request within {_BODY_SECONDS} seconds."
            raise RefusalError(408, "timeout", said) from None
        return bytes(body)


def _host(url: str) -> str | None:
    try:
        return urlsplit(url).hostname
    except ValueError:
        return None
