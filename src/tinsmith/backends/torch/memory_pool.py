"""Shares a device's memory: KV caches fill it, and shrink when training or adapters need it."""

import contextlib
import functools
import math
import threading
import weakref
from collections.abc import Iterator
from typing import NamedTuple, Protocol

import torch

from tinsmith.backends.torch.device import free_memory
from tinsmith.core.protocols import Pause

_PAUSE_SECONDS = 0.02


class ElasticCache(Protocol):
    """A sampler's KV cache that can grow and shrink. Any thread may call it."""

    @property
    def cache_bytes(self) -> int:
        """The bytes that the cache holds now."""

    @property
    def min_bytes(self) -> int:
        """The bytes that an idle cache should keep, for requests that arrive during training."""

    def demanded_bytes(self) -> int:
        """Returns the bytes that the running samples will need. With less, some are preempted."""

    def limit_bytes(self, max_bytes: float) -> None:
        """Keeps the cache and its working memory within `max_bytes`, shrinking now if need be."""


class _Claim(NamedTuple):
    owner: weakref.ref[object]
    nbytes: float
    is_loan: bool


class MemoryPool:
    """Gives each base model's KV cache on a device an equal share of the unclaimed memory."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._caches: dict[int, weakref.ref[ElasticCache]] = {}  # By the cache's `id`.
        self._claims: dict[int, _Claim] = {}  # By the owner's `id`.
        self._micro_batch_lock = threading.Lock()
        self._frozen_total: int | None = None

    def add_cache(self, cache: ElasticCache) -> None:
        """Gives a cache a share, for as long as the cache is alive."""
        self._caches[id(cache)] = weakref.ref(cache)
        self.rebalance()

    def total(self) -> int:
        """Returns the bytes that are free, or that a cache holds."""
        frozen_total = self._frozen_total  # Another thread may reset it.
        if frozen_total is not None:
            return frozen_total
        return free_memory(self.device) + sum(cache.cache_bytes for cache in self._live_caches())

    def sampler_demand(self) -> int:
        """Returns the unclaimed bytes at which every cache's share holds its running samples."""
        caches = self._live_caches()
        return len(caches) * max((cache.demanded_bytes() for cache in caches), default=0)

    def sampler_floor(self) -> int:
        """Returns the unclaimed bytes at which every cache's share is at least its `min_bytes`."""
        caches = self._live_caches()
        return len(caches) * max((cache.min_bytes for cache in caches), default=0)

    def claim(self, owner: object, size: float, *, is_loan: bool = False) -> None:
        """Records that `owner` will allocate `size` more bytes, replacing its earlier claim.

        The next `rebalance` makes the caches leave those bytes free. A *loan* is a claim for a
        micro-batch's activations. One micro-batch runs at a time, so only the largest loan counts.
        """
        if size:
            self._claims[id(owner)] = _Claim(weakref.ref(owner), size, is_loan)
        else:
            self._claims.pop(id(owner), None)

    @property
    def is_lending(self) -> bool:
        """Whether a training request has a loan."""
        return bool(self._claimed_sizes(is_loan=True))

    def bytes_per_cache(self) -> float:
        """Returns the bytes that each cache may have now."""
        lasting = sum(self._claimed_sizes(is_loan=False))
        largest_loan = max(self._claimed_sizes(is_loan=True), default=0)
        unclaimed = max(self.total() - (lasting + largest_loan), 0)
        return unclaimed / max(len(self._live_caches()), 1)

    def rebalance(self) -> None:
        """Limits each cache to its share.

        A sampler must not call this during a step, because it waits for every sampler's step.
        """
        caches = self._live_caches()
        if caches:
            max_bytes = self.bytes_per_cache()
            for cache in caches:
                cache.limit_bytes(max_bytes)

    @contextlib.contextmanager
    def vacated(self) -> Iterator[None]:
        """Keeps the caches empty during the block, in which another base model can load."""
        self.claim(self, math.inf)
        try:
            self.rebalance()
            yield
        finally:
            self.claim(self, 0)
            self.rebalance()

    @contextlib.contextmanager
    def using_loan(self, pause: Pause | None = None) -> Iterator[None]:
        """Covers one micro-batch, while it allocates the memory of its loan.

        `total` is frozen meanwhile, or that memory would count both as claimed and as used. `pause`
        is called repeatedly while waiting for another base model's micro-batch to end.
        """
        while not self._micro_batch_lock.acquire(timeout=_PAUSE_SECONDS):
            if pause:
                pause()
        try:
            self._frozen_total = self.total()
            yield
        finally:
            self._frozen_total = None
            self._micro_batch_lock.release()

    def _live_caches(self) -> list[ElasticCache]:
        caches = []
        for key, reference in list(self._caches.items()):
            cache = reference()
            if cache is None:
                self._caches.pop(key, None)
            else:
                caches.append(cache)
        return caches

    def _claimed_sizes(self, *, is_loan: bool) -> list[float]:
        sizes = []
        for key, claim in list(self._claims.items()):
            if claim.owner() is None:
                self._claims.pop(key, None)
            elif claim.is_loan == is_loan:
                sizes.append(claim.nbytes)
        return sizes


def memory_pool(device: torch.device) -> MemoryPool:
    """Returns the pool for a new model. All models on a GPU share one.

    On a CPU each model has its own, because its cache takes only a small part of the memory.
    """
    return _shared_pool(device) if device.type == "cuda" else MemoryPool(device)


_shared_pool = functools.cache(MemoryPool)
