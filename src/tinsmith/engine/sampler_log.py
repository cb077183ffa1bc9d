"""Logs how the built-in sampler is doing, now and then while it works."""

import copy
import logging
import time
from collections.abc import Callable

from tinsmith.core.protocols import Backend, Sampler

logger = logging.getLogger(__name__)

_PERIOD_SECONDS = 30.0


class SamplerLog:
    def __init__(
        self, backend: Backend, sampler: Sampler, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._backend = backend
        self._sampler = sampler
        self._clock = clock
        self._logged_at = clock()
        self._logged = copy.copy(sampler.stats)

    def stepped(self) -> None:
        if self._clock() - self._logged_at < _PERIOD_SECONDS:
            return
        self._logged_at = self._clock()
        stats = self._sampler.stats.since(self._logged)
        if not stats.generated_tokens:
            return
        self._logged = copy.copy(self._sampler.stats)
        parts = [f"{stats.tokens_per_second:.0f} tokens/s"]
        if stats.prompt_tokens:
            parts.append(f"prefix cache hit rate {stats.prefix_hit_rate:.0%}")
        parts += [f"{stats.preemptions} preemptions", f"KV cache {stats.cache_tokens:,} tokens"]
        peak = self._backend.peak_memory()
        if peak is not None:
            parts.append(f"peak memory {peak / 1e9:.1f} GB")
        logger.info("Sampling %s: %s", self._backend.info.name, ", ".join(parts))
