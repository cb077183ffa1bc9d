"""Runs an OpenAI request's samples and sends their choices, whole or as server-sent events."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tinsmith.chat.openai.encoder import ChoiceBuilder, Json, ResponseEncoder, token_usage
from tinsmith.chat.openai.schemas import OpenAIRequest
from tinsmith.core.sampling import Sample, SampleRequest, SampleResult
from tinsmith.server.openai.token_stream import SampleFunction, TokenStream, sample_all
from tinsmith.system.tasks import background_tasks

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
]


@dataclass(frozen=True)
class SamplingPlan:
    """What to sample for one OpenAI request, and how to turn that into its choices."""

    requests: Sequence[SampleRequest]
    choices: Sequence[ChoiceBuilder]  # Choice `i * n + j` belongs to sample j of request i.
    prompt_tokens: int
    # The results of scoring the prompts, if planning had to. That has filled the prefix cache, so
    # only these show how much of the prompts was cached before.
    prompt_results: Sequence[SampleResult]


class SamplingResponse(Response):
    """A response that does all of its work, planning too, only while its client is connected."""

    def __init__(
        self,
        body: OpenAIRequest,
        sample: SampleFunction,
        make_plan: Callable[[], Awaitable[SamplingPlan]],
    ) -> None:
        super().__init__()
        self._request_body = body
        self._sample = sample
        self._make_plan = make_plan

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        coroutines = [self._respond(scope, receive, send), _wait_for_disconnect(receive)]
        with background_tasks(coroutines) as tasks:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        plan = await self._make_plan()
        encoder = ResponseEncoder(self._request_body, plan.choices)
        if self._request_body.stream:
            await self._stream(plan, encoder, send)
            return
        results = await sample_all(self._sample, plan.requests)
        usage = _usage(plan, results)
        content = await asyncio.to_thread(encoder.full_response, _all_samples(results), usage)
        response = Response(content, media_type="application/json")
        await response(scope, receive, send)

    async def _stream(self, plan: SamplingPlan, encoder: ResponseEncoder, send: Send) -> None:
        async def send_text(text: str, *, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": text.encode(), "more_body": more})

        with contextlib.closing(TokenStream(self._sample, plan.requests)) as tokens:
            # The status is sent only after the first tokens, so that bad input is an HTTP error.
            await tokens.wait_until_started()
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
            await send_text(encoder.stream_start())
            while batch := await tokens.next_batch():
                await send_text(encoder.stream_events(batch))
        await send_text(encoder.stream_end(_usage(plan, tokens.results)), more=False)


async def _wait_for_disconnect(receive: Receive) -> None:
    while True:
        message = await receive()
        if message["type"] == "http.disconnect":
            return


def _all_samples(results: Sequence[SampleResult]) -> list[Sample]:
    return [sample for result in results for sample in result.samples]


def _usage(plan: SamplingPlan, results: Sequence[SampleResult]) -> Json:
    cached_tokens = sum(result.cached_tokens for result in plan.prompt_results or results)
    usage = token_usage(plan.prompt_tokens, _all_samples(results))
    return usage | {"prompt_tokens_details": {"cached_tokens": cached_tokens}}
