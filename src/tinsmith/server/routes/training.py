"""The routes of a training client. Bad input is a failed future, because the SDK has already spent its number."""

import asyncio
from typing import Annotated, Any

from fastapi import APIRouter, Body, Request

from tinsmith.core.commands import Command, Effect, RequestKey
from tinsmith.core.errors import UserError
from tinsmith.engine.ids import model_id_of, session_of
from tinsmith.engine.sessions import Sessions
from tinsmith.server import commands
from tinsmith.server.auth.access import Access
from tinsmith.server.auth.ownership import check_owned
from tinsmith.server.backlog import Place
from tinsmith.server.codecs import schemas
from tinsmith.server.codecs.records import describe_rank
from tinsmith.server.codecs.training import parse_pass
from tinsmith.server.futures import Futures
from tinsmith.server.middleware.body_limit import Queued
from tinsmith.server.request_limits import check_pass, sparse_reply_bytes
from tinsmith.server.routes.identity import Calling

_QUICK_BYTES = 2**18  # a pass of this size is measured sooner than a thread would start on it


def training_routes(sessions: Sessions, futures: Futures, access: Access) -> APIRouter:
    router = APIRouter()

    async def accept(command: Command, place: Place) -> Any:
        """Answers only when the command is in the journal, even if it is a repeat."""
        if futures.is_new(command.key):
            reply = sessions.journal.accept(command)
            futures.add(command.key, reply, "save" if command.effect == "save" else "update", place)
        await sessions.journal.stored(command.model_id)
        return {"request_id": command.key.request_id}

    async def accept_json(
        body: schemas.NewModel | schemas.OnModel, place: Place, kind: str, effect: Effect
    ) -> Any:
        model_id, ticket = _address(body)
        return await accept(Command(ticket, model_id, kind, effect, commands.as_body(body)), place)

    @router.post("/create_model")
    async def create_model(body: schemas.CreateModel, place: Queued) -> Any:
        try:
            access.limits.check("rank", "rank", body.lora_config.rank if body.lora_config else 0)
        except UserError as error:
            model_id, ticket = _address(body)
            return await accept(
                Command(ticket, model_id, "refusal", "create", str(error).encode()), place
            )
        return await accept_json(body, place, "create_model", "create")

    @router.post("/get_info")
    async def get_info(body: schemas.OnModel) -> Any:
        await sessions.journal.replayed(session_of(body.model_id))
        engine = sessions.engine_of(body.model_id)
        info, spec = engine.info, engine.spec(body.model_id)
        return {
            "model_id": body.model_id,
            "model_name": info.name,
            "model_data": {
                "arch": info.architecture,
                "model_name": info.name,
                "tokenizer_id": info.name,
            },
            **describe_rank(spec),
        }

    @router.post("/forward_backward")
    async def forward_backward(request: Request, caller: Calling, place: Queued) -> Any:
        body = parse_pass(content := await request.body())
        await check_owned(sessions.store, caller.user, "model", body.model_id)
        ticket = RequestKey(body.model_id, body.seq_id or None)
        effect: Effect = "read" if body.forward_only else "gradient"

        def measure() -> int:
            check_pass(access.limits, body)
            return sparse_reply_bytes(body)

        try:
            reply_bytes = (
                measure() if len(content) <= _QUICK_BYTES else await asyncio.to_thread(measure)
            )
        except UserError as error:
            return await accept(
                Command(ticket, body.model_id, "refusal", effect, str(error).encode()), place
            )
        await place.grow(1, place.size + reply_bytes)
        return await accept(
            Command(ticket, body.model_id, "forward_backward", effect, content, [body]), place
        )

    @router.post("/optim_step")
    async def optim_step(body: schemas.OptimStep, place: Queued) -> Any:
        return await accept_json(body, place, "optim_step", "update")

    @router.post("/save_weights")
    async def save_weights(body: schemas.SaveWeights, place: Queued) -> Any:
        return await accept_json(body, place, "save_weights", "save")

    @router.post("/save_weights_external")
    async def save_weights_external(body: schemas.SaveWeightsExternal, place: Queued) -> Any:
        return await accept_json(body, place, "save_weights_external", "save")

    @router.post("/save_weights_for_sampler")
    async def save_weights_for_sampler(body: schemas.SaveWeightsForSampler, place: Queued) -> Any:
        publishes = body.path is None and body.sampling_session_seq_id is not None
        return await accept_json(
            body, place, "save_weights_for_sampler", "update" if publishes else "save"
        )

    @router.post("/load_weights")
    async def load_weights(body: Annotated[schemas.LoadWeights, Body()], place: Queued) -> Any:
        return await accept_json(body, place, "load_weights", "load")

    return router


def _address(body: schemas.NewModel | schemas.OnModel) -> tuple[str, RequestKey]:
    """The model that a request is for, and the request's ticket."""
    if isinstance(body, schemas.NewModel):
        return model_id_of(body.session_id, body.model_seq_id), RequestKey(
            f"{body.session_id}:create", body.model_seq_id
        )
    return body.model_id, RequestKey(body.model_id, body.seq_id)
