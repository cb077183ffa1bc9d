"""Clients' sessions: the models and samplers that each owns, and their checkpoints in the store."""

import asyncio
import contextlib
import uuid
from collections.abc import Awaitable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tinsmith.core.checkpoints import CheckpointPath, SaveOptions
from tinsmith.core.errors import NotFoundError, UserError
from tinsmith.core.sampling import SampleRequest, SampleResult, Watcher
from tinsmith.core.weights import ModelSpec, ModelState, Weights, canonical_name
from tinsmith.engine.service import Engine
from tinsmith.engine.snapshots import Snapshots
from tinsmith.store import Store


@dataclass(frozen=True)
class SamplerInfo:
    engine: Engine
    path: CheckpointPath | None = None
    snapshot: str | None = None  # its key in `Snapshots`; None for the base model


@dataclass
class _Session:
    models: set[str] = field(default_factory=set)
    samplers: set[str] = field(default_factory=set)


class Sessions:
    """Like the engine's, a call on a model takes its place in the queue at once."""

    def __init__(self, engines: Sequence[Engine], store: Store, snapshots: Snapshots) -> None:
        self.engines = engines
        self.store = store
        self._snapshots = snapshots
        self._sessions: dict[str, _Session] = {}
        self._samplers: dict[str, SamplerInfo] = {}

    def __contains__(self, session_id: str) -> bool:
        return session_id in self._sessions

    def engine_for(self, base_model: str) -> Engine:
        for engine in self.engines:
            if engine.info.name in (base_model, canonical_name(base_model)):
                return engine
        served = " and ".join(repr(engine.info.name) for engine in self.engines)
        raise UserError(f"base_model {base_model!r} is not served here; this server has {served}")

    def engine_of(self, model_id: str) -> Engine:
        """Any engine will say that it lacks a model which none has."""
        return next((engine for engine in self.engines if model_id in engine), self.engines[0])

    async def open(self, session_id: str, details: Mapping[str, Any]) -> None:
        await self.store.open_session(session_id, details)
        self._sessions.setdefault(session_id, _Session())

    async def finish(self, session_id: str) -> None:
        """Frees the session's memory, once its accepted requests have run. Its checkpoints stay."""
        if session := self._sessions.pop(session_id, None):
            for model_id in session.models:
                with contextlib.suppress(NotFoundError):
                    self.engine_of(model_id).remove_model(model_id)
            closed = {self._samplers.pop(sampler_id).snapshot for sampler_id in session.samplers}
            for snapshot in closed - {sampler.snapshot for sampler in self._samplers.values()}:
                self._snapshots.discard(snapshot)
            await self.store.finish_session(session_id)

    def create_model(
        self, session_id: str, number: int, engine: Engine, spec: ModelSpec, metadata: Mapping[str, Any]
    ) -> Awaitable[str]:
        model_id = self._claim(session_id, number)
        return self._record(session_id, model_id, engine, spec, metadata, engine.create_model(model_id, spec))

    async def load_model(
        self,
        session_id: str,
        number: int,
        base_model: str | None,
        path: CheckpointPath,
        metadata: Mapping[str, Any],
        *,
        optimizer: bool,
    ) -> str:
        engine = await self._engine_at(base_model, path)
        state = await self._read(engine, path, optimizer=optimizer)
        if metadata.get("role") == "critic" and not state.weights.spec.value_head:
            if optimizer:
                raise UserError(f"{path} has no value head, so a critic can take its weights but not its optimizer")
            state = ModelState(Weights(replace(state.weights.spec, value_head=True), state.weights.tensors))
        model_id = self._claim(session_id, number)
        restored = engine.restore_model(model_id, state)
        return await self._record(session_id, model_id, engine, state.weights.spec, metadata, restored)

    def save(self, path: CheckpointPath, options: SaveOptions) -> Awaitable[CheckpointPath]:
        """Done only when the checkpoint is on disk."""

        engine = self.engine_of(path.run)

        async def write(exported: Awaitable[ModelState]) -> CheckpointPath:
            await self.store.save(path, engine.info.name, await exported, options)
            return path

        return asyncio.create_task(write(engine.export(path.run, optimizer=path.kind == "weights")))

    def publish(self, model_id: str, number: int) -> Awaitable[str]:
        """A new sampler on a copy of the model's weights, in memory."""
        session_id = model_id.rpartition(":train:")[0]
        engine = self.engine_of(model_id)

        async def register(published: Awaitable[Weights]) -> str:
            weights, key = await published, uuid.uuid4().hex
            sampler_id = self._register(session_id, number, SamplerInfo(engine, snapshot=key))
            self._snapshots.add(key, weights)
            return sampler_id

        return asyncio.create_task(register(engine.publish(model_id)))

    async def open_sampler(
        self, session_id: str, number: int, base_model: str | None, path: CheckpointPath | None
    ) -> str:
        self._session(session_id)
        return self._register(session_id, number, await self.sampler_for(base_model, path))

    async def sampler_for(self, base_model: str | None, path: CheckpointPath | None) -> SamplerInfo:
        """Samplers of one checkpoint share its weights, and so its KV cache."""
        if path is None:
            if base_model is None:
                raise UserError("give base_model or model_path")
            return SamplerInfo(self.engine_for(base_model))
        engine = await self._engine_at(base_model, path)
        key = (await self.store.find(path)).id
        if key not in self._snapshots:
            self._snapshots.add(key, (await self._read(engine, path, optimizer=False)).weights)
        return SamplerInfo(engine, path, key)

    def sampler(self, sampler_id: str) -> SamplerInfo:
        if sampler_id not in self._samplers:
            raise NotFoundError(
                f"sampling client {sampler_id!r} is not known: its session has finished, or the server has restarted"
            )
        return self._samplers[sampler_id]

    async def sample(self, sampler: SamplerInfo, request: SampleRequest, watch: Watcher | None = None) -> SampleResult:
        if sampler.snapshot is None:
            return await sampler.engine.sample(None, request, watch)
        # The weights of a checkpoint can be read again. If it has been overwritten since, they have another key.
        if sampler.path and sampler.snapshot not in self._snapshots:
            await self.sampler_for(None, sampler.path)
        return await sampler.engine.sample(await self._snapshots.get(sampler.snapshot), request, watch)

    async def _engine_at(self, base_model: str | None, path: CheckpointPath) -> Engine:
        engine = self.engine_for((await self.store.find(path)).base_model)
        if base_model is not None and self.engine_for(base_model) is not engine:
            raise UserError(f"checkpoint {path} belongs to {engine.info.name!r}, not to {base_model!r}")
        return engine

    async def _read(self, engine: Engine, path: CheckpointPath, *, optimizer: bool) -> ModelState:
        state = await self.store.load(path, optimizer=optimizer)
        engine.check_weights(state.weights)
        return state

    def _claim(self, session_id: str, number: int) -> str:
        model_id = f"{session_id}:train:{number}"  # the SDK works this id out for itself
        self._session(session_id).models.add(model_id)
        return model_id

    async def _record(
        self,
        session_id: str,
        model_id: str,
        engine: Engine,
        spec: ModelSpec,
        metadata: Mapping[str, Any],
        created: Awaitable[None],
    ) -> str:
        await created
        try:
            await self.store.add_run(model_id, session_id, engine.info.name, spec, metadata)
        except Exception:
            engine.remove_model(model_id)
            raise
        return model_id

    def _register(self, session_id: str, number: int, sampler: SamplerInfo) -> str:
        sampler_id = f"{session_id}:sample:{number}"
        self._session(session_id).samplers.add(sampler_id)
        self._samplers.setdefault(sampler_id, sampler)
        return sampler_id

    def _session(self, session_id: str) -> _Session:
        if session_id not in self._sessions:
            raise NotFoundError(
                f"session {session_id!r} has finished, or the server has restarted. Create a new ServiceClient."
            )
        return self._sessions[session_id]
