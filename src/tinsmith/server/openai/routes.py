"""The app with the OpenAI API's routes, which the server mounts under each of its prefixes."""

import asyncio
import time
from typing import Any

from fastapi import FastAPI, Request
from starlette.exceptions import HTTPException

from tinsmith.chat.openai.encoder import model_card
from tinsmith.chat.openai.errors import OpenAIErrorMiddleware
from tinsmith.chat.openai.schemas import ChatCompletionRequest, CompletionRequest
from tinsmith.core.errors import HttpError
from tinsmith.server.errors import not_offered_message, report_fault
from tinsmith.server.middleware.auth import CurrentCaller
from tinsmith.server.middleware.body_limit import CurrentReservation
from tinsmith.server.openai.chat import plan_chat
from tinsmith.server.openai.completions import plan_completion
from tinsmith.server.openai.response import SamplingResponse
from tinsmith.server.openai.served_model import ServedModel
from tinsmith.server.state import ServerState


def create_openai_app(state: ServerState) -> FastAPI:
    """Returns an app of its own, so that all of its errors have OpenAI's shape."""
    app = FastAPI(openapi_url=None)
    app.add_middleware(OpenAIErrorMiddleware, report_fault=report_fault)
    limits = state.access.limits
    started_at = int(time.time())

    @app.get("/models")
    async def list_models() -> Any:
        """Lists the trained models first, since many clients take the first of the list."""
        cards = []
        for checkpoint in state.engines.named_checkpoints.values():
            base = checkpoint.engine.info
            card = model_card(checkpoint.name, started_at, base.context_length)
            cards.append({**card, "parent": state.engines.served_name(base.name)})
        for engine in state.engines:
            name = state.engines.served_name(engine.info.name)
            cards.append(model_card(name, started_at, engine.info.context_length))
        return {"object": "list", "data": cards}

    @app.get("/models/{name:path}")
    async def get_model(name: str, caller: CurrentCaller) -> Any:
        model = await ServedModel.open(state, name, caller.user)
        return model_card(name, started_at, model.context_length)

    @app.post("/chat/completions")
    async def chat(
        request: Request, caller: CurrentCaller, reservation: CurrentReservation
    ) -> SamplingResponse:
        content = await request.body()
        body = await asyncio.to_thread(ChatCompletionRequest.model_validate_json, content)
        limits.check("samples", "n", body.n)
        reservation.resize(count=body.n)
        model = await ServedModel.open(state, body.model, caller.user)
        return SamplingResponse(body, model.sample, lambda: plan_chat(body, model))

    @app.post("/completions")
    async def complete(
        request: Request, caller: CurrentCaller, reservation: CurrentReservation
    ) -> SamplingResponse:
        content = await request.body()
        body = await asyncio.to_thread(CompletionRequest.model_validate_json, content)
        num_samples = len(body.prompt) * body.n
        limits.check("samples", "the number of prompts times n", num_samples)
        reservation.resize(count=num_samples)
        model = await ServedModel.open(state, body.model, caller.user)
        return SamplingResponse(body, model.sample, lambda: plan_completion(body, model))

    @app.exception_handler(HTTPException)
    async def on_unknown_route(request: Request, error: HTTPException) -> None:
        raise HttpError(not_offered_message(request), 404, "unknown_url")

    return app
