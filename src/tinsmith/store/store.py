"""A data folder: keeps the database and the checkpoint files in step, off the event loop."""

import asyncio
import dataclasses
import logging
import os
import shutil
import time
import uuid
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import filelock
import sqlalchemy as sa

from tinsmith.core.checkpoints import CheckpointPath, SaveOptions, check_ttl
from tinsmith.core.errors import NotFoundError, UserError
from tinsmith.core.weights import ModelSpec, ModelState
from tinsmith.store import files
from tinsmith.store.database import checkpoints, open_database, runs, sessions
from tinsmith.store.scratch import Scratch

logger = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(frozen=True)
class Checkpoint:
    id: str
    path: CheckpointPath
    base_model: str
    spec: ModelSpec
    size_bytes: int
    metadata: Mapping[str, str]
    created_at: float
    expires_at: float | None


class Store:
    """A checkpoint's files are complete before its row exists, and its row is gone before its files are."""

    def __init__(self, folder: Path, clock: Callable[[], float] = time.time) -> None:
        self._clock = clock
        self._checkpoints = folder / "checkpoints"
        self._lock = filelock.FileLock(folder / "lock", timeout=0, thread_local=False)
        try:
            self._checkpoints.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        except filelock.Timeout:
            raise UserError(f"another server is using {folder}. Give this one its own --data-dir") from None
        except OSError as error:
            raise UserError(f"cannot use {folder} as the data folder: {error.strerror}") from error
        try:
            self._database = open_database(folder / "tinsmith.db")
        except UserError:
            self._lock.release()
            raise
        # One thread makes all queries, so SQLite never waits for a lock. Files go through other threads.
        self._queries = ThreadPoolExecutor(1, "tinsmith-database")
        self._file_turn = asyncio.Lock()
        self.scratch = Scratch(folder / "scratch.partial")
        for leftover in self._checkpoints.glob(f"*{files.PARTIAL_SUFFIX}"):
            shutil.rmtree(leftover)
        with self._database.connect() as connection:
            known = set(connection.scalars(sa.select(checkpoints.c.id)))
        # A crash in mid-save can leave one, but so can a lost database, and then it is somebody's only copy.
        for orphan in sorted(set(os.listdir(self._checkpoints)) - known):
            logger.warning("%s is not in the database. Delete it if you do not need it.", self._checkpoints / orphan)

    def close(self) -> None:
        self._queries.shutdown()
        self._database.dispose()
        self.scratch.clear()
        self._lock.release()

    async def open_session(self, session_id: str, details: Mapping[str, Any]) -> None:
        """Does nothing the second time."""

        def insert(connection: sa.Connection) -> None:
            if not connection.scalar(sa.select(sessions.c.id).where(sessions.c.id == session_id)):
                connection.execute(sessions.insert().values(id=session_id, details=details, created_at=self._clock()))

        await self._transact(insert)

    async def finish_session(self, session_id: str) -> None:
        update = sessions.update().where(sessions.c.id == session_id).values(finished_at=self._clock())
        await self._transact(lambda connection: connection.execute(update))

    async def add_run(
        self, run_id: str, session_id: str, base_model: str, spec: ModelSpec, metadata: Mapping[str, Any]
    ) -> None:
        insert = runs.insert().values(
            id=run_id,
            session_id=session_id,
            base_model=base_model,
            spec=dataclasses.asdict(spec),
            user_metadata=metadata,
            created_at=self._clock(),
        )
        await self._transact(lambda connection: connection.execute(insert))

    async def find(self, path: CheckpointPath) -> Checkpoint:
        if found := await self._fetch(self._alive().where(_at(path))):
            return found[0]
        raise NotFoundError(f"checkpoint {path} does not exist on this server, or has expired")

    async def of_run(self, run_id: str) -> list[Checkpoint]:
        if not await self._transact(lambda db: db.scalar(sa.select(runs.c.id).where(runs.c.id == run_id))):
            raise NotFoundError(f"training run {run_id!r} does not exist on this server")
        return await self._fetch(self._alive().where(checkpoints.c.run_id == run_id))

    async def page(self, limit: int, offset: int) -> tuple[list[Checkpoint], int]:
        """Some of all runs' checkpoints, and how many there are."""
        query = self._alive()
        total = await self._transact(lambda db: db.scalar(sa.select(sa.func.count()).select_from(query.subquery())))
        return await self._fetch(query.limit(limit).offset(offset)), total or 0

    async def delete(self, path: CheckpointPath) -> None:
        async with self._file_turn:
            await self.find(path)
            await self._remove(await self._transact(lambda db: _delete(db, _at(path))))

    async def set_ttl(self, path: CheckpointPath, seconds: int | None) -> None:
        """Counted from now. None keeps the checkpoint for good."""
        check_ttl(seconds)
        async with self._file_turn:
            await self.find(path)
            expiry = None if seconds is None else self._clock() + seconds
            await self._transact(lambda db: db.execute(checkpoints.update().where(_at(path)).values(expires_at=expiry)))

    async def load(self, path: CheckpointPath, *, optimizer: bool) -> ModelState:
        async with self._file_turn:
            folder = self._checkpoints / (await self.find(path)).id
            try:
                return await asyncio.to_thread(files.read_checkpoint, folder, optimizer=optimizer)
            except UserError as error:
                raise UserError(f"cannot load checkpoint {path}: {error}") from error

    async def save(self, path: CheckpointPath, base_model: str, state: ModelState, options: SaveOptions) -> None:
        async with self._file_turn:
            await self._remove(await self._transact(lambda db: _delete(db, checkpoints.c.expires_at <= self._clock())))
            exists = await self._transact(lambda db: db.scalar(sa.select(checkpoints.c.id).where(_at(path))))
            if exists and not options.overwrite:
                remedy = ", or pass overwrite=True" if path.kind == "weights" else ""
                raise UserError(f"checkpoint {path} already exists. Choose another name{remedy}")
            folder = self._checkpoints / uuid.uuid4().hex
            try:
                await asyncio.to_thread(files.write_checkpoint, folder, base_model, state, str(path))
            except OSError as error:
                raise UserError(f"the server could not write {path}: {error.strerror or error}") from error
            await self._remove(await self._transact(lambda db: self._replace(db, path, folder, options)))

    def _replace(
        self, connection: sa.Connection, path: CheckpointPath, folder: Path, options: SaveOptions
    ) -> list[str]:
        replaced, now = _delete(connection, _at(path)), self._clock()
        insert = checkpoints.insert().values(
            id=folder.name,
            run_id=path.run,
            kind=path.kind,
            name=path.name,
            size_bytes=sum(file.stat().st_size for file in folder.iterdir()),
            user_metadata=options.metadata or {},
            created_at=now,
            expires_at=None if options.ttl_seconds is None else now + options.ttl_seconds,
        )
        connection.execute(insert)
        return replaced

    def _alive(self) -> sa.Select[Any]:
        """The newest first."""
        unexpired = checkpoints.c.expires_at.is_(None) | (checkpoints.c.expires_at > self._clock())
        query = sa.select(checkpoints, runs.c.base_model, runs.c.spec).join(runs).where(unexpired)
        return query.order_by(checkpoints.c.created_at.desc(), checkpoints.c.id)

    async def _fetch(self, query: sa.Select[Any]) -> list[Checkpoint]:
        return [
            Checkpoint(
                row.id,
                CheckpointPath(row.run_id, row.kind, row.name),
                row.base_model,
                ModelSpec(**row.spec),
                row.size_bytes,
                row.user_metadata,
                row.created_at,
                row.expires_at,
            )
            for row in await self._transact(lambda connection: connection.execute(query).all())
        ]

    async def _remove(self, ids: list[str]) -> None:
        for checkpoint_id in ids:
            await asyncio.to_thread(shutil.rmtree, self._checkpoints / checkpoint_id, ignore_errors=True)

    async def _transact(self, work: Callable[[sa.Connection], T]) -> T:
        def run() -> T:
            with self._database.begin() as connection:
                return work(connection)

        return await asyncio.get_running_loop().run_in_executor(self._queries, run)


def _at(path: CheckpointPath) -> sa.ColumnElement[bool]:
    return sa.and_(checkpoints.c.run_id == path.run, checkpoints.c.kind == path.kind, checkpoints.c.name == path.name)


def _delete(connection: sa.Connection, condition: sa.ColumnElement[bool]) -> list[str]:
    ids = list(connection.scalars(sa.select(checkpoints.c.id).where(condition)))
    connection.execute(checkpoints.delete().where(checkpoints.c.id.in_(ids)))
    return ids
