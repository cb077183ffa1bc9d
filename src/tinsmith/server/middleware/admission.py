"""Keeps health checks and heartbeats ahead of a burst of other requests.

The event loop runs everything that is ready before it looks at its sockets again. So only a few requests are let in
at each of its rounds, which keeps the rounds short.
"""

import asyncio
from collections import deque

from starlette.types import ASGIApp, Receive, Scope, Send

from tinsmith.server.errors import TINKER_PREFIX

_URGENT = (f"{TINKER_PREFIX}/healthz", f"{TINKER_PREFIX}/session_heartbeat", "/metrics")
_PER_ROUND = 4


class Pacing:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._entered = 0  # in this round
        self._waiting: deque[asyncio.Event] = deque()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] not in _URGENT:
            if self._entered < _PER_ROUND:
                self._enter()
            else:
                self._waiting.append(turn := asyncio.Event())
                await turn.wait()
        await self._app(scope, receive, send)

    def _enter(self) -> None:
        if not self._entered:
            asyncio.get_running_loop().call_soon(self._next_round)
        self._entered += 1

    def _next_round(self) -> None:
        self._entered = 0
        while self._waiting and self._entered < _PER_ROUND:
            self._enter()
            self._waiting.popleft().set()
