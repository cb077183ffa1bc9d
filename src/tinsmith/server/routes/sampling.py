"""The routes of a sampling client."""

import dataclasses
from typing import Any

from fastapi import APIRouter

from tinsmith.core.checkpoints import CheckpointPath
from tinsmith.core.commands import RequestKey
from tinsmith.core.errors import UserError
from tinsmith.core.sampling import SampleResult
from tinsmith.engine.samplers import SamplerInfo
from tinsmith.engine.sessions import Sessions
from tinsmith.server.auth.access import Access
from tinsmith.server.auth.ownership import sessionless_scope
from tinsmith.server.codecs import schemas
from tinsmith.server.codecs.sampling import decode_sample, encode_sample
from tinsmith.server.futures import Futures, attempt
from tinsmith.server.middleware.body_limit import Queued
from tinsmith.server.request_limits import check_sample, largest_reply
from tinsmith.server.routes.identity import Calling


def sampling_routes(sessions: Sessions, futures: Futures, access: Access) -> APIRouter:
    router = APIRouter()

    @router.post("/create_sampling_session")
    async def create_sampling_session(body: schemas.CreateSamplingSession) -> Any:
        sampler_id = await sessions.open_sampler(
            body.session_id, body.sampling_session_seq_id, body.base_model, _path(body.model_path)
        )
        return {"type": "create_sampling_session", "sampling_session_id": sampler_id}

    @router.post("/join_sampling_session")
    async def join_sampling_session(body: schemas.JoinSamplingSession) -> Any:
        return {
            "type": "join_sampling_session",
            "client_counter": await sessions.join_sampler(body.sampling_session_id),
        }

    async def sampler_of(body: schemas.Sample) -> SamplerInfo:
        if body.sampling_session_id is None:
            return await sessions.sampler_for(body.base_model, _path(body.model_path))
        if body.base_model is not None or body.model_path is not None:
            raise UserError("give sampling_session_id or name a model, not both")
        return await sessions.sampler(body.sampling_session_id)

    @router.post("/asample")
    async def asample(body: schemas.Sample, caller: Calling, place: Queued) -> Any:
        async def sample() -> SampleResult:
            sampler, request = (
                await sampler_of(body),
                dataclasses.replace(decode_sample(body), user=caller.user),
            )
            check_sample(access.limits, request, sampler.engine.info.context_length)
            return await sessions.sample(sampler, request)

        named = body.sampling_session_id
        ticket = (
            RequestKey(named, body.seq_id)
            if named
            else RequestKey(sessionless_scope(caller.user), None)
        )
        request_id, count = (
            ticket.request_id,
            body.num_samples if body.num_samples <= access.limits.samples else 0,
        )
        if futures.is_new(ticket):
            longest = max(engine.capacity for engine in sessions.engines)
            place.resize(count=max(count, 1), size=place.size + largest_reply(body, count, longest))
            reply = attempt(request_id, lambda: (sample(), lambda each: encode_sample(each, body)))
            futures.add(ticket, reply, "sample", place)
        return {
            "request_id": request_id,
            "sample_sequence_ids": [f"{request_id}:{index}" for index in range(count)],
        }

    return router


def _path(text: str | None) -> CheckpointPath | None:
    return None if text is None else CheckpointPath.parse(text)
