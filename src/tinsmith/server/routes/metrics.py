"""Prometheus metrics. They are totals for the whole server, and no label is a client's choice."""

from collections.abc import Iterator, Mapping

import psutil
from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from tinsmith.server.state import ServerState

# The fields of `SamplerStats` that are exported as counters, with their help texts.
_SAMPLER_COUNTERS = {
    "generated_tokens": "Tokens that have been sampled.",
    "seconds": "Time spent in the sampler's steps.",
    "prompt_tokens": "Tokens of prompts, counted once for each sample.",
    "prefilled_tokens": "Those of them that were computed, and not found in the prefix cache.",
    "preemptions": "Samples that had to give up their KV cache.",
    "recomputed_tokens": "Tokens computed again after that.",
}


def metrics_routes(state: ServerState, registry: CollectorRegistry) -> APIRouter:
    """Adds the server's own metrics to the registry, and returns the route that serves it."""
    router = APIRouter()
    registry.register(_StateCollector(state))

    @router.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    return router


def count_sessions(state: ServerState) -> dict[str, int]:
    """Returns the number of open sessions that are "active", and that are offloaded ("parked")."""
    unfinished = state.store.records.unfinished
    open_ids = [session_id for session_id in unfinished if session_id in state.sessions]
    num_active = sum(map(state.sessions.is_active, open_ids))
    return {"active": num_active, "parked": len(open_ids) - num_active}


class _StateCollector(Collector):
    """Reads the metrics from the server's state whenever they are scraped."""

    def __init__(self, state: ServerState) -> None:
        self._state = state

    def collect(self) -> Iterator[Metric]:
        yield self._token_counts()
        yield from self._sampler_metrics()
        yield self._peak_memory()
        yield from self._backlog_metrics()
        sessions = count_sessions(self._state)
        yield _gauge("tinsmith_sessions", "Sessions that are open.", "state", sessions)
        yield from _process_metrics()

    def _token_counts(self) -> Metric:
        counter = CounterMetricFamily(
            "tinsmith_tokens", "Tokens of finished requests.", labels=["model", "use"]
        )
        for engine in self._state.engines:
            for use, count in engine.token_counts.items():
                counter.add_metric([engine.info.name, use], count)
        return counter

    def _sampler_metrics(self) -> Iterator[Metric]:
        stats_by_model = {}
        for engine in self._state.engines:
            sampler_stats = engine.sampler_stats()
            if sampler_stats:
                stats_by_model[engine.info.name] = sampler_stats
        for field, help_text in _SAMPLER_COUNTERS.items():
            counter = CounterMetricFamily(f"tinsmith_sampler_{field}", help_text, labels=["model"])
            for model, stats in stats_by_model.items():
                counter.add_metric([model], getattr(stats, field))
            yield counter
        hit_rates = {model: stats.prefix_hit_rate for model, stats in stats_by_model.items()}
        yield _gauge(
            "tinsmith_prefix_cache_hit_rate", "Of all prompt tokens so far.", "model", hit_rates
        )
        sizes = {model: stats.cache_tokens for model, stats in stats_by_model.items()}
        yield _gauge("tinsmith_kv_cache_tokens", "The KV cache's present size.", "model", sizes)

    def _peak_memory(self) -> Metric:
        peaks = {}
        for engine in self._state.engines:
            peak_bytes = engine.peak_memory()
            if peak_bytes is not None:
                peaks[engine.info.name] = peak_bytes
        help_text = "The most that the server has had on the device."
        return _gauge("tinsmith_peak_memory_bytes", help_text, "model", peaks)

    def _backlog_metrics(self) -> Iterator[Metric]:
        backlogs = self._state.backlogs
        yield _gauge(
            "tinsmith_queued",
            "Training requests, and samples, that wait or run.",
            "kind",
            backlogs.totals(lambda user: user.queued_count),
        )
        yield _gauge(
            "tinsmith_queued_bytes",
            "Their bodies, and the most that samples may return.",
            "kind",
            backlogs.totals(lambda user: user.queued_bytes),
        )
        yield _gauge(
            "tinsmith_unread_bytes",
            "Replies that have not been fetched.",
            "kind",
            backlogs.totals(lambda user: user.unread_bytes),
        )


def _process_metrics() -> Iterator[Metric]:
    process = psutil.Process()
    resident_bytes = process.memory_info().rss
    cpu_times = process.cpu_times()
    cpu_seconds = cpu_times.user + cpu_times.system
    yield GaugeMetricFamily("process_resident_memory_bytes", "Resident memory.", resident_bytes)
    yield GaugeMetricFamily("process_open_fds", "Open files and sockets.", process.num_fds())
    yield CounterMetricFamily("process_cpu_seconds", "User and system time.", cpu_seconds)


def _gauge(name: str, help_text: str, label: str, values: Mapping[str, float]) -> Metric:
    """Returns a gauge with one label, from its value for each value of that label."""
    gauge = GaugeMetricFamily(name, help_text, labels=[label])
    for label_value, value in values.items():
        gauge.add_metric([label_value], value)
    return gauge
