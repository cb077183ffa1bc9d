"""Runs one model's calls in order, and offloads its train state to disk when memory is short."""

import asyncio
import contextlib
import dataclasses
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from tinsmith.core.chat_format import ChatFormat
from tinsmith.core.errors import MemoryBudgetError, NotFoundError
from tinsmith.core.protocols import Backend
from tinsmith.core.weights import ModelSpec, ModelState
from tinsmith.engine.device_loop import UserDevice
from tinsmith.system.futures import spawn, without_error_log

if TYPE_CHECKING:  # The engine also runs where the store's libraries are not installed.
    from tinsmith.store.scratch import ScratchSpace

logger = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(frozen=True)
class OffloadPool:
    """The models that can be offloaded to make space for one another, and where they go.

    Engines that share a device's memory share one pool.
    """

    scratch: "ScratchSpace"
    idle_seconds: float  # A model is also offloaded after this long without a call.
    resident_models: "set[ModelQueue]" = field(default_factory=set)


class ModelQueue:
    """One model's queue of calls, and the whereabouts of its train state.

    The state is either *resident* in the backend or *offloaded* to a folder. Apart from `enqueue`
    and `offload`, the methods are for work that is at the head of the queue.
    """

    def __init__(
        self,
        model_id: str,
        spec: ModelSpec,
        backend: Backend,
        base_fingerprint: str | None,
        default_chat: ChatFormat,
        device: UserDevice,
        offload_pool: OffloadPool | None,
    ) -> None:
        self.spec = spec
        # The `forward_backward` calls that have failed since the last optimizer step. That step
        # reports them, because its gradient lacks theirs.
        self.failed_passes = 0
        self._model_id = model_id
        self._backend = backend
        self._base_fingerprint = base_fingerprint
        self._default_chat = default_chat
        self._chat = default_chat
        self._device = device
        self._pool = offload_pool
        self._tail: asyncio.Task[Any] | None = None  # The last call, unless the queue is empty.
        self._idle_timer: asyncio.TimerHandle | None = None
        self._last_used_at = 0.0
        # This is held while the state is used or moved. A model waits for another's lock only while
        # it is not resident itself, and only if the other is, so no two can wait for each other.
        self._state_lock = asyncio.Lock()
        self._is_resident = False
        self._offload_folder: Path | None = None

    def enqueue(self, work: Callable[[], Awaitable[T]]) -> Awaitable[T]:
        """Runs `work` after all earlier calls. A caller that stops waiting does not stop it."""

        async def run_after(previous: asyncio.Task[Any] | None) -> T:
            if previous:
                await asyncio.wait([previous])
                del previous  # Its result may be a copy of the weights.
            try:
                return await work()
            finally:
                if self._tail is asyncio.current_task():
                    self._on_queue_empty()

        if self._idle_timer:
            self._idle_timer.cancel()
        self._tail = spawn(run_after(self._tail))
        return without_error_log(asyncio.shield(self._tail))

    async def offload(self) -> bool:
        """Moves the state to disk between two calls, and returns whether its memory is free."""
        async with self._state_lock:
            return await self._offload_locked()

    async def create(self, create_in_backend: Callable[[], None]) -> None:
        """Runs a function that makes the train state on the device thread, once it fits."""
        async with self._state_lock:
            await self._make_resident(create_in_backend)

    def create_offloaded(self, folder: Path) -> None:
        """Takes over a folder as the model's state, which stays on disk until it is used."""
        self._offload_folder = folder

    def restore_in_backend(self, state: ModelState) -> None:
        """Gives the backend a state, and adopts its spec and chat format.

        Call this on the device thread.
        """
        self._backend.restore(self._model_id, state)
        self.spec = state.weights.spec
        self._chat = state.weights.chat or self._default_chat

    async def replace(self, state: ModelState) -> None:
        """Replaces the model's train state. If that fails, the model is as it was."""
        async with self._state_lock:
            self._check_created()
            try:
                await self._device.call_allocating(lambda: self.restore_in_backend(state))
                self._mark_resident()
            except MemoryBudgetError:
                # The two states do not fit together, so the old one waits on disk.
                if not await self._offload_locked():
                    raise
                await self._make_resident(lambda: self.restore_in_backend(state))

    @contextlib.asynccontextmanager
    async def resident(self) -> AsyncIterator[None]:
        """Loads the state if it is offloaded, and keeps it in the backend during the block."""
        async with self._state_lock:
            self._check_created()
            if self._pool and self._offload_folder:
                await self._make_resident(self._load_offloaded_state)
            self._last_used_at = time.monotonic()
            yield

    async def export(self, *, optimizer: bool) -> ModelState:
        """Returns a copy of the state that later training leaves alone."""
        async with self.resident():
            state = await self._device.call(
                lambda: self._backend.export(self._model_id, optimizer=optimizer)
            )
        return self._with_provenance(state)

    async def save(self, write: Callable[[ModelState], None]) -> None:
        """Calls `write` in a thread with the weights and the optimizer, copied only if need be."""
        async with self.resident():
            state = await self._device.call(
                lambda: self._backend.export(self._model_id, optimizer=True, copy=False)
            )
            await asyncio.to_thread(write, self._with_provenance(state))

    async def write_weights(self) -> Path:
        """Writes the weights to a new scratch folder. Offloaded ones are linked, and not loaded."""
        assert self._pool is not None
        if self._offload_folder:
            return await self._pool.scratch.link_weights(self._offload_folder)
        state = await self.export(optimizer=False)
        return await self._pool.scratch.write(state, self._backend.info.name)

    async def write_state(self, folder: Path, on_copied: Callable[[], None]) -> None:
        """Writes the whole train state to a folder.

        The model's next call may run once `on_copied` has been called. That is before the writing
        if there is memory for a copy, and after it otherwise.
        """
        assert self._pool is not None
        scratch = self._pool.scratch
        async with self._state_lock:
            self._check_created()
            if self._offload_folder:
                await scratch.link(self._offload_folder, folder)
                on_copied()
                return
            try:
                state = await self._snapshot(copy=True)
            except MemoryBudgetError:
                state = await self._snapshot(copy=False)
                await scratch.write(state, self._backend.info.name, folder)
                on_copied()
                return
        on_copied()
        await scratch.write(state, self._backend.info.name, folder)

    async def remove(self) -> None:
        """Frees the state, wherever it is."""
        async with self._state_lock:
            self._delete_offload_folder()
            await self._remove_from_backend()

    async def _snapshot(self, *, copy: bool) -> ModelState:
        """Returns the whole train state, with the pending gradient that `export` leaves out.

        Without `copy`, it may refer to the backend's own memory, so keep the lock while using it.
        """
        state = await self._device.call(lambda: self._backend.snapshot(self._model_id, copy=copy))
        return self._with_provenance(state)

    def _with_provenance(self, state: ModelState) -> ModelState:
        """Adds what a backend does not know: which base model it is, and the chat format."""
        weights = dataclasses.replace(
            state.weights,
            base_fingerprint=self._base_fingerprint,
            base_quantization=self._backend.info.quantization,
            chat=self._chat,
        )
        return dataclasses.replace(state, weights=weights)

    def _load_offloaded_state(self) -> None:
        """Reads straight into the backend, so a model that waits for memory holds none."""
        assert self._pool is not None
        assert self._offload_folder is not None
        with self._pool.scratch.open(self._offload_folder) as state:
            self.restore_in_backend(state)

    def _check_created(self) -> None:
        if not (self._is_resident or self._offload_folder):
            raise NotFoundError(f"model {self._model_id!r} could not be created")

    def _on_queue_empty(self) -> None:
        """Starts the timer that offloads an idle model. The next `enqueue` cancels it."""
        self._tail = None
        if self._pool and self._is_resident:
            loop = asyncio.get_running_loop()
            self._idle_timer = loop.call_later(self._pool.idle_seconds, self.enqueue, self.offload)

    async def _make_resident(self, create_in_backend: Callable[[], None]) -> None:
        """Runs `create_in_backend`, and offloads other models one by one until it fits."""
        while True:
            try:
                await self._device.call_allocating(create_in_backend)
            except MemoryBudgetError as error:
                victim = self._choose_victim(error.shortfall)
                if victim is None or not await victim.offload():
                    raise
            else:
                self._mark_resident()
                return

    def _choose_victim(self, shortfall_bytes: float) -> "ModelQueue | None":
        """Returns the model to offload next, or None if offloading them all would not be enough.

        Idle models go before busy ones, and then the least recently used goes first.
        """
        residents = self._pool.resident_models if self._pool else set()
        reclaimable_bytes = sum(model._backend.footprint(model.spec) for model in residents)
        if not residents or shortfall_bytes > reclaimable_bytes:
            return None
        return min(residents, key=lambda model: (model._tail is not None, model._last_used_at))

    def _mark_resident(self) -> None:
        self._is_resident = True
        self._last_used_at = time.monotonic()
        self._delete_offload_folder()
        if self._pool:
            self._pool.resident_models.add(self)

    async def _offload_locked(self) -> bool:
        """Does the work of `offload`, for a caller that already holds the state lock."""
        if self._pool and self._is_resident:
            state = await self._snapshot(copy=False)
            base_model = self._backend.info.name
            try:
                self._offload_folder = await self._pool.scratch.write(state, base_model)
                del state  # It refers to the memory that is about to be freed.
            except OSError as error:
                logger.warning(
                    "Model %s stays in memory, because it cannot be written: %s",
                    self._model_id,
                    error,
                )
            else:
                await self._remove_from_backend()
        return not self._is_resident

    async def _remove_from_backend(self) -> None:
        await self._device.call(lambda: self._backend.remove(self._model_id))
        self._is_resident = False
        if self._pool:
            self._pool.resident_models.discard(self)

    def _delete_offload_folder(self) -> None:
        if self._pool and self._offload_folder:
            self._pool.scratch.delete(self._offload_folder)
            self._offload_folder = None
