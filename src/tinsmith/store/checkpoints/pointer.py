"""A run's checkpoint folder that holds no weights, only their path on a Tinker server."""

from pathlib import Path

from tinsmith.core.chat_format import ChatFormat
from tinsmith.core.weights import ModelSpec
from tinsmith.formats import checksums
from tinsmith.formats.json_files import Versioned, read_versioned
from tinsmith.system.files import atomic_folder, replace_file

# Version 2 added the LoRA options of `spec`, and the description of replies in `chat`.
FORMAT_VERSION = 2

POINTER = "tinker.json"
SCHEME = "tinker://"

# The checksum leaves these keys out. The server may have moved, and it checks the model itself.
_EDITABLE = ("server", "base_model")


class CheckpointPointer(Versioned):
    """The content of `tinker.json`."""

    format_version: int = FORMAT_VERSION
    path: str  # The checkpoint's `tinker://` path.
    server: str  # The URL of the server that it was saved on.
    base_model: str
    spec: ModelSpec
    chat: ChatFormat = ChatFormat()


def write_pointer(folder: Path, pointer: CheckpointPointer) -> None:
    """Creates a checkpoint folder that holds the pointer."""
    with atomic_folder(folder) as partial:
        replace_pointer(partial, pointer)


def replace_pointer(folder: Path, pointer: CheckpointPointer) -> None:
    """Atomically replaces the pointer in an existing folder."""
    content = checksums.json_with_checksum(pointer.model_dump(mode="json"), _EDITABLE)
    replace_file(folder / POINTER, [content])


def read_pointer(folder: Path) -> CheckpointPointer | None:
    """Returns the folder's pointer, or None if it has none."""
    file = folder / POINTER
    if not file.is_file():
        return None
    pointer = read_versioned(file, CheckpointPointer, FORMAT_VERSION)
    checksums.verify_json(file, _EDITABLE)
    return pointer


def server_path(checkpoint: str) -> str | None:
    """Returns the `tinker://` path that a checkpoint is or points to, or None if it is local."""
    if checkpoint.startswith(SCHEME):
        return checkpoint
    pointer = read_pointer(Path(checkpoint))
    return pointer.path if pointer else None
