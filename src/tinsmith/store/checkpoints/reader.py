"""Reads a checkpoint whose files are on the local disk."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from tinsmith.core.errors import UserError
from tinsmith.core.weights import ModelState, Weights
from tinsmith.formats.checksums import DamagedError
from tinsmith.store.checkpoints import copying, files
from tinsmith.store.db.checkpoints import CheckpointRecord
from tinsmith.store.scratch import ScratchSpace

T = TypeVar("T")


@dataclass(frozen=True)
class CheckpointReader:
    checkpoint: CheckpointRecord
    folder: Path
    optimizer: bool
    scratch: ScratchSpace
    find_older: Callable[
        [], Awaitable[CheckpointRecord | None]
    ]  # a whole one, for when this one is damaged

    async def state(self) -> ModelState:
        return await self._read(
            lambda: files.read_checkpoint(self.folder, optimizer=self.optimizer)
        )

    @contextlib.asynccontextmanager
    async def lazy_state(self) -> AsyncIterator[ModelState]:
        """A tensor is read when it is asked for, so that a model is never in memory twice."""
        with contextlib.ExitStack() as stack:
            opening = files.open_checkpoint(self.folder, optimizer=self.optimizer)
            yield await self._read(lambda: stack.enter_context(opening))

    async def outline(self) -> Weights:
        return await self._read(lambda: copying.outline(self.folder))

    async def link_weights(self) -> Path:
        """A folder in the scratch space, which outlasts this one."""
        await self._read(lambda: files.verify_checkpoint(self.folder, optimizer=False))
        try:
            return await self.scratch.link_weights(self.folder)
        except OSError as error:
            raise UserError(
                f"cannot load checkpoint {self.checkpoint.path}: {error.strerror}"
            ) from error

    async def _read(self, read: Callable[[], T]) -> T:
        try:
            if self.checkpoint.encrypted:
                raise UserError(
                    "it is encrypted, and the server has no key to it. Download, "
                    "decrypt and upload it"
                )
            return await self.scratch.run(read)
        except UserError as error:
            older = await self.find_older() if isinstance(error, DamagedError) else None
            remedy = f". The older checkpoint {older.path} is whole" if older else ""
            raise UserError(
                f"cannot load checkpoint {self.checkpoint.path}: {error}{remedy}"
            ) from error
