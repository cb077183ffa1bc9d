"""Runs coroutines together, and leaves none behind."""

import asyncio
import contextlib
from collections.abc import Coroutine, Iterable, Iterator
from typing import Any, TypeVar

T = TypeVar("T")


async def all_of(work: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """As `asyncio.gather`, but the first error cancels the rest."""
    with running(work) as tasks:
        return await asyncio.gather(*tasks)


@contextlib.contextmanager
def running(work: Iterable[Coroutine[Any, Any, T]]) -> Iterator[list[asyncio.Task[T]]]:
    """Tasks that do not outlive the block."""
    tasks = [asyncio.create_task(each) for each in work]
    try:
        yield tasks
    finally:
        for task in tasks:
            task.cancel()
