"""Clients' sessions: the models and samplers that each owns, and their checkpoints in the store."""

import asyncio
import contextlib
import uuid
from collections.abc import Awaitable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tinsmith.core.checkpoints import CheckpointPath, SaveOptions
from tinsmith.core.errors import NotFoundError, UserError
from tinsmith.core.sampling import SampleRequest, SampleResult
from tinsmith.core.weights import ModelSpec, ModelState, Weights
from tinsmith.engine.service import Engine
from tinsmith.engine.snapshots import Snapshots
from tinsmith.store import Store


@dataclass(frozen=True)
class SamplerInfo:
    path: CheckpointPath | None = None
    snapshot: str | None = None  # its key in `Snapshots`; None for the base model


@dataclass
class _Session:
    models: set[str] = field(default_factory=set)
    samplers: set[str] = field(default_factory=set)


class Sessions:
    """Like the engine's, a call on a model takes its place in the queue at once."""

    def __init__(self, engine: Engine, store: Store, snapshots: Snapshots) -> None:
        self.engine = engine
        self.store = store
        self._snapshots = snapshots
        self._sessions: dict[str, _Session] = {}
        self._samplers: dict[str, SamplerInfo] = {}

    def __contains__(self, session_id: str) -> bool:
        return session_id in self._sessions

    async def open(self, session_id: str, details: Mapping[str, Any]) -> None:
        await self.store.open_session(session_id, details)
        self._sessions.setdefault(session_id, _Session())

    async def finish(self, session_id: str) -> None:
        """Frees the session's memory, once its accepted requests have run. Its checkpoints stay."""
        if session := self._sessions.pop(session_id, None):
            for model_id in session.models:
                with contextlib.suppress(NotFoundError):
                    self.engine.remove_model(model_id)
            closed = {self._samplers.pop(sampler_id).snapshot for sampler_id in session.samplers}
            for snapshot in closed - {sampler.snapshot for sampler in self._samplers.values()}:
                self._snapshots.discard(snapshot)
            await self.store.finish_session(session_id)

    def create_model(
        self, session_id: str, number: int, spec: ModelSpec, metadata: Mapping[str, Any]
    ) -> Awaitable[str]:
        model_id = self._claim(session_id, number, metadata)
        return self._record(session_id, model_id, spec, metadata, self.engine.create_model(model_id, spec))

    async def load_model(
        self, session_id: str, number: int, path: CheckpointPath, metadata: Mapping[str, Any], *, optimizer: bool
    ) -> str:
        state = await self._read(path, optimizer=optimizer)
        model_id = self._claim(session_id, number, metadata)
        restored = self.engine.restore_model(model_id, state)
        return await self._record(session_id, model_id, state.weights.spec, metadata, restored)

    def save(self, path: CheckpointPath, options: SaveOptions) -> Awaitable[CheckpointPath]:
        """Done only when the checkpoint is on disk."""

        async def write(exported: Awaitable[ModelState]) -> CheckpointPath:
            await self.store.save(path, self.engine.info.name, await exported, options)
            return path

        return asyncio.create_task(write(self.engine.export(path.run, optimizer=path.kind == "weights")))

    def publish(self, model_id: str, number: int) -> Awaitable[str]:
        """A new sampler on a copy of the model's weights, in memory."""
        session_id = model_id.rpartition(":train:")[0]

        async def register(published: Awaitable[Weights]) -> str:
            weights, key = await published, uuid.uuid4().hex
            sampler_id = self._register(session_id, number, SamplerInfo(snapshot=key))
            self._snapshots.add(key, weights)
            return sampler_id

        return asyncio.create_task(register(self.engine.publish(model_id)))

    async def open_sampler(self, session_id: str, number: int, path: CheckpointPath | None) -> str:
        self._session(session_id)
        return self._register(session_id, number, await self.sampler_for(path))

    async def sampler_for(self, path: CheckpointPath | None) -> SamplerInfo:
        """Samplers of one checkpoint share its weights, and so its KV cache."""
        if path is None:
            return SamplerInfo()
        key = (await self.store.find(path)).id
        if key not in self._snapshots:
            self._snapshots.add(key, (await self._read(path, optimizer=False)).weights)
        return SamplerInfo(path, key)

    def sampler(self, sampler_id: str) -> SamplerInfo:
        if sampler_id not in self._samplers:
            raise NotFoundError(
                f"sampling client {sampler_id!r} is not known: its session has finished, or the server has restarted"
            )
        return self._samplers[sampler_id]

    async def sample(self, sampler: SamplerInfo, request: SampleRequest) -> SampleResult:
        if sampler.snapshot is None:
            return await self.engine.sample(None, request)
        # The weights of a checkpoint can be read again. If it has been overwritten since, they have another key.
        if sampler.path and sampler.snapshot not in self._snapshots:
            await self.sampler_for(sampler.path)
        return await self.engine.sample(await self._snapshots.get(sampler.snapshot), request)

    async def _read(self, path: CheckpointPath, *, optimizer: bool) -> ModelState:
        self.engine.check_base_model((await self.store.find(path)).base_model)
        state = await self.store.load(path, optimizer=optimizer)
        self.engine.check_weights(state.weights)
        return state

    def _claim(self, session_id: str, number: int, metadata: Mapping[str, Any]) -> str:
        if metadata.get("role") == "critic":
            raise UserError("user_metadata: the role 'critic' asks for a value head, which is not offered")
        model_id = f"{session_id}:train:{number}"  # the SDK works this id out for itself
        self._session(session_id).models.add(model_id)
        return model_id

    async def _record(
        self, session_id: str, model_id: str, spec: ModelSpec, metadata: Mapping[str, Any], created: Awaitable[None]
    ) -> str:
        await created
        try:
            await self.store.add_run(model_id, session_id, self.engine.info.name, spec, metadata)
        except Exception:
            self.engine.remove_model(model_id)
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
