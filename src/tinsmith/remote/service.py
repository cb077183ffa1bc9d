"""The trainer's `Service` on any Tinker server, through the official SDK."""

import asyncio
import contextlib
import dataclasses
import logging
import uuid
from collections.abc import AsyncIterator, Callable
from pathlib import Path

import tinker

from tinsmith.core.chat_format import METADATA_KEY, ChatFormat
from tinsmith.core.errors import UserError, error_prefix
from tinsmith.core.protocols import Tokenizer
from tinsmith.core.sampling import SamplingParams
from tinsmith.core.weights import LAYER_GROUPS, BaseModelInfo, ModelSpec, may_adapt_head, plain_spec
from tinsmith.remote import loss_check
from tinsmith.remote.base_model import describe_base_model, find_served, hub_name_or_folder
from tinsmith.remote.sampling_client import RemoteSamplingClient
from tinsmith.remote.session import RefusedError, ServerSession, open_session, translate_sdk_errors
from tinsmith.remote.training_client import RemoteTrainingClient
from tinsmith.store.checkpoints.chat_files import chat_format_json
from tinsmith.store.checkpoints.pointer import (
    SCHEME,
    CheckpointPointer,
    read_pointer,
    replace_pointer,
)

logger = logging.getLogger(__name__)


@contextlib.asynccontextmanager
async def connect(
    url: str, model: str, load_tokenizer: Callable[[str], Tokenizer | None]
) -> AsyncIterator["RemoteService"]:
    """`load_tokenizer` is given a folder or a Hub name. The session ends with the context."""
    async with open_session(url) as session:
        name, context_length = await find_served(session, model)
        if (tokenizer := await asyncio.to_thread(load_tokenizer, hub_name_or_folder(name))) is None:
            raise UserError(
                f"training needs the tokenizer of {name}, "
                "which this machine cannot load under that name"
            )
        yield RemoteService(session, describe_base_model(name, context_length), tokenizer)


class RemoteService:
    def __init__(self, session: ServerSession, info: BaseModelInfo, tokenizer: Tokenizer) -> None:
        self.info = info
        self.tokenizer = tokenizer
        self.chat = ChatFormat()
        self._session = session

    async def create_training_client(
        self,
        spec: ModelSpec,
        checkpoint: str | None = None,
        *,
        optimizer: bool = False,
        to_learn: ChatFormat | None = None,
    ) -> RemoteTrainingClient:
        service, name = self._session.client, self.info.name
        metadata = {"role": "critic"} if spec.value_head else None
        if checkpoint is None:
            if not any(getattr(spec, group) for group in LAYER_GROUPS):
                raise UserError(
                    "at least one of train_attn, train_mlp and train_unembed must be true"
                )
            if to_learn and to_learn.end_of_turn is not None and may_adapt_head(spec):
                endings = ChatFormat(
                    end_of_turn=to_learn.end_of_turn, plain_text=to_learn.plain_text
                )
                metadata = {**(metadata or {}), METADATA_KEY: chat_format_json(endings)}
            with translate_sdk_errors(self._session.url):
                client = await service.create_lora_training_client(
                    name,
                    spec.rank,
                    spec.seed,
                    spec.train_mlp,
                    spec.train_attn,
                    spec.train_unembed,
                    metadata,
                )
        else:
            with error_prefix(f"checkpoint {checkpoint}"), translate_sdk_errors(self._session.url):
                path, saved = await self._find(checkpoint, spec)
                spec.check_can_load(saved, optimizer=optimizer)
                if optimizer:
                    client = await service.create_training_client_from_state_with_optimizer(
                        path, name, metadata
                    )
                else:
                    client = await service.create_training_client_from_state(path, name, metadata)
        chat = self.chat if to_learn is None else to_learn
        learner = RemoteTrainingClient(
            self._session, client, name, plain_spec(spec), self.tokenizer, chat
        )
        await learner.check_spec()
        return learner

    async def create_sampling_client(self, checkpoint: str | None = None) -> RemoteSamplingClient:
        if checkpoint is None:
            return await self._sampler(None)
        with error_prefix(f"checkpoint {checkpoint}"), translate_sdk_errors(self._session.url):
            path, _ = await self._find(checkpoint, ModelSpec())
            with contextlib.suppress(RefusedError):
                return await self._sampler(path)
            # Some servers sample only from what was saved for a sampler.
            model = await self._session.client.create_training_client_from_state(
                path, self.info.name
            )
            client = await model.save_weights_and_get_sampling_client()
            return RemoteSamplingClient(self._session.url, client, self.tokenizer)

    async def check_checkpoint(self, checkpoint: str, spec: ModelSpec | None) -> None:
        """Is a `UnloadedModel.check_checkpoint`. It changes nothing on the server."""
        with error_prefix(f"checkpoint {checkpoint}"):
            _, saved = await self._find(checkpoint, spec or ModelSpec())
            if spec:
                spec.check_can_load(saved, optimizer=False)

    def device_metrics(self) -> dict[str, float]:
        """The server has them, for all of its clients together."""
        return {}

    async def delete_external_state(self, folder: Path) -> None:
        with error_prefix(f"checkpoint {folder}"):
            if (pointer := read_pointer(folder)) is None:
                return
            try:
                with translate_sdk_errors(self._session.url):
                    await self._session.rest.delete_checkpoint_from_tinker_path(pointer.path)
            except RefusedError as error:
                if not error.missing:
                    raise
                if pointer.server != self._session.url:
                    logger.warning(
                        "%s may still be on %s, where it was saved.", pointer.path, pointer.server
                    )

    async def copy_external_state(self, checkpoint: str, folder: Path) -> None:
        """Saves the weights again under a path of our own, and points the folder there."""
        source = await self._describe(
            checkpoint, ModelSpec()
        )  # which may be a teacher's, on another base model
        try:
            with translate_sdk_errors(self._session.url):
                model = await self._session.client.create_training_client_from_state(
                    source.path, source.base_model
                )
                saved = await model.save_state(f"tinsmith-{uuid.uuid4().hex}")
        except RefusedError as error:  # some servers train only from what `save_state` saved
            logger.warning(
                "Keep %s until this run has ended, because it cannot be copied: %s",
                checkpoint,
                error,
            )
            return
        folder.mkdir(parents=True, exist_ok=True)
        replace_pointer(folder, source.model_copy(update={"path": saved.path}))

    async def _sampler(self, path: str | None) -> RemoteSamplingClient:
        """One that has been seen to work."""
        with translate_sdk_errors(self._session.url):
            client = await self._session.client.create_sampling_client(path, self.info.name)
        source = RemoteSamplingClient(self._session.url, client, self.tokenizer)
        await source.sample(loss_check.TOKENS, SamplingParams(1, seed=0))
        return source

    async def _find(self, checkpoint: str, wanted: ModelSpec) -> tuple[str, ModelSpec]:
        """Returns the path and the spec of a checkpoint of our base model."""
        found = await self._describe(checkpoint, wanted)
        if hub_name_or_folder(found.base_model) != hub_name_or_folder(self.info.name):
            raise UserError(f"it was trained on {found.base_model}, not on {self.info.name}")
        return found.path, found.spec

    async def _describe(self, checkpoint: str, wanted: ModelSpec) -> CheckpointPointer:
        """Whatever the server does not tell is taken to be as wanted."""
        url, pointer = self._session.url, None
        if (
            not checkpoint.startswith(SCHEME)
            and (pointer := read_pointer(Path(checkpoint))) is None
        ):
            if not Path(checkpoint).is_dir():
                raise UserError("there is no such folder")
            raise UserError(
                f"it is on this machine, where {url} cannot read it. Leave server out, "
                "or upload the adapter with "
                "the SDK's external_weights_upload_start and name its tinker:// path"
            )
        path = pointer.path if pointer else checkpoint
        try:
            with translate_sdk_errors(url):
                found: tinker.types.WeightsInfoResponse = (
                    await self._session.rest.get_weights_info_by_tinker_path(path)
                )
        except RefusedError as error:
            if pointer and pointer.server != url:
                raise UserError(
                    f"it was saved on {pointer.server}, and is not on {error}"
                ) from error
            raise
        told = {
            group: getattr(found, group)
            for group in LAYER_GROUPS
            if getattr(found, group) is not None
        }
        spec = dataclasses.replace(
            plain_spec(wanted),
            rank=(found.lora_rank or wanted.rank) if found.is_lora else 0,
            **told,
        )
        if pointer:  # whose `train_unembed` is only what was asked for
            spec = dataclasses.replace(pointer.spec, **told)
        return CheckpointPointer(path=path, server=url, base_model=found.base_model, spec=spec)
