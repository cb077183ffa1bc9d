"""Clients' sessions: the models and samplers that each owns, and what becomes of them when it ends or falls silent."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tinsmith.core.chat_format import ChatFormat
from tinsmith.core.checkpoints import CheckpointPath
from tinsmith.core.commands import Command, EncodedReply
from tinsmith.core.errors import NotFoundError, UserError
from tinsmith.core.sampling import SampleRequest, SampleResult, TokenCallback
from tinsmith.core.weights import ModelSpec, Weights
from tinsmith.engine.checkpoints import CheckpointManager
from tinsmith.engine.engine import Engine
from tinsmith.engine.ids import model_id_of, sampler_id_of, session_of
from tinsmith.engine.journal.autosave import Autosaves
from tinsmith.engine.journal.journal import Journal, Recovered
from tinsmith.engine.journal.model_journal import Context
from tinsmith.engine.journal.poison_requests import Suspects, sample_fingerprint
from tinsmith.engine.model_queue import spawn
from tinsmith.engine.registry import EngineRegistry
from tinsmith.engine.sampler_weights import SamplerWeightsCache
from tinsmith.engine.samplers import SamplerInfo, SamplerRegistry
from tinsmith.engine.uploads import Uploads
from tinsmith.formats.fingerprint import are_different_models
from tinsmith.store.journal.logs import JournalFolder
from tinsmith.store.store import Store

logger = logging.getLogger(__name__)

_LONGEST_BACKOFF_SECONDS = (
    30  # the SDK's. Until it reaches this, it sleeps a second longer than it has been trying.
)


@dataclass
class _Session:
    models: set[str] = field(default_factory=set)
    samplers: dict[str, SamplerInfo] = field(default_factory=dict)  # of checkpoints and base models
    fingerprints: Mapping[str, str | None] = field(
        default_factory=dict
    )  # of the base models before a restart
    clones: int = 0
    heard_at: float = field(default_factory=time.monotonic)
    silent_before: float = 0.0  # seconds, when this process started
    repeats_until: float = (
        0.0  # by then its client has repeated any call that found the server down
    )
    parked: bool = False
    finished: bool = False  # and kept only until what it had sent has run


class Sessions:
    """Like the engine's, a call on a model takes its place in the queue at once. Call `recover` before all else."""

    journal: Journal

    def __init__(
        self,
        engines: Iterable[Engine],
        store: Store,
        snapshots: SamplerWeightsCache,
        folder: JournalFolder,
        interval: float,
    ) -> None:
        """`interval` is the shortest time between two snapshots of a model."""
        self.engines = EngineRegistry(engines)
        self.store = store
        self.checkpoints = CheckpointManager(self.engines, store)
        self.uploads = Uploads(self.engines, self.checkpoints, store)
        self.suspects = Suspects(folder.in_flight_log)
        self._snapshots = snapshots
        self._samplers = SamplerRegistry(self.engines, store, snapshots)
        self._folder, self._interval = folder, interval
        self._sessions: dict[str, _Session] = {}
        self._parking: set[asyncio.Task[None]] = set()

    async def recover(
        self, start: Callable[[Command], Awaitable[EncodedReply]], is_wanted: Callable[[str], bool]
    ) -> Recovered:
        """Brings back the sessions that were open when the last process ended. Their replay goes on afterwards."""
        autosaves = Autosaves(self.engines, self.checkpoints, self.store, self.suspects)
        shared = self.engines, self._samplers, self.store.scratch, self.suspects, autosaves
        self.journal, recovered = (
            Journal(self._folder, Context(start, is_wanted, *shared, self._interval)),
            Recovered(),
        )
        for saved in await self.journal.saved_sessions():
            session = self._sessions[saved.id] = _Session(
                silent_before=time.time() - saved.touched_at
            )
            session.repeats_until = (
                time.monotonic() + min(session.silent_before, _LONGEST_BACKOFF_SECONDS) + 1
            )
            for event in saved.events:
                session.clones += event["type"] == "join"
                if event["type"] == "base_models":
                    session.fingerprints = event["fingerprints"]
                if event["type"] == "sampler":
                    with contextlib.suppress(UserError):  # its base model is not served now
                        path = CheckpointPath.parse(event["path"]) if event["path"] else None
                        engine = self._engine_for(session, event["base_model"])
                        session.samplers[event["id"]] = SamplerInfo(
                            engine, path, event["checkpoint"], user=self._owner(saved.id)
                        )
                        self.store.records.buffer_sampler(
                            event["id"], saved.id, engine.info.name, event["path"]
                        )
            session.models |= await self.journal.revive(saved.id, recovered)
            if {"type": "finish"} in saved.events:
                self._close(saved.id)
        if self._sessions:
            logger.info("Restored %d open sessions.", len(self._sessions))
        return recovered

    def __contains__(self, session_id: str) -> bool:
        return session_id in self._sessions and not self._sessions[session_id].finished

    def is_active(self, session_id: str) -> bool:
        return session_id in self and not self._sessions[session_id].parked

    def is_parked(self, session_id: str) -> bool:
        return session_id in self and self._sessions[session_id].parked

    def repeats_until(self, session_id: str) -> float:
        """Returns the monotonic time until which a call from before the restart may still arrive."""
        if all(
            model.stored for model in self.journal.models(session_id)
        ):  # each has had a call since
            return 0.0
        return self._sessions[session_id].repeats_until

    async def open(self, session_id: str, details: Mapping[str, Any], owner: str) -> None:
        await self.store.records.open_session(session_id, details, owner)
        await self.journal.open(session_id)
        fingerprints = {engine.info.name: engine.fingerprint for engine in self.engines}
        await self.journal.note(session_id, {"type": "base_models", "fingerprints": fingerprints})
        self._sessions.setdefault(session_id, _Session())

    def heard_from(self, session_id: str) -> None:
        if session := self._sessions.get(session_id):
            session.heard_at, session.silent_before, session.parked = time.monotonic(), 0.0, False

    async def finish(self, session_id: str, reason: str | None, detail: str | None) -> None:
        """Frees the session's memory, once its accepted requests have run and any unsaved steps are saved."""
        if session_id in self:
            self._sessions[session_id].finished = True
            with contextlib.suppress(UserError):  # on a full disk, finishing is what frees some
                await self.journal.note(session_id, {"type": "finish"})
            self._close(session_id, completed=reason == "success")
        await self.store.records.finish_session(session_id, reason, detail)

    async def closed(self, session_id: str) -> None:
        """Waits until all that `finish` began is done."""
        await self.journal.closed(session_id)

    async def keep_house(
        self, interval: float, timeout: float | None, retention: float | None
    ) -> None:
        """Parks sessions after `timeout` of silence, ends them after `retention`, and sweeps the store, for ever."""
        while True:
            try:
                if timeout is not None:
                    self._park_silent(timeout)
                now, sessions = time.monotonic(), dict(self._sessions)
                await self.journal.touch(
                    name
                    for name, each in sessions.items()
                    if not each.silent_before and now - each.heard_at < 2 * interval
                )
                for session_id, each in sessions.items():
                    if (
                        retention
                        and each.parked
                        and now - each.heard_at + each.silent_before > retention
                    ):
                        await self.finish(
                            session_id, None, "ended by the server after a long silence"
                        )
                await self.store.sweep()
                await self.uploads.sweep()
            except Exception:
                logger.exception("Housekeeping failed, and will be tried again")
            await asyncio.sleep(interval)

    def create_model(
        self,
        session_id: str,
        number: int,
        base_model: str,
        spec: ModelSpec,
        metadata: Mapping[str, Any],
        to_learn: ChatFormat | None = None,
    ) -> Awaitable[str]:
        engine = self._engine_for(self._session(session_id), base_model)
        model_id = self._claim(session_id, number)

        async def record(created: Awaitable[None]) -> str:
            await created
            return await self._record(engine, model_id, metadata)

        return record(engine.create_model(model_id, spec, to_learn))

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
        engine = await self.checkpoints.load_new(
            model_id, base_model, path, optimizer=optimizer, critic=critic
        )
        return await self._record(engine, model_id, metadata)

    def engine_of(self, model_id: str) -> Engine:
        """Call this for each request to a model, because it is also a sign of life."""
        engine = self.engines.holding(model_id)
        if model_id in engine:
            self.heard_from(session_of(model_id))
            self.store.records.buffer_request_time(model_id)
        return engine

    def publish(self, model_id: str, number: int, *, in_flight: bool) -> Awaitable[str]:
        """A new sampler on a copy of the model's weights, in memory."""
        engine, session_id = self.engine_of(model_id), session_of(model_id)

        async def register(published: Awaitable[Weights]) -> str:
            weights = await published
            session, sampler_id = self._session(session_id), sampler_id_of(session_id, number)
            if self._sampler_in(session, sampler_id):
                raise UserError(
                    f"sampling_session_seq_id {number} is already in use in this session"
                )
            self._samplers.publish(engine, model_id, sampler_id, weights, in_flight=in_flight)
            self.store.records.buffer_sampler(sampler_id, session_id, engine.info.name, None)
            return sampler_id

        return spawn(register(engine.publish(model_id)))

    async def open_sampler(
        self, session_id: str, number: int, base_model: str | None, path: CheckpointPath | None
    ) -> str:
        """Does nothing the second time."""
        if session_id not in self:
            raise _finished(session_id)
        session, sampler_id = self._session(session_id), sampler_id_of(session_id, number)
        if not self._sampler_in(session, sampler_id):
            sampler = await self._samplers.find(base_model, path, self._owner(session_id))
            name, text = sampler.engine.info.name, None if path is None else str(path)
            event = {
                "id": sampler_id,
                "base_model": name,
                "path": text,
                "checkpoint": sampler.snapshot,
            }
            await self.journal.note(session_id, {"type": "sampler", **event})
            session.samplers[sampler_id] = sampler
            self.store.records.buffer_sampler(sampler_id, session_id, name, text)
        return sampler_id

    async def sampler_for(self, base_model: str | None, path: CheckpointPath | None) -> SamplerInfo:
        """A sampler that belongs to no session."""
        return await self._samplers.find(base_model, path)

    async def sampler(self, sampler_id: str) -> SamplerInfo:
        await self.journal.replayed(session_id := session_of(sampler_id))
        if session_id not in self:
            raise NotFoundError(
                f"sampling client {sampler_id!r} is not known: its session has finished"
            )
        if sampler := self._sampler_in(self._session(session_id), sampler_id):
            return sampler
        raise self._snapshots.expired()

    async def join_sampler(self, sampler_id: str) -> int:
        """A number, from 1, that no other copy of this sampling client has."""
        await self.sampler(sampler_id)
        session = self._session(session_id := session_of(sampler_id))
        number = session.clones = session.clones + 1
        await self.journal.note(session_id, {"type": "join"})
        return number

    async def sample(
        self, sampler: SamplerInfo, request: SampleRequest, on_token: TokenCallback | None = None
    ) -> SampleResult:
        release = await self.suspects.admit(sample_fingerprint(request))
        try:
            return await self._samplers.sample(sampler, request, on_token)
        finally:
            release()

    def _sampler_in(self, session: _Session, sampler_id: str) -> SamplerInfo | None:
        return session.samplers.get(sampler_id) or self._samplers.published(
            sampler_id, session.models
        )

    def _close(self, session_id: str, *, completed: bool = False) -> None:
        def forget(_: object) -> None:
            session = self._sessions.pop(session_id)
            keys = self._snapshots_of([session]) - self._snapshots_of(self._sessions.values())
            self._samplers.discard(keys, session.models)

        self._sessions[session_id].finished = True
        self.journal.close(session_id, completed=completed).add_done_callback(forget)

    def _snapshots_of(self, sessions: Iterable[_Session]) -> set[str | None]:
        keys = set()
        for session in sessions:
            made = (self._samplers.made_by(model_id).samplers for model_id in session.models)
            keys |= {
                sampler.snapshot
                for samplers in (session.samplers, *made)
                for sampler in samplers.values()
            }
        return keys

    def _park_silent(self, timeout: float) -> None:
        """A script that exits does not close its session, and looks the same as one on a laptop that is asleep."""
        silent = []
        for session_id, session in self._sessions.items():
            if not session.parked and time.monotonic() - session.heard_at > timeout:
                logger.info(
                    "Session %s is silent. Its models and snapshots wait on disk until it returns.",
                    session_id,
                )
                session.parked = True
                silent.append(session)
                task = spawn(self._save_and_park(session_id))
                self._parking.add(task)
                task.add_done_callback(self._parking.discard)
        if silent:
            awake = (session for session in self._sessions.values() if not session.parked)
            self._samplers.park(self._snapshots_of(silent) - self._snapshots_of(awake))

    async def _save_and_park(self, session_id: str) -> None:
        for model in self.journal.models(session_id):
            await model.autosave()
        if self.is_parked(session_id):
            for model_id in self._sessions[session_id].models:
                with contextlib.suppress(NotFoundError):
                    self.engines.holding(model_id).offload_model(model_id)

    def _owner(self, session_id: str) -> str:
        return self.store.records.unfinished.get(session_id, "")

    def _engine_for(self, session: _Session, base_model: str) -> Engine:
        """A replay on other weights would give another model than the one that the client has trained."""
        engine = self.engines.named(base_model)
        if are_different_models(session.fingerprints.get(engine.info.name), engine.fingerprint):
            raise UserError(
                f"{engine.info.name} has had its weights replaced since this session began"
            )
        return engine

    def _claim(self, session_id: str, number: int) -> str:
        model_id = model_id_of(session_id, number)
        self._session(session_id).models.add(model_id)
        return model_id

    async def _record(self, engine: Engine, model_id: str, metadata: Mapping[str, Any]) -> str:
        session_id = session_of(model_id)
        try:
            await self.store.records.add_run(
                model_id, session_id, engine.info.name, engine.spec(model_id), metadata
            )
        except Exception:
            with contextlib.suppress(NotFoundError):
                engine.remove_model(model_id)
            raise
        return model_id

    def _session(self, session_id: str) -> _Session:
        if session_id not in self._sessions:
            raise _finished(session_id)
        self.heard_from(session_id)
        return self._sessions[session_id]


def _finished(session_id: str) -> NotFoundError:
    return NotFoundError(f"session {session_id!r} has finished. Create a new ServiceClient.")
