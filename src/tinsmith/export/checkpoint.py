"""Exports a run's or a server's checkpoint as a PEFT adapter or as a Hugging Face model."""

import dataclasses
import logging
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeAlias

from tinsmith.chat.template_file import read_template
from tinsmith.core.chat_format import ChatFormat
from tinsmith.core.checkpoints import CheckpointPath
from tinsmith.core.errors import UserError, error_prefix, translate_os_errors
from tinsmith.core.weights import canonical_name
from tinsmith.export.tokenizer import add_tokenizer, apply_chat_format
from tinsmith.formats import peft_layout
from tinsmith.formats.fingerprint import fingerprint_of
from tinsmith.remote.download import RemoteCheckpoint
from tinsmith.store.checkpoints import copying, files
from tinsmith.store.checkpoints.base_model_check import check_fingerprint
from tinsmith.store.checkpoints.files import CheckpointManifest
from tinsmith.store.checkpoints.pointer import SCHEME, server_path
from tinsmith.store.run_folder.layout import find_intact_policy, is_run_folder
from tinsmith.store.run_folder.recorded_chat import recorded_chat
from tinsmith.system.files import atomic_folder, check_destination, link_or_copy

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ExportOptions:
    """The flags of `tinsmith export`."""

    merge: bool = False  # Whether to merge a LoRA adapter into its base model.
    dtype: str | None = None  # The dtype of a full model's weights.
    base_model: str | None = None  # Where a full model's base is, if not where it was trained.
    chat_template: Path | None = None  # A template that replaces the checkpoint's.


@dataclass(frozen=True)
class _LocalCheckpoint:
    """A checkpoint's folder, with the same `fetch` as a `RemoteCheckpoint`."""

    folder: Path

    def fetch(self, name: str, target: Path) -> None:
        """Links one file into `target`, since a run that is still going may delete its own."""
        if not (self.folder / name).is_file():
            raise UserError(
                f"{self.folder} has no {name}. Give a run's folder, or one of its checkpoints"
            )
        link_or_copy(self.folder / name, target / name)


_CheckpointSource: TypeAlias = _LocalCheckpoint | RemoteCheckpoint


def export_checkpoint(
    checkpoint: str, server: str, key: str, folder: Path, options: ExportOptions
) -> Literal["PEFT adapter", "Hugging Face model"]:
    """Exports a checkpoint to `folder`, which appears complete or not at all.

    `checkpoint` is a run's folder, one of its checkpoints, or a `tinker://` path on `server`, whose
    API key is `key`. Returns a description of what the folder holds.
    """
    check_destination(folder)
    template = None
    if options.chat_template:
        template = read_template(options.chat_template, "--chat-template")
    checkpoint = _resolve_checkpoint(checkpoint)
    source = _open_source(checkpoint, server, key)
    with (
        translate_os_errors(f"cannot write to {folder}"),
        atomic_folder(folder) as output,
        tempfile.TemporaryDirectory(dir=output) as scratch_name,
    ):
        scratch = Path(scratch_name)
        source.fetch(files.MANIFEST, scratch)
        manifest = files.read_manifest(scratch)
        chat = _read_chat_format(checkpoint, source, template)
        if manifest.spec.value_head:
            source.fetch(files.VALUE, output)
            files.verify_file(output, manifest, files.VALUE)
        if options.merge or not manifest.spec.is_lora:
            _write_model(source, manifest, options, scratch, output)
            apply_chat_format(output, chat)
            return "Hugging Face model"
        if options.dtype or options.base_model:
            flag = "--dtype" if options.dtype else "--base-model"
            raise UserError(f"{flag} needs --merge for a LoRA checkpoint")
        _write_adapter(source, manifest, scratch, output)
        if chat:
            add_tokenizer(manifest.base_model, chat, scratch / "tokenizer", output)
        return "PEFT adapter"


def _resolve_checkpoint(checkpoint: str) -> str:
    """Returns the folder or the `tinker://` path of the weights that the user's argument means."""
    if checkpoint.startswith(SCHEME):
        return checkpoint
    folder = os.path.expanduser(checkpoint)
    if not os.path.isdir(folder):
        raise UserError(
            f"there is no folder {checkpoint!r}, and it is not tinker://RUN/KIND/NAME. "
            "Give a run's folder, which by default is runs/ and its config's name"
        )
    weights = find_intact_policy(folder)
    if is_run_folder(Path(folder)):  # The run may have stopped early, or still be going.
        logger.info("Exporting the run's newest checkpoint, %s", Path(weights).parent.name)
    return weights


def _open_source(checkpoint: str, server: str, key: str) -> _CheckpointSource:
    """Returns the place from which to fetch the checkpoint's files.

    A run that trained on a server has only a pointer to each checkpoint in its folder. The API key
    goes only to the server that the user names, and never to one that a pointer names.
    """
    path = server_path(checkpoint)
    if path is None:
        return _LocalCheckpoint(Path(checkpoint))
    if not server:
        raise UserError(
            f"{path} is on a server, and TINKER_BASE_URL is not set. "
            "Set it to what `tinsmith serve` printed"
        )
    remote = RemoteCheckpoint(server, key, CheckpointPath.parse(path))
    if copying.is_encrypted(remote):
        raise UserError(f"{path} is encrypted. Export the checkpoint that it was made from")
    return remote


def _read_chat_format(
    checkpoint: str, source: _CheckpointSource, template: str | None
) -> ChatFormat:
    """Returns the checkpoint's chat format, with `template` in place of its own if one is given."""
    # A local folder has the chat format even if it only points to weights on a server.
    if isinstance(source, RemoteCheckpoint) and checkpoint.startswith(SCHEME):
        chat = source.chat_format()
    else:
        chat = recorded_chat(Path(checkpoint), "Name it with --chat-template", template)
    return dataclasses.replace(chat, template=template or chat.template, from_client=False)


def _write_adapter(
    source: _CheckpointSource, manifest: CheckpointManifest, scratch: Path, output: Path
) -> None:
    """Writes the adapter under the trained model's own names.

    A vision model's adapter may be stored under the text-only model's names; see `Weights`.
    """
    source.fetch(peft_layout.ADAPTER, scratch)
    with files.open_weights(scratch, manifest) as tensors:
        peft_layout.write_adapter(
            output,
            manifest.base_model,
            manifest.spec,
            tensors,
            fingerprint=manifest.base_fingerprint,
        )


def _write_model(
    source: _CheckpointSource,
    manifest: CheckpointManifest,
    options: ExportOptions,
    scratch: Path,
    output: Path,
) -> None:
    """Writes the base model with the checkpoint's weights merged in."""
    # Importing PyTorch is slow, and exporting an adapter does not need it.
    from tinsmith.backends.torch.merge import Merger

    base_model = canonical_name(options.base_model or manifest.base_model)
    source.fetch(files.weights_file(manifest.spec), scratch)
    try:
        merger = Merger(base_model, options.dtype or "float32")
    except UserError as error:
        reason = str(error).splitlines()[0].rstrip(".")
        raise UserError(f"{reason}. Say where it is with --base-model") from error
    with files.open_weights(scratch, manifest) as tensors:
        merger.apply(manifest.spec, {name: tensor.load for name, tensor in tensors.items()})
    with error_prefix("the checkpoint"):
        trained_on_fingerprint = manifest.base_fingerprint or fingerprint_of(manifest.base_model)
        check_fingerprint(
            manifest.base_model, trained_on_fingerprint, base_model, fingerprint_of(base_model)
        )
    merger.warn_of_rounding()
    merger.save(output)
