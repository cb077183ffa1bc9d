"""One model's queue: its calls run in order, and its state waits on disk while nobody makes any."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from tinsmith.core.errors import NotFoundError
from tinsmith.core.protocols import Backend
from tinsmith.core.weights import ModelSpec
from tinsmith.engine.device import Device

if TYPE_CHECKING:  # the engine also runs where the store's libraries are not installed
    from tinsmith.store.scratch import Scratch

logger = logging.getLogger(__name__)

T = TypeVar("T")
F = TypeVar("F", bound=asyncio.Future[Any])


@dataclass(frozen=True)
class Parking:
    """A script that exits does not close its session, and looks the same as one on a laptop that is asleep."""

    scratch: "Scratch"
    idle_seconds: float


class ModelQueue:
    def __init__(
        self, model_id: str, spec: ModelSpec, backend: Backend, device: Device, parking: Parking | None
    ) -> None:
        self.spec = spec
        self.failed_passes = 0
        self._id = model_id
        self._backend = backend
        self._device = device
        self._parking = parking
        self._last: asyncio.Task[Any] | None = None
        self._idle: asyncio.TimerHandle | None = None
        self._in_backend = False
        self._parked_as: str | None = None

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

    # The rest are for work that has its turn.

    async def create(self, create: Callable[[], None]) -> None:
        await self._device.call(create)
        self._in_backend = True

    async def call(self, function: Callable[[], T]) -> T:
        await self.make_resident()
        return await self._device.call(function)

    async def make_resident(self) -> None:
        if self._parking and self._parked_as:
            state = await self._parking.scratch.read(self._parked_as)
            await self.create(lambda: self._backend.restore(self._id, state))
            self._leave_disk()
        if not self._in_backend:
            raise NotFoundError(f"model {self._id!r} could not be created")

    async def remove(self) -> None:
        self._leave_disk()
        await self._leave_backend()

    def _drained(self) -> None:
        self._last = None
        if self._parking and self._in_backend:
            self._idle = asyncio.get_running_loop().call_later(self._parking.idle_seconds, self.enqueue, self._park)

    async def _park(self) -> None:
        assert self._parking is not None
        state = await self.call(lambda: self._backend.export(self._id, optimizer=True, gradient=True))
        try:
            self._parked_as = await self._parking.scratch.write(state)
        except OSError as error:
            logger.warning("Idle model %s stays in memory, because it cannot be written: %s", self._id, error)
        else:
            await self._leave_backend()

    async def _leave_backend(self) -> None:
        self._in_backend = False
        await self._device.call(lambda: self._backend.remove(self._id))

    def _leave_disk(self) -> None:
        if self._parking and self._parked_as:
            self._parking.scratch.delete(self._parked_as)
            self._parked_as = None


def spawn(coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    return _quiet(asyncio.create_task(coroutine))


def _quiet(future: F) -> F:
    """One error passes through several futures, and asyncio would log it for each that nobody awaits."""
    future.add_done_callback(lambda done: done.cancelled() or done.exception())
    return future
