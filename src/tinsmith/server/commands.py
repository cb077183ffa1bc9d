"""Decodes a training command and gives it to the engine, both on arrival and in a replay."""

import dataclasses
import json
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from pydantic import BaseModel, TypeAdapter

from tinsmith.core.chat_format import METADATA_KEY, ChatFormat
from tinsmith.core.checkpoints import CheckpointKind, CheckpointPath, SaveOptions
from tinsmith.core.commands import Command, EncodedReply
from tinsmith.core.errors import UserError
from tinsmith.core.lora_options import lora_entries, parse_lora_entries
from tinsmith.core.training import Datum, LossSpec
from tinsmith.core.weights import ModelSpec
from tinsmith.engine.checkpoints import CheckpointManager
from tinsmith.engine.sessions import SessionRegistry
from tinsmith.server.codecs import schemas
from tinsmith.server.codecs import training as codec
from tinsmith.server.futures import StartedWork, start_and_encode
from tinsmith.store.checkpoints.chat_files import parse_chat_format

# The kind of a command that stands in for a request over a limit. Its body is the error message.
REJECTED_KIND = "refusal"

_LOAD_WEIGHTS = TypeAdapter[schemas.LoadNew | schemas.LoadInto](schemas.LoadWeights)
_LORA_ENTRIES = "lora_entries"  # A key of a stored body, which no request has.


def journal_body(request: BaseModel) -> bytes:
    """Serializes a JSON request for the journal.

    `weights_access_token` is an API key, so it is checked on arrival and never stored.
    LoRA's options are stored apart from `user_metadata`, since in the journal of an earlier release
    the same keys there are only labels.
    """
    fields = request.model_dump(exclude={"weights_access_token"}, exclude_unset=True)
    if isinstance(request, schemas.NewModelBody) and request.user_metadata:
        fields[_LORA_ENTRIES] = lora_entries(request.user_metadata)
    return json.dumps(fields).encode()


class CommandDispatcher:
    """Starts each kind of command. The journal calls it, and it never calls the journal."""

    def __init__(self, sessions: SessionRegistry, checkpoints: CheckpointManager) -> None:
        self._sessions = sessions
        self._checkpoints = checkpoints
        # Journals store these kinds by name, so the names must stay.
        self._handlers: dict[str, Callable[[Command], StartedWork]] = {
            "create_model": self._create_model,
            "load_weights": self._load_weights,
            "forward_backward": self._forward_backward,
            "optim_step": self._optim_step,
            "save_weights": self._save_weights,
            "save_weights_external": self._save_weights_external,
            "save_weights_for_sampler": self._save_weights_for_sampler,
            REJECTED_KIND: self._reject,
        }

    def start(self, command: Command) -> Awaitable[EncodedReply]:
        """Gives a command its place in its model's queue now. Any error becomes the reply."""
        return start_and_encode(
            command.key.request_id, lambda: self._handlers[command.kind](command)
        )

    def _create_model(self, command: Command) -> StartedWork:
        fields, lora_options = _read_new_model(command)
        body = schemas.CreateModel.model_validate(fields)
        codec.check_optimizer(body.optimizer_config)
        lora = body.lora_config or schemas.LoraConfig(rank=0)
        # A missing seed comes from the nonce, so that a replay makes the same model.
        seed = int(command.key.nonce, 16) % 2**62 if lora.seed is None else lora.seed
        lora_fields = lora.model_dump(exclude={"seed"}) | lora_options
        spec = ModelSpec(**lora_fields, seed=seed, value_head=body.is_critic)
        metadata, to_learn = _split_metadata(body.user_metadata)
        work = self._sessions.create_model(
            body.session_id, body.model_seq_id, body.base_model, spec, metadata or {}, to_learn
        )
        return StartedWork(work, lambda model_id: {"model_id": model_id})

    def _load_weights(self, command: Command) -> StartedWork:
        fields, lora_options = _read_new_model(command)
        body = _LOAD_WEIGHTS.validate_python(fields)
        model_id = command.model_id
        path = CheckpointPath.parse(body.path)
        work: Awaitable[None]
        if isinstance(body, schemas.LoadInto):
            engine = self._sessions.use_model(model_id)
            work = self._checkpoints.load_into(engine, model_id, path, optimizer=body.optimizer)
        else:
            codec.check_optimizer(body.optimizer_config)
            work = self._sessions.load_model(
                body.session_id,
                body.model_seq_id,
                body.base_model,
                path,
                body.user_metadata or {},
                optimizer=body.optimizer,
                critic=body.is_critic,
                lora_options=lora_options,
            )
        return StartedWork(work, lambda _: {"model_id": model_id, "path": body.path})

    def _forward_backward(self, command: Command) -> StartedWork:
        if command.parsed:
            request = command.parsed.pop()
        else:
            request = codec.parse_forward_backward(command.body)
        data = codec.decode_data(request)
        loss = codec.decode_loss(request)
        backward = not request.forward_only
        engine = self._sessions.use_model(command.model_id)
        work = engine.forward_backward(command.model_id, data, loss, backward=backward)
        return StartedWork(work, codec.encode_forward_backward)

    def _optim_step(self, command: Command) -> StartedWork:
        params = codec.decode_adam(json.loads(command.body)["params"])
        engine = self._sessions.use_model(command.model_id)
        return StartedWork(engine.optim_step(command.model_id, params), codec.encode_optim_step)

    def _save_weights(self, command: Command) -> StartedWork:
        body = schemas.SaveWeights.model_validate(json.loads(command.body))
        return self._save(command, body, "weights", overwrite=body.overwrite)

    def _save_weights_external(self, command: Command) -> StartedWork:
        body = schemas.SaveWeightsExternal.model_validate(json.loads(command.body))
        recipients = body.age_encryption_recipients
        return self._save(command, body, "external_weights", recipients=recipients)

    def _save_weights_for_sampler(self, command: Command) -> StartedWork:
        """Saves a checkpoint, or if the request has a number and no name, publishes a sampler."""
        body = schemas.SaveWeightsForSampler.model_validate(json.loads(command.body))
        sampler_number = body.sampling_session_seq_id
        in_flight = body.kind == "inflight"
        if body.path is not None or sampler_number is None:
            if in_flight:
                raise UserError(
                    "kind 'inflight' needs a sampling_session_seq_id and no path: "
                    "a checkpoint is frozen"
                )
            return self._save(command, body, "sampler_weights")
        if body.ttl_seconds is not None or body.user_metadata:
            raise UserError("ttl_seconds and user_metadata need a named checkpoint")
        work = self._sessions.publish(body.model_id, sampler_number, in_flight=in_flight)
        return StartedWork(work, lambda sampler_id: {"sampling_session_id": sampler_id})

    def _save(
        self, command: Command, body: schemas.Save, kind: CheckpointKind, **kind_options: Any
    ) -> StartedWork:
        # The id and any missing name come from the nonce, so a replay makes no second checkpoint.
        nonce = command.key.nonce
        path = CheckpointPath(body.model_id, kind, nonce if body.path is None else body.path)
        metadata, chat = _split_metadata(body.user_metadata)
        if chat is not None and kind == "external_weights":
            raise UserError(f"user_metadata's {METADATA_KEY} is not offered for external weights")
        options = SaveOptions(
            ttl_seconds=body.ttl_seconds, metadata=metadata, id=nonce, **kind_options
        )
        engine = self._sessions.use_model(body.model_id)
        work = self._checkpoints.save(engine, path, options, chat)
        return StartedWork(work, lambda _: {"path": str(path)})

    def _reject(self, command: Command) -> StartedWork:
        """Fails a request that was over a limit.

        A backward pass still goes to the engine, to count as failed at its place in the queue.
        """
        message = command.body.decode()
        if command.effect != "gradient":
            raise UserError(message)

        def failing_data() -> Iterator[Datum]:
            yield from ()  # As a generator, this raises only when the engine reads the data.
            raise UserError(message)

        engine = self._sessions.use_model(command.model_id)
        loss = LossSpec("cross_entropy")
        work = engine.forward_backward(command.model_id, failing_data(), loss, backward=True)
        return StartedWork(work, codec.encode_forward_backward)


def _read_new_model(command: Command) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the fields of a request that may create a model, and its LoRA options."""
    fields = json.loads(command.body)
    return fields, parse_lora_entries(fields.pop(_LORA_ENTRIES, {}))


def _split_metadata(
    metadata: dict[str, Any] | None,
) -> tuple[dict[str, Any] | None, ChatFormat | None]:
    """Returns the user's own metadata, and the chat format that our trainer put within it."""
    if not metadata or METADATA_KEY not in metadata:
        return metadata, None
    chat = parse_chat_format(str(metadata[METADATA_KEY]), f"user_metadata's {METADATA_KEY}")
    chat = dataclasses.replace(chat, from_client=bool(chat.template or chat.response_template))
    own_metadata = {key: value for key, value in metadata.items() if key != METADATA_KEY}
    return own_metadata or None, chat
