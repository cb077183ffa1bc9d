"""One device's memory, which the KV caches fill and give back when training or an adapter needs it."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Iterator
from typing import Protocol

import torch

from tinsmith.backends.torch.device import free_memory
from tinsmith.core.protocols import Pause

_PAUSE_SECONDS = 0.02


class ElasticCache(Protocol):
    """A sampler's KV cache. Any thread may call it."""

    @property
    def cache_bytes(self) -> int:
        """What it holds now."""

    @property
    def least_bytes(self) -> int:
        """What it should be left even while it is idle, for requests that arrive during a pass."""

    def demanded_bytes(self) -> int:
        """Returns what its running samples will need. Giving up more than the rest would preempt some."""

    def limit_bytes(self, most: float) -> None:
        """Keeps within `most` from now on, working memory included. It shrinks first, if it must."""


class MemoryPool:
    """The caches have equal shares of whatever is not claimed. There is one for each base model on the device."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._caches: dict[int, weakref.ref[ElasticCache]] = {}
        self._claims: dict[int, tuple[weakref.ref[object], float, bool]] = {}  # by the owner's id
        self._spending = threading.Lock()
        self._frozen_total: int | None = None

    def add_cache(self, cache: ElasticCache) -> None:
        self._caches[id(cache)] = weakref.ref(cache)
        self.rebalance()

    def total(self) -> int:
        """Returns the bytes that are free, or that a cache holds."""
        frozen = self._frozen_total
        if frozen is not None:
            return frozen
        return free_memory(self.device) + sum(cache.cache_bytes for cache in self._live_caches())

    def sampler_demand(self) -> int:
        """Returns the bytes that must be left, for every cache's share to hold its running samples."""
        caches = self._live_caches()
        return len(caches) * max((cache.demanded_bytes() for cache in caches), default=0)

    def sampler_floor(self) -> int:
        """Returns the same for idle caches."""
        caches = self._live_caches()
        return len(caches) * max((cache.least_bytes for cache in caches), default=0)

    def claim(self, owner: object, size: float, *, is_loan: bool = False) -> None:
        """Records that `owner` will allocate `size` more bytes. The next `rebalance` makes the caches leave them.

        A loan is a pass's activations. Those last for one micro-batch, and one runs at a time, so only the largest
        loan counts.
        """
        if size:
            self._claims[id(owner)] = weakref.ref(owner), size, is_loan
        else:
            self._claims.pop(id(owner), None)

    @property
    def is_lending(self) -> bool:
        return bool(self._live_claims(is_loan=True))

    def share(self) -> float:
        """Returns the bytes that each cache may have now."""
        claimed = sum(self._live_claims(is_loan=False)) + max(
            self._live_claims(is_loan=True), default=0
        )
        return max(self.total() - claimed, 0) / max(len(self._live_caches()), 1)

    def rebalance(self) -> None:
        """Holds each cache to its share. A sampler must not call it during a step, since it waits for the others."""
        if caches := self._live_caches():
            share = self.share()
            for cache in caches:
                cache.limit_bytes(share)

    @contextlib.contextmanager
    def spending_loan(self, pause: Pause | None = None) -> Iterator[None]:
        """Inside, a micro-batch allocates what it has claimed, which must not be counted a second time as used.

        It calls `pause` for as long as it waits for another base model's micro-batch to end.
        """
        while not self._spending.acquire(timeout=_PAUSE_SECONDS):
            if pause:
                pause()
        try:
            self._frozen_total = self.total()
            yield
        finally:
            self._frozen_total = None
            self._spending.release()

    def _live_caches(self) -> list[ElasticCache]:
        caches = []
        for key, reference in list(self._caches.items()):
            cache = reference()
            if cache is None:
                self._caches.pop(key, None)
            else:
                caches.append(cache)
        return caches

    def _live_claims(self, *, is_loan: bool) -> list[float]:
        sizes = []
        for key, (owner, size, loan) in list(self._claims.items()):
            if owner() is None:
                self._claims.pop(key, None)
            elif loan == is_loan:
                sizes.append(size)
        return sizes


def memory_pool(device: torch.device) -> MemoryPool:
    """All models on a GPU have one pool. On a CPU each has its own, as its cache takes only a small part of memory."""
    return _shared_pool(device) if device.type == "cuda" else MemoryPool(device)


_shared_pool = functools.cache(MemoryPool)
