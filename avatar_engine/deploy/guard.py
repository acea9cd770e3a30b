"""What a request must pass before it is parsed: the key, the host and the size."""

import hmac
import ipaddress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from avatar_engine.deploy.forms import RefusalError

KEY = "AVATAR_API_KEY"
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
    headers = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}
    return JSONResponse({"error": said}, error.status, headers.get(error.status))


class Guard:
    def __init__(self, app: ASGIApp, key: str | None, max_bytes: int) -> None:
        self._app, self._key, self._max_bytes = app, key, max_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        try:
            self._admit(scope["path"], Headers(scope=scope))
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

    async def _body(self, request: Request) -> bytes:
        body = bytearray()
        async for part in request.stream():
            body += part
            if len(body) > self._max_bytes:
                said = f"a request can have up to {self._max_bytes:,} bytes (--max-bytes)."
                raise RefusalError(413, "request_too_large", said)
        return bytes(body)


def _host(url: str) -> str | None:
    try:
        return urlsplit(url).hostname
    except ValueError:
        return None
