"""The routes of a training client. Bad input is a failed future, because the SDK has already spent its number."""

import secrets
import uuid
from collections.abc import Awaitable
from typing import Annotated, Any

from fastapi import APIRouter, Body, Request

from tinsmith.core.checkpoints import CheckpointKind, CheckpointPath, SaveOptions
from tinsmith.core.errors import UserError
from tinsmith.core.weights import ModelSpec
from tinsmith.engine.sessions import Sessions
from tinsmith.server import schemas
from tinsmith.server import training_codec as codec
from tinsmith.server.descriptions import describe_rank
from tinsmith.server.futures import Futures
from tinsmith.server.identity import accepts


def training_routes(sessions: Sessions, futures: Futures) -> APIRouter:
    router = APIRouter()

    @router.post("/create_model")
    async def create_model(body: schemas.CreateModel) -> Any:
        def start() -> Awaitable[str]:
            codec.check_optimizer(body.optimizer_config)
            lora = body.lora_config or schemas.LoraConfig(rank=0)
            seed = secrets.randbits(63) if lora.seed is None else lora.seed
            spec = ModelSpec(**lora.model_dump(exclude={"seed"}), seed=seed, value_head=body.critic)
            return sessions.create_model(
                body.session_id, body.model_seq_id, body.base_model, spec, body.user_metadata or {}
            )

        scope = f"{body.session_id}:create"
        return {"request_id": futures.submit(scope, body.model_seq_id, start, lambda model: {"model_id": model})}

    @router.post("/get_info")
    async def get_info(body: schemas.OnModel) -> Any:
        engine = sessions.engine_of(body.model_id)
        info, spec = engine.info, engine.spec(body.model_id)
        return {
            "model_id": body.model_id,
            "model_name": info.name,
            "model_data": {"arch": info.architecture, "model_name": info.name, "tokenizer_id": info.name},
            **describe_rank(spec),
        }

    @router.post("/forward_backward")
    async def forward_backward(request: Request) -> Any:
        body = codec.parse_pass(await request.body())
        data, loss, backward = codec.decode_data(body), codec.decode_loss(body), not body.forward_only
        request_id = futures.submit(
            body.model_id,
            body.seq_id or None,
            lambda: sessions.engine_of(body.model_id).run_pass(body.model_id, data, loss, backward=backward),
            codec.encode_pass,
        )
        return {"request_id": request_id}

    @router.post("/optim_step")
    async def optim_step(body: schemas.OptimStep) -> Any:
        request_id = futures.submit(
            body.model_id,
            body.seq_id,
            lambda: sessions.engine_of(body.model_id).optim_step(body.model_id, codec.decode_adam(body.params)),
            codec.encode_step,
        )
        return {"request_id": request_id}

    def save(body: schemas.Save, kind: CheckpointKind, **more: Any) -> Any:
        def start() -> Awaitable[CheckpointPath]:
            path = CheckpointPath(body.model_id, kind, uuid.uuid4().hex if body.path is None else body.path)
            options = SaveOptions(ttl_seconds=body.ttl_seconds, metadata=body.user_metadata, **more)
            return sessions.checkpoints.save(sessions.engine_of(body.model_id), path, options)

        request_id = futures.submit(body.model_id, body.seq_id, start, lambda path: {"path": str(path)}, kind="save")
        return {"request_id": request_id}

    @router.post("/save_weights")
    async def save_weights(body: schemas.SaveWeights) -> Any:
        return save(body, "weights", overwrite=body.overwrite)

    @router.post("/save_weights_external")
    async def save_weights_external(body: schemas.SaveWeightsExternal) -> Any:
        return save(body, "external_weights", recipients=body.age_encryption_recipients)

    @router.post("/save_weights_for_sampler")
    async def save_weights_for_sampler(body: schemas.SaveWeightsForSampler) -> Any:
        number, in_flight = body.sampling_session_seq_id, body.kind == "inflight"
        if body.path is not None or number is None:
            if in_flight:
                raise UserError("kind 'inflight' needs a sampling_session_seq_id and no path: a checkpoint is frozen")
            return save(body, "sampler_weights")

        def start() -> Awaitable[str]:
            if body.ttl_seconds is not None or body.user_metadata:
                raise UserError("ttl_seconds and user_metadata need a named checkpoint")
            return sessions.publish(body.model_id, number, in_flight=in_flight)

        request_id = futures.submit(body.model_id, body.seq_id, start, lambda new: {"sampling_session_id": new})
        return {"request_id": request_id}

    @router.post("/load_weights")
    async def load_weights(body: Annotated[schemas.LoadWeights, Body()]) -> Any:
        async def loaded(model_id: str, loading: Awaitable[None]) -> str:
            await loading
            return model_id

        def start() -> Awaitable[str]:
            if body.weights_access_token is not None and not accepts(body.weights_access_token):
                raise UserError("weights_access_token is not a key of this server")
            path, optimizer = CheckpointPath.parse(body.path), body.optimizer
            if isinstance(body, schemas.LoadInto):
                engine, model_id = sessions.engine_of(body.model_id), body.model_id
                return loaded(model_id, sessions.checkpoints.load_into(engine, model_id, path, optimizer=optimizer))
            codec.check_optimizer(body.optimizer_config)
            place, metadata = (body.session_id, body.model_seq_id), body.user_metadata or {}
            return sessions.load_model(*place, body.base_model, path, metadata, optimizer=optimizer, critic=body.critic)

        if isinstance(body, schemas.LoadInto):
            scope, number = body.model_id, body.seq_id
        else:
            scope, number = f"{body.session_id}:create", body.model_seq_id
        return {
            "request_id": futures.submit(scope, number, start, lambda model: {"model_id": model, "path": body.path})
        }

    return router
