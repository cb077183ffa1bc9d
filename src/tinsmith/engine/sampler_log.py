"""Logs the built-in sampler's throughput and cache use, now and then while it works."""

import copy
import logging
import time
from collections.abc import Callable

from tinsmith.core.protocols import Backend, Sampler

logger = logging.getLogger(__name__)

_LOG_INTERVAL_SECONDS = 30.0


class SamplerLog:
    """Writes one line at a time about what a sampler has done since the previous line."""

    def __init__(
        self, backend: Backend, sampler: Sampler, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._backend = backend
        self._sampler = sampler
        self._clock = clock
        self._last_checked_at = clock()
        self._last_logged_stats = copy.copy(sampler.stats)

    def log_if_due(self) -> None:
        """Logs a line if the interval has passed and the sampler has generated anything."""
        if self._clock() - self._last_checked_at < _LOG_INTERVAL_SECONDS:
            return
        self._last_checked_at = self._clock()
        stats = self._sampler.stats.since(self._last_logged_stats)
        if not stats.generated_tokens:
            return
        self._last_logged_stats = copy.copy(self._sampler.stats)
        parts = [f"{stats.tokens_per_second:.0f} tokens/s"]
        if stats.prompt_tokens:
            parts.append(f"prefix cache hit rate {stats.prefix_hit_rate:.0%}")
        parts.append(f"{stats.preemptions} preemptions")
        parts.append(f"KV cache {stats.cache_tokens:,} tokens")
        peak_bytes = self._backend.peak_memory()
        if peak_bytes is not None:
            parts.append(f"peak memory {peak_bytes / 1e9:.1f} GB")
        logger.info("Sampling %s: %s", self._backend.info.name, ", ".join(parts))
