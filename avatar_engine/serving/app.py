"""The HTTP server: its own routes, and the middleware around all of them.

A request passes `MetricsMiddleware`, then `GuardMiddleware`, and then reaches its route.
"""

import asyncio
import hmac
import ipaddress
import signal
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from typing import Any
from urllib.parse import urlsplit

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    generate_latest,
)
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.types import Message as ASGIMessage

from avatar_engine.core import images, workers
from avatar_engine.core.data import encodable
from avatar_engine.core.errors import InputError
from avatar_engine.core.record import RunRecord
from avatar_engine.serving.openai_routes import openai_routes
from avatar_engine.serving.schemas import Answer, Question, Receipt, RequestError, Verdict
from avatar_engine.serving.service import Service

_GRACE_SECONDS = 60

KEY, ADMIN_KEY = "AVATAR_API_KEY", "AVATAR_ADMIN_KEY"
_BODY_SECONDS = 60
_PUBLIC_PATHS = ("/health", "/docs", "/openapi.json")


def application(
    service: Service,
    key: str | None,
    admin_key: str | None,
    max_bytes: int,
    max_rate: int,
    mcp: Starlette | None = None,
) -> ASGIApp:
    registry = CollectorRegistry()
    app = FastAPI(
        title=f"avatar-engine: {service.current.record.task.name}",
        version=version("avatar-engine"),
        redoc_url=None,
        lifespan=mcp.router.lifespan_context if mcp else None,
        exception_handlers=dict.fromkeys(
            (RequestError, RequestValidationError, HTTPException), _handle_error
        ),
    )
    app.include_router(openai_routes(service))
    app.router.routes += mcp.routes if mcp else []

    @app.post("/v1/ask", response_model_exclude_none=True)
    async def ask(request: Question) -> Answer:
        """The answer, the ranked nodes and, if wanted, how it got there."""
        return await service.ask(request)

    @app.post("/v1/feedback")
    async def feedback(request: Verdict) -> Receipt:
        """Attach a score or the right answer to a reply, for the next run to learn from."""
        return await service.feedback(request)

    @app.get("/v1/images/{node:path}")
    def image(node: str) -> Response:
        """A node's image, upright and of a size that any page can show."""
        media_type, content = images.split_inline(images.for_model(service.image_file(node)))
        return Response(content, media_type=media_type)

    @app.get("/health")
    async def health() -> dict[str, str]:
        return _status(service.current.record)

    @app.post("/admin/reload")
    async def reload() -> dict[str, str]:
        """Serve whatever is now at the path that the server was started with."""
        return _status(await asyncio.wrap_future(workers.started(service.reload)))

    @app.post("/admin/rollback")
    async def rollback() -> dict[str, str]:
        """Go back to the actor that was served before the last reload."""
        return _status(await asyncio.wrap_future(workers.started(service.roll_back)))

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    guarded = GuardMiddleware(app, key, max_bytes, max_rate, admin_key)
    return MetricsMiddleware(guarded, service, registry)


def _status(record: RunRecord) -> dict[str, str]:
    return {"status": "ok", "run": record.id, "policy": record.policy_id}


def listening(host: str, port: int, key: str | None) -> socket.socket:
    """A socket that listens. An address that other machines can reach needs a key."""
    if key is None and not _is_loopback(host):
        raise InputError(f"other machines can reach {host}, so set {KEY} to a secret for clients.")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, OverflowError) as error:
        cause = getattr(error, "strerror", error)
        raise InputError(f"cannot listen on {host}: {cause}. Try another --port.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener


def run(app: ASGIApp, listener: socket.socket) -> None:
    """Until SIGTERM or Ctrl-C. Requests under way are then finished."""
    options: dict[str, Any] = {"log_level": "warning", "access_log": False, "ws": "none"}
    config = uvicorn.Config(app, timeout_graceful_shutdown=_GRACE_SECONDS, **options)
    server = uvicorn.Server(config)
    with _ended_by_sigterm(server):
        server.run([listener])


@contextmanager
def _ended_by_sigterm(server: uvicorn.Server) -> Iterator[None]:
    """Having stopped, uvicorn raises the signal again, which would end the process unsaved."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


async def _handle_error(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        problems = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors()[:5])
        message = "; ".join(problems).replace("Value error, ", "")[:1000]
        if "json" not in request.headers.get("content-type", ""):
            message = "send JSON, with the header Content-Type: application/json"
        error = RequestError(400, "invalid_request", encodable(f"{message}."))
    elif isinstance(error, HTTPException):
        error = RequestError(error.status_code, "invalid_request", f"{error.detail}. See /docs.")
    assert isinstance(error, RequestError)
    return _error_response(error)


def _is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def _error_response(error: RequestError) -> JSONResponse:
    headers = {"WWW-Authenticate": "Bearer"} if error.status == 401 else {}
    headers |= {"Retry-After": "1"} if error.code in ("queue_full", "rate_limit_exceeded") else {}
    return JSONResponse(error.body, error.status, headers)


class GuardMiddleware:
    """Checks a request before it is parsed: the key, the host, the rate and the size."""

    def __init__(
        self,
        app: ASGIApp,
        key: str | None,
        max_bytes: int,
        max_rate: int,
        admin_key: str | None = None,
    ) -> None:
        self._admin_key = admin_key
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
        except RequestError as error:
            return await _error_response(error)(scope, receive, send)
        except ClientDisconnect:
            return None

        async def again() -> ASGIMessage:
            return unread.pop() if unread else await receive()

        return await self._app(scope, again, send)

    def _admit(self, path: str, headers: Headers) -> None:
        if path.startswith("/admin/"):
            if self._admin_key is None:
                raise RequestError(403, "forbidden", f"this route is off. Set {ADMIN_KEY} for it.")
            _authorize(headers, self._admin_key, ADMIN_KEY)
        elif self._key is None:
            # Otherwise a web page could reach it, through a name that resolves to this machine.
            places = (f"//{headers.get('host', 'localhost')}", headers.get("origin", "//localhost"))
            if not all(_is_loopback(_host(place)) for place in places):
                raise RequestError(403, "forbidden", f"to be reached by that name, set {KEY}.")
        elif path not in _PUBLIC_PATHS:
            _authorize(headers, self._key, "KEY")

    def _count(self) -> None:
        """All clients share one allowance, which holds a second's worth."""
        earned = ((now := time.monotonic()) - self._last) * self._max_rate
        self._allowed, self._last = min(self._max_rate, self._allowed + earned), now
        if self._allowed < 1:
            message = f"the limit is {self._max_rate:,} requests a second (--max-rate)."
            raise RequestError(429, "rate_limit_exceeded", message)
        self._allowed -= 1

    async def _body(self, request: Request) -> bytes:
        body = bytearray()
        try:
            async with asyncio.timeout(_BODY_SECONDS):
                async for part in request.stream():
                    body += part
                    if len(body) > self._max_bytes:
                        message = (
                            f"a request can have up to {self._max_bytes:,} bytes (--max-bytes)."
                        )
                        raise RequestError(413, "request_too_large", message)
        except TimeoutError:
            message = f"send the whole request within {_BODY_SECONDS} seconds."
            raise RequestError(408, "timeout", message) from None
        return bytes(body)


def _authorize(headers: Headers, key: str, name: str) -> None:
    scheme, _, given = headers.get("authorization", "").partition(" ")
    if not hmac.compare_digest(given.strip().encode(), key.encode()) or scheme.lower() != "bearer":
        raise RequestError(401, "invalid_api_key", f"send Authorization: Bearer {name}.")


def _host(url: str) -> str | None:
    try:
        return urlsplit(url).hostname
    except ValueError:
        return None


class MetricsMiddleware:
    """Counts and times requests, for Prometheus.

    Only routes are labels, since a client could make up any number of paths.
    """

    def __init__(self, app: ASGIApp, service: Service, registry: CollectorRegistry) -> None:
        self._app, labels = app, ["route", "status"]
        self._count = Counter("avatar_requests", "Requests answered.", labels, registry=registry)
        self._seconds = Histogram(
            "avatar_request_seconds", "Time to reply.", ["route"], registry=registry
        )
        gauges = {
            "queued": ("Requests waiting for the actor.", lambda: service.queued),
            "unstored": ("Rows waiting for the store.", lambda: service.unstored),
            "model_tokens": ("Tokens spent so far.", lambda: service.budget.total.tokens),
            "model_dollars": ("Money spent so far.", lambda: service.budget.total.cost),
        }
        for name, (meaning, value) in gauges.items():
            Gauge(f"avatar_{name}", meaning, registry=registry).set_function(value)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = time.perf_counter()

        async def measuring_send(message: ASGIMessage) -> None:
            if message["type"] == "http.response.start":
                route = getattr(scope.get("route"), "path", "other")
                self._count.labels(route, message["status"]).inc()
                self._seconds.labels(route).observe(time.perf_counter() - started)
            await send(message)

        await self._app(scope, receive, measuring_send)
