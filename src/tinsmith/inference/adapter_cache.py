"""The sampler's adapters on the device: made when they first run, and kept for a while after."""

import abc
import weakref
from typing import Generic

from tinsmith.core.errors import UserError
from tinsmith.core.weights import Weights
from tinsmith.inference.request import Adapter

_MEMORY_SHARE = 0.15  # of the memory that is free at start-up


class AdapterCache(abc.ABC, Generic[Adapter]):
    """An adapter lives while a request holds it. The latest are kept too, but never for longer than their `Weights`."""

    def __init__(self, free_bytes: int) -> None:
        self._limit = _MEMORY_SHARE * free_bytes
        self._alive: weakref.WeakValueDictionary[int, Adapter] = weakref.WeakValueDictionary()
        # With their bytes, the oldest first.
        self._kept: weakref.WeakKeyDictionary[Weights, tuple[Adapter, int]] = (
            weakref.WeakKeyDictionary()
        )

    def adapter(self, weights: Weights) -> Adapter:
        adapter = self._alive.get(weights.version)
        size = self._kept.pop(weights)[1] if weights in self._kept else self.device_bytes(weights)
        if keeps := size <= self._limit:
            self._trim(self._limit - size)
        adapter = adapter or self._copy_to_device(weights)
        if adapter is None:
            self.release()
            adapter = self._copy_to_device(weights)
        if adapter is None:
            raise UserError(
                f"the server has no memory for these weights, which take {size / 1e9:.2f} GB. "
                "Try again when it is less busy, or lower the rank."
            )
        self._alive[weights.version] = adapter
        if keeps:
            self._kept[weights] = adapter, size
        return adapter

    def is_loaded(self, weights: Weights) -> bool:
        return weights.version in self._alive

    def release(self) -> None:
        """Frees those that no request holds."""
        self._kept.clear()

    def _trim(self, limit: float) -> None:
        sizes = [(weights, size) for weights, (_, size) in self._kept.items()]
        excess = sum(size for _, size in sizes) - limit
        for weights, size in sizes:
            if excess > 0:
                del self._kept[weights]
                excess -= size

    @abc.abstractmethod
    def device_bytes(self, weights: Weights) -> int:
        """Returns the bytes that a copy takes on the device."""

    @abc.abstractmethod
    def _copy_to_device(self, weights: Weights) -> Adapter | None:
        """None if it does not fit."""
