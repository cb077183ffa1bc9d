"""Small asyncio helpers for work that goes on whether or not anyone awaits it."""

import asyncio
import weakref
from collections.abc import Coroutine, Hashable
from typing import Any, TypeVar

T = TypeVar("T")
FutureT = TypeVar("FutureT", bound=asyncio.Future[Any])


def spawn(coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """Starts a task whose error is not logged if nobody awaits it."""
    return without_error_log(asyncio.create_task(coroutine))


def without_error_log(future: FutureT) -> FutureT:
    """Stops asyncio from logging "exception was never retrieved" for a future, and returns it.

    One error often passes through several futures, of which only the last is awaited.
    """
    future.add_done_callback(lambda done: done.cancelled() or done.exception())
    return future


def resolved(result: T) -> asyncio.Future[T]:
    """Returns a future that already has its result."""
    future = asyncio.get_running_loop().create_future()
    future.set_result(result)
    return future


async def wait_until_done(*futures: asyncio.Future[Any] | None) -> None:
    """Waits for the futures that are not None, without raising their errors or cancelling them."""
    pending = [future for future in futures if future and not future.done()]
    if pending:
        await asyncio.wait(pending)


class KeyedLock:
    """A lock for each key, as in `async with locks(key)`. A lock exists only while it is in use."""

    def __init__(self) -> None:
        self._locks = weakref.WeakValueDictionary[Hashable, asyncio.Lock]()

    def __call__(self, key: Hashable) -> asyncio.Lock:
        """Returns the key's lock, which is granted in the order that it is asked for."""
        return self._locks.setdefault(key, asyncio.Lock())
