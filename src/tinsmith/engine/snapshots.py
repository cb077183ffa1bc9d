"""The weights behind sampling clients: the most recently used in memory, older ones on disk, the oldest gone."""

import asyncio
import logging
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass

from tinsmith.core.errors import NotFoundError
from tinsmith.core.weights import ModelState, Weights
from tinsmith.store.scratch import Scratch

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class _Entry:
    size: int
    weights: Weights | None
    file: str | None = None


class Snapshots:
    """Clients never say that they are done with a snapshot, and an RL loop makes one at every step."""

    def __init__(self, scratch: Scratch, memory_bytes: int, disk_bytes: int) -> None:
        self._scratch = scratch
        self._memory_bytes = memory_bytes
        self._disk_bytes = disk_bytes
        self._entries: OrderedDict[Hashable, _Entry] = OrderedDict()  # the least recently used first
        self._loading = asyncio.Lock()
        self._trimming: asyncio.Task[None] | None = None

    def __contains__(self, key: Hashable) -> bool:
        return key in self._entries

    def add(self, key: Hashable, weights: Weights) -> None:
        """Never waits for the disk."""
        if key not in self._entries:
            self._entries[key] = _Entry(sum(array.nbytes for array in weights.tensors.values()), weights)
            self._start_trimming()

    async def get(self, key: Hashable) -> Weights:
        if self._use(key).weights is None:
            async with self._loading:
                entry = self._use(key)
                if entry.weights is None and entry.file:
                    entry.weights = (await self._scratch.read(entry.file)).weights
                    self._start_trimming()
        weights = self._use(key).weights
        assert weights is not None
        return weights

    def discard(self, key: Hashable) -> None:
        entry = self._entries.pop(key, None)
        if entry and entry.file:
            self._scratch.delete(entry.file)

    def _use(self, key: Hashable) -> _Entry:
        if key not in self._entries:
            raise NotFoundError(
                f"this sampling client has expired: the server keeps the {self._disk_bytes / 1e9:.3g} GB of weights "
                "that were used last. To keep weights for good, name them with save_weights_for_sampler."
            )
        self._entries.move_to_end(key)
        return self._entries[key]

    def _start_trimming(self) -> None:
        if self._trimming is None or self._trimming.done():
            self._trimming = asyncio.create_task(self._trim())

    async def _trim(self) -> None:
        while True:
            while len(self._entries) > 1 and sum(entry.size for entry in self._entries.values()) > self._disk_bytes:
                self.discard(next(iter(self._entries)))
            held = [(key, entry) for key, entry in self._entries.items() if entry.weights]
            if len(held) < 2 or sum(entry.size for _, entry in held) <= self._memory_bytes:
                return
            key, entry = held[0]
            if entry.file or not entry.weights:
                entry.weights = None
                continue
            try:
                entry.file = await self._scratch.write(ModelState(entry.weights))
            except OSError as error:
                logger.warning("A sampler snapshot stays in memory, because it cannot be written: %s", error)
                return
            if key not in self._entries:
                self._scratch.delete(entry.file)
