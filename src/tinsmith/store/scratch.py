"""Disk space for weights that have been moved out of memory. Nothing in it outlives the process."""

import asyncio
import shutil
import uuid
from pathlib import Path

from tinsmith.core.weights import ModelState, Weights
from tinsmith.store.files import read_checkpoint, write_checkpoint


class Scratch:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.clear()

    async def write(self, weights: Weights) -> str:
        name = uuid.uuid4().hex
        await asyncio.to_thread(write_checkpoint, self._folder / name, "", ModelState(weights))
        return name

    async def read(self, name: str) -> Weights:
        return (await asyncio.to_thread(read_checkpoint, self._folder / name, optimizer=False)).weights

    def delete(self, name: str) -> None:
        asyncio.get_running_loop().run_in_executor(None, shutil.rmtree, self._folder / name, True)

    def clear(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
