"""Keeps the database and the checkpoints' files consistent with each other."""

import asyncio
import contextlib
import functools
import logging
import time
import uuid
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from tinsmith.core.checkpoints import CheckpointPath, SaveOptions
from tinsmith.core.errors import UserError, translate_os_errors
from tinsmith.core.weights import ModelState
from tinsmith.store.checkpoints import copying, files
from tinsmith.store.checkpoints.bucket import BucketStorage
from tinsmith.store.checkpoints.reader import CheckpointReader
from tinsmith.store.checkpoints.storage import ID_PATTERN, CheckpointStorage, LocalStorage
from tinsmith.store.db.checkpoints import CheckpointRecord, CheckpointRegistry
from tinsmith.store.db.database import Database
from tinsmith.store.db.records import Records
from tinsmith.store.scratch import ScratchSpace
from tinsmith.system.files import lock_exclusively
from tinsmith.system.permissions import make_own_entries_private

logger = logging.getLogger(__name__)

T = TypeVar("T")

# The threads only wait for a disk or a network. There are many, so that a small checkpoint does
# not queue behind big ones.
_THREADS = 64
_CHUNK_BYTES = 4 * 2**20
_MAX_FALLBACK_CANDIDATES = 3  # The most checkpoints that are read in search of an intact one.
_DATA_FOLDER_ENTRIES = (
    "checkpoints",
    "journal",
    "keys.json",
    "keys.lock",
    "lock",
    "scratch.partial",
    "secret",
    "tinsmith.db*",
    "unfinished",
    "uploads",
)

# The store's errors go to clients, who must not learn the server's paths.
_translate_os_errors = functools.partial(translate_os_errors, hide_paths=True)


class Store:
    """A server's data folder, database and checkpoint storage, which are locked until `close`.

    A checkpoint's files are complete before its row exists, and its row is gone before its files
    are. A method that takes a `CheckpointRecord` must be called within `hold`. All work on files
    runs off the event loop.
    """

    def __init__(
        self,
        folder: Path,
        clock: Callable[[], float] = time.time,
        *,
        checkpoints_base: str | None = None,
        database_url: str | None = None,
    ) -> None:
        self.uploads_folder = folder / "uploads"
        self._removal_listeners: list[Callable[[str], None]] = []
        self._reader_counts: Counter[str] = Counter()
        # The ids of deleted checkpoints whose files stay until their last reader is done.
        self._pending_removals: set[str] = set()
        with contextlib.ExitStack() as stack:
            stack.enter_context(
                lock_exclusively(
                    folder / "lock", folder, role="the data folder", option="--data-dir"
                )
            )
            make_own_entries_private(folder, _DATA_FOLDER_ENTRIES)
            self.scratch = ScratchSpace(folder / "scratch.partial")
            stack.callback(self.scratch.close)
            self._storage = self._open_storage(stack, folder, checkpoints_base)
            self.database = Database(folder, database_url)
            stack.callback(self.database.close)
            self.registry = CheckpointRegistry(self.database, clock)
            self.records = Records(self.database, clock)
            stack.callback(self.records.close)
            self._threads = ThreadPoolExecutor(_THREADS, "tinsmith-checkpoints")
            stack.callback(self._threads.shutdown)
            self._reconcile()
            self.close = stack.pop_all().close

    def add_removal_listener(self, listener: Callable[[str], None]) -> None:
        """Has `listener` called with the id of each checkpoint that is deleted or expires."""
        self._removal_listeners.append(listener)

    async def find(self, path: CheckpointPath) -> CheckpointRecord:
        """Returns the checkpoint at the path, or raises `NotFoundError`."""
        return await self.registry.find(path)

    @contextlib.asynccontextmanager
    async def hold(self, path: CheckpointPath) -> AsyncIterator[CheckpointRecord]:
        """Finds a checkpoint, and keeps its files during the block even if it is deleted."""
        # Queries are answered in order, so a removal that comes later will see this reader.
        checkpoint = await self.find(path)
        self._reader_counts[checkpoint.id] += 1
        try:
            yield checkpoint
        finally:
            self._release(checkpoint.id)

    def _release(self, checkpoint_id: str) -> None:
        self._reader_counts[checkpoint_id] -= 1
        if self._reader_counts[checkpoint_id]:
            return
        del self._reader_counts[checkpoint_id]
        if checkpoint_id in self._pending_removals:
            self._pending_removals.remove(checkpoint_id)
            self._threads.submit(self._storage.remove, checkpoint_id)

    async def delete(self, path: CheckpointPath) -> None:
        await self._finish_removal(await self.registry.remove(path))

    async def sweep(self) -> None:
        """Frees the space of expired checkpoints, which stop being found as soon as they expire."""
        await self._finish_removal(await self.registry.remove_expired())
        await self.records.flush()
        await self._run(self._storage.retry_removals)

    @contextlib.asynccontextmanager
    async def open(
        self, checkpoint: CheckpointRecord, *, optimizer: bool
    ) -> AsyncIterator[CheckpointReader]:
        """Yields a reader of the checkpoint, after fetching its files if they are in a bucket."""
        download_folder = self.scratch.new_path()
        fetch = self._threads.submit(
            self._storage.fetch, checkpoint.id, download_folder, optimizer=optimizer
        )
        try:
            with _translate_os_errors(f"cannot load checkpoint {checkpoint.path}"):
                folder = await asyncio.wrap_future(fetch)
            find_older = functools.partial(self._find_older_intact, checkpoint, optimizer=optimizer)
            yield CheckpointReader(checkpoint, folder, optimizer, self.scratch, find_older)
        finally:
            # If the caller was cancelled, the fetch may still be writing.
            fetch.add_done_callback(lambda _: self.scratch.delete(download_folder))

    async def read(self, checkpoint: CheckpointRecord, *, optimizer: bool) -> ModelState:
        """Reads a checkpoint into memory."""
        async with self.open(checkpoint, optimizer=optimizer) as reader:
            return await reader.state()

    async def base_fingerprint(self, checkpoint: CheckpointRecord) -> str | None:
        """Returns the fingerprint of the checkpoint's base model, or None if it cannot be read."""
        manifest = await self.manifest(checkpoint)
        return manifest.base_fingerprint if manifest else None

    async def manifest(self, checkpoint: CheckpointRecord) -> files.CheckpointManifest | None:
        """Returns the checkpoint's manifest, or None if it is encrypted or cannot be read."""
        try:
            sizes = await self.sizes(checkpoint)
            text = await self._run(
                self._storage.read, checkpoint.id, files.MANIFEST, 0, sizes[files.MANIFEST]
            )
            return files.CheckpointManifest.model_validate_json(text)
        except (OSError, UserError, KeyError, ValueError):
            return None

    async def sizes(self, checkpoint: CheckpointRecord) -> dict[str, int]:
        """Returns the size in bytes of each of the checkpoint's files, by name."""
        with _translate_os_errors(f"the files of {checkpoint.path} cannot be read"):
            return await self._run(self._storage.sizes, checkpoint.id)

    async def stream(
        self, checkpoint: CheckpointRecord, name: str, start: int, end: int
    ) -> AsyncIterator[bytes]:
        """Yields the bytes of one of the checkpoint's files from `start` up to `end`, in chunks."""
        for chunk_start in range(start, end, _CHUNK_BYTES):
            chunk_end = min(chunk_start + _CHUNK_BYTES, end)
            with _translate_os_errors(f"{name} of {checkpoint.path} cannot be read"):
                chunk = await self._run(
                    self._storage.read, checkpoint.id, name, chunk_start, chunk_end
                )
            yield chunk

    async def save(
        self, path: CheckpointPath, base_model: str, state: ModelState, options: SaveOptions
    ) -> None:
        """Saves a state as a checkpoint. Two saves to one path must not overlap."""

        def write(folder: Path) -> None:
            files.write_checkpoint(folder, base_model, state, str(path))

        await self._add(path, options, write)

    async def save_folder(
        self,
        path: CheckpointPath,
        source: Path,
        options: SaveOptions,
        add_run: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        """Saves a copy of the checkpoint in the folder `source`, encrypted if the options say so.

        `add_run` records the run that the new checkpoint belongs to. It is called only once the
        files are stored, so that a failed copy leaves no run behind.
        """

        def write(folder: Path) -> None:
            if options.recipients:
                copying.encrypt(source, folder, options.recipients)
            else:
                copying.duplicate(source, folder, str(path), optimizer=True)

        await self._add(path, options, write, add_run)

    async def _add(
        self,
        path: CheckpointPath,
        options: SaveOptions,
        write: Callable[[Path], None],
        add_run: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        """Stores the folder that `write` creates, and then adds the checkpoint's row."""
        if options.id and await self.registry.has(options.id):
            return
        await self._finish_removal(await self.registry.remove_expired())
        if not options.overwrite and await self.registry.is_taken(path):
            remedy = ", or pass overwrite=True" if path.kind == "weights" else ""
            raise UserError(f"checkpoint {path} already exists. Choose another name{remedy}")
        checkpoint_id = options.id or uuid.uuid4().hex
        with _translate_os_errors(f"the server could not write {path}"):
            sizes = await self._run(self._storage.put, checkpoint_id, write)
        try:
            if add_run:
                await add_run()
            replaced_ids = await self.registry.add(
                checkpoint_id,
                path,
                options,
                size_bytes=sum(sizes.values()),
                encrypted=copying.is_encrypted(sizes),
            )
        except Exception:
            # The commit may have succeeded, and only its answer have been lost.
            if not await self.registry.has(checkpoint_id):
                await self._remove_files([checkpoint_id])
                raise
        else:
            await self._remove_files(replaced_ids)

    async def _find_older_intact(
        self, damaged: CheckpointRecord, *, optimizer: bool
    ) -> CheckpointRecord | None:
        """Returns the newest intact checkpoint that the same run saved before the damaged one.

        If the damaged one is public, the reader may be another user, so the older one must be too.
        """
        candidates = [
            candidate
            for candidate in await self.registry.of_run(damaged.path.run)
            if candidate.created_at < damaged.created_at
            and candidate.path.kind == damaged.path.kind
            and (candidate.public or not damaged.public)
        ]
        verify = functools.partial(files.verify_checkpoint, optimizer=optimizer)
        for candidate in candidates[:_MAX_FALLBACK_CANDIDATES]:
            with contextlib.suppress(UserError):
                async with (
                    self.hold(candidate.path) as checkpoint,
                    self.open(checkpoint, optimizer=optimizer) as reader,
                ):
                    await self._run(verify, reader.folder)
                return checkpoint
        return None

    async def _finish_removal(self, checkpoint_ids: list[str]) -> None:
        """Tells the listeners of checkpoints whose rows are gone, and removes their files."""
        for checkpoint_id in checkpoint_ids:
            for listener in self._removal_listeners:
                listener(checkpoint_id)
        await self._remove_files(checkpoint_ids)

    async def _remove_files(self, checkpoint_ids: list[str]) -> None:
        """Removes the files of the checkpoints, or for a held one leaves that to `_release`."""
        self._pending_removals.update(self._reader_counts.keys() & checkpoint_ids)
        unheld_ids = set(checkpoint_ids) - self._pending_removals
        await asyncio.gather(*(self._run(self._storage.remove, unheld) for unheld in unheld_ids))

    async def _run(self, function: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.wrap_future(self._threads.submit(function, *arguments))

    def _open_storage(
        self, stack: contextlib.ExitStack, data_folder: Path, checkpoints_base: str | None
    ) -> CheckpointStorage:
        if checkpoints_base is None:
            return LocalStorage(data_folder / "checkpoints", shared=False)
        location = checkpoints_base.removeprefix("file://")
        if "://" in location or not location:
            return BucketStorage(
                checkpoints_base, data_folder / "unfinished", self.scratch.new_path
            )
        folder = Path(location).expanduser().absolute()
        stack.enter_context(
            lock_exclusively(
                folder / ".lock", folder, role="a checkpoint folder", option="--checkpoints-base"
            )
        )
        make_own_entries_private(folder, [".lock", f"{ID_PATTERN}*"])
        return LocalStorage(folder, shared=True)

    def _reconcile(self) -> None:
        """Cleans up after a crash, and warns of differences between the files and the database."""
        location = self._storage.name
        registered_ids = self.registry.all_ids_blocking()
        with _translate_os_errors(f"cannot keep checkpoints in {location}"):
            stored_ids = self._storage.recover(registered_ids)
        # A crash during a save can leave files without a row. So can the loss of the database, and
        # then they are somebody's only copy, so they are never deleted.
        for orphan in sorted(stored_ids - registered_ids):
            logger.warning(
                "%s/%s is not in the database. Delete it if you do not need it.", location, orphan
            )
        missing_ids = registered_ids - stored_ids
        if missing_ids:
            logger.warning(
                "%s lacks the folders of %d checkpoints. Is --checkpoints-base right?",
                location,
                len(missing_ids),
            )
