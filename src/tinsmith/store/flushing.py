"""Writes that outlast a crash or a power cut."""

import os
from collections.abc import Iterable
from pathlib import Path

PARTIAL_SUFFIX = ".partial"  # of a file or folder that is not whole


def replace_file(file: Path, parts: Iterable[bytes], mode: int = 0o666) -> None:
    """Whole or not at all. `parts` may be read from the file itself."""
    partial = file.with_name(f".{file.name}{PARTIAL_SUFFIX}")
    try:
        with open(partial, "wb", opener=lambda path, flags: os.open(path, flags, mode)) as out:
            out.writelines(parts)
            out.flush()
            os.fsync(out.fileno())
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)
    flush_path(file.parent)


def flush_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
