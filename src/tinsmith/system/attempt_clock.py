"""Lets graders and sandboxes tell the running attempt's clock which waits the model did not cause.

The clock enforces `rollout.timeout`, and `rollout.attempt.Attempt` implements it. The functions
here do nothing outside an attempt, such as in the checks at the start of a run.
"""

import asyncio
import contextlib
import contextvars
from collections.abc import AsyncIterator
from contextlib import AbstractContextManager
from typing import Protocol


class Clock(Protocol):
    """An attempt's clock, as far as the functions of this module need it."""

    def paused(self) -> AbstractContextManager[None]: ...

    def external(self, after: float) -> AbstractContextManager[None]: ...


# The clock of the attempt that the current task belongs to, if any.
current: contextvars.ContextVar[Clock | None] = contextvars.ContextVar("clock", default=None)


def paused() -> AbstractContextManager[None]:
    """Stops the clock during a wait that has a time limit of its own."""
    clock = current.get()
    return clock.paused() if clock else contextlib.nullcontext()


def external(after: float = 0) -> AbstractContextManager[None]:
    """Marks a wait for an outside service.

    The clock keeps running, but the time beyond `after` seconds is not blamed on the reply.
    """
    clock = current.get()
    return clock.external(after) if clock else contextlib.nullcontext()


@contextlib.asynccontextmanager
async def slot(slots: asyncio.Semaphore) -> AsyncIterator[None]:
    """Acquires the semaphore for the block, and stops the clock during the wait for it.

    Otherwise slow replies could time out the attempts that wait behind them.
    """
    with paused():
        await slots.acquire()
    try:
        yield
    finally:
        slots.release()
