"""The weights behind sampling clients: the most recently used in memory, older ones on disk, the oldest gone."""

import asyncio
import logging
import uuid
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from pathlib import Path

from tinsmith.core.errors import NotFoundError
from tinsmith.core.weights import ModelState, Weights
from tinsmith.store.scratch import ScratchSpace

logger = logging.getLogger(__name__)

MAX_SAMPLERS_PER_MODEL = 200  # for each model


@dataclass(eq=False)
class _Entry:
    size: int
    weights: Weights | None
    lingering: Callable[
        [], Weights | None
    ]  # a sample may still be using them, and then they need not be read again
    users: set[str]  # it counts against the space of each, and expires only when it has for all
    folder: Path | None = None
    journalled: bool = False  # the folder is then the journal's, to delete
    lasting: bool = False
    parked: bool = False
    loading: asyncio.Lock = field(default_factory=asyncio.Lock)


class SamplerWeightsCache:
    """Clients never say that they are done with a snapshot, and an RL loop makes one at every step.

    Memory is shared, since a snapshot that leaves it is still on disk. Each user has `disk_bytes` of their own.
    """

    def __init__(self, scratch: ScratchSpace, memory_bytes: int, disk_bytes: int) -> None:
        self._scratch = scratch
        self._memory_bytes = memory_bytes
        self._disk_bytes = disk_bytes
        self._entries: OrderedDict[Hashable, _Entry] = (
            OrderedDict()
        )  # the least recently used first
        self._trimming: asyncio.Task[None] | None = None

    def __contains__(self, key: Hashable) -> bool:
        return key in self._entries

    def put(
        self, key: Hashable, weights: Weights, *, lasting: bool = False, user: str = ""
    ) -> None:
        """Never waits for the disk. A lasting snapshot does not expire, and does not count against the others."""
        self.discard(key)
        size = sum(array.nbytes for array in weights.tensors.values())
        self._entries[key] = _Entry(size, weights, weakref.ref(weights), {user}, lasting=lasting)
        self._start_trimming()

    async def get(self, key: Hashable) -> Weights:
        """What the key stands for at the moment this returns."""
        while not (entry := self._use(key)).weights:
            async with entry.loading:
                try:
                    entry.weights = entry.weights or entry.lingering()
                    if entry.folder and not entry.weights:
                        entry.weights = (await self._scratch.read(entry.folder)).weights
                        entry.lingering = weakref.ref(entry.weights)
                except Exception:
                    if self._entries.get(key) is entry:  # otherwise its folder was deleted under us
                        raise
            self._start_trimming()
        return entry.weights

    def adopt(self, key: Hashable, folder: Path, size: int, *, lasting: bool, user: str) -> None:
        """Takes up what `keep` wrote before a restart."""
        self._entries[key] = _Entry(
            size, None, lambda: None, {user}, folder, journalled=True, lasting=lasting
        )

    async def keep(self, key: Hashable, parent: Path) -> Path | None:
        """Moves its place on disk to a new folder of the journal, unless it is there. None if it has expired."""
        while entry := self._entries.get(key):
            async with entry.loading:
                if entry.journalled:
                    return entry.folder
                folder, spilled = parent / uuid.uuid4().hex, entry.folder
                try:
                    if spilled:
                        await self._scratch.link(spilled, folder)
                    else:
                        assert entry.weights is not None
                        await self._scratch.write(ModelState(entry.weights), folder=folder)
                except Exception:
                    if self._entries.get(key) is entry:  # otherwise its folder was deleted under us
                        raise
                    continue
                entry.folder, entry.journalled = folder, True
                if spilled:
                    self._scratch.delete(spilled)
                return folder
        return None

    def share(self, key: Hashable, user: str) -> None:
        """Keeps a snapshot for this user too, whatever its other users do."""
        entry = self._use(key)
        if user not in entry.users:
            entry.users.add(user)
            self._start_trimming()

    def let_expire(self, key: Hashable) -> None:
        if entry := self._entries.get(key):
            entry.lasting = False
            self._start_trimming()

    def park(self, key: Hashable) -> None:
        """Moves it to disk until it is next used."""
        if entry := self._entries.get(key):
            entry.parked = True
            self._start_trimming()

    def discard(self, key: Hashable) -> None:
        entry = self._entries.pop(key, None)
        if entry and entry.folder and not entry.journalled:
            self._scratch.delete(entry.folder)

    def expired(self) -> NotFoundError:
        return NotFoundError(
            "this sampling client has expired: "
            "the server keeps each training client's newest weights, and of the "
            f"others the {MAX_SAMPLERS_PER_MODEL} that were used last, "
            f"up to {self._disk_bytes / 1e9:.3g} GB for each user. "
            "To keep weights for good, name them with save_weights_for_sampler."
        )

    def _use(self, key: Hashable) -> _Entry:
        if key not in self._entries:
            raise self.expired()
        self._entries.move_to_end(key)
        self._entries[key].parked = False
        return self._entries[key]

    def _start_trimming(self) -> None:
        if self._trimming is None or self._trimming.done():
            self._trimming = asyncio.create_task(self._trim())

    async def _trim(self) -> None:
        while True:
            self._expire_oldest()
            held = [(key, entry) for key, entry in self._entries.items() if entry.weights]
            crowded = len(held) > 1 and sum(entry.size for _, entry in held) > self._memory_bytes
            leaving = [(key, entry) for key, entry in held if entry.parked] or (
                held if crowded else []
            )
            if not leaving:
                return
            key, entry = leaving[0]
            if entry.folder or not entry.weights:
                entry.weights = None
                continue
            try:
                async with entry.loading:
                    entry.folder = entry.folder or await self._scratch.write(
                        ModelState(entry.weights)
                    )
            except OSError as error:
                logger.warning(
                    "A sampler snapshot stays in memory, because it cannot be written: %s", error
                )
                return
            if self._entries.get(key) is not entry and not entry.journalled:
                self._scratch.delete(entry.folder)

    def _expire_oldest(self) -> None:
        keys_by_user = defaultdict(list)
        for key, entry in self._entries.items():
            if not entry.lasting:
                for user in entry.users:
                    keys_by_user[user].append(key)
        for user, keys in keys_by_user.items():
            excess = sum(self._entries[key].size for key in keys) - self._disk_bytes
            for key in keys[:-1]:
                if excess <= 0:
                    break
                entry = self._entries[key]
                excess -= entry.size
                entry.users.remove(user)
                if not entry.users:
                    self.discard(key)
