"""The routes of the OpenAI API."""

import asyncio
import time
from typing import Any

from fastapi import APIRouter, Request

from tinsmith.chat.openai.encoder import model_card
from tinsmith.chat.openai.schemas import ChatCompletionRequest, CompletionRequest
from tinsmith.core.limits import Limits
from tinsmith.engine.sessions import Sessions
from tinsmith.server.middleware.body_limit import Queued
from tinsmith.server.openai.chat import plan_chat
from tinsmith.server.openai.completions import plan_completion
from tinsmith.server.openai.response import Answer
from tinsmith.server.openai.served_model import Served
from tinsmith.server.routes.identity import Calling


def openai_routes(sessions: Sessions, limits: Limits) -> APIRouter:
    router = APIRouter()
    started = int(time.time())

    @router.get("/models")
    async def list_models() -> Any:
        cards = [
            model_card(engine.info.name, started, engine.info.context_length)
            for engine in sessions.engines
        ]
        return {"object": "list", "data": cards}

    @router.get("/models/{name:path}")
    async def get_model(name: str, caller: Calling) -> Any:
        return model_card(
            name, started, (await Served.named(sessions, name, caller.user, limits)).context_length
        )

    @router.post("/chat/completions")
    async def chat(request: Request, caller: Calling, place: Queued) -> Answer:
        body = await asyncio.to_thread(
            ChatCompletionRequest.model_validate_json, await request.body()
        )
        limits.check("samples", "n", body.n)
        place.resize(count=body.n)
        model = await Served.named(sessions, body.model, caller.user, limits)
        return Answer(body, model.sample, lambda: plan_chat(body, model))

    @router.post("/completions")
    async def complete(request: Request, caller: Calling, place: Queued) -> Answer:
        body = await asyncio.to_thread(CompletionRequest.model_validate_json, await request.body())
        limits.check("samples", "the number of prompts times n", len(body.prompt) * body.n)
        place.resize(count=len(body.prompt) * body.n)
        model = await Served.named(sessions, body.model, caller.user, limits)
        return Answer(body, model.sample, lambda: plan_completion(body, model))

    return router
