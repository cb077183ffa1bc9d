"""Clients' sessions: the models and samplers that each owns, and what becomes of them when it ends or falls silent."""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tinsmith.core.checkpoints import CheckpointPath
from tinsmith.core.errors import NotFoundError, UserError
from tinsmith.core.sampling import SampleRequest, SampleResult, Watcher
from tinsmith.core.weights import ModelSpec, Weights
from tinsmith.engine.checkpoints import Checkpoints
from tinsmith.engine.engines import Engines
from tinsmith.engine.ids import model_id_of, sampler_id_of, session_of
from tinsmith.engine.model_queue import spawn
from tinsmith.engine.samplers import SamplerInfo, Samplers
from tinsmith.engine.service import Engine
from tinsmith.engine.snapshots import Snapshots
from tinsmith.engine.uploads import Uploads
from tinsmith.store import Store

__all__ = ["SamplerInfo", "Sessions"]

logger = logging.getLogger(__name__)


@dataclass
class _Session:
    models: set[str] = field(default_factory=set)
    samplers: dict[str, SamplerInfo] = field(default_factory=dict)
    clones: Counter[str] = field(default_factory=Counter)
    heard_at: float = field(default_factory=time.monotonic)
    parked: bool = False


class Sessions:
    """Like the engine's, a call on a model takes its place in the queue at once."""

    def __init__(self, engines: Iterable[Engine], store: Store, snapshots: Snapshots) -> None:
        self.engines = Engines(engines)
        self.store = store
        self.checkpoints = Checkpoints(self.engines, store)
        self.uploads = Uploads(self.checkpoints, store.scratch)
        self._samplers = Samplers(self.engines, store, snapshots)
        self._sessions: dict[str, _Session] = {}

    def __contains__(self, session_id: str) -> bool:
        return session_id in self._sessions

    def is_active(self, session_id: str) -> bool:
        session = self._sessions.get(session_id)
        return session is not None and not session.parked

    async def open(self, session_id: str, details: Mapping[str, Any]) -> None:
        await self.store.records.open_session(session_id, details)
        self._sessions.setdefault(session_id, _Session())

    def heard_from(self, session_id: str) -> None:
        if session := self._sessions.get(session_id):
            session.heard_at, session.parked = time.monotonic(), False

    async def finish(self, session_id: str, reason: str | None, detail: str | None) -> None:
        """Frees the session's memory, once its accepted requests have run. Its checkpoints stay."""
        if session := self._sessions.pop(session_id, None):
            for model_id in session.models:
                with contextlib.suppress(NotFoundError):
                    self.engines.holding(model_id).remove_model(model_id)
            self._samplers.discard(_snapshots_of([session]) - _snapshots_of(self._sessions.values()))
        await self.store.records.finish_session(session_id, reason, detail)

    async def keep_house(self, interval: float, timeout: float | None) -> None:
        """Parks the sessions that have been silent for `timeout`, and sweeps the store, until it is cancelled."""
        while True:
            try:
                if timeout is not None:
                    self._park_silent(timeout)
                await self.store.sweep()
            except Exception:
                logger.exception("Housekeeping failed, and will be tried again")
            await asyncio.sleep(interval)

    def create_model(
        self, session_id: str, number: int, base_model: str, spec: ModelSpec, metadata: Mapping[str, Any]
    ) -> Awaitable[str]:
        engine, model_id = self.engines.named(base_model), self._claim(session_id, number)

        async def record(created: Awaitable[None]) -> str:
            await created
            return await self._record(engine, model_id, metadata)

        return record(engine.create_model(model_id, spec))

    async def load_model(
        self,
        session_id: str,
        number: int,
        base_model: str | None,
        path: CheckpointPath,
        metadata: Mapping[str, Any],
        *,
        optimizer: bool,
        critic: bool,
    ) -> str:
        model_id = self._claim(session_id, number)
        engine = await self.checkpoints.load_new(model_id, base_model, path, optimizer=optimizer, critic=critic)
        return await self._record(engine, model_id, metadata)

    def engine_of(self, model_id: str) -> Engine:
        """Call this for each request to a model, because it is also a sign of life."""
        engine = self.engines.holding(model_id)
        if model_id in engine:
            self.heard_from(session_of(model_id))
            self.store.records.note_request(model_id)
        return engine

    def publish(self, model_id: str, number: int, *, in_flight: bool) -> Awaitable[str]:
        """A new sampler on a copy of the model's weights, in memory."""
        engine, session_id = self.engine_of(model_id), session_of(model_id)

        async def register(published: Awaitable[Weights]) -> str:
            weights = await published
            self._check_unused(session_id, number)
            sampler = self._samplers.publish(engine, model_id, weights, in_flight=in_flight)
            return self._register(session_id, number, sampler)

        return spawn(register(engine.publish(model_id)))

    async def open_sampler(
        self, session_id: str, number: int, base_model: str | None, path: CheckpointPath | None
    ) -> str:
        """Does nothing the second time."""
        self._session(session_id)
        return self._register(session_id, number, await self.sampler_for(base_model, path))

    async def sampler_for(self, base_model: str | None, path: CheckpointPath | None) -> SamplerInfo:
        """A sampler that belongs to no session."""
        return await self._samplers.find(base_model, path)

    def sampler(self, sampler_id: str) -> SamplerInfo:
        session_id = session_of(sampler_id)
        if session_id not in self or sampler_id not in self._sessions[session_id].samplers:
            raise NotFoundError(
                f"sampling client {sampler_id!r} is not known: its session has finished, or the server has restarted"
            )
        return self._session(session_id).samplers[sampler_id]

    def join_sampler(self, sampler_id: str) -> int:
        """A number, from 1, that no other copy of this sampling client has."""
        self.sampler(sampler_id)
        clones = self._session(session_of(sampler_id)).clones
        clones[sampler_id] += 1
        return clones[sampler_id]

    async def sample(self, sampler: SamplerInfo, request: SampleRequest, watch: Watcher | None = None) -> SampleResult:
        return await self._samplers.sample(sampler, request, watch)

    def _park_silent(self, timeout: float) -> None:
        """A script that exits does not close its session, and looks the same as one on a laptop that is asleep."""
        silent = []
        for session_id, session in self._sessions.items():
            if not session.parked and time.monotonic() - session.heard_at > timeout:
                logger.info("Session %s is silent. Its models and snapshots wait on disk until it returns.", session_id)
                session.parked = True
                silent.append(session)
                for model_id in session.models:
                    with contextlib.suppress(NotFoundError):
                        self.engines.holding(model_id).park_model(model_id)
        if silent:
            awake = (session for session in self._sessions.values() if not session.parked)
            self._samplers.park(_snapshots_of(silent) - _snapshots_of(awake))

    def _claim(self, session_id: str, number: int) -> str:
        model_id = model_id_of(session_id, number)
        self._session(session_id).models.add(model_id)
        return model_id

    async def _record(self, engine: Engine, model_id: str, metadata: Mapping[str, Any]) -> str:
        session_id = session_of(model_id)
        try:
            self._session(session_id)  # it may have finished while the model was being made
            await self.store.records.add_run(model_id, session_id, engine.info.name, engine.spec(model_id), metadata)
        except Exception:
            with contextlib.suppress(NotFoundError):
                engine.remove_model(model_id)
            raise
        return model_id

    def _check_unused(self, session_id: str, number: int) -> None:
        if sampler_id_of(session_id, number) in self._session(session_id).samplers:
            raise UserError(f"sampling_session_seq_id {number} is already in use in this session")

    def _register(self, session_id: str, number: int, sampler: SamplerInfo) -> str:
        sampler_id, samplers = sampler_id_of(session_id, number), self._session(session_id).samplers
        if sampler_id not in samplers:
            samplers[sampler_id] = sampler
            path = None if sampler.path is None else str(sampler.path)
            self.store.records.note_sampler(sampler_id, session_id, sampler.engine.info.name, path)
        return sampler_id

    def _session(self, session_id: str) -> _Session:
        if session_id not in self._sessions:
            raise NotFoundError(
                f"session {session_id!r} has finished, or the server has restarted. Create a new ServiceClient."
            )
        self.heard_from(session_id)
        return self._sessions[session_id]


def _snapshots_of(sessions: Iterable[_Session]) -> set[str | None]:
    return {sampler.snapshot for session in sessions for sampler in session.samplers.values()}
