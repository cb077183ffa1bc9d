"""Reads a server's checkpoint off the event loop, once its files are on the local disk."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from tinsmith.core.errors import UserError, translate_os_errors
from tinsmith.core.weights import ModelState, Weights
from tinsmith.formats.checksums import DamagedError
from tinsmith.store.checkpoints import files
from tinsmith.store.db.checkpoints import CheckpointRecord
from tinsmith.store.scratch import ScratchSpace

T = TypeVar("T")


@dataclass(frozen=True)
class CheckpointReader:
    """A checkpoint that `Store.open` has opened. Each method's `UserError` names the checkpoint."""

    checkpoint: CheckpointRecord
    folder: Path  # It has the checkpoint's files, on the local disk.
    optimizer: bool  # Whether to read the optimizer's state too.
    scratch: ScratchSpace
    # Finds an older checkpoint that is intact, to suggest if this one is damaged.
    find_older: Callable[[], Awaitable[CheckpointRecord | None]]

    async def state(self) -> ModelState:
        """Reads the state into memory."""
        return await self._read(
            lambda: files.read_checkpoint(self.folder, optimizer=self.optimizer)
        )

    @contextlib.asynccontextmanager
    async def lazy_state(self) -> AsyncIterator[ModelState]:
        """Yields a state whose tensors are read on access, so a model is never in memory twice."""
        with contextlib.ExitStack() as stack:
            context = files.open_checkpoint(self.folder, optimizer=self.optimizer)
            yield await self._read(lambda: stack.enter_context(context))

    async def placeholder_weights(self) -> Weights:
        """Returns weights that have the checkpoint's spec and shapes, but take no memory."""
        return await self._read(lambda: files.read_placeholder_weights(self.folder))

    async def link_weights(self) -> Path:
        """Returns a verified copy of the weights in scratch space, which outlives the reader."""
        await self._read(lambda: files.verify_checkpoint(self.folder, optimizer=False))
        with translate_os_errors(f"cannot load checkpoint {self.checkpoint.path}", hide_paths=True):
            return await self.scratch.link_weights(self.folder)

    async def _read(self, read: Callable[[], T]) -> T:
        """Runs `read` off the event loop, and puts the checkpoint's path in its `UserError`."""
        try:
            if self.checkpoint.encrypted:
                raise UserError(
                    "it is encrypted, and the server has no key to it. "
                    "Download, decrypt and upload it"
                )
            return await self.scratch.run(read)
        except UserError as error:
            older = await self.find_older() if isinstance(error, DamagedError) else None
            remedy = f". The older checkpoint {older.path} is whole" if older else ""
            raise UserError(
                f"cannot load checkpoint {self.checkpoint.path}: {error}{remedy}"
            ) from error
