"""Counts and times HTTP requests for Prometheus."""

import time

from prometheus_client import CollectorRegistry, Counter, Histogram
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tinsmith.server.urls import route_pattern

_BUCKET_SECONDS = (0.005, 0.025, 0.1, 0.25, 1, 5, 30, 120)


class RequestMetrics:
    """The metrics of HTTP requests, by route."""

    def __init__(self, registry: CollectorRegistry) -> None:
        self._requests = Counter(
            "tinsmith_requests", "HTTP requests.", ["route", "status"], registry=registry
        )
        self._seconds = Histogram(
            "tinsmith_request_seconds",
            "Time until a response starts.",
            ["route"],
            buckets=_BUCKET_SECONDS,
            registry=registry,
        )

    def record(self, route: str, status: int, seconds: float) -> None:
        self._requests.labels(route, status).inc()
        self._seconds.labels(route).observe(seconds)


class RequestMetricsMiddleware:
    """Records each request when its response starts."""

    def __init__(self, app: ASGIApp, metrics: RequestMetrics) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started_at = time.monotonic()

        async def record_and_send(message: Message) -> None:
            if message["type"] == "http.response.start":
                seconds = time.monotonic() - started_at
                self._metrics.record(route_pattern(scope), message["status"], seconds)
            await send(message)

        await self._app(scope, receive, record_and_send)
