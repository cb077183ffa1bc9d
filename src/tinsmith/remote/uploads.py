"""Uploads adapters from this machine to a Tinker server, for as long as a run needs them there."""

import asyncio
import logging
import warnings
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import httpx
import tinker

from tinsmith.core.errors import UserError
from tinsmith.core.weights import ModelSpec, canonical_name
from tinsmith.formats import peft_layout
from tinsmith.formats.fingerprint import fingerprint_of
from tinsmith.remote.base_model import hub_name_or_folder
from tinsmith.remote.download import error_detail
from tinsmith.remote.session import RefusedError, ServerSession, translate_sdk_errors
from tinsmith.store.checkpoints import files
from tinsmith.store.checkpoints.peft_import import check_has_weights, read_config_spec
from tinsmith.store.checkpoints.user_folder import check_folder_base, presumed_spec
from tinsmith.system import plugins

logger = logging.getLogger(__name__)

_DELETE_TIMEOUT_SECONDS = 5
# The SDK would retry a "not implemented" answer for minutes.
_START_TIMEOUT_SECONDS = 30


class AdapterUploads:
    """Uploads each folder once, to one base model, and deletes the uploads when it is closed."""

    def __init__(self, session: ServerSession, base_model: str) -> None:
        self._session = session
        self._base_model = base_model
        self._paths: dict[Path, str] = {}

    def check(self, folder: Path, wanted: ModelSpec) -> ModelSpec:
        """Returns the folder's `presumed_spec`, or raises `UserError` if it cannot be uploaded."""
        base_model = canonical_name(hub_name_or_folder(self._base_model))
        check_folder_base(folder, base_model, fingerprint_of(base_model))
        spec = presumed_spec(folder, wanted)
        if not spec.is_lora or spec.value_head:
            raise UserError(
                f"it is on this machine, where {self._session.url} cannot read it, and only a LoRA "
                "adapter without a value head can be uploaded. Leave server out"
            )
        check_has_weights(folder)
        return spec

    async def upload(self, folder: Path) -> str:
        """Returns the `tinker://` path of the folder's adapter, or raises `UserError`."""
        if folder not in self._paths:
            await asyncio.to_thread(self.check, folder, ModelSpec())
            logger.info("Uploading %s to %s", folder, self._session.url)
            self._paths[folder] = await self._send(folder)
        return self._paths[folder]

    async def aclose(self) -> None:
        for path in self._paths.values():
            try:
                with translate_sdk_errors(self._session.url):
                    request = self._session.rest.delete_checkpoint_from_tinker_path(path)
                    await request.result_async(_DELETE_TIMEOUT_SECONDS)
            except (UserError, TimeoutError):
                logger.warning("The uploaded adapter %s could not be deleted.", path)

    async def _send(self, folder: Path) -> str:
        url = self._session.url
        rest = self._session.rest
        lora_config = tinker.types.LoraConfig(rank=read_config_spec(folder).rank)
        try:
            with _quietly():
                starting = rest.external_weights_upload_start(self._base_model, lora_config)
            with translate_sdk_errors(url):
                started = await starting.result_async(_START_TIMEOUT_SECONDS)
        except (RefusedError, TimeoutError) as error:
            raise UserError(
                f"it is on this machine, and {url} does not take it as an upload "
                f"({str(error) or 'no answer'}). Leave server out"
            ) from error
        for name in (peft_layout.CONFIG, peft_layout.ADAPTER):
            try:
                # This runs on a daemon thread, so that Ctrl-C does not wait for a long upload.
                await plugins.call(started.urls[name].upload, folder / name)
            except httpx.HTTPStatusError as error:
                raise UserError(f"{url}: {error_detail(error.response)}") from error
            except httpx.HTTPError as error:
                raise UserError(f"{url}: the upload of {name} failed: {error}") from error
        with _quietly():
            finishing = rest.external_weights_upload_finish(started.upload_id)
        with translate_sdk_errors(url):
            finished = await finishing
        return str(finished.tinker_path)


def recorded_scaling(checkpoint: str) -> dict[str, Any]:
    """Returns the `alpha` and `use_rslora` in a checkpoint's manifest, if it has one here.

    An upload has only their result, the scale, so a model that starts from it must be given them.
    """
    folder = Path(checkpoint)
    if not (folder / files.MANIFEST).is_file():
        return {}
    spec = files.read_manifest(folder).spec
    return {"alpha": spec.alpha, "use_rslora": spec.use_rslora}


def _quietly() -> AbstractContextManager[None]:
    """Hides the SDK's warning that uploads are experimental, which the user cannot act on."""
    return warnings.catch_warnings(action="ignore", category=tinker.ExperimentalWarning)
