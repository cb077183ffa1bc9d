"""Admission control, which keeps health checks and heartbeats ahead of a burst of other requests.

In each iteration, the event loop runs everything that is ready before it looks at its sockets
again. So only a few requests are let in per iteration, which keeps the iterations short.
"""

import asyncio
from collections import deque

from starlette.types import ASGIApp, Receive, Scope, Send

from tinsmith.server.urls import HEALTH_PATH, TINKER_PREFIX

_URGENT_PATHS = (HEALTH_PATH, f"{TINKER_PREFIX}/session_heartbeat", "/metrics")
_REQUESTS_PER_ITERATION = 4


class AdmissionMiddleware:
    """Admits a few requests per iteration of the event loop, in the order that they came."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._num_admitted = 0  # In this iteration.
        self._waiting: deque[asyncio.Event] = deque()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] not in _URGENT_PATHS:
            if self._num_admitted < _REQUESTS_PER_ITERATION:
                self._count_admission()
            else:
                admitted = asyncio.Event()
                self._waiting.append(admitted)
                await admitted.wait()
        await self._app(scope, receive, send)

    def _count_admission(self) -> None:
        if not self._num_admitted:
            asyncio.get_running_loop().call_soon(self._on_next_iteration)
        self._num_admitted += 1

    def _on_next_iteration(self) -> None:
        self._num_admitted = 0
        while self._waiting and self._num_admitted < _REQUESTS_PER_ITERATION:
            self._count_admission()
            self._waiting.popleft().set()
