"""A session's life: opening it, restoring it after a restart, offloading it and finishing it.

Each change is written to the journal as an event, and then made in the `SessionRegistry`.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Mapping
from typing import Any

from tinsmith.core.checkpoints import CheckpointPath
from tinsmith.core.errors import NotFoundError, UserError
from tinsmith.engine.ids import sampler_id_of, session_of
from tinsmith.engine.journal.journal import Journal, RecoveredRequests, SavedSession
from tinsmith.engine.registry import EngineRegistry
from tinsmith.engine.samplers import SamplerInfo, SamplerRegistry
from tinsmith.engine.sessions import Session, SessionRegistry, session_finished_error
from tinsmith.engine.uploads import UploadManager
from tinsmith.store.store import Store
from tinsmith.system.futures import spawn

logger = logging.getLogger(__name__)

# Between retries, the SDK sleeps about a second longer than it has been trying, up to this.
_SDK_MAX_BACKOFF_SECONDS = 30


class SessionManager:
    """Makes the changes to sessions that must outlast a restart. Call `recover` first."""

    def __init__(
        self,
        sessions: SessionRegistry,
        journal: Journal,
        engines: EngineRegistry,
        samplers: SamplerRegistry,
        uploads: UploadManager,
        store: Store,
    ) -> None:
        self._sessions = sessions
        self._journal = journal
        self._engines = engines
        self._samplers = samplers
        self._uploads = uploads
        self._store = store
        self._offload_tasks: set[asyncio.Task[None]] = set()

    async def open(self, session_id: str, details: Mapping[str, Any], owner: str) -> None:
        """Opens a session, and records what its base models are, for a replay to check."""
        await self._store.records.open_session(session_id, details, owner)
        await self._journal.open_session(session_id)
        fingerprints = {engine.info.name: engine.fingerprint for engine in self._engines}
        quantizations = {engine.info.name: engine.info.quantization for engine in self._engines}
        event = {
            "type": "base_models",
            "fingerprints": fingerprints,
            "quantizations": quantizations,
        }
        await self._journal.add_event(session_id, event)
        self._sessions.add(Session(session_id))

    async def finish(self, session_id: str, reason: str | None, detail: str | None) -> None:
        """Marks a session as finished, and starts to close it.

        Its memory is freed once its accepted commands have run and any unsaved steps are saved.
        """
        if session_id in self._sessions:
            self._sessions[session_id].is_finished = True
            with contextlib.suppress(UserError):  # On a full disk, finishing is what frees space.
                await self._journal.add_event(session_id, {"type": "finish"})
            self._close(session_id, succeeded=reason == "success")
        await self._store.records.finish_session(session_id, reason, detail)

    def _close(self, session_id: str, *, succeeded: bool) -> None:
        self._sessions[session_id].is_finished = True
        closing = self._journal.close_session(session_id, succeeded=succeeded)
        closing.add_done_callback(lambda _: self._sessions.remove(session_id))

    async def open_sampler(
        self, session_id: str, number: int, base_model: str | None, path: CheckpointPath | None
    ) -> str:
        """Opens a sampler of a checkpoint or a base model, and returns its id.

        A retry with the same number only returns the id.
        """
        if session_id not in self._sessions:
            raise session_finished_error(session_id)
        session = self._sessions.use(session_id)
        sampler_id = sampler_id_of(session_id, number)
        if self._sessions.find_sampler(session, sampler_id):
            return sampler_id
        sampler = await self._samplers.open(base_model, path, self._owner(session_id))
        served_name = sampler.engine.info.name
        path_text = None if path is None else str(path)
        event = {
            "type": "sampler",
            "id": sampler_id,
            "base_model": served_name,
            "path": path_text,
            "checkpoint": sampler.weights_key,
        }
        await self._journal.add_event(session_id, event)
        session.samplers[sampler_id] = sampler
        self._store.records.buffer_sampler(sampler_id, session_id, served_name, path_text)
        return sampler_id

    async def get_sampler(self, sampler_id: str) -> SamplerInfo:
        """Returns a sampler, after any replay that may bring it back."""
        session_id = session_of(sampler_id)
        await self._journal.wait_until_replayed(session_id)
        if session_id not in self._sessions:
            raise NotFoundError(
                f"sampling client {sampler_id!r} is not known: its session has finished"
            )
        sampler = self._sessions.find_sampler(self._sessions.use(session_id), sampler_id)
        if sampler is None:
            raise self._samplers.expired_error()
        return sampler

    async def join_sampler(self, sampler_id: str) -> int:
        """Returns a new number, counting from 1, for a copy of a sampling client.

        The SDK uses it to keep the sequence numbers of that copy's requests apart from the others'.
        """
        await self.get_sampler(sampler_id)
        session = self._sessions.use(session_of(sampler_id))
        session.num_sampler_copies += 1
        copy_number = session.num_sampler_copies
        await self._journal.add_event(session.id, {"type": "join"})
        return copy_number

    def _owner(self, session_id: str) -> str:
        return self._store.records.unfinished.get(session_id, "")

    async def recover(self) -> RecoveredRequests:
        """Restores the sessions that were open when the last process ended.

        Their models' commands go on being replayed in the background after this returns.
        """
        recovered = RecoveredRequests()
        for saved in await self._journal.saved_sessions():
            session = self._session_from_events(saved)
            self._sessions.add(session)
            session.model_ids |= await self._journal.replay_session(saved.id, recovered)
            if {"type": "finish"} in saved.events:
                self._close(saved.id, succeeded=False)
        num_restored = len(self._sessions.all())
        if num_restored:
            logger.info("Restored %d open sessions.", num_restored)
        return recovered

    def _session_from_events(self, saved: SavedSession) -> Session:
        silent_seconds = time.time() - saved.last_seen_at
        backoff_seconds = min(silent_seconds, _SDK_MAX_BACKOFF_SECONDS) + 1
        session = Session(
            saved.id,
            # A journal that records no quantizations is from a release that had none.
            base_quantizations=dict.fromkeys(engine.info.name for engine in self._engines),
            silent_seconds_at_start=silent_seconds,
            retries_expected_until=time.monotonic() + backoff_seconds,
        )
        for event in saved.events:
            if event["type"] == "join":
                session.num_sampler_copies += 1
            elif event["type"] == "base_models":
                session.base_fingerprints = event["fingerprints"]
                session.base_quantizations = event.get("quantizations", session.base_quantizations)
            elif event["type"] == "sampler":
                with contextlib.suppress(UserError):  # Its base model is not served now.
                    self._restore_sampler(session, event)
        return session

    def _restore_sampler(self, session: Session, event: Mapping[str, Any]) -> None:
        path = CheckpointPath.parse(event["path"]) if event["path"] else None
        engine = self._sessions.engine_for(session, event["base_model"])
        session.samplers[event["id"]] = SamplerInfo(
            engine, path, event["checkpoint"], user=self._owner(session.id)
        )
        self._store.records.buffer_sampler(event["id"], session.id, engine.info.name, event["path"])

    def retries_expected_until(self, session_id: str) -> float:
        """Returns the monotonic time until which a call from before the restart may be retried."""
        models = self._journal.models(session_id)
        if all(model.has_new_commands for model in models):  # Each model's client is back already.
            return 0.0
        return self._sessions[session_id].retries_expected_until

    async def run_housekeeping(
        self, interval: float, timeout: float | None, retention: float | None
    ) -> None:
        """Looks after silent sessions and expired files every `interval` seconds, for ever.

        A session is offloaded after `timeout` seconds of silence, and ended after `retention`.
        """
        while True:
            try:
                if timeout is not None:
                    self._offload_silent_sessions(timeout)
                await self._record_live_sessions(seen_within=2 * interval)
                if retention:
                    await self._finish_abandoned_sessions(retention)
                await self._store.sweep()
                await self._uploads.delete_expired()
            except Exception:
                logger.exception("Housekeeping failed, and will be tried again")
            await asyncio.sleep(interval)

    async def _record_live_sessions(self, seen_within: float) -> None:
        """Notes in the journal which clients are alive, so silence is measured across restarts."""
        now = time.monotonic()
        for session in self._sessions.all():
            if not session.silent_seconds_at_start and now - session.last_seen_at < seen_within:
                await self._journal.touch(session.id)

    async def _finish_abandoned_sessions(self, retention: float) -> None:
        now = time.monotonic()
        for session in self._sessions.all():
            silent_seconds = now - session.last_seen_at + session.silent_seconds_at_start
            if session.is_offloaded and silent_seconds > retention:
                await self.finish(session.id, None, "ended by the server after a long silence")

    def _offload_silent_sessions(self, timeout: float) -> None:
        """Frees the memory of silent sessions, but keeps them open.

        A script that exits does not close its session, and looks just like one on a laptop that is
        asleep.
        """
        newly_silent = []
        for session in self._sessions.all():
            if session.is_offloaded or time.monotonic() - session.last_seen_at <= timeout:
                continue
            logger.info(
                "Session %s is silent. Its models and samplers wait on disk until it returns.",
                session.id,
            )
            session.is_offloaded = True
            newly_silent.append(session)
            task = spawn(self._autosave_and_offload_models(session))
            self._offload_tasks.add(task)
            task.add_done_callback(self._offload_tasks.discard)
        if newly_silent:
            self._sessions.offload_sampler_weights(newly_silent)

    async def _autosave_and_offload_models(self, session: Session) -> None:
        for model in self._journal.models(session.id):
            await model.autosave()
        if not self._sessions.is_offloaded(session.id):  # It returned or finished meanwhile.
            return
        for model_id in session.model_ids:
            engine = self._engines.find_model(model_id)
            if engine:
                engine.offload_model(model_id)
