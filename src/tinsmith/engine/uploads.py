"""Takes in a PEFT adapter that was made elsewhere, a file at a time, and makes a checkpoint of it."""

import asyncio
import functools
import uuid
from collections.abc import AsyncIterable
from dataclasses import dataclass, field
from pathlib import Path

from tinsmith.core.checkpoints import CheckpointPath, SaveOptions
from tinsmith.core.errors import NotFoundError, UserError, prefixed
from tinsmith.core.weights import GROUPS, ModelSpec
from tinsmith.engine import validation
from tinsmith.engine.checkpoints import Checkpoints
from tinsmith.engine.ids import model_id_of
from tinsmith.engine.service import Engine
from tinsmith.formats import peft_layout
from tinsmith.formats.fingerprint import fingerprint_of
from tinsmith.store import files, folders
from tinsmith.store.base_check import check_fingerprint
from tinsmith.store.outside_adapter import stated_base, stated_rank
from tinsmith.store.scratch import Scratch

FILES = (peft_layout.CONFIG, peft_layout.ADAPTER)
LIFETIME_SECONDS = 6 * 3600


@dataclass
class _Upload:
    engine: Engine
    declared: ModelSpec
    project: str | None
    owner: str
    folder: Path
    finishing: asyncio.Lock = field(default_factory=asyncio.Lock)
    result: CheckpointPath | None = None


class Uploads:
    """Whoever calls this has checked that the upload is the client's own."""

    def __init__(self, checkpoints: Checkpoints, scratch: Scratch) -> None:
        self._checkpoints = checkpoints
        self._scratch = scratch
        self._uploads: dict[str, _Upload] = {}

    def start(self, engine: Engine, declared: ModelSpec, project: str | None, owner: str) -> str:
        if not declared.is_lora:
            raise UserError("only a LoRA adapter can be uploaded, and rank 0 is a whole model")
        validation.check_spec(declared)
        upload_id = uuid.uuid4().hex
        self._uploads[upload_id] = _Upload(engine, declared, project, owner, self._scratch.new_path())
        asyncio.get_running_loop().call_later(LIFETIME_SECONDS, self._expire, upload_id)
        return upload_id

    async def receive(self, upload_id: str, name: str, chunks: AsyncIterable[bytes]) -> None:
        """A file arrives whole or not at all, and may be sent again."""
        upload, run = self._upload(upload_id), self._scratch.run
        if name not in FILES:
            raise UserError(f"an upload has no file {name!r}, only {' and '.join(FILES)}")
        if upload.result:
            raise UserError(f"this upload has been finished, as {upload.result}")
        partial = upload.folder / uuid.uuid4().hex
        try:
            upload.folder.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as file:
                async for chunk in chunks:
                    await run(functools.partial(file.write, chunk))
            await run(lambda: partial.replace(upload.folder / name))
        except OSError as error:
            raise UserError(f"the server could not write {name}: {error.strerror or error}") from error
        finally:
            await run(lambda: partial.unlink(missing_ok=True))

    async def finish(self, upload_id: str) -> CheckpointPath:
        """A repeat gets the same path. After an error, a file can be sent again and the upload finished again."""
        upload = self._upload(upload_id)
        async with upload.finishing:
            if upload.result is None:
                for name in FILES:
                    if not (upload.folder / name).exists():
                        raise UserError(f"{name} has not been uploaded")
                upload.result = await self._import(upload)
                self._scratch.delete(upload.folder)
            return upload.result

    async def _import(self, upload: _Upload) -> CheckpointPath:
        path = CheckpointPath(model_id_of(str(uuid.uuid4()), 0), "external_weights", "upload")
        folder, base_model = self._scratch.new_path(), upload.engine.info.name
        run, layers = self._scratch.run, upload.engine.layers
        fingerprint = upload.engine.fingerprint
        try:
            await run(lambda: _check_base(upload))
            spec = await run(
                lambda: files.import_adapter(upload.folder, folder, base_model, layers, str(path), fingerprint)
            )
            _check_declared(upload.declared, spec, await run(lambda: stated_rank(upload.folder)))
            upload.engine.check_weights(await run(lambda: folders.outline(folder)))
            await self._checkpoints.add_alone(
                path, folder, base_model, spec, upload.project, SaveOptions(), upload.owner
            )
        except OSError as error:
            raise UserError(f"the server could not write the adapter: {error.strerror or error}") from error
        finally:
            self._scratch.delete(folder)
        return path

    def _upload(self, upload_id: str) -> _Upload:
        if upload_id not in self._uploads:
            raise NotFoundError(f"upload {upload_id!r} is not known: it has expired, or the server has restarted")
        return self._uploads[upload_id]

    def _expire(self, upload_id: str) -> None:
        self._scratch.delete(self._uploads.pop(upload_id).folder)


def _check_base(upload: _Upload) -> None:
    """Refuses an adapter that is known to be of another base model, although the client has declared this one."""
    base_model = upload.engine.info.name
    trained_on = stated_base(upload.folder) or base_model
    recorded = peft_layout.base_fingerprint(upload.folder)
    if recorded is None and trained_on != base_model:
        recorded = fingerprint_of(trained_on)
    with prefixed("the adapter"):
        check_fingerprint(trained_on, recorded, base_model, upload.engine.fingerprint)


def _check_declared(declared: ModelSpec, found: ModelSpec, stated: int) -> None:
    # PEFT itself doubles the rank of experts' `gate_up_proj`, so the largest may be one that its user never chose.
    if declared.rank not in (stated, found.rank):
        largest = "" if stated == found.rank else f", and {found.rank} at its largest"
        raise UserError(f"lora_config has rank {declared.rank}, but the adapter has rank {stated}{largest}")
    for group in GROUPS:
        if getattr(found, group) and not getattr(declared, group):
            raise UserError(f"lora_config has {group}=False, but the adapter has such layers")
