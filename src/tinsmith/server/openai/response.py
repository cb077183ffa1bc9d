"""Sends the choices of a request, whole or as server-sent events."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tinsmith.chat.openai.encoder import ChoiceBuilder, Json, ResponseEncoder, token_usage
from tinsmith.chat.openai.schemas import OpenAIRequest
from tinsmith.core.sampling import Sample, SampleRequest, SampleResult
from tinsmith.server.openai.token_stream import Draws, Sampling, sample_all
from tinsmith.system.tasks import background_tasks

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
]


@dataclass(frozen=True)
class Plan:
    """Choice `i * n + j` belongs to sample j of request i."""

    requests: Sequence[SampleRequest]
    choices: Sequence[ChoiceBuilder]
    prompt_tokens: int
    scorings: Sequence[
        SampleResult
    ]  # of the prompts, if planning has already run them and so filled the cache


class Answer(Response):
    """All of its work, planning too, stops when the client goes away."""

    def __init__(
        self, body: OpenAIRequest, sample: Sampling, plan: Callable[[], Awaitable[Plan]]
    ) -> None:
        super().__init__()
        self._body, self._sample, self._plan = body, sample, plan

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def disconnected() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        async def reply() -> None:
            plan = await self._plan()
            encoder = ResponseEncoder(self._body, plan.choices)
            if self._body.stream:
                await self._stream(plan, encoder, send)
            else:
                results = await sample_all(self._sample, plan.requests)
                whole = await asyncio.to_thread(
                    encoder.full_response, _samples(results), _usage(plan, results)
                )
                await Response(whole, media_type="application/json")(scope, receive, send)

        with background_tasks([reply(), disconnected()]) as tasks:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()

    async def _stream(self, plan: Plan, encoder: ResponseEncoder, send: Send) -> None:
        async def send_text(text: str, *, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": text.encode(), "more_body": more})

        with contextlib.closing(Draws(self._sample, plan.requests)) as draws:
            await draws.accepted()  # so that bad input is an HTTP error
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
            await send_text(encoder.stream_start())
            while batch := await draws.next_batch():
                await send_text(encoder.stream_events(batch))
        await send_text(encoder.stream_end(_usage(plan, draws.results)), more=False)


def _samples(results: Sequence[SampleResult]) -> list[Sample]:
    return [sample for result in results for sample in result.samples]


def _usage(plan: Plan, results: Sequence[SampleResult]) -> Json:
    cached = sum(result.cached_tokens for result in plan.scorings or results)
    return token_usage(plan.prompt_tokens, _samples(results)) | {
        "prompt_tokens_details": {"cached_tokens": cached}
    }
