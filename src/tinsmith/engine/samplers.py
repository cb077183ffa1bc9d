"""Finds the weights that a sampling client stands for, and samples from them."""

import contextlib
import dataclasses
import weakref
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tinsmith.core.chat_format import ChatFormat
from tinsmith.core.checkpoints import CheckpointPath
from tinsmith.core.errors import NotFoundError, UserError
from tinsmith.core.sampling import SampleRequest, SampleResult, TokenCallback
from tinsmith.core.weights import InFlightWeights, Policy, Weights
from tinsmith.engine.engine import Engine
from tinsmith.engine.ids import session_of
from tinsmith.engine.registry import EngineRegistry
from tinsmith.engine.sampler_weights import MAX_SAMPLERS_PER_MODEL, SamplerWeightsCache
from tinsmith.store.db.checkpoints import CheckpointRecord
from tinsmith.store.journal.logs import LogBase, PublishedSampler
from tinsmith.store.store import Store
from tinsmith.system.futures import Turns


@dataclass(frozen=True)
class SamplerInfo:
    engine: Engine
    path: CheckpointPath | None = None
    snapshot: str | None = (
        None  # its key in `SamplerWeightsCache`, which for a checkpoint is its id; None for the base model
    )
    in_flight: bool = False
    chat: ChatFormat = dataclasses.field(
        default_factory=ChatFormat, compare=False
    )  # of the checkpoint at `path`
    user: str = ""  # whose space a checkpoint's weights count against. Samplers without a session share one.


class Made(NamedTuple):
    """The samplers that one model has published, the least recently used first."""

    samplers: dict[str, SamplerInfo]
    newest: str | None


class SamplerRegistry:
    def __init__(
        self, engines: EngineRegistry, store: Store, snapshots: SamplerWeightsCache
    ) -> None:
        self._engines = engines
        self._store = store
        self._snapshots = snapshots
        self._reading = Turns()
        self._made: dict[str, dict[str, SamplerInfo]] = {}
        self._newest: dict[str, str] = {}  # for each model, the key of its last frozen snapshot
        self._flights: weakref.WeakValueDictionary[str, InFlightWeights] = (
            weakref.WeakValueDictionary()
        )  # while sampled
        store.add_removal_listener(snapshots.discard)

    async def find(
        self, base_model: str | None, path: CheckpointPath | None, user: str = ""
    ) -> SamplerInfo:
        """Samplers of one checkpoint share its weights, and so its KV cache."""
        if path is None:
            if base_model is None:
                raise UserError("give base_model or model_path")
            return SamplerInfo(self._engines.named(base_model))
        async with self._store.hold(path) as checkpoint:
            fingerprint = await self._store.base_fingerprint(checkpoint)
            engine = self._engines.for_checkpoint(checkpoint, base_model, fingerprint)
            weights = await self._weights_of(checkpoint, engine, user)
        return SamplerInfo(engine, path, checkpoint.id, chat=weights.chat, user=user)

    def publish(
        self, engine: Engine, model_id: str, sampler_id: str, weights: Weights, *, in_flight: bool
    ) -> None:
        """A model's in-flight samplers all follow its newest in-flight weights, even in the middle of a sample."""
        key = model_id if in_flight else sampler_id
        if not in_flight:
            self._snapshots.let_expire(self._newest.get(model_id))
            self._newest[model_id] = key
        elif flight := self._flights.get(key):
            flight.latest = weights
        self._snapshots.put(key, weights, lasting=True, user=engine.user_of(model_id))
        made = self._made.setdefault(model_id, {})
        made[sampler_id] = SamplerInfo(engine, snapshot=key, in_flight=in_flight)
        if len(made) > MAX_SAMPLERS_PER_MODEL:
            oldest = next(each for each in made if each != self._newest.get(model_id))
            del made[oldest]
            self._snapshots.discard(oldest)
            self._store.records.buffer_sampler_deletions([oldest])

    def published(self, sampler_id: str, model_ids: Iterable[str]) -> SamplerInfo | None:
        """The sampler, if one of these models made it. This counts as using it."""
        for made in (self._made.get(model_id, {}) for model_id in model_ids):
            if sampler_id in made:
                made[sampler_id] = made.pop(sampler_id)
                return made[sampler_id]
        return None

    def made_by(self, model_id: str) -> Made:
        return Made(dict(self._made.get(model_id, {})), self._newest.get(model_id))

    async def keep(self, made: Made, base: LogBase, folder: Path) -> LogBase:
        """Puts their weights in the model's journal. In-flight ones may be newer than `base`, as a replay ends so."""
        places = {}
        for key in {sampler.snapshot for sampler in made.samplers.values()}:
            place = await self._snapshots.keep(key, folder)
            places[key] = place.name if place else None
        published = (
            PublishedSampler(name, each.in_flight, places[each.snapshot])
            for name, each in made.samplers.items()
        )
        return dataclasses.replace(base, published=tuple(published), newest=made.newest)

    async def restore(self, engine: Engine, model_id: str, base: LogBase, folder: Path) -> None:
        def sizes() -> dict[str | None, int]:
            names = {each.folder for each in base.published if each.folder}
            return {
                name: sum(file.stat().st_size for file in (folder / name).iterdir())
                for name in names
            }

        size_of, made = await self._store.scratch.run(sizes), self._made.setdefault(model_id, {})
        for each in base.published:
            key = model_id if each.in_flight else each.sampler_id
            made[each.sampler_id] = SamplerInfo(engine, snapshot=key, in_flight=each.in_flight)
            self._store.records.buffer_sampler(
                each.sampler_id, session_of(model_id), engine.info.name, None
            )
            if each.folder:
                lasting = key in (model_id, base.newest)
                self._snapshots.adopt(
                    key,
                    folder / each.folder,
                    size_of[each.folder],
                    lasting=lasting,
                    user=engine.user_of(model_id),
                )
        if base.newest:
            self._newest[model_id] = base.newest

    async def sample(
        self, sampler: SamplerInfo, request: SampleRequest, on_token: TokenCallback | None
    ) -> SampleResult:
        return await sampler.engine.sample(await self._policy(sampler), request, on_token)

    def park(self, keys: Collection[str | None]) -> None:
        for key in keys:
            self._snapshots.park(key)

    def discard(self, keys: Collection[str | None], model_ids: Iterable[str]) -> None:
        for key in keys:
            self._snapshots.discard(key)
        for model_id in model_ids:
            self._made.pop(model_id, None)
            self._newest.pop(model_id, None)

    async def _policy(self, sampler: SamplerInfo) -> Policy:
        key = sampler.snapshot
        if key is None:
            return None
        if sampler.path:
            async with self._store.hold(
                sampler.path
            ) as checkpoint:  # which fails once it is deleted or has expired
                if checkpoint.id == key:
                    return await self._weights_of(checkpoint, sampler.engine, sampler.user)
            if key not in self._snapshots:
                raise NotFoundError(
                    f"checkpoint {sampler.path} has been replaced. Create a new sampling client."
                )
        weights = await self._snapshots.get(key)
        return (
            self._flights.setdefault(key, InFlightWeights(weights))
            if sampler.in_flight
            else weights
        )

    async def _weights_of(self, checkpoint: CheckpointRecord, engine: Engine, user: str) -> Weights:
        async with self._reading(checkpoint.id):
            with contextlib.suppress(NotFoundError):
                self._snapshots.share(checkpoint.id, user)
                return await self._snapshots.get(checkpoint.id)
            weights = (await self._store.read(checkpoint, optimizer=False)).weights
            engine.check_weights(weights)
            self._snapshots.put(checkpoint.id, weights, user=user)
            return weights
