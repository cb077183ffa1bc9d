"""Middleware for `vllm serve --middleware` that makes every route need the key in `VLLM_API_KEY`.

vLLM's own check covers only a few path prefixes. It leaves out `/collective_rpc`, which can replace
the weights.
"""

import os
import secrets

from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send


class RequireKey:
    """Answers 401 to any request that lacks the key as its bearer token."""

    def __init__(self, app: ASGIApp) -> None:
        key = os.environ.get("VLLM_API_KEY")
        if not key:
            raise ValueError(
                "tinsmith_auth.RequireKey needs a key in the environment variable VLLM_API_KEY"
            )
        self._app = app
        self._authorization = f"Bearer {key}".encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or self._has_key(scope):
            await self._app(scope, receive, send)
        else:
            response = JSONResponse({"error": "Unauthorized"}, status_code=401)
            await response(scope, receive, send)

    def _has_key(self, scope: Scope) -> bool:
        authorization = dict(scope["headers"]).get(b"authorization", b"")
        return secrets.compare_digest(authorization, self._authorization)
