"""The sampler's adapters on the device: copied there when they first run, and cached afterwards."""

import abc
import weakref
from typing import Generic

from tinsmith.core.errors import UserError
from tinsmith.core.weights import Weights
from tinsmith.inference.request import Adapter

_MEMORY_SHARE = 0.15  # the cache's budget, as a share of the memory that is free at start-up


class AdapterCache(abc.ABC, Generic[Adapter]):
    """Keeps an adapter for as long as a request uses it, and recently used ones within a budget.

    The cache's keys are weak, so an adapter's memory is freed as soon as its `Weights` die.
    """

    def __init__(self, free_bytes: int) -> None:
        self._max_bytes = _MEMORY_SHARE * free_bytes
        # Every adapter that still exists, by version.
        self._loaded: weakref.WeakValueDictionary[int, Adapter] = weakref.WeakValueDictionary()
        # The cached adapters with their bytes, the least recently used first.
        self._recent: weakref.WeakKeyDictionary[Weights, tuple[Adapter, int]] = (
            weakref.WeakKeyDictionary()
        )

    def adapter(self, weights: Weights) -> Adapter:
        """Returns the weights on the device. Raises `UserError` if there is no memory for them."""
        adapter = self._loaded.get(weights.version)
        if weights in self._recent:
            _, size = self._recent.pop(weights)
        else:
            size = self.device_bytes(weights)
        is_cacheable = size <= self._max_bytes
        if is_cacheable:  # evict before the copy, which may need that memory
            self._evict_down_to(self._max_bytes - size)
        adapter = adapter or self._copy_to_device(weights)
        if adapter is None:
            self.release()
            adapter = self._copy_to_device(weights)
        if adapter is None:
            raise UserError(
                f"the server has no memory for these weights, which take {size / 1e9:.2f} GB. "
                "Try again when it is less busy, or lower the rank."
            )
        self._loaded[weights.version] = adapter
        if is_cacheable:
            self._recent[weights] = adapter, size
        return adapter

    def is_loaded(self, weights: Weights) -> bool:
        return weights.version in self._loaded

    def release(self) -> None:
        """Frees the adapters that no request is using."""
        self._recent.clear()

    def _evict_down_to(self, max_bytes: float) -> None:
        sizes = [(weights, size) for weights, (_, size) in self._recent.items()]
        excess = sum(size for _, size in sizes) - max_bytes
        for weights, size in sizes:
            if excess <= 0:
                break
            del self._recent[weights]
            excess -= size

    @abc.abstractmethod
    def device_bytes(self, weights: Weights) -> int:
        """Returns the bytes that a copy of the weights takes on the device."""

    @abc.abstractmethod
    def _copy_to_device(self, weights: Weights) -> Adapter | None:
        """Returns a copy of the weights on the device, or None if it does not fit."""
