"""The routes of a sampling client."""

from typing import Any

from fastapi import APIRouter

from tinsmith.core import limits
from tinsmith.core.checkpoints import CheckpointPath
from tinsmith.core.commands import Ticket
from tinsmith.core.errors import UserError
from tinsmith.core.sampling import SampleResult
from tinsmith.engine.sessions import Sessions
from tinsmith.server import schemas
from tinsmith.server.futures import Futures, attempt
from tinsmith.server.sampling_codec import decode_sample, encode_sample


def sampling_routes(sessions: Sessions, futures: Futures) -> APIRouter:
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

    @router.post("/asample")
    async def asample(body: schemas.Sample) -> Any:
        async def sample() -> SampleResult:
            if body.sampling_session_id is None:
                return await sessions.sample(
                    await sessions.sampler_for(body.base_model, _path(body.model_path)), decode_sample(body)
                )
            if body.base_model is not None or body.model_path is not None:
                raise UserError("give sampling_session_id or name a model, not both")
            return await sessions.sample(await sessions.sampler(body.sampling_session_id), decode_sample(body))

        ticket = Ticket(body.sampling_session_id, body.seq_id) if body.sampling_session_id else Ticket("sample", None)
        request_id = ticket.request_id
        if futures.is_new(ticket):
            futures.add(
                ticket, attempt(request_id, lambda: (sample(), lambda each: encode_sample(each, body))), "sample"
            )
        count = body.num_samples if body.num_samples <= limits.MAX_SAMPLES else 0
        return {"request_id": request_id, "sample_sequence_ids": [f"{request_id}:{index}" for index in range(count)]}

    return router


def _path(text: str | None) -> CheckpointPath | None:
    return None if text is None else CheckpointPath.parse(text)
