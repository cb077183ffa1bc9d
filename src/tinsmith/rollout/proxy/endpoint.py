"""Answers one episode's requests, and records a reply when it is first handed over."""

import asyncio
import hashlib
import time
from collections.abc import Callable
from dataclasses import dataclass

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import Send

from tinsmith.chat.openai.chat_choice import ChatChoiceBuilder
from tinsmith.chat.openai.encoder import ResponseEncoder, model_card, replay, token_usage
from tinsmith.chat.openai.errors import context_exceeded, describe
from tinsmith.chat.template import ChatPrompt
from tinsmith.core.errors import HttpError
from tinsmith.core.rows import Messages
from tinsmith.rollout.prompt_builder import Prompt
from tinsmith.rollout.proxy.history import History, Said
from tinsmith.rollout.proxy.request import HarnessBody
from tinsmith.rollout.recorder import OutOfContextError, Recorder, Reply
from tinsmith.system.tasks import gather_or_cancel


@dataclass(frozen=True)
class _Answer:
    response: Response
    body: HarnessBody
    said: list[Said]


@dataclass(eq=False)
class _Call:
    """It goes on when its client leaves, since the client may be about to ask again."""

    work: asyncio.Task[_Answer]
    waiting: int = 0  # clients
    delivered: bool = False


class EpisodeEndpoint:
    model = "policy"  # any other name is accepted too

    def __init__(
        self,
        base_url: str,
        policy: Recorder,
        interrupt: Callable[[], None],
        overrule: Callable[[str, str], None],
    ) -> None:
        self.base_url = base_url
        self.out_of_context = False  # whether the latest request found the context full
        self.fault: Exception | None = None
        self.refusal = ""  # the latest
        self._policy, self._interrupt, self._overrule = policy, interrupt, overrule
        self._history = History()
        self._calls: dict[bytes, list[_Call]] = {}  # by the digest of the request
        self._closed = False

    @property
    def messages(self) -> Messages:
        return self._history.transcript

    def close(self) -> None:
        self._closed = True
        for calls in self._calls.values():
            for call in calls:
                call.work.cancel()

    async def answer(self, request: Request, path: str, send: Send) -> None:
        try:
            response = await self._respond(request, path)
        except Exception as error:
            if described := describe(error):
                self.refusal = f"the proxy refused the harness's request: {described[1]['message']}"
                self._policy.attempt.hindrance = self.refusal
            raise
        if response:
            await response(request.scope, request.receive, send)

    async def _respond(self, request: Request, path: str) -> Response | None:
        if (request.method, path) == ("POST", "/v1/chat/completions"):
            return await self._chat(request)
        if request.method == "GET" and f"{path}/".startswith("/v1/models/"):
            name = path.removeprefix("/v1/models").removeprefix("/")
            card = model_card(name or self.model, int(time.time()), self._policy.max_context)
            return JSONResponse(card if name else {"object": "list", "data": [card]})
        message = (
            f"{request.method} {path[:80]} is not offered: "
            "only /v1/chat/completions and /v1/models are"
        )
        raise HttpError(message, 404, "unknown_url")

    async def _chat(self, request: Request) -> Response | None:
        """None if the client has left."""
        data = await request.body()
        self._refuse_if_closed()
        call, leaving = self._call(request, data), asyncio.ensure_future(request.receive())
        call.waiting += 1
        try:
            await asyncio.wait([call.work, leaving], return_when=asyncio.FIRST_COMPLETED)
            if leaving.done():
                return None
        finally:
            call.waiting -= 1
            leaving.cancel()
        self._refuse_if_closed()
        first, call.delivered = not call.delivered, True
        answer = call.work.result()
        if first:
            self.out_of_context, self._policy.attempt.hindrance = False, ""
            self._history.add(answer.body.messages, answer.said)
            for said in answer.said:
                self._policy.record(said.reply)
        return answer.response

    def _refuse_if_closed(self) -> None:
        if self._closed:
            raise HttpError("this episode has ended", 404, "unknown_url")

    def _call(self, request: Request, data: bytes) -> _Call:
        """The same request again is a retry if its client left the first, or says so. Otherwise it is a resample."""
        key = request.headers.get("idempotency-key", "")
        alike = self._calls.setdefault(hashlib.sha256(f"{key}\n".encode() + data).digest(), [])
        if lost := [call for call in alike if not (call.waiting or call.delivered)]:
            return lost[0]
        if not (alike and (key or request.headers.get("x-stainless-retry-count", "0") != "0")):
            alike.append(_Call(asyncio.create_task(self._work(data))))
            alike[-1].work.add_done_callback(self._ended)
        return alike[-1]

    async def _work(self, data: bytes) -> _Answer:
        policy = self._policy
        body = HarnessBody.model_validate_json(data)
        body.check(policy, self._overrule)
        seeds = [policy.next_seed() for _ in range(body.n)]
        tools = [tool.model_dump(exclude_none=True) for tool in body.offered_tools]
        messages = self._history.restored(
            body.messages, reasoning_as_text=not policy.prompt_builder.template.info.reasoning
        )
        try:
            prompt = await policy.prompt(messages, tools, body.must_call)
        except OutOfContextError:
            self.out_of_context = True
            raise context_exceeded(policy.max_context, None, 1) from None
        if len(prompt.tokens) >= policy.max_context:
            self.out_of_context = True
            raise context_exceeded(policy.max_context, len(prompt.tokens), 1)
        stop, max_tokens = (
            [*body.stop, *body.call_stops],
            body.max_completion_tokens or body.max_tokens,
        )
        try:
            replies = await gather_or_cancel(
                policy.sample(prompt, seed, stop, max_tokens) for seed in seeds
            )
            return await asyncio.to_thread(self._encode, body, prompt, replies)
        except Exception as error:
            self._fail(
                error
            )  # even a `UserError` of the sampler's is not for the harness to get round
            raise

    def _ended(self, work: asyncio.Task[_Answer]) -> None:
        error = None if work.cancelled() else work.exception()
        if isinstance(error, Exception) and not describe(error):
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        if not (self.fault or self._closed):
            self.fault = error
            self._interrupt()

    def _encode(self, body: HarnessBody, prompt: Prompt, replies: list[Reply]) -> _Answer:
        """A stream too is sent all at once, since a `SamplingClient` gives only whole samples."""
        shown = ChatPrompt(prompt.tokens.tolist(), (), (), prompt.reply)
        choices = [
            ChatChoiceBuilder(body, self._policy.prompt_builder.tokenizer, shown, reply.params)
            for reply in replies
        ]
        encoder, samples = ResponseEncoder(body, choices), [reply.sample for reply in replies]
        usage = token_usage(len(prompt.tokens), samples)
        if body.stream:
            events = (
                encoder.stream_start()
                + encoder.stream_events(list(replay(samples)))
                + encoder.stream_end(usage)
            )
            response = Response(events, media_type="text/event-stream")
        else:
            response = Response(
                encoder.full_response(samples, usage), media_type="application/json"
            )
        said = [
            Said.of(reply, choice.taken) for reply, choice in zip(replies, choices, strict=True)
        ]
        return _Answer(response, body, said)
