"""The OpenAI-compatible API."""

from typing import Any

from fastapi import FastAPI

from tinsmith.engine.sessions import Sessions


def mount_openai(parent: FastAPI, sessions: Sessions) -> None:
    app = FastAPI(openapi_url=None)

    @app.get("/models")
    async def models() -> Any:
        return {"object": "list", "data": [{"id": engine.info.name, "object": "model"} for engine in sessions.engines]}

    for prefix in ("/v1", "/oai/api/v1"):
        parent.mount(prefix, app)
