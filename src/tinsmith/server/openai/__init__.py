"""The OpenAI-compatible API."""

from fastapi import Depends, FastAPI, Request
from starlette.exceptions import HTTPException

from tinsmith.engine.sessions import Sessions
from tinsmith.server.openai.errors import Errors, Refusal
from tinsmith.server.openai.routes import openai_routes


def mount_openai(parent: FastAPI, sessions: Sessions) -> None:
    app = FastAPI(openapi_url=None)
    app.include_router(openai_routes(sessions), dependencies=[Depends(_check_key)])
    app.add_middleware(Errors)

    @app.exception_handler(HTTPException)
    async def not_offered(request: Request, error: HTTPException) -> None:
        raise Refusal(f"{request.method} {request.url.path} is not offered by this server", 404, "unknown_url")

    for prefix in ("/v1", "/oai/api/v1"):
        parent.mount(prefix, app)


async def _check_key(request: Request) -> None:
    scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
    keys = [request.headers.get("x-api-key", ""), bearer.strip() if scheme.lower() == "bearer" else ""]
    if not any(key.startswith("tml-") for key in keys):
        raise Refusal(
            "give an API key that starts with tml-, as a Bearer token or in X-Api-Key", 401, "invalid_api_key"
        )
