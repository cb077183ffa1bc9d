"""Receives a PEFT adapter that was made elsewhere, a file at a time, and makes it a checkpoint."""

import contextlib
import functools
import shutil
import time
import uuid
from collections.abc import AsyncIterable
from pathlib import Path

from pydantic import BaseModel

from tinsmith.core.checkpoints import CheckpointPath, SaveOptions
from tinsmith.core.errors import NotFoundError, UserError, error_prefix, translate_os_errors
from tinsmith.core.weights import LAYER_GROUPS, ModelSpec
from tinsmith.engine import validation
from tinsmith.engine.checkpoints import CheckpointManager
from tinsmith.engine.engine import Engine
from tinsmith.engine.ids import model_id_of
from tinsmith.engine.registry import EngineRegistry
from tinsmith.formats import peft_layout
from tinsmith.formats.fingerprint import fingerprint_of
from tinsmith.formats.json_files import read_json
from tinsmith.store.checkpoints import files
from tinsmith.store.checkpoints.base_model_check import check_fingerprint, is_quantized_copy
from tinsmith.store.checkpoints.peft_import import read_base_model, read_config_spec
from tinsmith.store.store import Store
from tinsmith.system.files import fsync_path, replace_file
from tinsmith.system.futures import KeyedLock
from tinsmith.system.permissions import PRIVATE_FOLDER

UPLOAD_FILES = (peft_layout.CONFIG, peft_layout.ADAPTER)
UPLOAD_LIFETIME_SECONDS = 6 * 3600

_DETAILS_FILE = "upload.json"


class _UploadDetails(BaseModel, frozen=True):
    """What the client said when it started an upload. These fields are stored by name."""

    base_model: str
    declared: ModelSpec
    project: str | None
    owner: str


class UploadManager:
    """Keeps each upload in a folder of its own, so that it outlasts a restart.

    The caller must have checked that an upload id is the client's own.
    """

    def __init__(
        self, engines: EngineRegistry, checkpoints: CheckpointManager, store: Store
    ) -> None:
        self._engines = engines
        self._checkpoints = checkpoints
        self._store = store
        self._in_thread = store.scratch.run
        self._finish_lock = KeyedLock()

    async def start(
        self, engine: Engine, declared: ModelSpec, project: str | None, owner: str
    ) -> str:
        """Starts the upload of an adapter that is said to have this spec, and returns its id."""
        if not declared.is_lora:
            raise UserError("only a LoRA adapter can be uploaded, and rank 0 is a whole model")
        validation.check_spec(declared)
        details = _UploadDetails(
            base_model=engine.info.name, declared=declared, project=project, owner=owner
        )
        upload_id = uuid.uuid4().hex
        folder = self._store.uploads_folder / upload_id

        def create_folder() -> None:
            folder.parent.mkdir(PRIVATE_FOLDER, exist_ok=True)
            folder.mkdir()
            replace_file(folder / _DETAILS_FILE, [details.model_dump_json().encode()])
            fsync_path(folder.parent)

        with translate_os_errors("the server could not start the upload"):
            await self._in_thread(create_folder)
        return upload_id

    async def receive(self, upload_id: str, name: str, chunks: AsyncIterable[bytes]) -> None:
        """Stores one file of an upload, whole or not at all. A file may be sent again."""
        if name not in UPLOAD_FILES:
            raise UserError(f"an upload has no file {name!r}, only {' and '.join(UPLOAD_FILES)}")
        if await self._is_finished(upload_id):
            raise UserError(f"this upload has been finished, as {_checkpoint_path(upload_id)}")
        folder = self._folder(upload_id)
        partial_file = folder / uuid.uuid4().hex

        def move_into_place() -> None:
            fsync_path(partial_file)
            partial_file.replace(folder / name)
            fsync_path(folder)

        try:
            with translate_os_errors(f"the server could not write {name}"):
                with partial_file.open("wb") as file:
                    async for chunk in chunks:
                        await self._in_thread(functools.partial(file.write, chunk))
                await self._in_thread(move_into_place)
        finally:
            await self._in_thread(lambda: partial_file.unlink(missing_ok=True))

    async def finish(self, upload_id: str) -> CheckpointPath:
        """Checks the files, and makes a checkpoint of them. A retry gets the same path.

        After an error, the client can send a file again and finish again.
        """
        path = _checkpoint_path(upload_id)
        async with self._finish_lock(upload_id):
            if not await self._is_finished(upload_id):
                folder = self._folder(upload_id)
                for name in UPLOAD_FILES:
                    if not (folder / name).exists():
                        raise UserError(f"{name} has not been uploaded")
                await self._import_adapter(folder, path)
                await self._in_thread(lambda: shutil.rmtree(folder, ignore_errors=True))
        return path

    async def delete_expired(self) -> None:
        """Deletes the uploads that nothing has been added to for as long as their links last."""

        def delete() -> None:
            for folder in self._store.uploads_folder.glob("*"):
                with contextlib.suppress(FileNotFoundError):
                    if time.time() - folder.stat().st_mtime > UPLOAD_LIFETIME_SECONDS:
                        shutil.rmtree(folder, ignore_errors=True)

        await self._in_thread(delete)

    async def _import_adapter(self, source: Path, path: CheckpointPath) -> None:
        """Converts the uploaded files in `source` to the store's format, and stores them."""
        details = await self._in_thread(lambda: read_json(source / _DETAILS_FILE, _UploadDetails))
        engine = self._engines.by_name(details.base_model)
        base_model = engine.info.name
        converted = self._store.scratch.new_path()

        def convert_and_check() -> ModelSpec:
            _check_base_model(source, engine)
            spec = files.import_adapter(
                source, converted, base_model, engine.layers, str(path), engine.fingerprint
            )
            _check_declared_spec(details.declared, spec, read_config_spec(source).rank)
            engine.check_weights(files.read_placeholder_weights(converted))
            return spec

        try:
            with translate_os_errors("the server could not write the adapter"):
                spec = await self._in_thread(convert_and_check)
                await self._checkpoints.add_standalone(
                    path, converted, base_model, spec, details.project, SaveOptions(), details.owner
                )
        finally:
            self._store.scratch.delete(converted)

    async def _is_finished(self, upload_id: str) -> bool:
        return await self._store.registry.is_taken(_checkpoint_path(upload_id))

    def _folder(self, upload_id: str) -> Path:
        folder = self._store.uploads_folder / upload_id
        if not (folder / _DETAILS_FILE).exists():
            raise NotFoundError(
                f"upload {upload_id!r} is not known: it has expired, or its checkpoint was deleted"
            )
        return folder


def _checkpoint_path(upload_id: str) -> CheckpointPath:
    session_id = str(uuid.uuid5(uuid.NAMESPACE_URL, upload_id))
    return CheckpointPath(model_id_of(session_id, 0), "external_weights", "upload")


def _check_base_model(folder: Path, engine: Engine) -> None:
    """Rejects an adapter whose files show another base model than the client has declared."""
    base_model = engine.info.name
    trained_on = read_base_model(folder) or base_model
    fingerprint = peft_layout.base_fingerprint(folder)
    is_namesake = trained_on == base_model or is_quantized_copy(trained_on, base_model)
    if fingerprint is None and not is_namesake:
        fingerprint = fingerprint_of(trained_on)
    with error_prefix("the adapter"):
        check_fingerprint(trained_on, fingerprint, base_model, engine.fingerprint)


def _check_declared_spec(declared: ModelSpec, actual: ModelSpec, config_rank: int) -> None:
    """Rejects an adapter whose rank or layers are not those that the client has declared."""
    # PEFT itself doubles the rank of experts' `gate_up_proj`, so the tensors' largest rank may be
    # one that the user never chose. The rank in the adapter's config is accepted too.
    if declared.rank not in (config_rank, actual.rank):
        largest = "" if config_rank == actual.rank else f", and {actual.rank} at its largest"
        raise UserError(
            f"lora_config has rank {declared.rank}, but the adapter has rank {config_rank}{largest}"
        )
    for group in LAYER_GROUPS:
        if getattr(actual, group) and not getattr(declared, group):
            raise UserError(f"lora_config has {group}=False, but the adapter has such layers")
