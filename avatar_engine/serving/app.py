"""The HTTP server."""

import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from typing import Any

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from avatar_engine.core.data import encodable
from avatar_engine.core.errors import InputError
from avatar_engine.serving import chat
from avatar_engine.serving.forms import Answer, Question, Receipt, RefusalError, Verdict
from avatar_engine.serving.guard import KEY, Guard, is_loopback, refused
from avatar_engine.serving.metrics import Measured
from avatar_engine.serving.service import Service

_GRACE_SECONDS = 60


def application(
    service: Service, key: str | None, max_bytes: int, max_rate: int, mcp: Starlette | None = None
) -> ASGIApp:
    record, registry = service.record, CollectorRegistry()
    app = FastAPI(
        title=f"avatar-engine: {record.task.name}",
        version=version("avatar-engine"),
        redoc_url=None,
        lifespan=mcp.router.lifespan_context if mcp else None,
        exception_handlers=dict.fromkeys(
            (RefusalError, RequestValidationError, HTTPException), _refuse
        ),
    )
    app.include_router(chat.routes(service))
    app.router.routes += mcp.routes if mcp else []

    @app.post("/v1/ask", response_model_exclude_none=True)
    async def ask(question: Question) -> Answer:
        """The answer, the ranked nodes and, if wanted, how it got there."""
        return await service.ask(question)

    @app.post("/v1/feedback")
    async def feedback(verdict: Verdict) -> Receipt:
        """Attach a score or the right answer to a reply, for the next run to learn from."""
        return await service.feedback(verdict)

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok", "run": record.id, "policy": record.policy_id}

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    return Measured(Guard(app, key, max_bytes, max_rate), service, registry)


def listening(host: str, port: int, key: str | None) -> socket.socket:
    if key is None and not is_loopback(host):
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


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        problems = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors()[:5])
        said = "; ".join(problems).replace("Value error, ", "")[:1000]
        if "json" not in request.headers.get("content-type", ""):
            said = "send JSON, with the header Content-Type: application/json"
        error = RefusalError(400, "invalid_request", encodable(f"{said}."))
    elif isinstance(error, HTTPException):
        error = RefusalError(error.status_code, "invalid_request", f"{error.detail}. See /docs.")
    assert isinstance(error, RefusalError)
    return refused(error)
