"""Caches the weights behind sampling clients: recent ones in memory, and older ones on disk.

A client never says that it is done with its weights, and an RL loop publishes new ones at every
step. So the least recently used are offloaded to disk, and in the end they expire.
"""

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

MAX_SAMPLERS_PER_MODEL = 200


@dataclass(eq=False)
class _CachedWeights:
    num_bytes: int
    weights: Weights | None  # None while they are only on disk.
    # A running sample may keep offloaded weights alive, and then they need not be read again.
    weak_weights: Callable[[], Weights | None]
    # The weights count against each of these users' quotas, and expire when no user is left.
    users: set[str]
    folder: Path | None = None  # Where they are on disk, if they have been written.
    in_journal: bool = False  # The journal then owns the folder, and deletes it.
    is_pinned: bool = False
    wants_offload: bool = False  # They are to leave memory even if there is space for them.
    io_lock: asyncio.Lock = field(default_factory=asyncio.Lock)


class SamplerWeightsCache:
    """A two-tier LRU cache of weights.

    All users share `memory_bytes`, since weights that leave memory are still on disk. Each user has
    a quota of `disk_bytes`, past which their own oldest weights expire. *Pinned* weights never
    expire, and do not count against the quota.
    """

    def __init__(self, scratch: ScratchSpace, memory_bytes: int, disk_bytes: int) -> None:
        self._scratch = scratch
        self._memory_bytes = memory_bytes
        self._disk_bytes = disk_bytes
        self._entries = OrderedDict[Hashable, _CachedWeights]()  # The least recently used is first.
        self._eviction_task: asyncio.Task[None] | None = None

    def __contains__(self, key: Hashable) -> bool:
        return key in self._entries

    def put(self, key: Hashable, weights: Weights, *, pinned: bool = False, user: str = "") -> None:
        """Adds or replaces weights. Any eviction that this causes happens in the background."""
        self.discard(key)
        num_bytes = sum(array.nbytes for array in weights.tensors.values())
        weak_weights = weakref.ref(weights)
        self._entries[key] = _CachedWeights(
            num_bytes, weights, weak_weights, {user}, is_pinned=pinned
        )
        self._start_eviction()

    async def get(self, key: Hashable) -> Weights:
        """Returns the key's weights, from disk if need be. Raises `NotFoundError` if they expired.

        If the key is given new weights during the read, those are returned.
        """
        while True:
            entry = self._touch(key)
            if entry.weights:
                return entry.weights
            async with entry.io_lock:
                try:
                    await self._load(entry)
                except Exception:
                    if self._is_current(key, entry):  # Otherwise its folder was deleted meanwhile.
                        raise
            self._start_eviction()

    async def write_to_journal(self, key: Hashable, journal_folder: Path) -> Path | None:
        """Returns the weights' folder within a model's journal, or None if they have expired.

        The first call makes that folder, which replaces any copy in scratch space.
        """
        while key in self._entries:
            entry = self._entries[key]
            async with entry.io_lock:
                if entry.in_journal:
                    return entry.folder
                folder = journal_folder / uuid.uuid4().hex
                scratch_folder = entry.folder
                try:
                    if scratch_folder:
                        await self._scratch.link(scratch_folder, folder)
                    else:
                        assert entry.weights is not None
                        await self._scratch.write(ModelState(entry.weights), folder=folder)
                except Exception:
                    if self._is_current(key, entry):  # Otherwise its folder was deleted meanwhile.
                        raise
                    continue
                entry.folder = folder
                entry.in_journal = True
                if scratch_folder:
                    self._scratch.delete(scratch_folder)
                return folder
        return None

    def add_from_journal(
        self, key: Hashable, folder: Path, num_bytes: int, *, pinned: bool, user: str
    ) -> None:
        """Adds the weights that `write_to_journal` wrote before a restart, without reading them."""
        self._entries[key] = _CachedWeights(
            num_bytes,
            weights=None,
            weak_weights=lambda: None,
            users={user},
            folder=folder,
            in_journal=True,
            is_pinned=pinned,
        )

    def share(self, key: Hashable, user: str) -> None:
        """Counts weights against another user's quota too, and keeps them for that user."""
        entry = self._touch(key)
        if user not in entry.users:
            entry.users.add(user)
            self._start_eviction()

    def unpin(self, key: Hashable) -> None:
        if key in self._entries:
            self._entries[key].is_pinned = False
            self._start_eviction()

    def offload(self, key: Hashable) -> None:
        """Moves weights to disk in the background, until they are next used."""
        if key in self._entries:
            self._entries[key].wants_offload = True
            self._start_eviction()

    def discard(self, key: Hashable) -> None:
        entry = self._entries.pop(key, None)
        if entry and entry.folder and not entry.in_journal:
            self._scratch.delete(entry.folder)

    def expired_error(self) -> NotFoundError:
        return NotFoundError(
            "this sampling client has expired: the server keeps each training client's newest "
            f"weights, and of the others the {MAX_SAMPLERS_PER_MODEL} that were used last, "
            f"up to {self._disk_bytes / 1e9:.3g} GB for each user. "
            "To keep weights for good, name them with save_weights_for_sampler."
        )

    def _is_current(self, key: Hashable, entry: _CachedWeights) -> bool:
        return self._entries.get(key) is entry

    def _touch(self, key: Hashable) -> _CachedWeights:
        """Returns an entry, and marks it as the most recently used."""
        if key not in self._entries:
            raise self.expired_error()
        self._entries.move_to_end(key)
        entry = self._entries[key]
        entry.wants_offload = False
        return entry

    async def _load(self, entry: _CachedWeights) -> None:
        entry.weights = entry.weights or entry.weak_weights()
        if entry.folder and not entry.weights:
            state = await self._scratch.read(entry.folder)
            entry.weights = state.weights
            entry.weak_weights = weakref.ref(state.weights)

    def _start_eviction(self) -> None:
        if self._eviction_task is None or self._eviction_task.done():
            self._eviction_task = asyncio.create_task(self._evict())

    async def _evict(self) -> None:
        """Expires and offloads weights until the cache is within its limits."""
        while True:
            self._expire_over_quota()
            victim = self._next_to_offload()
            if victim is None:
                return
            key, entry = victim
            if entry.folder or not entry.weights:
                entry.weights = None
                continue
            # The weights are only written here. The next round frees them, unless they have been
            # used meanwhile and another entry is then the victim.
            try:
                async with entry.io_lock:
                    if not entry.folder:
                        entry.folder = await self._scratch.write(ModelState(entry.weights))
            except OSError as error:
                logger.warning(
                    "A sampler's weights stay in memory, because they cannot be written: %s", error
                )
                return
            if not self._is_current(key, entry) and not entry.in_journal:
                self._scratch.delete(entry.folder)

    def _next_to_offload(self) -> tuple[Hashable, _CachedWeights] | None:
        """Returns an entry that should leave memory, if there is one.

        A lone entry is not offloaded for its size, even if it exceeds the memory budget.
        """
        in_memory = [(key, entry) for key, entry in self._entries.items() if entry.weights]
        for key, entry in in_memory:
            if entry.wants_offload:
                return key, entry
        bytes_in_memory = sum(entry.num_bytes for _, entry in in_memory)
        if len(in_memory) > 1 and bytes_in_memory > self._memory_bytes:
            return in_memory[0]
        return None

    def _expire_over_quota(self) -> None:
        """Takes each user off their oldest weights until the rest fit. Their newest always stay."""
        keys_by_user = defaultdict(list)
        for key, entry in self._entries.items():
            if not entry.is_pinned:
                for user in entry.users:
                    keys_by_user[user].append(key)
        for user, keys in keys_by_user.items():
            excess_bytes = sum(self._entries[key].num_bytes for key in keys) - self._disk_bytes
            for key in keys[:-1]:
                if excess_bytes <= 0:
                    break
                entry = self._entries[key]
                excess_bytes -= entry.num_bytes
                entry.users.remove(user)
                if not entry.users:
                    self.discard(key)
