"""Finds the chat format that the weights in a folder were trained with."""

import dataclasses
import hashlib
import os
from pathlib import Path

from tinsmith.core.chat_format import ChatFormat
from tinsmith.core.errors import UserError, error_prefix
from tinsmith.formats import model_files
from tinsmith.store.checkpoints import chat_files, files
from tinsmith.store.checkpoints.pointer import read_pointer
from tinsmith.store.run_folder.layout import enclosing_run, read_config, read_manifest


def recorded_chat(folder: Path, remedy: str, template_override: str | None = None) -> ChatFormat:
    """Returns the chat format of a checkpoint, of a pointer to one, or of a PEFT adapter.

    An earlier release kept the format only in the run's config, and of the template only its path
    and digest. For such a run, `template_override` is used if it is given. Otherwise, if the
    template's file is gone or changed, the `UserError` ends with `remedy`.
    """
    with error_prefix(f"checkpoint {folder}"):
        chat = stored_chat(folder)
    run = enclosing_run(folder)
    if chat or run is None:
        return chat
    config = read_config(run)
    variables = config.get("rollout", {}).get("chat_template_kwargs", {})
    template_path = config.get("chat_template")
    template = template_override or None
    if template is None and template_path:
        template = _read_unchanged_template(run, Path(template_path), remedy)
    return ChatFormat(template, variables)


def stored_chat(folder: Path) -> ChatFormat:
    """Returns the chat format in the folder's own files, after verifying their checksums."""
    pointer = read_pointer(folder)
    if pointer:
        return pointer.chat
    if (folder / files.MANIFEST).is_file():
        manifest = files.read_manifest(folder)
        for name in manifest.checksums.keys() & chat_files.NAMES:
            files.verify_file(folder, manifest, name)
    chat = chat_files.read_chat_format(folder)
    if model_files.has_named_templates(folder):
        # These are a copy of the base model's templates, among which its tokenizer chooses.
        return dataclasses.replace(chat, template=None)
    template = chat.template or model_files.template_in_tokenizer_config(folder)
    return dataclasses.replace(chat, template=template)


def _read_unchanged_template(run: Path, file: Path, remedy: str) -> str:
    """Returns the template that has the digest in the run's manifest, or raises `UserError`."""
    digest = read_manifest(run).inputs.get("chat_template")
    # The file may have moved together with the run, inside a folder that holds them both.
    candidates = [file]
    for folder in (run, *run.parents):
        candidates += [folder / file.relative_to(parent) for parent in file.parents]
    for candidate in filter(os.path.isfile, candidates):
        if hashlib.sha256(candidate.read_bytes()).hexdigest() == digest:
            return candidate.read_text(encoding="utf-8-sig")
    reason = "has changed" if file.is_file() else "is gone"
    raise UserError(
        f"the run in {run} was trained with the chat template {file}, which {reason}. {remedy}"
    )
