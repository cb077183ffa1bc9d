"""Reads a training request and hands it to the engine, in the same way when it arrives and when it is replayed."""

import dataclasses
import json
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, TypeAlias

from pydantic import BaseModel, TypeAdapter

from tinsmith.core.chat_format import METADATA_KEY, ChatFormat
from tinsmith.core.checkpoints import CheckpointKind, CheckpointPath, SaveOptions
from tinsmith.core.commands import Command, EncodedReply
from tinsmith.core.errors import UserError
from tinsmith.core.training import Datum, LossSpec
from tinsmith.core.weights import ModelSpec
from tinsmith.engine.sessions import Sessions
from tinsmith.server.codecs import schemas
from tinsmith.server.codecs import training as codec
from tinsmith.server.futures import attempt
from tinsmith.store.checkpoints.chat_files import parse_chat_format

# The work, and how its result becomes a reply.
_Started: TypeAlias = tuple[Awaitable[Any], Callable[[Any], EncodedReply]]

_LOAD = TypeAdapter[schemas.LoadNew | schemas.LoadInto](schemas.LoadWeights)


def start(sessions: Sessions, command: Command) -> Awaitable[EncodedReply]:
    """The command takes its place in its model's queue now. Any error becomes the reply."""
    return attempt(command.key.request_id, lambda: _KINDS[command.kind](sessions, command))


def as_body(request: BaseModel) -> bytes:
    """A JSON request as it is journalled. A key is checked when it arrives, and never stored."""
    return json.dumps(
        request.model_dump(exclude={"weights_access_token"}, exclude_unset=True)
    ).encode()


def _create_model(sessions: Sessions, command: Command) -> _Started:
    body = schemas.CreateModel.model_validate(json.loads(command.body))
    codec.check_optimizer(body.optimizer_config)
    lora = body.lora_config or schemas.LoraConfig(rank=0)
    seed = int(command.key.nonce, 16) % 2**62 if lora.seed is None else lora.seed
    spec = ModelSpec(**lora.model_dump(exclude={"seed"}), seed=seed, value_head=body.critic)
    metadata, to_learn = _split_metadata(body.user_metadata)
    work = sessions.create_model(
        body.session_id, body.model_seq_id, body.base_model, spec, metadata or {}, to_learn
    )
    return work, lambda model_id: {"model_id": model_id}


def _load_weights(sessions: Sessions, command: Command) -> _Started:
    body, model_id = _LOAD.validate_python(json.loads(command.body)), command.model_id
    path, optimizer = CheckpointPath.parse(body.path), body.optimizer
    work: Awaitable[object]
    if isinstance(body, schemas.LoadInto):
        work = sessions.checkpoints.load_into(
            sessions.engine_of(model_id), model_id, path, optimizer=optimizer
        )
    else:
        codec.check_optimizer(body.optimizer_config)
        place, metadata = (body.session_id, body.model_seq_id), body.user_metadata or {}
        work = sessions.load_model(
            *place, body.base_model, path, metadata, optimizer=optimizer, critic=body.critic
        )
    return work, lambda _: {"model_id": model_id, "path": body.path}


def _forward_backward(sessions: Sessions, command: Command) -> _Started:
    body, model_id = (
        command.parsed.pop() if command.parsed else codec.parse_pass(command.body),
        command.model_id,
    )
    data, loss, backward = codec.decode_data(body), codec.decode_loss(body), not body.forward_only
    return sessions.engine_of(model_id).forward_backward(
        model_id, data, loss, backward=backward
    ), codec.encode_forward_backward


def _optim_step(sessions: Sessions, command: Command) -> _Started:
    params = codec.decode_adam(json.loads(command.body)["params"])
    return sessions.engine_of(command.model_id).optim_step(
        command.model_id, params
    ), codec.encode_optim_step


def _save_weights(sessions: Sessions, command: Command) -> _Started:
    body = schemas.SaveWeights.model_validate(json.loads(command.body))
    return _save(sessions, command, body, "weights", overwrite=body.overwrite)


def _save_weights_external(sessions: Sessions, command: Command) -> _Started:
    body = schemas.SaveWeightsExternal.model_validate(json.loads(command.body))
    return _save(
        sessions, command, body, "external_weights", recipients=body.age_encryption_recipients
    )


def _save_weights_for_sampler(sessions: Sessions, command: Command) -> _Started:
    body = schemas.SaveWeightsForSampler.model_validate(json.loads(command.body))
    number, in_flight = body.sampling_session_seq_id, body.kind == "inflight"
    if body.path is not None or number is None:
        if in_flight:
            raise UserError(
                "kind 'inflight' needs a sampling_session_seq_id and no path: "
                "a checkpoint is frozen"
            )
        return _save(sessions, command, body, "sampler_weights")
    if body.ttl_seconds is not None or body.user_metadata:
        raise UserError("ttl_seconds and user_metadata need a named checkpoint")
    return sessions.publish(body.model_id, number, in_flight=in_flight), lambda new: {
        "sampling_session_id": new
    }


def _save(
    sessions: Sessions, command: Command, body: schemas.Save, kind: CheckpointKind, **more: Any
) -> _Started:
    nonce = command.key.nonce
    path = CheckpointPath(body.model_id, kind, nonce if body.path is None else body.path)
    metadata, chat = _split_metadata(body.user_metadata)
    if chat is not None and kind == "external_weights":
        raise UserError(f"user_metadata's {METADATA_KEY} is not offered for external weights")
    options = SaveOptions(ttl_seconds=body.ttl_seconds, metadata=metadata, id=nonce, **more)
    work = sessions.checkpoints.save(sessions.engine_of(body.model_id), path, options, chat)
    return work, lambda _: {"path": str(path)}


def _split_metadata(
    metadata: dict[str, Any] | None,
) -> tuple[dict[str, Any] | None, ChatFormat | None]:
    """Returns the user's own metadata, and the chat format that a run has sent with it."""
    if not metadata or METADATA_KEY not in metadata:
        return metadata, None
    chat = parse_chat_format(str(metadata[METADATA_KEY]), f"user_metadata's {METADATA_KEY}")
    rest = {key: value for key, value in metadata.items() if key != METADATA_KEY}
    return rest or None, dataclasses.replace(chat, from_client=bool(chat.template))


def _refusal(sessions: Sessions, command: Command) -> _Started:
    """Stands in for a request that was past a limit. A pass still has to count as one that failed."""

    def data() -> Iterator[Datum]:
        yield from ()
        raise UserError(command.body.decode())

    if command.effect != "gradient":
        raise UserError(command.body.decode())
    engine = sessions.engine_of(command.model_id)
    return engine.forward_backward(
        command.model_id, data(), LossSpec("cross_entropy"), backward=True
    ), codec.encode_forward_backward


# These names are in journals, and so must stay.
_KINDS: dict[str, Callable[[Sessions, Command], _Started]] = {
    "create_model": _create_model,
    "load_weights": _load_weights,
    "forward_backward": _forward_backward,
    "optim_step": _optim_step,
    "refusal": _refusal,
    "save_weights": _save_weights,
    "save_weights_external": _save_weights_external,
    "save_weights_for_sampler": _save_weights_for_sampler,
}
