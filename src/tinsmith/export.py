"""Turns a checkpoint on a server into a folder that PEFT or `transformers` loads."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tinsmith.core.checkpoints import CheckpointPath
from tinsmith.core.errors import UserError
from tinsmith.formats import peft_layout
from tinsmith.remote.download import RemoteCheckpoint
from tinsmith.store import files, folders


@dataclass(frozen=True)
class ExportOptions:
    """The last two are for a whole model."""

    merge: bool = False
    dtype: str | None = None
    base_model: str | None = None


def export_checkpoint(
    server: str, key: str, path: CheckpointPath, folder: Path, options: ExportOptions
) -> Literal["PEFT adapter", "Hugging Face model"]:
    """`folder` appears whole or not at all. Returns what it holds."""
    files.check_destination(folder)
    remote = RemoteCheckpoint(server, key, path)
    if folders.is_encrypted(remote):
        raise UserError(f"{path} is encrypted. Export the checkpoint that it was made from")
    try:
        with files.whole_folder(folder) as partial, tempfile.TemporaryDirectory(dir=partial) as scratch:
            remote.fetch(files.MANIFEST, Path(scratch))
            manifest = files.read_manifest(Path(scratch))
            if manifest.spec.value_head:
                remote.fetch(files.VALUE, partial)
            if options.merge or not manifest.spec.is_lora:
                _write_model(remote, manifest, options, Path(scratch), partial)
                return "Hugging Face model"
            if options.dtype or options.base_model:
                raise UserError(f"{'--dtype' if options.dtype else '--base-model'} needs --merge for a LoRA checkpoint")
            _write_adapter(remote, manifest, Path(scratch), partial)
            return "PEFT adapter"
    except OSError as error:
        raise UserError(f"cannot write to {folder}: {error.strerror or error}") from error


def _write_adapter(remote: RemoteCheckpoint, manifest: files.Manifest, scratch: Path, folder: Path) -> None:
    """Under the names of the whole model that was trained, which for a vision model are not the stored ones."""
    remote.fetch(peft_layout.ADAPTER, scratch)
    with files.open_weights(scratch, manifest) as tensors:
        peft_layout.write_adapter(folder, manifest.base_model, manifest.spec.rank, tensors)


def _write_model(
    remote: RemoteCheckpoint, manifest: files.Manifest, options: ExportOptions, scratch: Path, folder: Path
) -> None:
    from tinsmith.backends.torch.merge import Merger  # slow, and an adapter needs no model framework

    spec = manifest.spec
    remote.fetch(peft_layout.ADAPTER if spec.is_lora else files.MODEL, scratch)
    try:
        merger = Merger(options.base_model or manifest.base_model, options.dtype or "float32")
    except UserError as error:
        raise UserError(f"{str(error).splitlines()[0].rstrip('.')}. Say where it is with --base-model") from error
    with files.open_weights(scratch, manifest) as tensors:
        merger.apply(spec, {name: tensor.load for name, tensor in tensors.items()})
    merger.warn_of_rounding()
    merger.save(folder)
