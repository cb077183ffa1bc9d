"""Serves an OpenAI-compatible URL on loopback for each episode, and records what is asked there.

An outside harness, such as a coding agent, then needs to know only that URL to be trained.
"""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import AsyncIterator, Iterator

import uvicorn
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from tinsmith.chat.openai.errors import OpenAIErrorMiddleware
from tinsmith.core.errors import HttpError, UserError
from tinsmith.rollout.proxy.endpoint import EpisodeEndpoint
from tinsmith.rollout.recorder import Recorder
from tinsmith.system.addresses import bind, listen, parse_host
from tinsmith.system.http_server import uvicorn_config

logger = logging.getLogger(__name__)

_NO_REQUEST_MESSAGE = (
    "the harness ended without a reply from the model. Does it use the base URL that it is given?"
)


class RecordingProxy:
    """The proxy of one run. It starts listening with its first episode, on that event loop."""

    def __init__(self) -> None:
        self._endpoints: dict[str, EpisodeEndpoint] = {}  # by the secret in their URL
        self._server: _BackgroundServer | None = None
        self._warned_options: set[str] = set()

    @contextlib.asynccontextmanager
    async def episode(self, policy: Recorder) -> AsyncIterator[EpisodeEndpoint]:
        """Opens an endpoint whose replies come from `policy`, for the length of the block.

        An error of the sampler cancels the block and is raised here. If the block ends without any
        recorded turn, `UserError` is raised.
        """
        if self._server is None:
            app = OpenAIErrorMiddleware(self._route, _describe_fault)
            self._server = _BackgroundServer(app)
        secret = secrets.token_urlsafe(24)
        # A time-out without a deadline is a way to cancel the block from another task.
        cancel_scope = asyncio.timeout(None)
        endpoint = EpisodeEndpoint(
            f"{self._server.url}/{secret}/v1",
            policy,
            cancel_episode=lambda: cancel_scope.reschedule(0),
            warn_ignored=self._warn_once,
        )
        try:
            async with cancel_scope:
                self._endpoints[secret] = endpoint
                try:
                    yield endpoint
                finally:
                    del self._endpoints[secret]
                    endpoint.close()
        except Exception as error:
            # A fatal error outranks whatever the block raised, and is raised below.
            if not endpoint.fatal_error:
                if policy.turns or not endpoint.last_rejection:
                    raise
                # A harness often says only that its request failed, or fails later for lack of a
                # reply, so the proxy's own reason comes first.
                consequence = f"{type(error).__name__}: {error}"
                raise UserError(f"{endpoint.last_rejection}. Then {consequence}") from error
        if endpoint.fatal_error:
            raise endpoint.fatal_error
        if not policy.turns:
            raise UserError(endpoint.last_rejection or _NO_REQUEST_MESSAGE)

    async def close(self) -> None:
        """Stops listening. A later episode would start a new server."""
        server = self._server
        self._server = None
        if server:
            server.should_exit = True
            await server.task

    async def _route(self, scope: Scope, receive: Receive, send: Send) -> None:
        secret, _, path = scope["path"].removeprefix("/").partition("/")
        if secret not in self._endpoints:
            raise HttpError("no episode has this URL: it may have ended", 404, "unknown_url")
        await self._endpoints[secret].handle(Request(scope, receive), f"/{path}", send)

    def _warn_once(self, option: str, reason: str) -> None:
        if option not in self._warned_options:
            self._warned_options.add(option)
            logger.warning("The harness sets %s, which has no effect: %s.", option, reason)


def _describe_fault(path: str, error: BaseException) -> str:
    return f"the trainer failed: {error}"


class _BackgroundServer(uvicorn.Server):
    """A uvicorn server on a free loopback port, which runs as a task of the current event loop."""

    def __init__(self, app: ASGIApp) -> None:
        super().__init__(uvicorn_config(app))
        listener = bind(parse_host("localhost"), 0)
        self.url = listen(listener)  # Connections wait in the backlog until the task has started.
        self.task = asyncio.create_task(self.serve([listener]))

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # Ctrl-C is for the trainer to handle.
