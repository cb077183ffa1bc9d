"""Writes files and folders atomically and durably, and locks them against other processes."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path

import filelock

from tinsmith.core.errors import UserError, translate_os_errors
from tinsmith.system.permissions import PRIVATE_FOLDER

# The suffix of a file or folder that is still being written or deleted.
PARTIAL_SUFFIX = ".partial"


class LockedError(UserError):
    """Another process holds the lock on a folder or a database."""


def replace_file(file: Path, chunks: Iterable[bytes], mode: int = 0o666) -> None:
    """Writes the chunks as the file's new content, so that a crash leaves the old or the new.

    The chunks may be read lazily from the file itself.
    """
    partial = file.with_name(f".{file.name}{PARTIAL_SUFFIX}")
    try:
        with open(partial, "wb", opener=lambda path, flags: os.open(path, flags, mode)) as stream:
            stream.writelines(chunks)
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)
    fsync_path(file.parent)


def fsync_path(path: Path) -> None:
    """Flushes a file's content, or a folder's list of entries, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def atomic_folder(folder: Path) -> Iterator[Path]:
    """Yields a temporary folder to fill, which is then flushed to disk and renamed to `folder`.

    If the block raises, the temporary folder is deleted and `folder` does not appear.
    """
    partial = _make_partial_folder(folder)
    try:
        yield partial
        for entry in [*partial.rglob("*"), partial]:
            fsync_path(entry)
        partial.rename(folder)
    except BaseException:
        shutil.rmtree(partial, ignore_errors=True)
        raise
    fsync_path(folder.parent)


def check_destination(folder: Path) -> None:
    """Raises `UserError` if `atomic_folder` could not create the folder.

    Call it before doing the work whose result would otherwise be lost.
    """
    with translate_os_errors(f"cannot write to {folder}"):
        is_occupied = folder.exists() and (not folder.is_dir() or any(folder.iterdir()))
        if folder.is_symlink() or is_occupied:
            raise UserError(f"{folder} already exists. Choose a new folder, or an empty one")
        if folder.exists() and (folder.is_mount() or folder.samefile(".")):
            raise UserError(
                f"{folder} cannot be replaced, as it is in use. Name a new folder inside it"
            )
        _make_partial_folder(folder).rmdir()


def _make_partial_folder(folder: Path) -> Path:
    partial = folder.absolute().parent / f"{uuid.uuid4().hex}{PARTIAL_SUFFIX}"
    partial.mkdir(parents=True)
    return partial


def link_or_copy(source: Path, target: Path) -> None:
    """Makes a hard link to a file that will never change, or a copy if a link is not possible."""
    try:
        os.link(source.resolve(), target)
    except OSError:
        shutil.copyfile(source, target)


def lock_exclusively(
    lock_file: Path, resource: Path, *, role: str, option: str, holder: str = "server"
) -> contextlib.AbstractContextManager[object]:
    """Takes the lock that guards `resource`, and returns a context manager that releases it.

    The system also releases it when the process ends, however it ends. If the lock cannot be
    taken, the `UserError` names the resource's `role` ("the data folder"), the `option` that chose
    it ("--data-dir") and the kind of process that may be its `holder`.
    """
    with translate_os_errors(f"cannot use {resource} as {role}"):
        lock_file.parent.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
        try:
            return filelock.FileLock(lock_file, timeout=0, thread_local=False).acquire()
        except filelock.Timeout:
            raise LockedError(
                f"another {holder} is using {resource}. Give this one its own {option}"
            ) from None
