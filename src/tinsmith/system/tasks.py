"""Runs coroutines concurrently, and cancels those that are left when the caller is done."""

import asyncio
import contextlib
from collections.abc import Coroutine, Iterable, Iterator
from typing import Any, TypeVar

T = TypeVar("T")


async def gather_or_cancel(coroutines: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Runs the coroutines in an `asyncio.TaskGroup`, and returns their results in order.

    The first error cancels the other coroutines, and is raised by itself once they have ended.
    Callers catch errors by type, which an `ExceptionGroup` would prevent. If the caller is
    cancelled while the others are ending, it still gets that error, and no `CancelledError`.
    """
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(coroutine) for coroutine in coroutines]
            # The group alone would ignore a task that ends in `CancelledError`, and `gather` raises
            # it. Before Python 3.13, a task that failed while the group's exit waited for it would
            # also leave the caller's `Task.cancelling()` above 0.
            return await asyncio.gather(*tasks)
    except BaseExceptionGroup as errors:
        first_error = errors.exceptions[0]
    raise first_error


@contextlib.contextmanager
def background_tasks(
    coroutines: Iterable[Coroutine[Any, Any, T]],
) -> Iterator[list[asyncio.Task[T]]]:
    """Runs the coroutines as tasks, and cancels those that are unfinished when the block ends.

    Unlike a task group, it does not wait for the tasks, and their errors do not cancel the block.
    """
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        yield tasks
    finally:
        for task in tasks:
            task.cancel()
