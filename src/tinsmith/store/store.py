"""Keeps the database and the checkpoints' files in step, off the event loop."""

import contextlib
import functools
import logging
import shutil
import time
import uuid
from collections import Counter
from collections.abc import AsyncIterator, Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import filelock
import sqlalchemy as sa

from tinsmith.core.checkpoints import CheckpointKind, CheckpointPath, SaveOptions, check_ttl
from tinsmith.core.errors import NotFoundError, UserError
from tinsmith.core.weights import ModelSpec, ModelState, Weights
from tinsmith.store import files, folders
from tinsmith.store.database import Database, checkpoints, runs, sessions
from tinsmith.store.records import PROJECT, Records
from tinsmith.store.scratch import Scratch

logger = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(frozen=True)
class Checkpoint:
    id: str
    path: CheckpointPath
    folder: Path
    base_model: str
    project: str
    spec: ModelSpec
    size_bytes: int
    metadata: Mapping[str, str]
    created_at: float
    expires_at: float | None
    public: bool
    encrypted: bool


class Store:
    """A checkpoint's files are complete before its row exists, and its row is gone before its files are.

    Lists have the newest first. `on_removal` is called with the id of each checkpoint that is deleted or swept away.
    """

    def __init__(
        self,
        folder: Path,
        clock: Callable[[], float] = time.time,
        *,
        checkpoints_base: Path | None = None,
        database: Path | None = None,
    ) -> None:
        self.on_removal: Callable[[str], None] = lambda checkpoint_id: None
        self._clock = clock
        self._base = checkpoints_base or folder / "checkpoints"
        self._readers: Counter[str] = Counter()
        self._doomed: set[str] = set()
        with contextlib.ExitStack() as stack:
            stack.enter_context(_owning(folder / "lock", folder, "the data folder", "--data-dir"))
            if checkpoints_base:
                stack.enter_context(
                    _owning(self._base / ".lock", self._base, "a checkpoint folder", "--checkpoints-base")
                )
            if database:
                stack.enter_context(_owning(Path(f"{database}.lock"), database, "the database", "--database-url"))
            self._database = stack.enter_context(contextlib.closing(Database(database or folder / "tinsmith.db")))
            self.records = stack.enter_context(contextlib.closing(Records(self._database, clock)))
            self.scratch = stack.enter_context(contextlib.closing(Scratch(folder / "scratch.partial")))
            # A folder that the user named may hold other things too.
            self._tidy("[0-9a-f]" * 32 if checkpoints_base else "[!.]*")
            self.close = stack.pop_all().close

    async def find(self, path: CheckpointPath) -> Checkpoint:
        for found in await self._database.search(self._alive().where(_at(path)), self._checkpoint):
            return found
        raise _missing(path)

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
                self.scratch.delete(checkpoint.folder)

    async def of_run(self, run_id: str) -> list[Checkpoint]:
        return await self._database.search(self._alive().where(runs.c.id == run_id), self._checkpoint)

    async def of_session(self, session_id: str) -> list[Checkpoint]:
        return await self._database.search(self._alive().where(sessions.c.id == session_id), self._checkpoint)

    async def newest(self, run_id: str, kind: CheckpointKind) -> Checkpoint | None:
        query = self._alive().where(runs.c.id == run_id, checkpoints.c.kind == kind).limit(1)
        return next(iter(await self._database.search(query, self._checkpoint)), None)

    async def page(self, kinds: Collection[CheckpointKind], limit: int, offset: int) -> tuple[list[Checkpoint], int]:
        """Some of all runs' checkpoints, and how many there are."""
        query = self._alive().where(checkpoints.c.kind.in_(kinds))
        return await self._database.page(query, self._checkpoint, limit, offset)

    async def search(self, keep: Callable[[Checkpoint], bool], limit: int) -> list[Checkpoint]:
        return await self._database.search(self._alive(), self._checkpoint, keep, limit)

    async def set_ttl(self, path: CheckpointPath, seconds: int | None) -> None:
        """Counted from now. None keeps the checkpoint for good."""
        check_ttl(seconds)
        await self._update(path, expires_at=None if seconds is None else self._clock() + seconds)

    async def set_public(self, path: CheckpointPath, public: bool) -> None:
        await self._update(path, public=public)

    async def delete(self, path: CheckpointPath) -> None:
        if not await self._delete(_at(path) & ~self._expired()):
            raise _missing(path)

    async def sweep(self) -> None:
        """Frees the space of expired checkpoints. They stop being found the moment they expire."""
        await self._delete(self._expired())
        await self.records.flush()

    async def read(self, checkpoint: Checkpoint, *, optimizer: bool) -> ModelState:
        return await self._read(checkpoint, lambda: files.read_checkpoint(checkpoint.folder, optimizer=optimizer))

    async def outline(self, checkpoint: Checkpoint) -> Weights:
        return await self._read(checkpoint, lambda: folders.outline(checkpoint.folder))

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
        folder = self._base / uuid.uuid4().hex

        def write_and_measure() -> dict[str, object]:
            write(folder)
            size = sum(file.stat().st_size for file in folder.iterdir())
            return {"size_bytes": size, "encrypted": folders.is_encrypted(folder)}

        def replace(connection: sa.Connection) -> list[str]:
            replaced, now = _delete_rows(connection, _at(path)), self._clock()
            row = {"id": folder.name, "run_id": path.run, "kind": path.kind, "name": path.name, "created_at": now}
            expiry = None if options.ttl_seconds is None else now + options.ttl_seconds
            insert = checkpoints.insert().values(**row, **written, user_metadata=options.metadata or {})
            connection.execute(insert.values(expires_at=expiry))
            return replaced

        await self._delete(self._expired())
        taken = await self._database.transact(lambda db: db.scalar(sa.select(checkpoints.c.id).where(_at(path))))
        if taken and not options.overwrite:
            remedy = ", or pass overwrite=True" if path.kind == "weights" else ""
            raise UserError(f"checkpoint {path} already exists. Choose another name{remedy}")
        try:
            written = await self.scratch.run(write_and_measure)
        except OSError as error:
            raise UserError(f"the server could not write {path}: {error.strerror or error}") from error
        await self._remove_files(await self._database.transact(replace))

    async def _update(self, path: CheckpointPath, **values: object) -> None:
        update = checkpoints.update().where(_at(path), ~self._expired()).values(**values)
        if not await self._database.transact(lambda connection: connection.execute(update).rowcount):
            raise _missing(path)

    async def _delete(self, condition: sa.ColumnElement[bool]) -> list[str]:
        ids = await self._database.transact(lambda connection: _delete_rows(connection, condition))
        for checkpoint_id in ids:
            self.on_removal(checkpoint_id)
        await self._remove_files(ids)
        return ids

    async def _remove_files(self, ids: list[str]) -> None:
        self._doomed.update(self._readers.keys() & ids)
        for unread in set(ids) - self._doomed:
            await self.scratch.run(functools.partial(shutil.rmtree, self._base / unread, ignore_errors=True))

    def _expired(self) -> sa.ColumnElement[bool]:
        return checkpoints.c.expires_at.is_not(None) & (checkpoints.c.expires_at <= self._clock())

    def _alive(self) -> sa.Select[Any]:
        query = sa.select(checkpoints, runs.c.base_model, runs.c.spec, PROJECT.label("project"))
        query = query.select_from(checkpoints.join(runs).join(sessions)).where(~self._expired())
        return query.order_by(checkpoints.c.created_at.desc(), checkpoints.c.id.desc())

    def _checkpoint(self, row: sa.Row[Any]) -> Checkpoint:
        return Checkpoint(
            row.id,
            CheckpointPath(row.run_id, row.kind, row.name),
            self._base / row.id,
            row.base_model,
            row.project,
            ModelSpec(**row.spec),
            row.size_bytes,
            row.user_metadata,
            row.created_at,
            row.expires_at,
            row.public,
            row.encrypted,
        )

    def _tidy(self, pattern: str) -> None:
        for leftover in self._base.glob(pattern + files.PARTIAL_SUFFIX):
            shutil.rmtree(leftover)
        known = self._database.transact_now(lambda connection: set(connection.scalars(sa.select(checkpoints.c.id))))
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


def _missing(path: CheckpointPath) -> NotFoundError:
    return NotFoundError(f"checkpoint {path} does not exist on this server, or has expired")


def _at(path: CheckpointPath) -> sa.ColumnElement[bool]:
    return sa.and_(checkpoints.c.run_id == path.run, checkpoints.c.kind == path.kind, checkpoints.c.name == path.name)


def _delete_rows(connection: sa.Connection, condition: sa.ColumnElement[bool]) -> list[str]:
    ids = list(connection.scalars(sa.select(checkpoints.c.id).where(condition)))
    if ids:
        connection.execute(checkpoints.delete().where(condition))
    return ids
