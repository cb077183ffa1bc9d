"""Finds the chat format that the weights in a folder were trained with."""

import dataclasses
import hashlib
import os
import tomllib
from pathlib import Path
from typing import Any

from tinsmith.core.chat_format import ChatFormat
from tinsmith.core.errors import UserError, error_prefix
from tinsmith.formats import model_files
from tinsmith.store.checkpoints import chat_files, files
from tinsmith.store.checkpoints.pointer import read_pointer
from tinsmith.store.run_folder import layout


def recorded_chat(folder: Path, remedy: str, named: str | None = None) -> ChatFormat:
    """Reads a checkpoint, a pointer to one or a PEFT adapter.

    A template that the user has `named` stands in for one that was not kept, and `remedy` says how to name it.
    """
    with error_prefix(f"checkpoint {folder}"):
        chat = stored_chat(folder)
    run = _run_of(folder)
    if chat or run is None:
        return chat
    # A run of an earlier release has them only in its config, and of the template only the path and a digest.
    config = _config_of(run)
    variables = config.get("rollout", {}).get("chat_template_kwargs", {})
    file = config.get("chat_template")
    return ChatFormat(
        named or (_unchanged_template(run, Path(file), remedy) if file else None), variables
    )


def stored_chat(folder: Path) -> ChatFormat:
    """Returns what the folder's own files say, once their checksums have been verified."""
    pointer = read_pointer(folder)
    if pointer:
        return pointer.chat
    if (folder / files.MANIFEST).is_file():
        manifest = files.read_manifest(folder)
        for name in manifest.checksums.keys() & chat_files.NAMES:
            files.verify_file(folder, manifest, name)
    chat = chat_files.read_chat_format(folder)
    if model_files.has_named_templates(
        folder
    ):  # a copy of the base model's, among which its tokenizer chooses
        return dataclasses.replace(chat, template=None)
    return dataclasses.replace(chat, template=chat.template or model_files.stated_template(folder))


def _unchanged_template(run: Path, file: Path, remedy: str) -> str:
    """Returns the text that has the run's digest. The file may have moved with a folder that holds the run too."""
    digest = layout.read_manifest(run).inputs.get("chat_template")
    moved = [
        folder / file.relative_to(parent)
        for folder in (run, *run.parents)
        for parent in file.parents
    ]
    for candidate in filter(os.path.isfile, [file, *moved]):
        if hashlib.sha256(candidate.read_bytes()).hexdigest() == digest:
            return candidate.read_text(encoding="utf-8-sig")
    fate = "has changed" if file.is_file() else "is gone"
    raise UserError(
        f"the run in {run} was trained with the chat template {file}, which {fate}. {remedy}"
    )


def _run_of(folder: Path) -> Path | None:
    """Returns the run that has this folder as RUN/checkpoints/STEP/ROLE, if there is one."""
    checkpoints = folder.resolve().parent.parent
    run = checkpoints.parent
    has_config = (run / layout.CONFIG).is_file()
    return (
        run
        if checkpoints.name == "checkpoints" and has_config and layout.is_run_folder(run)
        else None
    )


def _config_of(run: Path) -> dict[str, Any]:
    file = run / layout.CONFIG
    try:
        return tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise UserError(
            f"cannot read {file}, which names the run's chat template: {error}"
        ) from error
