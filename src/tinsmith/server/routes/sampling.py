"""The routes of a sampling client."""

import dataclasses
import functools
from typing import Any

from fastapi import APIRouter

from tinsmith.core.checkpoints import CheckpointPath
from tinsmith.core.commands import RequestKey
from tinsmith.core.errors import UserError
from tinsmith.core.sampling import SampleResult
from tinsmith.engine.samplers import SamplerInfo
from tinsmith.server.auth.ownership import sessionless_scope
from tinsmith.server.codecs import schemas
from tinsmith.server.codecs.sampling import decode_sample, encode_sample
from tinsmith.server.futures import StartedWork, start_and_encode
from tinsmith.server.middleware.auth import CurrentCaller
from tinsmith.server.middleware.body_limit import CurrentReservation
from tinsmith.server.request_limits import check_sample_limits, max_sample_reply_bytes
from tinsmith.server.state import ServerState


def sampling_routes(state: ServerState) -> APIRouter:
    """Returns the routes that open a sampler, number a copy of it, and sample from it."""
    router = APIRouter()

    @router.post("/create_sampling_session")
    async def create_sampling_session(body: schemas.CreateSamplingSession) -> Any:
        path = _parse_path(body.model_path)
        sampler_id = await state.session_manager.open_sampler(
            body.session_id, body.sampling_session_seq_id, body.base_model, path
        )
        return {"type": "create_sampling_session", "sampling_session_id": sampler_id}

    @router.post("/join_sampling_session")
    async def join_sampling_session(body: schemas.JoinSamplingSession) -> Any:
        copy_number = await state.session_manager.join_sampler(body.sampling_session_id)
        return {"type": "join_sampling_session", "client_counter": copy_number}

    @router.post("/asample")
    async def asample(
        body: schemas.Asample, caller: CurrentCaller, reservation: CurrentReservation
    ) -> Any:
        """Starts a sample, unless this is a retry, and returns the id to poll for."""
        if body.sampling_session_id:
            key = RequestKey(body.sampling_session_id, body.seq_id)
        else:
            key = RequestKey(sessionless_scope(caller.user), None)
        # A number over the limit is rejected in the reply, and nothing is sized by it here.
        num_samples = body.num_samples if body.num_samples <= state.access.limits.samples else 0
        if state.futures.is_new(key):
            max_length = max(engine.capacity for engine in state.engines)
            reply_bytes = max_sample_reply_bytes(body, num_samples, max_length)
            reservation.resize(
                count=max(num_samples, 1), num_bytes=reservation.queued_bytes + reply_bytes
            )
            encode = functools.partial(encode_sample, body=body)
            reply = start_and_encode(
                key.request_id, lambda: StartedWork(_sample(state, body, caller.user), encode)
            )
            state.futures.add(key, reply, "sample", reservation)
        sequence_ids = [f"{key.request_id}:{index}" for index in range(num_samples)]
        return {"request_id": key.request_id, "sample_sequence_ids": sequence_ids}

    return router


async def _sample(state: ServerState, body: schemas.Asample, user: str) -> SampleResult:
    sampler = await _find_sampler(state, body)
    request = dataclasses.replace(decode_sample(body), user=user)
    check_sample_limits(state.access.limits, request, sampler.engine.info.context_length)
    return await state.sample(sampler, request)


async def _find_sampler(state: ServerState, body: schemas.Asample) -> SamplerInfo:
    if body.sampling_session_id is None:
        return await state.samplers.open(body.base_model, _parse_path(body.model_path))
    if body.base_model is not None or body.model_path is not None:
        raise UserError("give sampling_session_id or name a model, not both")
    return await state.session_manager.get_sampler(body.sampling_session_id)


def _parse_path(text: str | None) -> CheckpointPath | None:
    return None if text is None else CheckpointPath.parse(text)
