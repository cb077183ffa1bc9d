"""Gives each episode an OpenAI-compatible URL on loopback, so that a harness which knows only that URL is recorded."""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import AsyncIterator, Iterator

import uvicorn
from starlette.requests import Request
from starlette.types import Receive, Scope, Send

from tinsmith.chat.openai.errors import OpenAIErrorMiddleware
from tinsmith.core.errors import HttpError, UserError
from tinsmith.rollout.proxy.endpoint import EpisodeEndpoint
from tinsmith.rollout.recorder import Recorder
from tinsmith.system.addresses import BACKLOG, bind, listen, parse_host

logger = logging.getLogger(__name__)

_UNUSED = (
    "the harness ended without a reply from the model. Does it use the base URL that it is given?"
)


class RecordingProxy:
    """One for each run. It starts to listen with its first episode, on that episode's loop."""

    def __init__(self) -> None:
        self._links: dict[str, EpisodeEndpoint] = {}  # by their secrets
        self._server: _Server | None = None
        self._overruled: set[str] = set()

    @contextlib.asynccontextmanager
    async def episode(self, policy: Recorder) -> AsyncIterator[EpisodeEndpoint]:
        """A fault of the sampler cancels the block, and is raised. A block that ends with no turn raises too."""
        self._server = self._server or _Server(
            OpenAIErrorMiddleware(self._route, lambda _, error: f"the trainer failed: {error}")
        )
        secret = secrets.token_urlsafe(24)
        interruption = asyncio.timeout(None)
        link = EpisodeEndpoint(
            f"{self._server.url}/{secret}/v1",
            policy,
            lambda: interruption.reschedule(0),
            self._overrule,
        )
        try:
            async with interruption:
                self._links[secret] = link
                try:
                    yield link
                finally:
                    del self._links[secret]
                    link.close()
        except Exception as error:
            if not link.fault and (policy.turns or not link.refusal):
                raise
            if not link.fault:  # a harness often says only that its request failed, or fails later for want of a reply
                raise UserError(f"{link.refusal}. Then {type(error).__name__}: {error}") from error
        if link.fault:
            raise link.fault
        if not policy.turns:
            raise UserError(link.refusal or _UNUSED)

    async def close(self) -> None:
        server, self._server = self._server, None
        if server:
            server.should_exit = True
            await server.serving

    async def _route(self, scope: Scope, receive: Receive, send: Send) -> None:
        secret, _, path = scope["path"].removeprefix("/").partition("/")
        if secret not in self._links:
            raise HttpError("no episode has this URL: it may have ended", 404, "unknown_url")
        await self._links[secret].answer(Request(scope, receive), f"/{path}", send)

    def _overrule(self, option: str, why: str) -> None:
        if option not in self._overruled:
            self._overruled.add(option)
            logger.warning("The harness sets %s, which has no effect: %s.", option, why)


class _Server(uvicorn.Server):
    def __init__(self, app: OpenAIErrorMiddleware) -> None:
        super().__init__(
            uvicorn.Config(
                app,
                lifespan="off",
                ws="none",
                log_config=None,
                access_log=False,
                backlog=BACKLOG,
                timeout_keep_alive=600,  # longer than clients keep a connection, or they would send on one just closed
                timeout_graceful_shutdown=2,
            )
        )
        listener = bind(parse_host("localhost"), 0)
        self.url = listen(listener)  # connections wait in the backlog until the task has started
        self.serving = asyncio.create_task(self.serve([listener]))

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # Ctrl-C is for the trainer to handle
