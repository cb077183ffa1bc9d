"""Disk space for state that has been offloaded from memory. Nothing in it outlives the process."""

import asyncio
import contextlib
import shutil
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from tinsmith.core.errors import translate_os_errors
from tinsmith.core.weights import ModelState
from tinsmith.store.checkpoints import copying
from tinsmith.store.checkpoints.files import open_checkpoint, read_checkpoint, write_checkpoint
from tinsmith.system.permissions import PRIVATE_FOLDER

T = TypeVar("T")

# The threads only wait for the disk. There are many, so that a small file does not queue behind
# big ones.
_THREADS = 64


class ScratchSpace:
    """A folder of temporary checkpoints, with threads that read and write off the event loop."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._threads = ThreadPoolExecutor(_THREADS, "tinsmith-files")
        shutil.rmtree(folder, ignore_errors=True)
        with translate_os_errors(f"cannot make {folder}"):
            folder.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)

    async def run(self, work: Callable[[], T]) -> T:
        """Runs blocking work on files, off the event loop."""
        return await asyncio.get_running_loop().run_in_executor(self._threads, work)

    def new_path(self) -> Path:
        """Returns an unused path in the scratch space."""
        return self._folder / uuid.uuid4().hex

    async def write(
        self, state: ModelState, base_model: str = "", folder: Path | None = None
    ) -> Path:
        """Writes a state as a checkpoint to `folder`, or else to a new path, and returns where."""
        folder = folder or self.new_path()
        await self.run(lambda: write_checkpoint(folder, base_model, state))
        return folder

    async def link(self, source: Path, folder: Path | None = None) -> Path:
        """Copies a checkpoint by hard links to `folder` or a new path, and returns where."""
        folder = folder or self.new_path()
        await self.run(lambda: copying.duplicate(source, folder, None, optimizer=True))
        return folder

    async def link_weights(self, source: Path) -> Path:
        """Copies a checkpoint without its optimizer by hard links to a new path, and returns it."""
        folder = self.new_path()
        await self.run(lambda: copying.duplicate(source, folder, None, optimizer=False))
        return folder

    async def read(self, folder: Path) -> ModelState:
        """Reads a checkpoint into memory, with its optimizer if it has one."""
        return await self.run(lambda: read_checkpoint(folder, optimizer=None))

    @staticmethod
    def open(folder: Path) -> contextlib.AbstractContextManager[ModelState]:
        """Opens a checkpoint whose tensors are read on access. Unlike the other methods, it blocks.

        It verifies no checksum, since this process has written the files or verified them already.
        """
        return open_checkpoint(folder, optimizer=None, verify=False)

    def delete(self, folder: Path) -> None:
        """Deletes a folder in the background."""
        self._threads.submit(shutil.rmtree, folder, ignore_errors=True)

    def close(self) -> None:
        self._threads.shutdown()
        shutil.rmtree(self._folder, ignore_errors=True)
