"""A server's measures, for Prometheus."""

import time

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from avatar_engine.serving.service import Service


class Measured:
    """Wraps an app. Only routes are labels, since a client could make up any number of paths."""

    def __init__(self, app: ASGIApp, service: Service, registry: CollectorRegistry) -> None:
        self._app, labels = app, ["route", "status"]
        self._count = Counter("avatar_requests", "Requests answered.", labels, registry=registry)
        self._seconds = Histogram(
            "avatar_request_seconds", "Time to reply.", ["route"], registry=registry
        )
        gauges = {
            "queued": ("Requests waiting for the actor.", service.queue.qsize),
            "unstored": ("Rows waiting for the store.", lambda: service.spool.waiting),
            "model_tokens": ("Tokens spent so far.", lambda: service.spool.budget.total.tokens),
            "model_dollars": ("Money spent so far.", lambda: service.spool.budget.total.cost),
        }
        for name, (meaning, value) in gauges.items():
            Gauge(f"avatar_{name}", meaning, registry=registry).set_function(value)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = time.perf_counter()

        async def noting(message: Message) -> None:
            if message["type"] == "http.response.start":
                route = getattr(scope.get("route"), "path", "other")
                self._count.labels(route, message["status"]).inc()
                self._seconds.labels(route).observe(time.perf_counter() - started)
            await send(message)

        await self._app(scope, receive, noting)
