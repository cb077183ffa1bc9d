"""The routes of a training client, each of which journals a command and returns its request id.

Bad input becomes a failed future and not an HTTP error, because the SDK has already spent the
request's sequence number on it.
"""

import asyncio
from typing import Annotated, Any

from fastapi import APIRouter, Body, Request
from tinker.proto import tinker_public_pb2 as pb

from tinsmith.core.commands import Command, Effect, RequestKey
from tinsmith.core.errors import UserError
from tinsmith.core.limits import Limits
from tinsmith.engine.ids import model_id_of, session_of
from tinsmith.server.auth.ownership import check_owned
from tinsmith.server.backlog import Reservation
from tinsmith.server.codecs import schemas
from tinsmith.server.codecs.records import describe_lora
from tinsmith.server.codecs.training import parse_forward_backward
from tinsmith.server.commands import REJECTED_KIND, journal_body
from tinsmith.server.middleware.auth import CurrentCaller
from tinsmith.server.middleware.body_limit import CurrentReservation
from tinsmith.server.request_limits import check_forward_backward_limits, sparse_reply_bytes
from tinsmith.server.state import ServerState

_MAX_INLINE_CHECK_BYTES = 2**18  # A batch of this size is checked sooner than a thread would start.


def training_routes(state: ServerState) -> APIRouter:
    """Returns the routes that create, train, save and load a model."""
    router = APIRouter()

    @router.post("/create_model")
    async def create_model(body: schemas.CreateModel, reservation: CurrentReservation) -> Any:
        command = _json_command(body, "create_model", "create")
        rank = body.lora_config.rank if body.lora_config else 0
        try:
            state.access.limits.check("rank", "rank", rank)
        except UserError as error:
            command = _rejected(command, error)
        return await _accept(state, command, reservation)

    @router.post("/get_info")
    async def get_info(body: schemas.ModelBody) -> Any:
        await state.journal.wait_until_replayed(session_of(body.model_id))
        engine = state.sessions.use_model(body.model_id)
        spec = engine.spec(body.model_id)
        name = state.engines.tinker_name(engine.info.name)
        model_data = {"arch": engine.info.architecture, "model_name": name, "tokenizer_id": name}
        return {
            "model_id": body.model_id,
            "model_name": name,
            "model_data": model_data,
            **describe_lora(spec),
        }

    @router.post("/forward_backward")
    async def forward_backward(
        request: Request, caller: CurrentCaller, reservation: CurrentReservation
    ) -> Any:
        """Accepts a batch in protobuf. The SDK's `forward` comes here too, as `forward_only`."""
        content = await request.body()
        batch = parse_forward_backward(content)
        await check_owned(state.store, caller.user, "model", batch.model_id)
        key = RequestKey(batch.model_id, batch.seq_id or None)
        effect: Effect = "read" if batch.forward_only else "gradient"
        command = Command(key, batch.model_id, "forward_backward", effect, content, parsed=[batch])
        limits = state.access.limits
        try:
            if len(content) <= _MAX_INLINE_CHECK_BYTES:
                reply_bytes = _check_and_size_reply(limits, batch)
            else:
                reply_bytes = await asyncio.to_thread(_check_and_size_reply, limits, batch)
        except UserError as error:
            return await _accept(state, _rejected(command, error), reservation)
        await reservation.wait_and_resize(1, reservation.queued_bytes + reply_bytes)
        return await _accept(state, command, reservation)

    @router.post("/optim_step")
    async def optim_step(body: schemas.OptimStep, reservation: CurrentReservation) -> Any:
        return await _accept(state, _json_command(body, "optim_step", "update"), reservation)

    @router.post("/save_weights")
    async def save_weights(body: schemas.SaveWeights, reservation: CurrentReservation) -> Any:
        return await _accept(state, _json_command(body, "save_weights", "save"), reservation)

    @router.post("/save_weights_external")
    async def save_weights_external(
        body: schemas.SaveWeightsExternal, reservation: CurrentReservation
    ) -> Any:
        command = _json_command(body, "save_weights_external", "save")
        return await _accept(state, command, reservation)

    @router.post("/save_weights_for_sampler")
    async def save_weights_for_sampler(
        body: schemas.SaveWeightsForSampler, reservation: CurrentReservation
    ) -> Any:
        # A published sampler is only in memory, so unlike a save, a replay must make it again.
        publishes = body.path is None and body.sampling_session_seq_id is not None
        command = _json_command(body, "save_weights_for_sampler", "update" if publishes else "save")
        return await _accept(state, command, reservation)

    @router.post("/load_weights")
    async def load_weights(
        body: Annotated[schemas.LoadWeights, Body()], reservation: CurrentReservation
    ) -> Any:
        return await _accept(state, _json_command(body, "load_weights", "load"), reservation)

    return router


async def _accept(state: ServerState, command: Command, reservation: Reservation) -> Any:
    """Runs a command unless it is a retry. Either way, it answers once the command is on disk."""
    if state.futures.is_new(command.key):
        reply = state.journal.accept(command)
        state.futures.add(
            command.key, reply, "save" if command.effect == "save" else "update", reservation
        )
    await state.journal.wait_until_stored(command.model_id)
    return {"request_id": command.key.request_id}


def _json_command(
    body: schemas.NewModelBody | schemas.ModelBody, kind: str, effect: Effect
) -> Command:
    if isinstance(body, schemas.NewModelBody):
        model_id = model_id_of(body.session_id, body.model_seq_id)
        key = RequestKey(f"{body.session_id}:create", body.model_seq_id)
    else:
        model_id = body.model_id
        key = RequestKey(model_id, body.seq_id)
    return Command(key, model_id, kind, effect, journal_body(body))


def _rejected(command: Command, error: UserError) -> Command:
    """Returns the command that is journalled in the place of one that is over a limit."""
    message = str(error).encode()
    return Command(command.key, command.model_id, REJECTED_KIND, command.effect, message)


def _check_and_size_reply(limits: Limits, batch: pb.ForwardBackwardRequest) -> int:
    check_forward_backward_limits(limits, batch)
    return sparse_reply_bytes(batch)
