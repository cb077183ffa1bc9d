"""Runs the samples of several prompts as one piece of work: if one fails or it is dropped, they all stop."""

import asyncio
import functools
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, TypeAlias

from tinsmith.core.sampling import SampledToken, SampleRequest, SampleResult, TokenCallback
from tinsmith.system.tasks import gather_or_cancel

Sampling: TypeAlias = Callable[
    [SampleRequest, TokenCallback | None], Coroutine[Any, Any, SampleResult]
]


class Draws:
    """Starts the requests, which all have the same number of samples, and gathers tokens until they are asked for."""

    def __init__(self, sample: Sampling, requests: Sequence[SampleRequest]) -> None:
        self._requests = requests
        self._unheard = set(range(len(requests)))
        self._arrived: list[tuple[int, SampledToken]] = []
        self._news = asyncio.Event()
        self._task = asyncio.create_task(sample_all(sample, requests, self._watch))
        self._task.add_done_callback(lambda _: self._news.set())

    @property
    def results(self) -> list[SampleResult]:
        return self._task.result()

    async def accepted(self) -> None:
        """Waits until each request has drawn a token, after which none can be refused."""
        await self._until(lambda: not self._unheard)

    async def next_batch(self) -> list[tuple[int, SampledToken]]:
        """The tokens since the last batch, each with its sample's place among all. Empty only at the end."""
        await self._until(lambda: bool(self._arrived))
        batch, self._arrived = self._arrived, []
        return batch

    def close(self) -> None:
        self._task.cancel()

    def _watch(self, number: int, drawn: SampledToken) -> None:
        self._arrived.append(
            (number * self._requests[number].num_samples + drawn.sample_index, drawn)
        )
        self._unheard.discard(number)
        self._news.set()

    async def _until(self, ready: Callable[[], bool]) -> None:
        while not ready() and not self._task.done():
            self._news.clear()
            await self._news.wait()
        if self._task.done():
            self._task.result()  # raises if a request has failed


async def sample_all(
    sample: Sampling,
    requests: Sequence[SampleRequest],
    on_token: Callable[[int, SampledToken], None] | None = None,
) -> list[SampleResult]:
    """`on_token` is also given the number of the request."""
    work = [
        sample(each, functools.partial(on_token, number) if on_token else None)
        for number, each in enumerate(requests)
    ]
    return await gather_or_cancel(work)
