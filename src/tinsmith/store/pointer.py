"""A checkpoint folder that holds no weights, only their path on a Tinker server."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from tinsmith.core.errors import UserError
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
    if (version := read_json(folder / POINTER, _Version).format_version) > 1:
        raise UserError(f"{POINTER} has format version {version}, and this release reads up to 1")
    return read_json(folder / POINTER, Pointer)


def server_path(checkpoint: str) -> str | None:
    """The `tinker://` path that it is or stands for, or None if its weights are on this machine."""
    if checkpoint.startswith(SCHEME):
        return checkpoint
    pointer = read_pointer(Path(checkpoint))
    return pointer.path if pointer else None


@contextlib.contextmanager
def naming(checkpoint: object) -> Iterator[None]:
    """Puts the checkpoint in front of any `UserError`."""
    try:
        yield
    except UserError as error:
        raise UserError(f"checkpoint {checkpoint}: {error}") from error
