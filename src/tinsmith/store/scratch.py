"""Disk space for state that has been moved out of memory. Nothing in it outlives the process."""

import asyncio
import contextlib
import shutil
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from tinsmith.core.errors import UserError
from tinsmith.core.weights import ModelState
from tinsmith.store.checkpoints import copying
from tinsmith.store.checkpoints.files import open_checkpoint, read_checkpoint, write_checkpoint
from tinsmith.system.permissions import PRIVATE_FOLDER

T = TypeVar("T")

_THREADS = 64  # they wait for the disk, and a small file should not queue behind big ones


class ScratchSpace:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._threads = ThreadPoolExecutor(_THREADS, "tinsmith-files")
        shutil.rmtree(folder, ignore_errors=True)
        try:
            folder.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(f"cannot make {folder}: {error.strerror}") from error

    async def run(self, work: Callable[[], T]) -> T:
        """Runs any work on files off the event loop."""
        return await asyncio.get_running_loop().run_in_executor(self._threads, work)

    def new_path(self) -> Path:
        return self._folder / uuid.uuid4().hex

    async def write(
        self, state: ModelState, base_model: str = "", folder: Path | None = None
    ) -> Path:
        folder = folder or self.new_path()
        await self.run(lambda: write_checkpoint(folder, base_model, state))
        return folder

    async def link(self, source: Path, folder: Path | None = None) -> Path:
        """A whole copy of the checkpoint in `source`, which shares its files."""
        folder = folder or self.new_path()
        await self.run(lambda: copying.duplicate(source, folder, None, optimizer=True))
        return folder

    async def link_weights(self, source: Path) -> Path:
        """A checkpoint of the weights in `source`, which outlasts it."""
        folder = self.new_path()
        await self.run(lambda: copying.duplicate(source, folder, None, optimizer=False))
        return folder

    async def read(self, folder: Path) -> ModelState:
        return await self.run(lambda: read_checkpoint(folder, optimizer=None))

    @staticmethod
    def open(folder: Path) -> contextlib.AbstractContextManager[ModelState]:
        """It blocks, and reads each tensor only when that is asked for.

        It verifies no checksum, since this process has either written the files or verified them already.
        """
        return open_checkpoint(folder, optimizer=None, verify=False)

    def delete(self, folder: Path) -> None:
        self._threads.submit(shutil.rmtree, folder, ignore_errors=True)

    def close(self) -> None:
        self._threads.shutdown()
        shutil.rmtree(self._folder, ignore_errors=True)
