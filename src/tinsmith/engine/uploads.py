"""Takes in a PEFT adapter that was made elsewhere, a file at a time, and makes a checkpoint of it."""

import contextlib
import functools
import shutil
import time
import uuid
from collections.abc import AsyncIterable
from pathlib import Path

from pydantic import BaseModel

from tinsmith.core.checkpoints import CheckpointPath, SaveOptions
from tinsmith.core.errors import NotFoundError, UserError, error_prefix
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
from tinsmith.store.checkpoints.base_model_check import check_fingerprint
from tinsmith.store.checkpoints.peft_import import read_base_model, read_rank
from tinsmith.store.store import Store
from tinsmith.system.files import fsync_path, replace_file
from tinsmith.system.futures import Turns
from tinsmith.system.permissions import PRIVATE_FOLDER

FILES = (peft_layout.CONFIG, peft_layout.ADAPTER)
LIFETIME_SECONDS = 6 * 3600

_DETAILS = "upload.json"


class _Details(BaseModel, frozen=True):
    base_model: str
    declared: ModelSpec
    project: str | None
    owner: str


class Uploads:
    """An upload is a folder, so it outlasts a restart. Whoever calls this has checked that it is the client's own."""

    def __init__(
        self, engines: EngineRegistry, checkpoints: CheckpointManager, store: Store
    ) -> None:
        self._engines = engines
        self._checkpoints = checkpoints
        self._store = store
        self._run = store.scratch.run
        self._finishing = Turns()

    async def start(
        self, engine: Engine, declared: ModelSpec, project: str | None, owner: str
    ) -> str:
        if not declared.is_lora:
            raise UserError("only a LoRA adapter can be uploaded, and rank 0 is a whole model")
        validation.check_spec(declared)
        details = _Details(
            base_model=engine.info.name, declared=declared, project=project, owner=owner
        )
        folder = self._store.uploads_folder / uuid.uuid4().hex

        def write() -> None:
            folder.parent.mkdir(PRIVATE_FOLDER, exist_ok=True)
            folder.mkdir()
            replace_file(folder / _DETAILS, [details.model_dump_json().encode()])
            fsync_path(folder.parent)

        try:
            await self._run(write)
        except OSError as error:
            raise UserError(
                f"the server could not start the upload: {error.strerror or error}"
            ) from error
        return folder.name

    async def receive(self, upload_id: str, name: str, chunks: AsyncIterable[bytes]) -> None:
        """A file arrives whole or not at all, and may be sent again."""
        if name not in FILES:
            raise UserError(f"an upload has no file {name!r}, only {' and '.join(FILES)}")
        if await self._is_finished(upload_id):
            raise UserError(f"this upload has been finished, as {_path_of(upload_id)}")
        folder = self._folder(upload_id)
        partial = folder / uuid.uuid4().hex
        try:
            with partial.open("wb") as file:
                async for chunk in chunks:
                    await self._run(functools.partial(file.write, chunk))
            await self._run(lambda: fsync_path(partial))
            await self._run(lambda: partial.replace(folder / name))
            await self._run(lambda: fsync_path(folder))
        except OSError as error:
            raise UserError(
                f"the server could not write {name}: {error.strerror or error}"
            ) from error
        finally:
            await self._run(lambda: partial.unlink(missing_ok=True))

    async def finish(self, upload_id: str) -> CheckpointPath:
        """A repeat gets the same path. After an error, a file can be sent again and the upload finished again."""
        async with self._finishing(upload_id):
            if not await self._is_finished(upload_id):
                folder = self._folder(upload_id)
                for name in FILES:
                    if not (folder / name).exists():
                        raise UserError(f"{name} has not been uploaded")
                await self._import(folder, _path_of(upload_id))
                await self._run(lambda: shutil.rmtree(folder, ignore_errors=True))
        return _path_of(upload_id)

    async def sweep(self) -> None:
        """Deletes the uploads that nothing has been added to for as long as their links last."""

        def delete_expired() -> None:
            for folder in self._store.uploads_folder.glob("*"):
                with contextlib.suppress(FileNotFoundError):
                    if time.time() - folder.stat().st_mtime > LIFETIME_SECONDS:
                        shutil.rmtree(folder, ignore_errors=True)

        await self._run(delete_expired)

    async def _import(self, source: Path, path: CheckpointPath) -> None:
        details = await self._run(lambda: read_json(source / _DETAILS, _Details))
        engine = self._engines.named(details.base_model)
        base_model = engine.info.name
        folder = self._store.scratch.new_path()
        try:
            await self._run(lambda: _check_base(source, engine))
            spec = await self._run(
                lambda: files.import_adapter(
                    source, folder, base_model, engine.layers, str(path), engine.fingerprint
                )
            )
            _check_declared(details.declared, spec, await self._run(lambda: read_rank(source)))
            engine.check_weights(await self._run(lambda: files.read_placeholder_weights(folder)))
            await self._checkpoints.add_alone(
                path, folder, base_model, spec, details.project, SaveOptions(), details.owner
            )
        except OSError as error:
            raise UserError(
                f"the server could not write the adapter: {error.strerror or error}"
            ) from error
        finally:
            self._store.scratch.delete(folder)

    async def _is_finished(self, upload_id: str) -> bool:
        return await self._store.registry.is_taken(_path_of(upload_id))

    def _folder(self, upload_id: str) -> Path:
        folder = self._store.uploads_folder / upload_id
        if not (folder / _DETAILS).exists():
            raise NotFoundError(
                f"upload {upload_id!r} is not known: it has expired, or its checkpoint was deleted"
            )
        return folder


def _path_of(upload_id: str) -> CheckpointPath:
    session_id = str(uuid.uuid5(uuid.NAMESPACE_URL, upload_id))
    return CheckpointPath(model_id_of(session_id, 0), "external_weights", "upload")


def _check_base(folder: Path, engine: Engine) -> None:
    """Refuses an adapter that is known to be of another base model, although the client has declared this one."""
    base_model = engine.info.name
    trained_on = read_base_model(folder) or base_model
    recorded = peft_layout.base_fingerprint(folder)
    if recorded is None and trained_on != base_model:
        recorded = fingerprint_of(trained_on)
    with error_prefix("the adapter"):
        check_fingerprint(trained_on, recorded, base_model, engine.fingerprint)


def _check_declared(declared: ModelSpec, found: ModelSpec, stated: int) -> None:
    # PEFT itself doubles the rank of experts' `gate_up_proj`, so the largest may be one that its user never chose.
    if declared.rank not in (stated, found.rank):
        largest = "" if stated == found.rank else f", and {found.rank} at its largest"
        raise UserError(
            f"lora_config has rank {declared.rank}, but the adapter has rank {stated}{largest}"
        )
    for group in LAYER_GROUPS:
        if getattr(found, group) and not getattr(declared, group):
            raise UserError(f"lora_config has {group}=False, but the adapter has such layers")
