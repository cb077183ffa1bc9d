"""Keeps the database and the checkpoints' files in step, off the event loop."""

import contextlib
import functools
import logging
import shutil
import time
import uuid
from collections import Counter
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import TypeVar

import filelock

from tinsmith.core.checkpoints import CheckpointPath, SaveOptions
from tinsmith.core.errors import UserError
from tinsmith.core.weights import ModelState, Weights
from tinsmith.store import files, folders
from tinsmith.store.catalog import Catalog, Checkpoint
from tinsmith.store.database import Database, sqlite_file
from tinsmith.store.records import Records
from tinsmith.store.scratch import Scratch

logger = logging.getLogger(__name__)

T = TypeVar("T")


class Store:
    """A checkpoint's files are complete before its row exists, and its row is gone before its files are.

    `on_removal` is called with the id of each checkpoint that is deleted or swept away.
    """

    def __init__(
        self,
        folder: Path,
        clock: Callable[[], float] = time.time,
        *,
        checkpoints_base: str | None = None,
        database_url: str | None = None,
    ) -> None:
        self.on_removal: Callable[[str], None] = lambda checkpoint_id: None
        self._clock = clock
        self._base = folder / "checkpoints" if checkpoints_base is None else _local_folder(checkpoints_base)
        self._readers: Counter[str] = Counter()
        self._doomed: set[str] = set()
        with contextlib.ExitStack() as stack:
            stack.enter_context(_owning(folder / "lock", folder, "the data folder", "--data-dir"))
            if checkpoints_base:
                stack.enter_context(
                    _owning(self._base / ".lock", self._base, "a checkpoint folder", "--checkpoints-base")
                )
            if database_url is not None:
                database = sqlite_file(database_url)
                stack.enter_context(_owning(Path(f"{database}.lock"), database, "the database", "--database-url"))
            self.database = stack.enter_context(contextlib.closing(Database(folder, database_url)))
            self.catalog = Catalog(self.database, clock)
            self.records = stack.enter_context(contextlib.closing(Records(self.database, clock)))
            self.scratch = stack.enter_context(contextlib.closing(Scratch(folder / "scratch.partial")))
            # A folder that the user named may hold other things too.
            self._tidy("[0-9a-f]" * 32 if checkpoints_base else "[!.]*")
            self.close = stack.pop_all().close

    async def find(self, path: CheckpointPath) -> Checkpoint:
        return await self.catalog.find(path)

    @contextlib.asynccontextmanager
    async def hold(self, path: CheckpointPath) -> AsyncIterator[Checkpoint]:
        """Finds a checkpoint, and keeps its files while they are read, even if it is deleted or overwritten."""
        checkpoint = await self.find(path)  # queries answer in order, so a later removal sees this reader
        self._readers += Counter([checkpoint.id])
        try:
            yield checkpoint
        finally:
            self._readers -= Counter([checkpoint.id])
            if checkpoint.id in self._doomed and checkpoint.id not in self._readers:
                self._doomed.remove(checkpoint.id)
                self.scratch.delete(self._base / checkpoint.id)

    async def delete(self, path: CheckpointPath) -> None:
        await self._forget(await self.catalog.remove(path))

    async def sweep(self) -> None:
        """Frees the space of expired checkpoints. They stop being found the moment they expire."""
        await self._forget(await self.catalog.remove_expired())
        await self.records.flush()

    @contextlib.asynccontextmanager
    async def on_disk(self, checkpoint: Checkpoint) -> AsyncIterator[Path]:
        """A local folder with the files of a checkpoint that is held."""
        yield self._base / checkpoint.id

    async def read(self, checkpoint: Checkpoint, *, optimizer: bool) -> ModelState:
        return await self._read(
            checkpoint, lambda: files.read_checkpoint(self._base / checkpoint.id, optimizer=optimizer)
        )

    async def outline(self, checkpoint: Checkpoint) -> Weights:
        return await self._read(checkpoint, lambda: folders.outline(self._base / checkpoint.id))

    async def load(self, path: CheckpointPath, *, optimizer: bool) -> ModelState:
        async with self.hold(path) as checkpoint:
            return await self.read(checkpoint, optimizer=optimizer)

    async def save(self, path: CheckpointPath, base_model: str, state: ModelState, options: SaveOptions) -> None:
        await self._add(path, options, lambda folder: files.write_checkpoint(folder, base_model, state, str(path)))

    async def save_folder(self, path: CheckpointPath, source: Path, options: SaveOptions) -> None:
        """Makes a checkpoint from the files of another."""
        if keys := options.recipients:
            await self._add(path, options, lambda folder: folders.encrypt(source, folder, keys))
        else:
            await self._add(path, options, lambda folder: folders.duplicate(source, folder, str(path), optimizer=True))

    async def _read(self, checkpoint: Checkpoint, read: Callable[[], T]) -> T:
        try:
            if checkpoint.encrypted:
                raise UserError("it is encrypted, and the server has no key to it. Download, decrypt and upload it")
            return await self.scratch.run(read)
        except UserError as error:
            raise UserError(f"cannot load checkpoint {checkpoint.path}: {error}") from error

    async def _add(self, path: CheckpointPath, options: SaveOptions, write: Callable[[Path], None]) -> None:
        """Two calls for one path must not overlap."""
        folder = self._base / (options.id or uuid.uuid4().hex)

        def write_and_measure() -> tuple[int, bool]:
            shutil.rmtree(folder, ignore_errors=True)  # left by a crash between the files and the row
            write(folder)
            return sum(file.stat().st_size for file in folder.iterdir()), folders.is_encrypted(folder)

        if options.id and await self.catalog.has(options.id):
            return
        await self._forget(await self.catalog.remove_expired())
        if not options.overwrite and await self.catalog.is_taken(path):
            remedy = ", or pass overwrite=True" if path.kind == "weights" else ""
            raise UserError(f"checkpoint {path} already exists. Choose another name{remedy}")
        try:
            size, encrypted = await self.scratch.run(write_and_measure)
        except OSError as error:
            raise UserError(f"the server could not write {path}: {error.strerror or error}") from error
        await self._remove_files(
            await self.catalog.add(folder.name, path, options, size_bytes=size, encrypted=encrypted)
        )

    async def _forget(self, ids: list[str]) -> None:
        for checkpoint_id in ids:
            self.on_removal(checkpoint_id)
        await self._remove_files(ids)

    async def _remove_files(self, ids: list[str]) -> None:
        self._doomed.update(self._readers.keys() & ids)
        for unread in set(ids) - self._doomed:
            await self.scratch.run(functools.partial(shutil.rmtree, self._base / unread, ignore_errors=True))

    def _tidy(self, pattern: str) -> None:
        for leftover in self._base.glob(pattern + files.PARTIAL_SUFFIX):
            shutil.rmtree(leftover)
        known = self.catalog.ids_now()
        present = {entry.name for entry in self._base.glob(pattern)}
        # A crash in mid-save can leave one, but so can a lost database, and then it is somebody's only copy.
        for orphan in sorted(present - known):
            logger.warning("%s is not in the database. Delete it if you do not need it.", self._base / orphan)
        if absent := known - present:
            logger.warning(
                "%s lacks the folders of %d checkpoints. Is --checkpoints-base right?", self._base, len(absent)
            )


def _owning(file: Path, what: Path, role: str, flag: str) -> contextlib.AbstractContextManager[object]:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        return filelock.FileLock(file, timeout=0, thread_local=False).acquire()
    except filelock.Timeout:
        raise UserError(f"another server is using {what}. Give this one its own {flag}") from None
    except OSError as error:
        raise UserError(f"cannot use {what} as {role}: {error.strerror}") from error


def _local_folder(text: str) -> Path:
    folder = text.removeprefix("file://")
    if not folder or "://" in folder:
        raise UserError(f"--checkpoints-base must be a local folder, not {text!r}. Cloud storage is not offered")
    return Path(folder).expanduser().absolute()
