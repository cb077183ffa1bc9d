"""A checkpoint folder that holds no weights, only their path on a Tinker server."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from tinsmith.core.errors import refuse_newer
from tinsmith.core.weights import ModelSpec
from tinsmith.store.files import whole_folder
from tinsmith.store.json_files import read_json

POINTER = "tinker.json"
SCHEME = "tinker://"


class _Version(BaseModel):
    format_version: int


class Pointer(BaseModel):
    format_version: Literal[1] = 1
    path: str
    server: str
    base_model: str
    spec: ModelSpec


def write_pointer(folder: Path, pointer: Pointer) -> None:
    with whole_folder(folder) as partial:
        (partial / POINTER).write_text(pointer.model_dump_json(indent=2) + "\n", encoding="utf-8")


def read_pointer(folder: Path) -> Pointer | None:
    """None if the folder has none."""
    if not (folder / POINTER).is_file():
        return None
    refuse_newer(POINTER, read_json(folder / POINTER, _Version).format_version, 1)
    return read_json(folder / POINTER, Pointer)


def server_path(checkpoint: str) -> str | None:
    """The `tinker://` path that it is or stands for, or None if its weights are on this machine."""
    if checkpoint.startswith(SCHEME):
        return checkpoint
    pointer = read_pointer(Path(checkpoint))
    return pointer.path if pointer else None
