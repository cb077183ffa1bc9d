"""Finds the weights that a sampling client stands for, and samples from them."""

import contextlib
import uuid
import weakref
from collections.abc import Collection
from dataclasses import dataclass

from tinsmith.core.checkpoints import CheckpointPath
from tinsmith.core.errors import NotFoundError, UserError
from tinsmith.core.sampling import SampleRequest, SampleResult, Watcher
from tinsmith.core.weights import InFlight, Policy, Weights
from tinsmith.engine.engines import Engines
from tinsmith.engine.service import Engine
from tinsmith.engine.snapshots import Snapshots
from tinsmith.engine.turns import Turns
from tinsmith.store import Checkpoint, Store


@dataclass(frozen=True)
class SamplerInfo:
    engine: Engine
    path: CheckpointPath | None = None
    snapshot: str | None = None  # its key in `Snapshots`, which for a checkpoint is its id; None for the base model
    in_flight: bool = False


class Samplers:
    def __init__(self, engines: Engines, store: Store, snapshots: Snapshots) -> None:
        self._engines = engines
        self._store = store
        self._snapshots = snapshots
        self._reading = Turns()
        self._newest: dict[str, str] = {}  # for each model, the key of its last frozen snapshot
        self._flights: weakref.WeakValueDictionary[str, InFlight] = weakref.WeakValueDictionary()  # while sampled
        store.on_removal = snapshots.discard

    async def find(self, base_model: str | None, path: CheckpointPath | None) -> SamplerInfo:
        """Samplers of one checkpoint share its weights, and so its KV cache."""
        if path is None:
            if base_model is None:
                raise UserError("give base_model or model_path")
            return SamplerInfo(self._engines.named(base_model))
        async with self._store.hold(path) as checkpoint:
            engine = self._engines.for_checkpoint(checkpoint, base_model)
            await self._weights_of(checkpoint, engine)
        return SamplerInfo(engine, path, checkpoint.id)

    def publish(self, engine: Engine, model_id: str, weights: Weights, *, in_flight: bool) -> SamplerInfo:
        """A model's in-flight samplers all follow its newest in-flight weights, even in the middle of a sample."""
        key = model_id if in_flight else uuid.uuid4().hex
        if not in_flight:
            self._snapshots.let_expire(self._newest.get(model_id))
            self._newest[model_id] = key
        elif flight := self._flights.get(key):
            flight.latest = weights
        self._snapshots.put(key, weights, lasting=True)
        return SamplerInfo(engine, snapshot=key, in_flight=in_flight)

    async def sample(self, sampler: SamplerInfo, request: SampleRequest, watch: Watcher | None) -> SampleResult:
        return await sampler.engine.sample(await self._policy(sampler), request, watch)

    def park(self, keys: Collection[str | None]) -> None:
        for key in keys:
            self._snapshots.park(key)

    def discard(self, keys: Collection[str | None]) -> None:
        for key in keys:
            self._snapshots.discard(key)
        self._newest = {model_id: key for model_id, key in self._newest.items() if key not in keys}

    async def _policy(self, sampler: SamplerInfo) -> Policy:
        key = sampler.snapshot
        if key is None:
            return None
        if sampler.path:
            async with self._store.hold(sampler.path) as checkpoint:  # which fails once it is deleted or has expired
                if checkpoint.id == key:
                    return await self._weights_of(checkpoint, sampler.engine)
            if key not in self._snapshots:
                raise NotFoundError(f"checkpoint {sampler.path} has been replaced. Create a new sampling client.")
        weights = await self._snapshots.get(key)
        return self._flights.setdefault(key, InFlight(weights)) if sampler.in_flight else weights

    async def _weights_of(self, checkpoint: Checkpoint, engine: Engine) -> Weights:
        async with self._reading(checkpoint.id):
            with contextlib.suppress(NotFoundError):
                return await self._snapshots.get(checkpoint.id)
            weights = (await self._store.read(checkpoint, optimizer=False)).weights
            engine.check_weights(weights)
            self._snapshots.put(checkpoint.id, weights)
            return weights
