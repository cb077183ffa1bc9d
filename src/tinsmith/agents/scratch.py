"""Temporary folders that are gone once their attempt is, however it ends and whatever a model left in them."""

import asyncio
import contextlib
import shutil
import subprocess
import tempfile
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")


@contextlib.asynccontextmanager
async def scratch_folder() -> AsyncIterator[Path]:
    # The sandbox's user may open up the inner one to all, but not the outer.
    outer = tempfile.mkdtemp(prefix="tinsmith-")
    try:
        (folder := Path(outer, "repo")).mkdir()
        yield folder
    finally:
        await uninterrupted(remove_folder, Path(outer))


async def uninterrupted(function: Callable[..., T], *arguments: Any) -> T:
    """Runs in a thread. A cancellation waits for it, so that no copy is still being made as its folder is removed."""
    return await to_its_end(asyncio.get_running_loop().run_in_executor(None, function, *arguments))


async def to_its_end(work: asyncio.Future[T]) -> T:
    """A cancellation is held back until the work is done."""
    try:
        return await asyncio.shield(work)
    finally:
        while not work.done():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait([work])


def remove_folder(folder: Path) -> None:
    try:
        shutil.rmtree(folder)
    except (
        OSError,
        RecursionError,
    ):  # a command has locked a folder, or nested them deeply. Neither follows a link
        for command in (["chmod", "-R", "u+rwx"], ["rm", "-rf"]):
            subprocess.run([*command, folder], capture_output=True, check=False)
