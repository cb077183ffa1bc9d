"""Turns a checkpoint, of a run or on a server, into a folder that PEFT or `transformers` loads."""

import dataclasses
import logging
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tinsmith.chat.template import get_chat_template
from tinsmith.chat.template_file import read_template
from tinsmith.core.chat_format import ChatFormat
from tinsmith.core.checkpoints import CheckpointPath
from tinsmith.core.errors import UserError, error_prefix
from tinsmith.core.weights import canonical_name
from tinsmith.formats import model_files, peft_layout
from tinsmith.formats.fingerprint import fingerprint_of
from tinsmith.remote.download import RemoteCheckpoint
from tinsmith.store.checkpoints import chat_files, copying, files
from tinsmith.store.checkpoints.base_model_check import check_fingerprint
from tinsmith.store.checkpoints.pointer import SCHEME, server_path
from tinsmith.store.run_folder.layout import find_intact_policy, is_run_folder
from tinsmith.store.run_folder.recorded_chat import recorded_chat
from tinsmith.system.files import atomic_folder, check_destination, link_or_copy

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ExportOptions:
    """`dtype` and `base_model` are for a whole model. `chat_template` replaces the checkpoint's."""

    merge: bool = False
    dtype: str | None = None
    base_model: str | None = None
    chat_template: Path | None = None


@dataclass(frozen=True)
class _LocalCheckpoint:
    folder: Path

    def fetch(self, name: str, folder: Path) -> None:
        """A run that is still going may delete its own copy meanwhile."""
        if not (self.folder / name).is_file():
            raise UserError(
                f"{self.folder} has no {name}. Give a run's folder, or one of its checkpoints"
            )
        link_or_copy(self.folder / name, folder / name)


_Source = _LocalCheckpoint | RemoteCheckpoint


def export_checkpoint(
    checkpoint: str, server: str, key: str, folder: Path, options: ExportOptions
) -> Literal["PEFT adapter", "Hugging Face model"]:
    """`folder` appears whole or not at all. Returns what it holds."""
    check_destination(folder)
    template = (
        read_template(options.chat_template, "--chat-template") if options.chat_template else None
    )
    checkpoint = _weights_of(checkpoint)
    source = _find(checkpoint, server, key)
    try:
        with (
            atomic_folder(folder) as partial,
            tempfile.TemporaryDirectory(dir=partial) as scratch,
        ):
            source.fetch(files.MANIFEST, Path(scratch))
            manifest = files.read_manifest(Path(scratch))
            chat = _chat_format(checkpoint, source, template)
            if manifest.spec.value_head:
                source.fetch(files.VALUE, partial)
                files.verify_file(partial, manifest, files.VALUE)
            if options.merge or not manifest.spec.is_lora:
                base_model = canonical_name(options.base_model or manifest.base_model)
                _write_model(
                    source, manifest, base_model, options.dtype or "float32", Path(scratch), partial
                )
                _apply_chat_format(partial, chat)
                return "Hugging Face model"
            if options.dtype or options.base_model:
                raise UserError(
                    f"{'--dtype' if options.dtype else '--base-model'} needs --merge for a LoRA "
                    "checkpoint"
                )
            _write_adapter(source, manifest, Path(scratch), partial)
            if chat:
                _add_tokenizer(manifest.base_model, chat, Path(scratch, "tokenizer"), partial)
            return "PEFT adapter"
    except OSError as error:
        raise UserError(f"cannot write to {folder}: {error.strerror or error}") from error


def _weights_of(checkpoint: str) -> str:
    """Returns the folder or the `tinker://` path of the weights that the user's argument stands for."""
    if not checkpoint.startswith(SCHEME):
        if not os.path.isdir(local := os.path.expanduser(checkpoint)):
            raise UserError(
                f"there is no folder {checkpoint!r}, and it is not tinker://RUN/KIND/NAME. "
                "Give a run's folder, which "
                "by default is runs/ and its config's name"
            )
        checkpoint = find_intact_policy(local)
        if is_run_folder(Path(local)):  # which may have stopped early, or still be going
            logger.info("Exporting the run's newest checkpoint, %s", Path(checkpoint).parent.name)
    return checkpoint


def _find(checkpoint: str, server: str, key: str) -> _Source:
    """The key goes only to the server that the user names, and not to one that a folder does."""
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


def _write_adapter(
    source: _Source, manifest: files.CheckpointManifest, scratch: Path, folder: Path
) -> None:
    """Under the names of the whole model that was trained, which for a vision model are not the stored ones."""
    source.fetch(peft_layout.ADAPTER, scratch)
    with files.open_weights(scratch, manifest) as tensors:
        peft_layout.write_adapter(
            folder,
            manifest.base_model,
            manifest.spec.rank,
            tensors,
            fingerprint=manifest.base_fingerprint,
        )


def _write_model(
    source: _Source,
    manifest: files.CheckpointManifest,
    base_model: str,
    dtype: str,
    scratch: Path,
    folder: Path,
) -> None:
    from tinsmith.backends.torch.merge import (
        Merger,
    )  # slow, and an adapter needs no model framework

    spec = manifest.spec
    source.fetch(peft_layout.ADAPTER if spec.is_lora else files.MODEL, scratch)
    try:
        merger = Merger(base_model, dtype)
    except UserError as error:
        raise UserError(
            f"{str(error).splitlines()[0].rstrip('.')}. Say where it is with --base-model"
        ) from error
    with files.open_weights(scratch, manifest) as tensors:
        merger.apply(spec, {name: tensor.load for name, tensor in tensors.items()})
    with error_prefix("the checkpoint"):
        recorded = manifest.base_fingerprint or fingerprint_of(manifest.base_model)
        check_fingerprint(manifest.base_model, recorded, base_model, fingerprint_of(base_model))
    merger.warn_of_rounding()
    merger.save(folder)


def _chat_format(checkpoint: str, source: _Source, template: str | None) -> ChatFormat:
    if isinstance(source, RemoteCheckpoint) and checkpoint.startswith(SCHEME):
        chat = source.chat_format()
    else:
        chat = recorded_chat(Path(checkpoint), "Name it with --chat-template", template)
    return dataclasses.replace(chat, template=template or chat.template, from_client=False)


def _add_tokenizer(base_model: str, chat: ChatFormat, scratch: Path, folder: Path) -> None:
    """Puts the base model's tokenizer beside an adapter, as training has changed it."""
    chat_files.write_chat_format(folder, chat)
    scratch.mkdir()
    try:
        model_files.copy_companions(model_files.find_model(base_model), scratch)
    except UserError as error:
        logger.warning("The adapter has its chat template but no tokenizer: %s", error)
        return
    _apply_chat_format(scratch, chat)
    (scratch / model_files.CONFIG).unlink(
        missing_ok=True
    )  # with which the folder would be taken for a whole model
    for entry in scratch.iterdir():
        entry.replace(folder / entry.name)


def _apply_chat_format(folder: Path, chat: ChatFormat) -> None:
    """Gives a copy of a base model's files the template, and makes its generation stop at the end of a turn."""
    from tinsmith.backends.common.tokenizer import (
        load_tokenizer,
    )  # slow, and most adapters need none

    model_files.set_chat_format(folder, chat)
    tokenizer = load_tokenizer(str(folder)) if model_files.has_tokenizer(folder) else None
    if tokenizer is None:
        return
    end_of_turn = chat.end_of_turn
    if end_of_turn is None and tokenizer.chat_template and not chat.plain_text:
        end_of_turn = get_chat_template(tokenizer).info.end_of_turn
    if end_of_turn is None:
        return
    is_known = end_of_turn == tokenizer.eos_token or end_of_turn in model_files.eos_tokens_in(
        folder
    )
    if is_known:
        model_files.stop_generation_at(folder, [end_of_turn])
    else:
        model_files.stop_generation_at(folder, [end_of_turn, tokenizer.eos_token])
        model_files.replace_eos(folder, end_of_turn, tokenizer.decode([end_of_turn], special=True))
