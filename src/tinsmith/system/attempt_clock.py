"""Lets an environment tell its attempt's clock which waits are no doing of the model's."""

import asyncio
import contextlib
import contextvars
from collections.abc import AsyncIterator
from contextlib import AbstractContextManager
from typing import Protocol


class Clock(Protocol):
    """The clock of `rollout.timeout`."""

    def paused(self) -> AbstractContextManager[None]: ...

    def external(self, after: float) -> AbstractContextManager[None]: ...


# The clock of the attempt that is running. The checks at the start of a run have none.
current: contextvars.ContextVar[Clock | None] = contextvars.ContextVar("clock", default=None)


def paused() -> AbstractContextManager[None]:
    """Stops the clock, for a wait that has a limit of its own."""
    clock = current.get()
    return clock.paused() if clock else contextlib.nullcontext()


def external(after: float = 0) -> AbstractContextManager[None]:
    """Marks a wait for a service. The clock runs, but what passes `after` seconds is not blamed on the reply."""
    clock = current.get()
    return clock.external(after) if clock else contextlib.nullcontext()


@contextlib.asynccontextmanager
async def slot(slots: asyncio.Semaphore) -> AsyncIterator[None]:
    """Holds one of the slots. The clock stops in the queue, so that slow replies cannot time out those behind them."""
    with paused():
        await slots.acquire()
    try:
        yield
    finally:
        slots.release()
