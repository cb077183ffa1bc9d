"""Sends the choices of a request, whole or as server-sent events."""

import asyncio
import contextlib
import json
import time
import uuid
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tinsmith.core.sampling import DrawnToken, Sample, SampleRequest, SampleResult, ScoredTokens
from tinsmith.server.openai.draws import Draws, Sampling, running, sample_all
from tinsmith.server.openai.schemas import Body

Json: TypeAlias = dict[str, Any]

_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


class Choice(Protocol):
    """One sample on its way to the client. Streamed or not, it is given the same tokens, so it says the same."""

    def add(self, drawn: DrawnToken) -> None: ...

    def take(self, *, streaming: bool) -> Json | None:
        """What has been added since it was last taken, or None if that shows nothing yet."""


@dataclass(frozen=True)
class Plan:
    """Choice `i * n + j` belongs to sample j of request i."""

    kind: str  # the `object` of the whole reply
    chunk_kind: str
    requests: Sequence[SampleRequest]
    choices: Sequence[Choice]
    prompt_tokens: int
    scorings: Sequence[SampleResult]  # of the prompts, if planning has already run them and so filled the cache


class Answer(Response):
    """All of its work, planning too, stops when the client goes away."""

    def __init__(self, body: Body, sample: Sampling, plan: Callable[[], Awaitable[Plan]]) -> None:
        super().__init__()
        self._body, self._sample, self._plan = body, sample, plan
        self._head = {"id": f"cmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": body.model}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def disconnected() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        async def reply() -> None:
            plan = await self._plan()
            if self._body.stream:
                await self._stream(plan, send)
            else:
                results = await sample_all(self._sample, plan.requests)
                whole = await asyncio.to_thread(self._whole, plan, results)
                await Response(whole, media_type="application/json")(scope, receive, send)

        with running([reply(), disconnected()]) as tasks:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()

    def _whole(self, plan: Plan, results: Sequence[SampleResult]) -> str:
        for index, sample in enumerate(sample for result in results for sample in result.samples):
            for drawn in _replay(sample):
                plan.choices[index].add(drawn)
        taken = (choice.take(streaming=False) or {} for choice in plan.choices)
        choices = [{"index": index, **choice} for index, choice in enumerate(taken)]
        return json.dumps({**self._head, "object": plan.kind, "choices": choices, "usage": _usage(plan, results)})

    async def _stream(self, plan: Plan, send: Send) -> None:
        with_usage = self._body.stream_options.include_usage
        head = {**self._head, "object": plan.chunk_kind, **({"usage": None} if with_usage else {})}

        async def send_events(events: Sequence[Json], end: str = "") -> None:
            text = "".join(f"data: {json.dumps(head | event)}\n\n" for event in events) + end
            await send({"type": "http.response.body", "body": text.encode(), "more_body": not end})

        async def send_choices(indices: Iterable[int]) -> None:
            taken = ((index, plan.choices[index].take(streaming=True)) for index in indices)
            await send_events([{"choices": [{"index": index, **choice}]} for index, choice in taken if choice])

        with contextlib.closing(Draws(self._sample, plan.requests)) as draws:
            await draws.accepted()  # so that bad input is an HTTP error
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
            # The official client counts twice whatever log-probabilities come in a chat's first chunk.
            await send_choices(range(len(plan.choices)))
            while batch := await draws.next_batch():
                for index, drawn in batch:
                    plan.choices[index].add(drawn)
                await send_choices(sorted({index for index, _ in batch}))
        usage = [{"choices": [], "usage": _usage(plan, draws.results)}] if with_usage else []
        await send_events(usage, "data: [DONE]\n\n")


def _replay(sample: Sample) -> Iterator[DrawnToken]:
    for index, (token, logprob) in enumerate(zip(sample.tokens.tolist(), sample.logprobs.tolist(), strict=True)):
        top = sample.top and ScoredTokens(sample.top.tokens[index], sample.top.logprobs[index])
        yield DrawnToken(0, token, logprob, top, sample.stop_reason if index == len(sample.tokens) - 1 else None)


def _usage(plan: Plan, results: Sequence[SampleResult]) -> Json:
    completion_tokens = sum(len(sample.tokens) for result in results for sample in result.samples)
    return {
        "prompt_tokens": plan.prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": plan.prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": sum(result.cached_tokens for result in plan.scorings or results)},
    }
