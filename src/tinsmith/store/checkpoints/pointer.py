"""A checkpoint folder that holds no weights, only their path on a Tinker server."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from tinsmith.core.chat_format import ChatFormat
from tinsmith.core.weights import ModelSpec
from tinsmith.formats import checksums
from tinsmith.formats.json_files import read_versioned
from tinsmith.system.files import atomic_folder, replace_file

POINTER = "tinker.json"
SCHEME = "tinker://"

_EDITABLE = ("server", "base_model")  # the server checks the model, and may have moved


class CheckpointPointer(BaseModel):
    format_version: Literal[1] = 1
    path: str
    server: str
    base_model: str
    spec: ModelSpec
    chat: ChatFormat = ChatFormat()


def write_pointer(folder: Path, pointer: CheckpointPointer) -> None:
    with atomic_folder(folder) as partial:
        replace_pointer(partial, pointer)


def replace_pointer(folder: Path, pointer: CheckpointPointer) -> None:
    replace_file(
        folder / POINTER, [checksums.json_with_checksum(pointer.model_dump(mode="json"), _EDITABLE)]
    )


def read_pointer(folder: Path) -> CheckpointPointer | None:
    """None if the folder has none."""
    if not (folder / POINTER).is_file():
        return None
    pointer = read_versioned(folder / POINTER, CheckpointPointer, newest=1)
    checksums.verify_json(folder / POINTER, _EDITABLE)
    return pointer


def server_path(checkpoint: str) -> str | None:
    """The `tinker://` path that it is or stands for, or None if its weights are on this machine."""
    if checkpoint.startswith(SCHEME):
        return checkpoint
    pointer = read_pointer(Path(checkpoint))
    return pointer.path if pointer else None
