"""The OpenAI-compatible API."""

from fastapi import FastAPI, Request
from starlette.exceptions import HTTPException

from tinsmith.chat.openai.errors import OpenAIErrorMiddleware
from tinsmith.core.errors import HttpError
from tinsmith.core.limits import Limits
from tinsmith.engine.sessions import Sessions
from tinsmith.server.errors import OPENAI_PREFIXES
from tinsmith.server.futures import report_fault
from tinsmith.server.openai.routes import openai_routes


def mount_openai(parent: FastAPI, sessions: Sessions, limits: Limits) -> None:
    app = FastAPI(openapi_url=None)
    app.include_router(openai_routes(sessions, limits))
    app.add_middleware(OpenAIErrorMiddleware, report_fault)

    @app.exception_handler(HTTPException)
    async def not_offered(request: Request, error: HTTPException) -> None:
        raise HttpError(
            f"{request.method} {request.url.path} is not offered by this server", 404, "unknown_url"
        )

    for prefix in OPENAI_PREFIXES:
        parent.mount(prefix, app)
