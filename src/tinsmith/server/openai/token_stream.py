"""Runs the samples of several prompts as one piece of work: if one fails, they all stop."""

import asyncio
import functools
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, TypeAlias

from tinsmith.core.sampling import SampledToken, SampleRequest, SampleResult, TokenCallback
from tinsmith.system.tasks import gather_or_cancel

SampleFunction: TypeAlias = Callable[
    [SampleRequest, TokenCallback | None], Coroutine[Any, Any, SampleResult]
]


async def sample_all(
    sample: SampleFunction,
    requests: Sequence[SampleRequest],
    on_token: Callable[[int, SampledToken], None] | None = None,
) -> list[SampleResult]:
    """Runs the requests together. `on_token` gets a request's index with each of its tokens."""
    coroutines = []
    for index, request in enumerate(requests):
        callback = functools.partial(on_token, index) if on_token else None
        coroutines.append(sample(request, callback))
    return await gather_or_cancel(coroutines)


class TokenStream:
    """Starts some requests, and buffers their tokens until they are read.

    The requests must all have the same `num_samples`.
    """

    def __init__(self, sample: SampleFunction, requests: Sequence[SampleRequest]) -> None:
        self._requests = requests
        self._requests_without_token = set(range(len(requests)))
        self._buffer: list[tuple[int, SampledToken]] = []
        self._changed = asyncio.Event()
        self._task = asyncio.create_task(sample_all(sample, requests, self._on_token))
        self._task.add_done_callback(lambda _: self._changed.set())

    @property
    def results(self) -> list[SampleResult]:
        """The requests' results, once `next_batch` has returned nothing."""
        return self._task.result()

    async def wait_until_started(self) -> None:
        """Waits until each request has sampled a token, after which none can be rejected."""
        await self._wait_until(lambda: not self._requests_without_token)

    async def next_batch(self) -> list[tuple[int, SampledToken]]:
        """Returns the new tokens, each with its choice's index. It is empty only at the end."""
        await self._wait_until(lambda: bool(self._buffer))
        batch = self._buffer
        self._buffer = []
        return batch

    def close(self) -> None:
        self._task.cancel()

    def _on_token(self, request_index: int, token: SampledToken) -> None:
        num_samples = self._requests[request_index].num_samples
        choice_index = request_index * num_samples + token.sample_index
        self._buffer.append((choice_index, token))
        self._requests_without_token.discard(request_index)
        self._changed.set()

    async def _wait_until(self, condition: Callable[[], bool]) -> None:
        """Waits for a condition or for the end of sampling, and raises any request's error."""
        while not condition() and not self._task.done():
            self._changed.clear()
            await self._changed.wait()
        if self._task.done():
            self._task.result()
