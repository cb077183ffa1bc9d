"""Disk space for state that has been moved out of memory. Nothing in it outlives the process."""

import asyncio
import shutil
import uuid
from pathlib import Path

from tinsmith.core.weights import ModelState
from tinsmith.store.files import read_checkpoint, write_checkpoint


class Scratch:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.clear()

    async def write(self, state: ModelState) -> str:
        name = uuid.uuid4().hex
        await asyncio.to_thread(write_checkpoint, self._folder / name, "", state)
        return name

    async def read(self, name: str) -> ModelState:
        return await asyncio.to_thread(read_checkpoint, self._folder / name, optimizer=None)

    def delete(self, name: str) -> None:
        asyncio.get_running_loop().run_in_executor(None, shutil.rmtree, self._folder / name, True)

    def clear(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
