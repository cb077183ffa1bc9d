"""The uvicorn settings that the server and the recording proxy share."""

import asyncio
from typing import Literal

import uvicorn
from starlette.types import ASGIApp

from tinsmith.system.addresses import BACKLOG

# This is longer than clients keep an idle connection, or they could send on one that just closed.
_KEEP_ALIVE_SECONDS = 600


def uvicorn_config(
    app: ASGIApp, http: type[asyncio.Protocol] | Literal["auto"] = "auto"
) -> uvicorn.Config:
    """Returns a config that logs no requests, and suits many clients with lasting connections."""
    return uvicorn.Config(
        app,
        http=http,
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        backlog=BACKLOG,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=2,
    )
