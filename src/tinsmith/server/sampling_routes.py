"""The routes of a sampling client."""

from typing import Any

from fastapi import APIRouter

from tinsmith.core import limits
from tinsmith.core.checkpoints import CheckpointPath
from tinsmith.core.errors import UserError
from tinsmith.core.sampling import SampleResult
from tinsmith.engine.sessions import Sessions
from tinsmith.server import schemas
from tinsmith.server.futures import Futures
from tinsmith.server.sampling_codec import decode_sample, encode_sample


def sampling_routes(sessions: Sessions, futures: Futures) -> APIRouter:
    router = APIRouter()

    def chosen_path(body: schemas.CreateSamplingSession | schemas.Sample) -> CheckpointPath | None:
        """None stands for the base model."""
        if body.base_model is not None:
            sessions.engine.check_base_model(body.base_model)
        elif body.model_path is None:
            raise UserError("give base_model or model_path")
        return None if body.model_path is None else CheckpointPath.parse(body.model_path)

    @router.post("/create_sampling_session")
    async def create_sampling_session(body: schemas.CreateSamplingSession) -> Any:
        sampler_id = await sessions.open_sampler(body.session_id, body.sampling_session_seq_id, chosen_path(body))
        return {"type": "create_sampling_session", "sampling_session_id": sampler_id}

    @router.get("/samplers/{sampler_id}")
    async def get_sampler(sampler_id: str) -> Any:
        path = sessions.sampler(sampler_id).path
        return {"sampler_id": sampler_id, "base_model": sessions.engine.info.name, "model_path": path and str(path)}

    @router.post("/asample")
    async def asample(body: schemas.Sample) -> Any:
        async def sample() -> SampleResult:
            if body.sampling_session_id is None:
                return await sessions.sample(await sessions.sampler_for(chosen_path(body)), decode_sample(body))
            if body.base_model is not None or body.model_path is not None:
                raise UserError("give sampling_session_id or name a model, not both")
            return await sessions.sample(sessions.sampler(body.sampling_session_id), decode_sample(body))

        request_id = futures.submit(
            body.sampling_session_id or "sample",
            body.seq_id if body.sampling_session_id else None,
            sample,
            lambda result: encode_sample(result, body),
            kind="sample",
        )
        count = body.num_samples if body.num_samples <= limits.MAX_SAMPLES else 0
        return {"request_id": request_id, "sample_sequence_ids": [f"{request_id}:{index}" for index in range(count)]}

    return router
