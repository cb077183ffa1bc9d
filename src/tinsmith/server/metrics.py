"""Prometheus metrics. They are totals for the whole server, and no label holds anything that a client chose."""

import time
from collections.abc import Iterator, Mapping

import psutil
from fastapi import APIRouter, Response
from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Counter,
    Histogram,
    Metric,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tinsmith.engine.sessions import Sessions
from tinsmith.server.errors import OPENAI_PREFIXES, TINKER_PREFIX
from tinsmith.server.middleware.body_limit import Backlogs

_BUCKETS = (0.005, 0.025, 0.1, 0.25, 1, 5, 30, 120)
_SAMPLER_COUNTS = {
    "generated_tokens": "Tokens that have been sampled.",
    "seconds": "Time spent in the sampler's steps.",
    "prompt_tokens": "Tokens of prompts, counted once for each sample.",
    "prefilled_tokens": "Those of them that were computed, and not found in the prefix cache.",
    "preemptions": "Samples that had to give up their KV cache.",
    "recomputed_tokens": "Tokens computed again after that.",
}


class Metrics(Collector):
    def __init__(self, sessions: Sessions, backlogs: Backlogs) -> None:
        self._sessions = sessions
        self._backlogs = backlogs
        self._registry = registry = CollectorRegistry()
        self.requests = Counter(
            "tinsmith_requests", "HTTP requests.", ["route", "status"], registry=registry
        )
        self.seconds = Histogram(
            "tinsmith_request_seconds",
            "Time until a response starts.",
            ["route"],
            buckets=_BUCKETS,
            registry=registry,
        )
        registry.register(self)

    def routes(self) -> APIRouter:
        router = APIRouter()

        @router.get("/metrics")
        async def metrics() -> Response:
            return Response(generate_latest(self._registry), media_type=CONTENT_TYPE_LATEST)

        return router

    def collect(self) -> Iterator[Metric]:
        tokens = CounterMetricFamily(
            "tinsmith_tokens", "Tokens of finished requests.", labels=["model", "use"]
        )
        for engine in self._sessions.engines:
            for use, count in engine.tokens.items():
                tokens.add_metric([engine.info.name, use], count)
        yield tokens
        yield from self._engine_metrics()

        kinds = {
            "training": self._backlogs.training.loads.values(),
            "sampling": self._backlogs.sampling.loads.values(),
        }
        counts = {kind: sum(load.count for load in loads) for kind, loads in kinds.items()}
        sizes = {kind: sum(load.size for load in loads) for kind, loads in kinds.items()}
        yield _gauge(
            "tinsmith_queued", "Training requests, and samples, that wait or run.", "kind", counts
        )
        yield _gauge(
            "tinsmith_queued_bytes",
            "Their bodies, and the most that samples may return.",
            "kind",
            sizes,
        )
        unread = {kind: sum(load.unread_size for load in loads) for kind, loads in kinds.items()}
        yield _gauge("tinsmith_unread_bytes", "Replies that have not been fetched.", "kind", unread)

        yield _gauge(
            "tinsmith_sessions", "Sessions that are open.", "state", session_counts(self._sessions)
        )

        process = psutil.Process()
        yield GaugeMetricFamily(
            "process_resident_memory_bytes", "Resident memory.", process.memory_info().rss
        )
        yield GaugeMetricFamily("process_open_fds", "Open files and sockets.", process.num_fds())
        yield CounterMetricFamily(
            "process_cpu_seconds", "User and system time.", sum(process.cpu_times()[:2])
        )

    def _engine_metrics(self) -> Iterator[Metric]:
        engines = {engine.info.name: engine for engine in self._sessions.engines}
        stats = {name: each for name, engine in engines.items() if (each := engine.sampler_stats())}
        for field, meaning in _SAMPLER_COUNTS.items():
            counter = CounterMetricFamily(f"tinsmith_sampler_{field}", meaning, labels=["model"])
            for name, each in stats.items():
                counter.add_metric([name], getattr(each, field))
            yield counter
        hit_rates = {name: each.prefix_hit_rate for name, each in stats.items()}
        yield _gauge(
            "tinsmith_prefix_cache_hit_rate", "Of all prompt tokens so far.", "model", hit_rates
        )
        sizes = {name: each.cache_tokens for name, each in stats.items()}
        yield _gauge("tinsmith_kv_cache_tokens", "The KV cache's present size.", "model", sizes)
        peaks = {
            name: peak
            for name, engine in engines.items()
            if (peak := engine.peak_memory()) is not None
        }
        yield _gauge(
            "tinsmith_peak_memory_bytes",
            "The most that the server has had on the device.",
            "model",
            peaks,
        )


class Measuring:
    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start = time.monotonic()

        async def watched(message: Message) -> None:
            if message["type"] == "http.response.start":
                route = route_of(scope)
                self._metrics.requests.labels(route, message["status"]).inc()
                self._metrics.seconds.labels(route).observe(time.monotonic() - start)
            await send(message)

        await self._app(scope, receive, watched)


def session_counts(sessions: Sessions) -> dict[str, int]:
    unfinished = [each for each in sessions.store.records.unfinished if each in sessions]
    active = sum(map(sessions.is_active, unfinished))
    return {"active": active, "parked": len(unfinished) - active}


def route_of(scope: Scope) -> str:
    """Its pattern, since the path itself may hold an id."""
    if (route := scope.get("route")) is None:
        return "none"
    pattern: str = route.path.removeprefix(TINKER_PREFIX)
    return (
        f"/v1{pattern}"
        if scope["path"].startswith(OPENAI_PREFIXES) and pattern not in OPENAI_PREFIXES
        else pattern
    )


def _gauge(name: str, meaning: str, label: str, values: Mapping[str, float]) -> Metric:
    gauge = GaugeMetricFamily(name, meaning, labels=[label])
    for key, value in values.items():
        gauge.add_metric([key], value)
    return gauge
