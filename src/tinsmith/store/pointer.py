"""A checkpoint folder that holds no weights, only their path on a Tinker server."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from tinsmith.core.weights import ModelSpec
from tinsmith.store.files import whole_folder
from tinsmith.store.json_files import json_bytes, read_versioned

POINTER = "tinker.json"
SCHEME = "tinker://"


class Pointer(BaseModel):
    format_version: Literal[1] = 1
    path: str
    server: str
    base_model: str
    spec: ModelSpec


def write_pointer(folder: Path, pointer: Pointer) -> None:
    with whole_folder(folder) as partial:
        (partial / POINTER).write_bytes(json_bytes(pointer))


def read_pointer(folder: Path) -> Pointer | None:
    """None if the folder has none."""
    if not (folder / POINTER).is_file():
        return None
    return read_versioned(folder / POINTER, Pointer, newest=1)


def server_path(checkpoint: str) -> str | None:
    """The `tinker://` path that it is or stands for, or None if its weights are on this machine."""
    if checkpoint.startswith(SCHEME):
        return checkpoint
    pointer = read_pointer(Path(checkpoint))
    return pointer.path if pointer else None
