"""Answers the requests of one episode, and records each reply when it is first delivered."""

import asyncio
import hashlib
import time
from collections.abc import Callable
from dataclasses import dataclass

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import Send

from tinsmith.chat.openai.chat_choice import ChatChoiceBuilder
from tinsmith.chat.openai.encoder import ResponseEncoder, model_card, replay_tokens, token_usage
from tinsmith.chat.openai.errors import context_exceeded, to_openai_error
from tinsmith.chat.template import ChatPrompt
from tinsmith.core.errors import HttpError
from tinsmith.core.rows import Messages
from tinsmith.rollout.prompt_builder import TokenizedPrompt
from tinsmith.rollout.proxy.history import ReplyHistory, SentReply
from tinsmith.rollout.proxy.request import HarnessRequest, WarnIgnored
from tinsmith.rollout.recorder import OutOfContextError, Recorder, Reply
from tinsmith.system.tasks import gather_or_cancel


@dataclass(frozen=True)
class _Completion:
    """The response to a chat request, and what to record when it is delivered."""

    response: Response
    body: HarnessRequest
    replies: list[SentReply]


@dataclass(eq=False)
class _CompletionJob:
    """The work on a chat request. It goes on if its client leaves, since the client may retry."""

    task: asyncio.Task[_Completion]
    num_waiting_clients: int = 0
    is_delivered: bool = False


class EpisodeEndpoint:
    """The OpenAI-compatible API of one episode, at `base_url`.

    `cancel_episode` is called when an error must end the run, such as one of the sampler's.
    """

    model = "policy"  # Any other name is accepted too.

    def __init__(
        self,
        base_url: str,
        policy: Recorder,
        cancel_episode: Callable[[], None],
        warn_ignored: WarnIgnored,
    ) -> None:
        self.base_url = base_url
        self.out_of_context = False  # whether the latest request found the context full
        self.fatal_error: Exception | None = None
        self.last_rejection = ""  # why the latest request to be rejected was rejected
        self._policy = policy
        self._cancel_episode = cancel_episode
        self._warn_ignored = warn_ignored
        self._history = ReplyHistory()
        self._jobs: dict[bytes, list[_CompletionJob]] = {}  # by the digest of their request
        self._is_closed = False

    @property
    def messages(self) -> Messages:
        """The episode's transcript, with each message once."""
        return self._history.transcript

    def close(self) -> None:
        """Cancels the work on all requests, and rejects later ones."""
        self._is_closed = True
        for jobs in self._jobs.values():
            for job in jobs:
                job.task.cancel()

    async def handle(self, request: Request, path: str, send: Send) -> None:
        """Answers an HTTP request, whose `path` has had the episode's secret removed."""
        try:
            response = await self._respond(request, path)
        except Exception as exception:
            error = to_openai_error(exception)
            if error:
                self.last_rejection = f"the proxy refused the harness's request: {error.message}"
                self._policy.attempt.proxy_error = self.last_rejection
            raise
        if response:
            await response(request.scope, request.receive, send)

    async def _respond(self, request: Request, path: str) -> Response | None:
        if request.method == "POST" and path == "/v1/chat/completions":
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
        """Returns the response to a chat request, or None if the client has disconnected."""
        data = await request.body()
        self._reject_if_closed()
        job = self._find_or_start_job(request, data)
        # After the body, the only message that a request can receive is its client's disconnection.
        disconnection = asyncio.ensure_future(request.receive())
        job.num_waiting_clients += 1
        try:
            await asyncio.wait([job.task, disconnection], return_when=asyncio.FIRST_COMPLETED)
            if disconnection.done():
                return None
        finally:
            job.num_waiting_clients -= 1
            disconnection.cancel()
        self._reject_if_closed()
        is_first_delivery = not job.is_delivered
        job.is_delivered = True
        completion = job.task.result()
        if is_first_delivery:
            self._record(completion)
        return completion.response

    def _record(self, completion: _Completion) -> None:
        self.out_of_context = False
        self._policy.attempt.proxy_error = ""
        self._history.add(completion.body.messages, completion.replies)
        for sent in completion.replies:
            self._policy.record(sent.reply)

    def _reject_if_closed(self) -> None:
        if self._is_closed:
            raise HttpError("this episode has ended", 404, "unknown_url")

    def _find_or_start_job(self, request: Request, data: bytes) -> _CompletionJob:
        """Returns an earlier job if the request is a retry, and otherwise starts a new one.

        An identical request is a retry if its client abandoned the earlier one, or if its headers
        say so. Otherwise the harness wants another sample.
        """
        idempotency_key = request.headers.get("idempotency-key", "")
        digest = hashlib.sha256(f"{idempotency_key}\n".encode() + data).digest()
        identical_jobs = self._jobs.setdefault(digest, [])
        for job in identical_jobs:
            if not job.num_waiting_clients and not job.is_delivered:
                return job
        # OpenAI's client numbers its retries in this header.
        retry_count = request.headers.get("x-stainless-retry-count", "0")
        if identical_jobs and (idempotency_key or retry_count != "0"):
            return identical_jobs[-1]
        job = _CompletionJob(asyncio.create_task(self._complete(data)))
        job.task.add_done_callback(self._fail_if_unexpected_error)
        identical_jobs.append(job)
        return job

    async def _complete(self, data: bytes) -> _Completion:
        """Parses a chat request, samples its replies and encodes the response."""
        policy = self._policy
        body = HarnessRequest.model_validate_json(data)
        body.check(policy, self._warn_ignored)
        seeds = [policy.next_seed() for _ in range(body.n)]
        prompt = await self._build_prompt(body)
        stop = [*body.stop, *body.call_stops(policy.prompt_builder.template.reply_syntax)]
        max_tokens = body.max_completion_tokens or body.max_tokens
        try:
            replies = await gather_or_cancel(
                policy.sample(prompt, seed, stop, max_tokens) for seed in seeds
            )
            return await asyncio.to_thread(self._encode, body, prompt, replies)
        except Exception as error:
            # Even a `UserError` of the sampler's is fatal, and not for the harness to work around.
            self._fail(error)
            raise

    async def _build_prompt(self, body: HarnessRequest) -> TokenizedPrompt:
        """Returns the request's prompt, or raises OpenAI's error for a context that is full."""
        policy = self._policy
        tools = [tool.model_dump(exclude_none=True) for tool in body.offered_tools]
        template_has_reasoning = policy.prompt_builder.template.info.reasoning is not None
        messages = self._history.restore(
            body.messages, reasoning_as_text=not template_has_reasoning
        )
        try:
            prompt = await policy.prompt(messages, tools, body.must_call)
        except OutOfContextError:
            self.out_of_context = True
            raise context_exceeded(policy.max_context, None, 1) from None
        if len(prompt.tokens) >= policy.max_context:
            self.out_of_context = True
            raise context_exceeded(policy.max_context, len(prompt.tokens), 1)
        return prompt

    def _fail_if_unexpected_error(self, task: asyncio.Task[_Completion]) -> None:
        error = None if task.cancelled() else task.exception()
        if isinstance(error, Exception) and to_openai_error(error) is None:
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        if not (self.fatal_error or self._is_closed):
            self.fatal_error = error
            self._cancel_episode()

    def _encode(
        self, body: HarnessRequest, prompt: TokenizedPrompt, replies: list[Reply]
    ) -> _Completion:
        """Encodes a response. Even a stream is sent at once, since samples arrive only whole."""
        tokenizer = self._policy.prompt_builder.tokenizer
        chat_prompt = ChatPrompt(
            prompt.tokens.tolist(), images=(), stop_tokens=(), reply_format=prompt.reply_format
        )
        choices = [ChatChoiceBuilder(body, tokenizer, chat_prompt, each.params) for each in replies]
        encoder = ResponseEncoder(body, choices)
        samples = [reply.sample for reply in replies]
        usage = token_usage(len(prompt.tokens), samples)
        if body.stream:
            events = encoder.stream_start()
            events += encoder.stream_events(list(replay_tokens(samples)))
            events += encoder.stream_end(usage)
            response = Response(events, media_type="text/event-stream")
        else:
            content = encoder.full_response(samples, usage)
            response = Response(content, media_type="application/json")
        sent_replies = [
            SentReply.from_choice(reply, choice, tokenizer)
            for reply, choice in zip(replies, choices, strict=True)
        ]
        return _Completion(response, body, sent_replies)
