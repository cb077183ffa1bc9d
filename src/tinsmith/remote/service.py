"""Implements the trainer's `Service` on any Tinker server."""

import asyncio
import contextlib
import dataclasses
import logging
from collections.abc import AsyncIterator, Callable
from pathlib import Path

import tinker

from tinsmith.core.chat_format import METADATA_KEY, ChatFormat
from tinsmith.core.errors import UserError, error_prefix
from tinsmith.core.lora_options import OPTION_FIELDS, as_lora_entries, changed_options
from tinsmith.core.protocols import Tokenizer
from tinsmith.core.sampling import SamplingParams
from tinsmith.core.weights import (
    LAYER_GROUPS,
    BaseModelInfo,
    ModelSpec,
    may_adapt_head,
    plain_spec,
    stated_fields,
)
from tinsmith.remote import loss_check
from tinsmith.remote.base_model import describe_base_model, find_served_model, hub_name_or_folder
from tinsmith.remote.sampling_client import RemoteSamplingClient
from tinsmith.remote.session import RefusedError, ServerSession, open_session, translate_sdk_errors
from tinsmith.remote.training_client import RemoteTrainingClient, new_checkpoint_name
from tinsmith.remote.uploads import AdapterUploads, recorded_scaling
from tinsmith.store.checkpoints.chat_files import chat_format_json
from tinsmith.store.checkpoints.continuing import continued_spec
from tinsmith.store.checkpoints.pointer import (
    SCHEME,
    CheckpointPointer,
    read_pointer,
    replace_pointer,
    server_path,
)

logger = logging.getLogger(__name__)


@contextlib.asynccontextmanager
async def connect(
    url: str, model: str, load_tokenizer: Callable[[str], Tokenizer | None]
) -> AsyncIterator["RemoteService"]:
    """Yields a service for one of the server's base models, in a session that then ends.

    `load_tokenizer` is called with a folder or a Hub name.
    """
    async with open_session(url) as session:
        name, context_length = await find_served_model(session, model)
        tokenizer = await asyncio.to_thread(load_tokenizer, hub_name_or_folder(name))
        if tokenizer is None:
            raise UserError(
                f"training needs the tokenizer of {name}, "
                "which this machine cannot load under that name"
            )
        info = describe_base_model(name, context_length)
        async with contextlib.aclosing(AdapterUploads(session, name)) as uploads:
            yield RemoteService(session, info, tokenizer, uploads)


class RemoteService:
    """A base model on a server.

    Checkpoints stay on the server. A run's folder holds only a pointer to each.
    """

    def __init__(
        self,
        session: ServerSession,
        info: BaseModelInfo,
        tokenizer: Tokenizer,
        uploads: AdapterUploads,
    ) -> None:
        self.info = info
        self.tokenizer = tokenizer
        self.chat = ChatFormat()
        self._session = session
        self._uploads = uploads

    async def create_training_client(
        self,
        spec: ModelSpec,
        checkpoint: str | None = None,
        *,
        optimizer: bool = False,
        to_learn: ChatFormat | None = None,
    ) -> RemoteTrainingClient:
        metadata = {"role": "critic"} if spec.value_head else {}
        self._check_takes_options(spec)
        if checkpoint is None:
            sdk_client = await self._create_model(spec, metadata, to_learn)
        else:
            sdk_client, spec = await self._restore_model(
                spec, metadata, checkpoint, optimizer=optimizer
            )
        chat = self.chat if to_learn is None else to_learn
        training_client = RemoteTrainingClient(
            self._session, sdk_client, self.info.name, plain_spec(spec), self.tokenizer, chat
        )
        await training_client.check_spec()
        return training_client

    def _check_takes_options(self, spec: ModelSpec) -> None:
        """Raises `UserError` if the server would ignore one of the spec's LoRA options."""
        keys = " and ".join(f"lora.{name}" for name in changed_options(spec))
        if keys and not self._session.takes_lora_options:
            raise UserError(
                f"{self._session.url} would ignore {keys}, which the Tinker API lacks. "
                "Train in process, or on a Tinsmith server of this release or a later one"
            )

    async def _create_model(
        self, spec: ModelSpec, metadata: dict[str, str], to_learn: ChatFormat | None
    ) -> tinker.TrainingClient:
        if not any(getattr(spec, group) for group in LAYER_GROUPS):
            raise UserError("at least one of train_attn, train_mlp and train_unembed must be true")
        metadata = metadata | as_lora_entries(changed_options(spec))
        if to_learn and to_learn.end_of_turn is not None and may_adapt_head(spec):
            # From these, a Tinsmith server decides whether the output head must be adapted too.
            endings = ChatFormat(end_of_turn=to_learn.end_of_turn, plain_text=to_learn.plain_text)
            metadata = {**metadata, METADATA_KEY: chat_format_json(endings)}
        with translate_sdk_errors(self._session.url):
            model: tinker.TrainingClient = await self._session.client.create_lora_training_client(
                self.info.name,
                rank=spec.rank,
                seed=spec.seed,
                train_mlp=spec.train_mlp,
                train_attn=spec.train_attn,
                train_unembed=spec.train_unembed,
                user_metadata=metadata or None,
            )
        return model

    async def _restore_model(
        self, spec: ModelSpec, metadata: dict[str, str], checkpoint: str, *, optimizer: bool
    ) -> tuple[tinker.TrainingClient, ModelSpec]:
        """Returns a model that starts from the checkpoint, and what is known of its spec."""
        client = self._session.client
        if self._session.takes_lora_options:  # The server reconciles them with the checkpoint.
            metadata = metadata | as_lora_entries(
                recorded_scaling(checkpoint) | stated_fields(spec)
            )
        with error_prefix(f"checkpoint {checkpoint}"), translate_sdk_errors(self._session.url):
            if optimizer and _has_local_weights(checkpoint):
                raise UserError(
                    f"its optimizer is on this machine, where {self._session.url} cannot read it. "
                    "Leave server out, or start a new run from its weights with checkpoint="
                )
            saved = await self._find_own_checkpoint(checkpoint, spec)
            new_spec = continued_spec(spec, saved.spec, None, optimizer=optimizer)
            if optimizer:
                restore = client.create_training_client_from_state_with_optimizer
            else:
                restore = client.create_training_client_from_state
            model: tinker.TrainingClient = await restore(
                saved.path, self.info.name, metadata or None
            )
        return model, new_spec

    async def create_sampling_client(self, checkpoint: str | None = None) -> RemoteSamplingClient:
        if checkpoint is None:
            return await self._open_working_sampler(None)
        with error_prefix(f"checkpoint {checkpoint}"), translate_sdk_errors(self._session.url):
            saved = await self._find_own_checkpoint(checkpoint, ModelSpec())
            with contextlib.suppress(RefusedError):
                return await self._open_working_sampler(saved.path)
            # Some servers sample only from weights that were saved for a sampler.
            model = await self._session.client.create_training_client_from_state(
                saved.path, self.info.name
            )
            sdk_client = await model.save_weights_and_get_sampling_client()
            return RemoteSamplingClient(self._session.url, sdk_client, self.tokenizer)

    async def check_checkpoint(
        self, checkpoint: str | None, spec: ModelSpec | None
    ) -> ModelSpec | None:
        """Implements `UnloadedModel.check_checkpoint`. It changes nothing on the server."""
        wanted = spec or ModelSpec()
        self._check_takes_options(wanted)
        if checkpoint is None:
            return spec and plain_spec(spec)
        with error_prefix(f"checkpoint {checkpoint}"):
            if _has_local_weights(checkpoint):
                saved = await asyncio.to_thread(self._uploads.check, Path(checkpoint), wanted)
            else:
                saved = (await self._find_own_checkpoint(checkpoint, wanted)).spec
            return spec and continued_spec(spec, saved, None, optimizer=False)

    def device_metrics(self) -> dict[str, float]:
        """Returns none, since a server measures its devices only for all its clients together."""
        return {}

    async def delete_external_state(self, folder: Path) -> None:
        """Deletes the checkpoint that the folder points to. It may be gone already."""
        with error_prefix(f"checkpoint {folder}"):
            pointer = read_pointer(folder)
            if pointer is None:
                return
            try:
                with translate_sdk_errors(self._session.url):
                    await self._session.rest.delete_checkpoint_from_tinker_path(pointer.path)
            except RefusedError as error:
                if not error.not_found:
                    raise
                if pointer.server != self._session.url:
                    logger.warning(
                        "%s may still be on %s, where it was saved.", pointer.path, pointer.server
                    )

    async def copy_external_state(self, checkpoint: str, folder: Path) -> None:
        """Saves the weights again under a path of our own, and points the folder there."""
        if _has_local_weights(checkpoint):
            return  # The folder has a copy, which is uploaded again when the run resumes.
        # The checkpoint may be a teacher's, on another base model.
        original = await self._find_checkpoint(checkpoint, ModelSpec())
        try:
            with translate_sdk_errors(self._session.url):
                model = await self._session.client.create_training_client_from_state(
                    original.path, original.base_model
                )
                saved = await model.save_state(new_checkpoint_name())
        except RefusedError as error:  # Some servers train only from what `save_state` saved.
            logger.warning(
                "Keep %s until this run has ended, because it cannot be copied: %s",
                checkpoint,
                error,
            )
            return
        folder.mkdir(parents=True, exist_ok=True)
        replace_pointer(folder, original.model_copy(update={"path": saved.path}))

    async def _open_working_sampler(self, path: str | None) -> RemoteSamplingClient:
        """Returns a client that has sampled one token, since a server may refuse only then."""
        with translate_sdk_errors(self._session.url):
            sdk_client = await self._session.client.create_sampling_client(path, self.info.name)
        sampling_client = RemoteSamplingClient(self._session.url, sdk_client, self.tokenizer)
        await sampling_client.sample(loss_check.PROBE_TOKENS, SamplingParams(1, seed=0))
        return sampling_client

    async def _find_own_checkpoint(self, checkpoint: str, wanted: ModelSpec) -> CheckpointPointer:
        """Finds a checkpoint, and raises `UserError` unless it is of this service's base model.

        Weights on this machine are uploaded first.
        """
        if _has_local_weights(checkpoint):
            checkpoint = await self._uploads.upload(Path(checkpoint))
        saved = await self._find_checkpoint(checkpoint, wanted)
        if hub_name_or_folder(saved.base_model) != hub_name_or_folder(self.info.name):
            raise UserError(f"it was trained on {saved.base_model}, not on {self.info.name}")
        return saved

    async def _find_checkpoint(self, checkpoint: str, wanted: ModelSpec) -> CheckpointPointer:
        """Returns what the server knows of a `tinker://` path, or of a folder that points to one.

        Any part of the spec that neither the server nor the folder gives is taken to be as wanted.
        """
        url = self._session.url
        pointer = None if checkpoint.startswith(SCHEME) else read_pointer(Path(checkpoint))
        path = pointer.path if pointer else checkpoint
        try:
            with translate_sdk_errors(url):
                request = self._session.rest.get_weights_info_by_tinker_path(path)
                info: tinker.types.WeightsInfoResponse = await request
        except RefusedError as error:
            if pointer and pointer.server != url:
                # The error's message begins with this server's URL.
                raise UserError(
                    f"it was saved on {pointer.server}, and is not on {error}"
                ) from error
            raise
        if pointer:
            # The SDK does not pass on the LoRA options, so only the server can compare them.
            options = {name: getattr(wanted, name) for name in OPTION_FIELDS}
            spec = dataclasses.replace(pointer.spec, **options)
        else:
            rank = (info.lora_rank or wanted.rank) if info.is_lora else 0
            spec = dataclasses.replace(plain_spec(wanted), rank=rank)
        # The server's word on the layers comes first, since a pointer has only what was asked for.
        layers = {group: getattr(info, group) for group in LAYER_GROUPS}
        reported_layers = {group: value for group, value in layers.items() if value is not None}
        spec = dataclasses.replace(spec, **reported_layers)
        return CheckpointPointer(path=path, server=url, base_model=info.base_model, spec=spec)


def _has_local_weights(checkpoint: str) -> bool:
    return server_path(checkpoint) is None
