"""One model's queue: its calls run in order, and its state waits on disk while its memory is better used."""

import asyncio
import contextlib
import dataclasses
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from tinsmith.core.chat_format import ChatFormat
from tinsmith.core.errors import MemoryBudgetError, NotFoundError
from tinsmith.core.protocols import Backend
from tinsmith.core.weights import ModelSpec, ModelState
from tinsmith.engine.device_loop import Share

if TYPE_CHECKING:  # the engine also runs where the store's libraries are not installed
    from tinsmith.store.scratch import ScratchSpace

logger = logging.getLogger(__name__)

T = TypeVar("T")
F = TypeVar("F", bound=asyncio.Future[Any])


@dataclass(frozen=True)
class OffloadPool:
    """Engines that share a device's memory share one of these, so that any of their models can make room."""

    scratch: "ScratchSpace"
    idle_seconds: float
    residents: "set[ModelQueue]" = field(default_factory=set)


class ModelQueue:
    def __init__(
        self,
        model_id: str,
        spec: ModelSpec,
        backend: Backend,
        fingerprint: str | None,
        chat: ChatFormat,
        device: Share,
        parking: OffloadPool | None,
    ) -> None:
        self.spec = spec
        self.failed_passes = 0
        self._id = model_id
        self._backend = backend
        self._fingerprint = fingerprint
        self._default_chat = self._chat = chat
        self._device = device
        self._parking = parking
        self._last: asyncio.Task[Any] | None = None
        self._idle: asyncio.TimerHandle | None = None
        self._used_at = 0.0
        # Held while the state is used or moved. A model waits for another's only while it is itself out of the
        # backend, and only if the other is in, so no two can wait for each other.
        self._in_use = asyncio.Lock()
        self._in_backend = False
        self._parked_at: Path | None = None

    def enqueue(self, work: Callable[[], Awaitable[T]]) -> Awaitable[T]:
        """A caller that stops waiting does not stop the work."""

        async def in_turn(previous: asyncio.Task[Any] | None) -> T:
            if previous:
                await asyncio.wait([previous])
                del previous  # its result may be a copy of the weights
            try:
                return await work()
            finally:
                if self._last is asyncio.current_task():
                    self._drained()

        if self._idle:
            self._idle.cancel()
        self._last = spawn(in_turn(self._last))
        return _quiet(asyncio.shield(self._last))

    async def park(self) -> bool:
        """Moves the state to disk between two calls, and says whether its memory is free."""
        async with self._in_use:
            return await self._park()

    # The rest are for work that has its turn.

    async def create(self, create: Callable[[], None]) -> None:
        async with self._in_use:
            await self._enter_backend(create)

    def restore(self, state: ModelState) -> None:
        """Gives the backend the state, on the device's thread. The model goes on in the state's chat format."""
        self._backend.restore(self._id, state)
        self.spec = state.weights.spec
        self._chat = state.weights.chat or self._default_chat

    def start_parked(self, folder: Path) -> None:
        self._parked_at = folder

    async def replace(self, state: ModelState) -> None:
        """If this fails, the model is as it was."""
        async with self._in_use:
            self._check_created()
            try:
                await self._device.allocate(lambda: self.restore(state))
                self._entered_backend()
            except MemoryBudgetError:
                if not await self._park():
                    raise
                await self._enter_backend(lambda: self.restore(state))

    @contextlib.asynccontextmanager
    async def resident(self) -> AsyncIterator[None]:
        async with self._in_use:
            self._check_created()
            if self._parking and self._parked_at:
                await self._enter_backend(self._unpark)
            self._used_at = time.monotonic()
            yield

    async def call(self, function: Callable[[], T]) -> T:
        async with self.resident():
            return await self._device.call(function)

    async def export(self, *, optimizer: bool) -> ModelState:
        """Returns a copy of the state that later training leaves alone."""
        return self._with_origin(
            await self.call(lambda: self._backend.export(self._id, optimizer=optimizer))
        )

    async def write_weights(self) -> Path:
        """A new folder in scratch. Weights that are on disk do not pass through memory."""
        assert self._parking is not None
        if self._parked_at:
            return await self._parking.scratch.link_weights(self._parked_at)
        state = await self.export(optimizer=False)
        return await self._parking.scratch.write(state, self._backend.info.name)

    async def write_state(self, folder: Path, copied: Callable[[], None]) -> None:
        """Writes all of the state. The model's turn may end once `copied` has been called."""
        assert self._parking is not None
        scratch = self._parking.scratch
        async with self._in_use:
            self._check_created()
            if self._parked_at:
                await scratch.link(self._parked_at, folder)
                return copied()
            try:
                state = await self._capture(copy=True)
            except MemoryBudgetError:
                state = await self._capture(copy=False)
                await scratch.write(state, self._backend.info.name, folder)
                return copied()
        copied()
        await scratch.write(state, self._backend.info.name, folder)

    async def remove(self) -> None:
        async with self._in_use:
            self._leave_disk()
            await self._leave_backend()

    async def _capture(self, *, copy: bool) -> ModelState:
        return self._with_origin(
            await self._device.call(lambda: self._backend.snapshot(self._id, copy=copy))
        )

    def _with_origin(self, state: ModelState) -> ModelState:
        weights = dataclasses.replace(
            state.weights, base_fingerprint=self._fingerprint, chat=self._chat
        )
        return dataclasses.replace(state, weights=weights)

    def _unpark(self) -> None:
        """From the disk straight to the model's own memory, so that one which waits for room holds none."""
        assert self._parking is not None
        assert self._parked_at is not None
        with self._parking.scratch.open(self._parked_at) as state:
            self.restore(state)

    def _check_created(self) -> None:
        if not (self._in_backend or self._parked_at):
            raise NotFoundError(f"model {self._id!r} could not be created")

    def _drained(self) -> None:
        self._last = None
        if self._parking and self._in_backend:
            self._idle = asyncio.get_running_loop().call_later(
                self._parking.idle_seconds, self.enqueue, self.park
            )

    async def _enter_backend(self, create: Callable[[], None]) -> None:
        while True:
            try:
                await self._device.allocate(create)
                return self._entered_backend()
            except MemoryBudgetError as error:
                others = self._parking.residents if self._parking else ()
                if error.shortfall > sum(other._backend.footprint(other.spec) for other in others):
                    raise
                idlest = min(
                    others,
                    key=lambda other: (other._last is not None, other._used_at),
                    default=None,
                )
                if idlest is None or not await idlest.park():
                    raise

    def _entered_backend(self) -> None:
        self._in_backend, self._used_at = True, time.monotonic()
        self._leave_disk()
        if self._parking:
            self._parking.residents.add(self)

    async def _park(self) -> bool:
        if self._parking and self._in_backend:
            state = await self._capture(copy=False)
            try:
                self._parked_at = await self._parking.scratch.write(state, self._backend.info.name)
                del state
            except OSError as error:
                logger.warning(
                    "Model %s stays in memory, because it cannot be written: %s", self._id, error
                )
            else:
                await self._leave_backend()
        return not self._in_backend

    async def _leave_backend(self) -> None:
        await self._device.call(lambda: self._backend.remove(self._id))
        self._in_backend = False
        if self._parking:
            self._parking.residents.discard(self)

    def _leave_disk(self) -> None:
        if self._parking and self._parked_at:
            self._parking.scratch.delete(self._parked_at)
            self._parked_at = None


def spawn(coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    return _quiet(asyncio.create_task(coroutine))


def ready(result: T) -> asyncio.Future[T]:
    future = asyncio.get_running_loop().create_future()
    future.set_result(result)
    return future


async def ended(*futures: asyncio.Future[Any] | None) -> None:
    """Waits for them, however they end."""
    if running := [future for future in futures if future and not future.done()]:
        await asyncio.wait(running)


def _quiet(future: F) -> F:
    """One error passes through several futures, and asyncio would log it for each that nobody awaits."""
    future.add_done_callback(lambda done: done.cancelled() or done.exception())
    return future
