"""Keeps the database and the checkpoints' files in step, off the event loop."""

import asyncio
import contextlib
import functools
import logging
import time
import uuid
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from tinsmith.core.checkpoints import CheckpointPath, SaveOptions
from tinsmith.core.errors import UserError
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
_Step = Callable[[], Awaitable[None]]

_THREADS = (
    64  # they wait for a disk or a network, and a small checkpoint should not queue behind big ones
)
_CHUNK_BYTES = 4 * 2**20
_OLDER_TRIED = 3  # checkpoints that are read in the search for a whole one
_IN_DATA_FOLDER = (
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


class Store:
    """A checkpoint's files are complete before its row exists, and its row is gone before its files are.

    A method that takes a `CheckpointRecord` needs it to be held.
    """

    def __init__(
        self,
        folder: Path,
        clock: Callable[[], float] = time.time,
        *,
        checkpoints_base: str | None = None,
        database_url: str | None = None,
    ) -> None:
        self._removal_listeners: list[Callable[[str], None]] = []
        self.uploads_folder = folder / "uploads"
        self._readers: Counter[str] = Counter()
        self._doomed: set[str] = set()
        with contextlib.ExitStack() as stack:
            stack.enter_context(
                lock_exclusively(
                    folder / "lock", folder, role="the data folder", option="--data-dir"
                )
            )
            make_own_entries_private(folder, _IN_DATA_FOLDER)
            self.scratch = stack.enter_context(
                contextlib.closing(ScratchSpace(folder / "scratch.partial"))
            )
            self._shelf = self._open_shelf(stack, folder, checkpoints_base)
            self.database = stack.enter_context(
                contextlib.closing(Database(folder, database_url, exclusive=True))
            )
            self.registry = CheckpointRegistry(self.database, clock)
            self.records = stack.enter_context(contextlib.closing(Records(self.database, clock)))
            self._threads = stack.enter_context(
                ThreadPoolExecutor(_THREADS, "tinsmith-checkpoints")
            )
            self._tidy()
            self.close = stack.pop_all().close

    async def find(self, path: CheckpointPath) -> CheckpointRecord:
        return await self.registry.find(path)

    @contextlib.asynccontextmanager
    async def hold(self, path: CheckpointPath) -> AsyncIterator[CheckpointRecord]:
        """Finds a checkpoint, and keeps its files while they are read, even if it is deleted or overwritten."""
        checkpoint = await self.find(
            path
        )  # queries answer in order, so a later removal sees this reader
        self._readers += Counter([checkpoint.id])
        try:
            yield checkpoint
        finally:
            self._readers -= Counter([checkpoint.id])
            if checkpoint.id in self._doomed and checkpoint.id not in self._readers:
                self._doomed.remove(checkpoint.id)
                self._threads.submit(self._shelf.remove, checkpoint.id)

    async def delete(self, path: CheckpointPath) -> None:
        await self._forget(await self.registry.remove(path))

    async def sweep(self) -> None:
        """Frees the space of expired checkpoints. They stop being found the moment they expire."""
        await self._forget(await self.registry.remove_expired())
        await self.records.flush()
        await self._run(self._shelf.sweep)

    @contextlib.asynccontextmanager
    async def open(
        self, checkpoint: CheckpointRecord, *, optimizer: bool
    ) -> AsyncIterator[CheckpointReader]:
        """Brings the files to the local disk, if they are elsewhere."""
        spare = self.scratch.new_path()
        fetching = self._threads.submit(
            self._shelf.fetch, checkpoint.id, spare, optimizer=optimizer
        )
        try:
            with _explaining(f"cannot load checkpoint {checkpoint.path}"):
                folder = await asyncio.wrap_future(fetching)
            yield CheckpointReader(
                checkpoint,
                folder,
                optimizer,
                self.scratch,
                functools.partial(self._older_whole, checkpoint, optimizer=optimizer),
            )
        finally:
            fetching.add_done_callback(
                lambda _: self.scratch.delete(spare)
            )  # a cancelled fetch may still be writing

    async def read(self, checkpoint: CheckpointRecord, *, optimizer: bool) -> ModelState:
        async with self.open(checkpoint, optimizer=optimizer) as opened:
            return await opened.state()

    async def base_fingerprint(self, checkpoint: CheckpointRecord) -> str | None:
        """Returns the fingerprint of the checkpoint's base model, if its manifest can be read and has one."""
        try:
            size = (await self.sizes(checkpoint))[files.MANIFEST]
            text = await self._run(self._shelf.read, checkpoint.id, files.MANIFEST, 0, size)
            return files.CheckpointManifest.model_validate_json(text).base_fingerprint
        except (OSError, UserError, KeyError, ValueError):
            return None

    async def sizes(self, checkpoint: CheckpointRecord) -> dict[str, int]:
        """Of each file, by name."""
        with _explaining(f"the files of {checkpoint.path} cannot be read"):
            return await self._run(self._shelf.sizes, checkpoint.id)

    async def stream(
        self, checkpoint: CheckpointRecord, name: str, start: int, end: int
    ) -> AsyncIterator[bytes]:
        for at in range(start, end, _CHUNK_BYTES):
            with _explaining(f"{name} of {checkpoint.path} cannot be read"):
                chunk = await self._run(
                    self._shelf.read, checkpoint.id, name, at, min(at + _CHUNK_BYTES, end)
                )
            yield chunk

    async def save(
        self, path: CheckpointPath, base_model: str, state: ModelState, options: SaveOptions
    ) -> None:
        await self._add(
            path,
            options,
            lambda folder: files.write_checkpoint(folder, base_model, state, str(path)),
        )

    async def save_folder(
        self, path: CheckpointPath, source: Path, options: SaveOptions, add_run: _Step | None = None
    ) -> None:
        """Makes a checkpoint from the files of another. `add_run` is called only once the files are stored."""

        def write(folder: Path) -> None:
            if options.recipients:
                copying.encrypt(source, folder, options.recipients)
            else:
                copying.duplicate(source, folder, str(path), optimizer=True)

        await self._add(path, options, write, add_run)

    async def _older_whole(
        self, damaged: CheckpointRecord, *, optimizer: bool
    ) -> CheckpointRecord | None:
        """Finds the newest whole checkpoint that the same run saved before this one, and that its reader may see."""
        candidates = [
            each
            for each in await self.registry.of_run(damaged.path.run)
            if each.created_at < damaged.created_at
            and each.path.kind == damaged.path.kind
            and (each.public or not damaged.public)
        ]
        for candidate in candidates[:_OLDER_TRIED]:
            with contextlib.suppress(UserError):
                async with (
                    self.hold(candidate.path) as held,
                    self.open(held, optimizer=optimizer) as opened,
                ):
                    await self._run(
                        functools.partial(
                            files.verify_checkpoint, opened.folder, optimizer=optimizer
                        )
                    )
                return held
        return None

    async def _add(
        self,
        path: CheckpointPath,
        options: SaveOptions,
        write: Callable[[Path], None],
        add_run: _Step | None = None,
    ) -> None:
        """Two calls for one path must not overlap."""
        if options.id and await self.registry.has(options.id):
            return
        await self._forget(await self.registry.remove_expired())
        if not options.overwrite and await self.registry.is_taken(path):
            remedy = ", or pass overwrite=True" if path.kind == "weights" else ""
            raise UserError(f"checkpoint {path} already exists. Choose another name{remedy}")
        new_id = options.id or uuid.uuid4().hex
        with _explaining(f"the server could not write {path}"):
            sizes = await self._run(self._shelf.put, new_id, write)
        size, encrypted = sum(sizes.values()), copying.is_encrypted(sizes)
        try:
            if add_run:
                await add_run()
            replaced = await self.registry.add(
                new_id, path, options, size_bytes=size, encrypted=encrypted
            )
        except Exception:
            if not await self.registry.has(new_id):  # a commit can succeed and its answer be lost
                await self._remove_files([new_id])
                raise
        else:
            await self._remove_files(replaced)

    def add_removal_listener(self, listener: Callable[[str], None]) -> None:
        """Has `listener` called with the id of each checkpoint that is deleted or expires."""
        self._removal_listeners.append(listener)

    async def _forget(self, ids: list[str]) -> None:
        for checkpoint_id in ids:
            for listener in self._removal_listeners:
                listener(checkpoint_id)
        await self._remove_files(ids)

    async def _remove_files(self, ids: list[str]) -> None:
        self._doomed.update(self._readers.keys() & ids)
        await asyncio.gather(
            *(self._run(self._shelf.remove, unread) for unread in set(ids) - self._doomed)
        )

    async def _run(self, work: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.wrap_future(self._threads.submit(work, *arguments))

    def _open_shelf(
        self, stack: contextlib.ExitStack, folder: Path, base: str | None
    ) -> CheckpointStorage:
        if base is None:
            return LocalStorage(folder / "checkpoints", shared=False)
        if "://" in (name := base.removeprefix("file://")) or not name:
            return BucketStorage(base, folder / "unfinished", self.scratch.new_path)
        named = Path(name).expanduser().absolute()
        stack.enter_context(
            lock_exclusively(
                named / ".lock", named, role="a checkpoint folder", option="--checkpoints-base"
            )
        )
        make_own_entries_private(named, [".lock", f"{ID_PATTERN}*"])
        return LocalStorage(named, shared=True)

    def _tidy(self) -> None:
        name, known = self._shelf.name, self.registry.ids_now()
        with _explaining(f"cannot keep checkpoints in {name}"):
            present = self._shelf.tidy(known)
        # A crash in mid-save can leave one, but so can a lost database, and then it is somebody's only copy.
        for orphan in sorted(present - known):
            logger.warning(
                "%s/%s is not in the database. Delete it if you do not need it.", name, orphan
            )
        if absent := known - present:
            logger.warning(
                "%s lacks the folders of %d checkpoints. Is --checkpoints-base right?",
                name,
                len(absent),
            )


@contextlib.contextmanager
def _explaining(what: str) -> Iterator[None]:
    """The text of an `OSError` names a path of the server's, and its `strerror` does not."""
    try:
        yield
    except OSError as error:
        raise UserError(f"{what}: {error.strerror or type(error).__name__}") from error
