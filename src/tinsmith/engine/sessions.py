"""The open sessions in memory, and the models and samplers that each one owns.

A session is one `ServiceClient` of the SDK. Nothing here touches the journal: commands call this
module in the same way when they arrive and when the journal replays them. `session_manager.py`
opens, restores and finishes sessions.
"""

import contextlib
import time
from collections.abc import Awaitable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tinsmith.core.chat_format import ChatFormat
from tinsmith.core.checkpoints import CheckpointPath
from tinsmith.core.errors import NotFoundError, UserError
from tinsmith.core.weights import BaseModelInfo, ModelSpec, Weights
from tinsmith.engine.checkpoints import CheckpointManager
from tinsmith.engine.engine import Engine
from tinsmith.engine.ids import model_id_of, sampler_id_of, session_of
from tinsmith.engine.registry import EngineRegistry
from tinsmith.engine.samplers import SamplerInfo, SamplerRegistry
from tinsmith.formats.fingerprint import are_different_models
from tinsmith.store.store import Store
from tinsmith.system.futures import spawn


@dataclass
class Session:
    """One client's session. Its times are from `time.monotonic`."""

    id: str
    model_ids: set[str] = field(default_factory=set)
    # Its samplers of checkpoints and base models. Published ones are in the `SamplerRegistry`.
    samplers: dict[str, SamplerInfo] = field(default_factory=dict)
    # Copies of its sampling clients, as in other processes, each of which has been given a number.
    num_sampler_copies: int = 0
    last_seen_at: float = field(default_factory=time.monotonic)
    is_offloaded: bool = False  # It has been silent, so its state waits on disk.
    is_finished: bool = False  # A finished session stays only until its commands have run.

    # These are set only for a session that began before a restart.
    base_fingerprints: Mapping[str, str | None] = field(default_factory=dict)  # By base model.
    base_quantizations: Mapping[str, str | None] = field(default_factory=dict)  # The same way.
    # How long the client had been silent when this process started, or 0 once it is seen again.
    silent_seconds_at_start: float = 0.0
    # By this time, the client will have retried any call that found the server down.
    retries_expected_until: float = 0.0

    def check_quantization(self, info: BaseModelInfo) -> None:
        """Raises `UserError` if a base model is not quantised as it was when the session began."""
        original = self.base_quantizations.get(info.name, info.quantization)
        if original != info.quantization:
            raise UserError(
                f"this session began with --quantization {original or 'none'}, and {info.name} is "
                f"now served with {info.quantization or 'none'}. Restart the server as it was, or "
                "begin again with a new ServiceClient"
            )


class SessionRegistry:
    """The open sessions, and the calls that add models and samplers to them.

    As in `Engine`, a method that returns an awaitable has already put its work in the model's
    queue.
    """

    def __init__(
        self,
        engines: EngineRegistry,
        store: Store,
        checkpoints: CheckpointManager,
        samplers: SamplerRegistry,
    ) -> None:
        self._engines = engines
        self._records = store.records
        self._checkpoints = checkpoints
        self._samplers = samplers
        self._sessions: dict[str, Session] = {}

    def __contains__(self, session_id: str) -> bool:
        """Returns whether a session is open and has not been asked to finish."""
        return session_id in self._sessions and not self._sessions[session_id].is_finished

    def __getitem__(self, session_id: str) -> Session:
        return self._sessions[session_id]

    def all(self) -> list[Session]:
        """Returns every session in memory, including those that are finishing."""
        return list(self._sessions.values())

    def is_active(self, session_id: str) -> bool:
        return session_id in self and not self._sessions[session_id].is_offloaded

    def is_offloaded(self, session_id: str) -> bool:
        return session_id in self and self._sessions[session_id].is_offloaded

    def add(self, session: Session) -> None:
        """Adds a session, unless there is one with its id."""
        self._sessions.setdefault(session.id, session)

    def remove(self, session_id: str) -> None:
        """Forgets a session, and frees the samplers' weights that no other session uses."""
        session = self._sessions.pop(session_id)
        unshared = self._weights_keys([session]) - self._weights_keys(self._sessions.values())
        self._samplers.discard(unshared, session.model_ids)

    def mark_seen(self, session_id: str) -> None:
        """Records a sign of life from a session's client."""
        session = self._sessions.get(session_id)
        if session:
            session.last_seen_at = time.monotonic()
            session.silent_seconds_at_start = 0.0
            session.is_offloaded = False

    def use(self, session_id: str) -> Session:
        """Returns the session that a request names, and counts that as a sign of life."""
        if session_id not in self._sessions:
            raise session_finished_error(session_id)
        self.mark_seen(session_id)
        return self._sessions[session_id]

    def use_model(self, model_id: str) -> Engine:
        """Returns the engine of the model that a request names, and counts that as its use."""
        engine = self._engines.for_model(model_id)
        if model_id in engine:
            self.mark_seen(session_of(model_id))
            self._records.buffer_request_time(model_id)
        return engine

    def engine_for(self, session: Session, base_model: str) -> Engine:
        """Returns a base model's engine, unless its weights have changed since the session began.

        A replay on other weights would give another model than the one that the client trained.
        """
        engine = self._engines.by_name(base_model)
        original_fingerprint = session.base_fingerprints.get(engine.info.name)
        if are_different_models(original_fingerprint, engine.fingerprint):
            raise UserError(
                f"{engine.info.name} has had its weights replaced since this session began"
            )
        session.check_quantization(engine.info)
        return engine

    def create_model(
        self,
        session_id: str,
        number: int,
        base_model: str,
        spec: ModelSpec,
        metadata: Mapping[str, Any],
        to_learn: ChatFormat | None = None,
    ) -> Awaitable[str]:
        """Creates the session's model with this number, and gives its id."""
        engine = self.engine_for(self.use(session_id), base_model)
        model_id = self._add_model_id(session_id, number)
        creating = engine.create_model(model_id, spec, to_learn)

        async def record_when_created() -> str:
            await creating
            await self._record_run(engine, model_id, metadata)
            return model_id

        return record_when_created()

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
        lora_options: Mapping[str, Any],
    ) -> None:
        """Creates the session's model with this number from a checkpoint."""
        model_id = self._add_model_id(session_id, number)
        check_base = self._sessions[session_id].check_quantization
        engine = await self._checkpoints.load_new(
            model_id,
            base_model,
            path,
            optimizer=optimizer,
            critic=critic,
            lora_options=lora_options,
            check_base=check_base,
        )
        await self._record_run(engine, model_id, metadata)

    def publish(self, model_id: str, number: int, *, in_flight: bool) -> Awaitable[str]:
        """Makes a sampler from a copy of a model's weights in memory, and gives its id."""
        engine = self.use_model(model_id)
        session_id = session_of(model_id)
        sampler_id = sampler_id_of(session_id, number)

        async def register(copying: Awaitable[Weights]) -> str:
            weights = await copying
            if self.find_sampler(self.use(session_id), sampler_id):
                raise UserError(
                    f"sampling_session_seq_id {number} is already in use in this session"
                )
            self._samplers.publish(engine, model_id, sampler_id, weights, in_flight=in_flight)
            self._records.buffer_sampler(sampler_id, session_id, engine.info.name, None)
            return sampler_id

        return spawn(register(engine.publish(model_id)))

    def find_sampler(self, session: Session, sampler_id: str) -> SamplerInfo | None:
        """Returns a sampler that the session opened, or that one of its models published."""
        if sampler_id in session.samplers:
            return session.samplers[sampler_id]
        return self._samplers.find_published(sampler_id, session.model_ids)

    def offload_sampler_weights(self, sessions: Iterable[Session]) -> None:
        """Moves these sessions' samplers' weights to disk, unless an active session uses them."""
        active = [session for session in self._sessions.values() if not session.is_offloaded]
        self._samplers.offload_weights(self._weights_keys(sessions) - self._weights_keys(active))

    def _weights_keys(self, sessions: Iterable[Session]) -> set[str | None]:
        samplers: list[SamplerInfo] = []
        for session in sessions:
            samplers += session.samplers.values()
            for model_id in session.model_ids:
                samplers += self._samplers.published_by(model_id).by_id.values()
        return {sampler.weights_key for sampler in samplers}

    def _add_model_id(self, session_id: str, number: int) -> str:
        model_id = model_id_of(session_id, number)
        self.use(session_id).model_ids.add(model_id)
        return model_id

    async def _record_run(self, engine: Engine, model_id: str, metadata: Mapping[str, Any]) -> None:
        """Adds a new model to the database as a run, or removes the model if that fails."""
        try:
            await self._records.add_run(
                model_id, session_of(model_id), engine.info.name, engine.spec(model_id), metadata
            )
        except Exception:
            with contextlib.suppress(NotFoundError):
                engine.remove_model(model_id)
            raise


def session_finished_error(session_id: str) -> NotFoundError:
    return NotFoundError(f"session {session_id!r} has finished. Create a new ServiceClient.")
