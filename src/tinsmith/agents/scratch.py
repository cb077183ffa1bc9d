"""Temporary folders and files for an attempt's child processes.

A folder is gone once its attempt is, however that ends and whatever a model left in it.
"""

import asyncio
import contextlib
import os
import shutil
import subprocess
import tempfile
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import IO, Any, TypeVar

T = TypeVar("T")


@contextlib.asynccontextmanager
async def scratch_folder() -> AsyncIterator[Path]:
    """Yields an empty folder, and removes it afterwards."""
    # The sandbox's user may open up the inner folder to everyone, but not the outer one.
    outer = Path(tempfile.mkdtemp(prefix="tinsmith-"))
    try:
        folder = outer / "repo"
        folder.mkdir()
        yield folder
    finally:
        await run_uninterrupted(_remove_folder, outer)


async def run_uninterrupted(function: Callable[..., T], *arguments: Any) -> T:
    """Calls the function in a thread, and holds back a cancellation until it has returned.

    So no copy is still being made while its folder is removed.
    """
    future = asyncio.get_running_loop().run_in_executor(None, function, *arguments)
    return await await_uninterrupted(future)


async def await_uninterrupted(future: asyncio.Future[T]) -> T:
    """Awaits the future, and holds back a cancellation until it is done."""
    try:
        return await asyncio.shield(future)
    finally:
        while not future.done():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait([future])


def read_tail(file: IO[bytes]) -> str:
    """Returns the end of what a child process wrote to a temporary file, for an error message."""
    size = file.seek(0, os.SEEK_END)
    file.seek(max(0, size - 300))
    return file.read().decode(errors="replace").strip()


def _remove_folder(folder: Path) -> None:
    try:
        shutil.rmtree(folder)
    except (OSError, RecursionError):
        # A command has locked a folder, or nested them deeply. Neither program follows a link.
        for command in (["chmod", "-R", "u+rwx"], ["rm", "-rf"]):
            subprocess.run([*command, folder], capture_output=True, check=False)
