"""The database's records of sessions, and of the training runs and samplers that they created."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from tinsmith.core.errors import NotFoundError
from tinsmith.core.weights import ModelSpec
from tinsmith.store.db.database import Database
from tinsmith.store.db.tables import runs, samplers, sessions

LOCAL_USER = "local"  # The only user of a server that has no keys.
DEFAULT_PROJECT = "default"
PROJECT = sa.func.coalesce(sessions.c.details["project_id"].as_string(), DEFAULT_PROJECT)

_SELECT_SESSIONS = sa.select(sessions).order_by(sessions.c.created_at.desc(), sessions.c.id.desc())
_SELECT_RUNS = (
    sa.select(runs, sessions.c.owner)
    .join(sessions)
    .order_by(runs.c.created_at.desc(), runs.c.id.desc())
)


@dataclass(frozen=True)
class SessionRecord:
    """What the database knows of a client's session."""

    id: str
    owner: str
    project: str
    display_name: str | None
    metadata: Mapping[str, Any]
    created_at: float
    finished: bool
    finish_reason: str | None
    finish_detail: str | None


@dataclass(frozen=True)
class RunRecord:
    """What the database knows of a training run, which is Tinker's term for one trained model."""

    id: str
    owner: str
    base_model: str
    spec: ModelSpec
    metadata: Mapping[str, Any]
    last_request_at: float


@dataclass(frozen=True)
class SamplerRecord:
    """What the database knows of a sampling client. The fields are the table's columns."""

    id: str
    session_id: str
    base_model: str
    path: str | None  # The checkpoint that it samples from, if it has one.
    created_at: float


class Records:
    """Reads and writes sessions, runs and samplers. Lists have the newest first.

    The writes that happen at every training step are buffered in memory. They are flushed before
    any query that would read them.
    """

    def __init__(self, database: Database, clock: Callable[[], float]) -> None:
        self._database = database
        self._clock = clock
        self._buffered_request_times: dict[str, float] = {}
        self._buffered_samplers: dict[str, SamplerRecord | None] = {}  # None is a deletion.
        query = sa.select(sessions.c.id, sessions.c.owner).where(sessions.c.finished_at.is_(None))
        rows = database.transact_blocking(lambda connection: connection.execute(query).all())
        self._owners: dict[str, str] = {row.id: row.owner for row in rows}

    @property
    def unfinished(self) -> Mapping[str, str]:
        """The owner of each unfinished session. Nearly every request asks, so it is in memory."""
        return self._owners

    async def owner(self, session_id: str) -> str | None:
        """Returns the user who owns a session, or None if there is no such session."""
        cached = self._owners.get(session_id)
        if cached:
            return cached
        query = sa.select(sessions.c.owner).where(sessions.c.id == session_id)
        owners: list[str] = await self._database.search(query, lambda row: row.owner)
        return owners[0] if owners else None

    async def open_session(
        self, session_id: str, details: Mapping[str, Any], owner: str = LOCAL_USER
    ) -> None:
        """Records a session, unless it is recorded already."""
        if session_id not in self._owners:
            await self._insert_once(sessions, session_id, details=details, owner=owner)
            session = await self.session(session_id)
            self._owners[session_id] = session.owner

    async def finish_session(self, session_id: str, reason: str | None, detail: str | None) -> None:
        """Records how a session ended, unless it has ended already."""
        update = (
            sessions.update()
            .where(sessions.c.id == session_id, sessions.c.finished_at.is_(None))
            .values(finished_at=self._clock(), finish_reason=reason, finish_detail=detail)
        )
        await self._database.transact(lambda connection: connection.execute(update))
        self._owners.pop(session_id, None)
        await self.flush()

    async def add_run(
        self,
        run_id: str,
        session_id: str,
        base_model: str,
        spec: ModelSpec,
        metadata: Mapping[str, Any],
    ) -> None:
        """Records a training run, unless it is recorded already."""
        await self._insert_once(
            runs,
            run_id,
            session_id=session_id,
            base_model=base_model,
            spec=dataclasses.asdict(spec),
            user_metadata=metadata,
        )

    async def set_run_spec(self, run_id: str, spec: ModelSpec) -> None:
        """Records the spec that a run's model has taken from a checkpoint."""
        update = runs.update().where(runs.c.id == run_id).values(spec=dataclasses.asdict(spec))
        await self._database.transact(lambda connection: connection.execute(update))

    def buffer_request_time(self, run_id: str) -> None:
        """Buffers the present time as that of the run's last request."""
        self._buffered_request_times[run_id] = self._clock()

    def buffer_sampler(
        self, sampler_id: str, session_id: str, base_model: str, path: str | None
    ) -> None:
        """Buffers a new sampler. It has no effect for an id that is recorded already."""
        if not self._buffered_samplers.get(sampler_id):
            self._buffered_samplers[sampler_id] = SamplerRecord(
                sampler_id, session_id, base_model, path, self._clock()
            )

    def buffer_sampler_deletions(self, sampler_ids: Iterable[str]) -> None:
        self._buffered_samplers.update(dict.fromkeys(sampler_ids))

    async def flush(self) -> None:
        """Writes all that is buffered to the database."""
        await self._database.transact(self._take_buffered_writes())

    def close(self) -> None:
        if self._buffered_request_times or self._buffered_samplers:
            self._database.transact_blocking(self._take_buffered_writes())

    async def session(self, session_id: str) -> SessionRecord:
        """Returns a session, or raises `NotFoundError`."""
        query = _SELECT_SESSIONS.where(sessions.c.id == session_id)
        records = await self._database.search(query, _to_session)
        if not records:
            raise NotFoundError(f"session {session_id!r} does not exist on this server")
        return records[0]

    async def sessions(self, owner: str, limit: int, offset: int) -> list[SessionRecord]:
        """Returns one page of a user's sessions."""
        query = _SELECT_SESSIONS.where(sessions.c.owner == owner).limit(limit).offset(offset)
        return await self._database.search(query, _to_session)

    async def search_sessions(
        self, owner: str, predicate: Callable[[SessionRecord], bool], limit: int
    ) -> list[SessionRecord]:
        """Returns up to `limit` of a user's sessions that satisfy the predicate."""
        query = _SELECT_SESSIONS.where(sessions.c.owner == owner)
        return await self._database.search(query, _to_session, predicate, limit)

    async def run_and_sampler_ids(self, session_id: str) -> tuple[list[str], list[str]]:
        """Returns the ids of a session's runs and those of its samplers, oldest first."""

        def ids_in(connection: sa.Connection, table: sa.Table) -> list[str]:
            query = sa.select(table.c.id).where(table.c.session_id == session_id)
            return list(connection.scalars(query.order_by(table.c.created_at)))

        await self.flush()
        return await self._database.transact(
            lambda connection: (ids_in(connection, runs), ids_in(connection, samplers))
        )

    async def run(self, run_id: str) -> RunRecord:
        """Returns a training run, or raises `NotFoundError`."""
        await self.flush()
        records = await self._database.search(_SELECT_RUNS.where(runs.c.id == run_id), _to_run)
        if not records:
            raise NotFoundError(f"training run {run_id!r} does not exist on this server")
        return records[0]

    async def runs(
        self, owner: str, limit: int, offset: int, project: str | None
    ) -> tuple[list[RunRecord], int]:
        """Returns one page of a user's training runs, and their total number."""
        await self.flush()
        query = _SELECT_RUNS.where(sessions.c.owner == owner)
        if project is not None:
            query = query.where(PROJECT.in_([project]))
        return await self._database.page(query, _to_run, limit, offset)

    async def sampler(self, sampler_id: str) -> SamplerRecord:
        """Returns a sampler, or raises `NotFoundError`."""
        await self.flush()
        query = sa.select(samplers).where(samplers.c.id == sampler_id)
        records = await self._database.search(query, lambda row: SamplerRecord(**row._asdict()))
        if not records:
            raise NotFoundError(f"sampler {sampler_id!r} does not exist on this server")
        return records[0]

    async def _insert_once(self, table: sa.Table, row_id: str, **columns: object) -> None:
        def insert(connection: sa.Connection) -> None:
            if not _has_row(connection, table, row_id):
                statement = table.insert().values(id=row_id, created_at=self._clock(), **columns)
                connection.execute(statement)

        await self._database.transact(insert)

    def _take_buffered_writes(self) -> Callable[[sa.Connection], None]:
        """Empties the buffers, and returns a transaction that writes what they held."""
        request_times = self._buffered_request_times
        sampler_changes = self._buffered_samplers
        self._buffered_request_times = {}
        self._buffered_samplers = {}

        def write(connection: sa.Connection) -> None:
            for run_id, time in request_times.items():
                update = runs.update().where(runs.c.id == run_id).values(last_request_at=time)
                connection.execute(update)
            for sampler_id, sampler in sampler_changes.items():
                if sampler is None:
                    connection.execute(samplers.delete().where(samplers.c.id == sampler_id))
                    continue
                # The journal can hold a session that a lost or restored database does not.
                has_session = _has_row(connection, sessions, sampler.session_id)
                if has_session and not _has_row(connection, samplers, sampler_id):
                    connection.execute(samplers.insert().values(dataclasses.asdict(sampler)))

        return write


def _has_row(connection: sa.Connection, table: sa.Table, row_id: str) -> bool:
    return bool(connection.scalar(sa.select(table.c.id).where(table.c.id == row_id)))


def _to_session(row: sa.Row[Any]) -> SessionRecord:
    return SessionRecord(
        id=row.id,
        owner=row.owner,
        project=row.details.get("project_id", DEFAULT_PROJECT),
        display_name=row.details.get("display_name"),
        metadata=row.details.get("user_metadata") or {},
        created_at=row.created_at,
        finished=row.finished_at is not None,
        finish_reason=row.finish_reason,
        finish_detail=row.finish_detail,
    )


def _to_run(row: sa.Row[Any]) -> RunRecord:
    return RunRecord(
        id=row.id,
        owner=row.owner,
        base_model=row.base_model,
        spec=ModelSpec(**row.spec),
        metadata=row.user_metadata,
        last_request_at=row.last_request_at or row.created_at,
    )
