"""Finds the weights that a client's sampler stands for, and samples from them.

Here a *sampler* is the server's side of a `SamplingClient`. It stands for a base model, for a
checkpoint in the store or a `NamedCheckpoint`, or for weights that a model has *published*.
Published weights are either frozen, or *in flight*: they then follow the model's later in-flight
publications, even within a sample.
"""

import contextlib
import dataclasses
import weakref
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from tinsmith.core.chat_format import ChatFormat
from tinsmith.core.checkpoints import CheckpointPath
from tinsmith.core.errors import NotFoundError, UserError
from tinsmith.core.sampling import SampleRequest, SampleResult, TokenCallback
from tinsmith.core.weights import InFlightWeights, Policy, Weights
from tinsmith.engine.engine import Engine
from tinsmith.engine.ids import session_of
from tinsmith.engine.named_checkpoint import NAMED_KEY_PREFIX
from tinsmith.engine.registry import EngineRegistry
from tinsmith.engine.sampler_weights import MAX_SAMPLERS_PER_MODEL, SamplerWeightsCache
from tinsmith.store.db.checkpoints import CheckpointRecord
from tinsmith.store.journal.logs import LogBase, PublishedSampler
from tinsmith.store.store import Store
from tinsmith.system.futures import KeyedLock


@dataclass(frozen=True)
class SamplerInfo:
    """What one sampler stands for."""

    engine: Engine
    path: CheckpointPath | None = None
    # The key in the `SamplerWeightsCache`: a checkpoint's id, a frozen sampler's id, or for
    # in-flight weights their model's id. It is None for the base model. A `NamedCheckpoint` has a
    # key of its own, and is not in the cache.
    weights_key: str | None = None
    in_flight: bool = False
    chat: ChatFormat = field(default_factory=ChatFormat, compare=False)  # The checkpoint's.
    # Whose quota a checkpoint's weights count against. Samplers without a session share one.
    user: str = ""


@dataclass
class ModelSamplers:
    """The samplers that one model has published."""

    by_id: dict[str, SamplerInfo] = field(default_factory=dict)  # The least recently used is first.
    newest_frozen_id: str | None = None  # Its weights are pinned, as are the in-flight ones.


class SamplerRegistry:
    """Keeps each model's published samplers, and resolves any sampler to its weights."""

    def __init__(self, engines: EngineRegistry, store: Store, cache: SamplerWeightsCache) -> None:
        self._engines = engines
        self._store = store
        self._cache = cache
        self._checkpoint_lock = KeyedLock()
        self._published_by_model: dict[str, ModelSamplers] = {}
        # By model id. An entry lasts only while some sample uses it.
        self._in_flight_weights = weakref.WeakValueDictionary[str, InFlightWeights]()
        store.add_removal_listener(cache.discard)

    async def open(
        self, base_model: str | None, path: CheckpointPath | None, user: str = ""
    ) -> SamplerInfo:
        """Returns a sampler of a checkpoint, or without a path, of the model of that name.

        All samplers of one checkpoint share its weights, and so its cached prefixes.
        """
        if path is None:
            if base_model is None:
                raise UserError("give base_model or model_path")
            named = self._engines.named_checkpoints.get(base_model)
            if named:
                return SamplerInfo(named.engine, weights_key=named.key, chat=named.weights.chat)
            return SamplerInfo(self._engines.by_name(base_model))
        async with self._store.hold(path) as checkpoint:
            fingerprint = await self._store.base_fingerprint(checkpoint)
            engine = self._engines.for_checkpoint(checkpoint, base_model, fingerprint)
            weights = await self._checkpoint_weights(checkpoint, engine, user)
        return SamplerInfo(engine, path, checkpoint.id, chat=weights.chat, user=user)

    def publish(
        self, engine: Engine, model_id: str, sampler_id: str, weights: Weights, *, in_flight: bool
    ) -> None:
        """Adds a sampler of a model's weights.

        Past `MAX_SAMPLERS_PER_MODEL`, the model's least recently used sampler expires.
        """
        published = self._published_by_model.setdefault(model_id, ModelSamplers())
        key = _weights_key(model_id, sampler_id, in_flight=in_flight)
        if in_flight:
            being_sampled = self._in_flight_weights.get(key)
            if being_sampled:
                being_sampled.latest = weights
        else:
            self._cache.unpin(published.newest_frozen_id)
            published.newest_frozen_id = sampler_id
        self._cache.put(key, weights, pinned=True, user=engine.user_of(model_id))
        published.by_id[sampler_id] = SamplerInfo(engine, weights_key=key, in_flight=in_flight)
        if len(published.by_id) > MAX_SAMPLERS_PER_MODEL:
            self._expire_oldest(published)

    def find_published(self, sampler_id: str, model_ids: Iterable[str]) -> SamplerInfo | None:
        """Returns a sampler if one of these models published it, and marks it as just used."""
        for model_id in model_ids:
            published = self._published_by_model.get(model_id)
            if published and sampler_id in published.by_id:
                sampler = published.by_id.pop(sampler_id)
                published.by_id[sampler_id] = sampler
                return sampler
        return None

    def published_by(self, model_id: str) -> ModelSamplers:
        """Returns a copy of a model's list of samplers, as it is now."""
        published = self._published_by_model.get(model_id, ModelSamplers())
        return dataclasses.replace(published, by_id=dict(published.by_id))

    async def write_to_journal(
        self, published: ModelSamplers, base: LogBase, journal_folder: Path
    ) -> LogBase:
        """Writes the samplers' weights into a model's journal, and returns `base` listing them.

        `base` is the record that the model's log is about to start from. In-flight weights may be
        newer than it. That does no harm, as a replay would end at those same weights.
        """
        folder_names = {}
        for key in {sampler.weights_key for sampler in published.by_id.values()}:
            folder = await self._cache.write_to_journal(key, journal_folder)
            folder_names[key] = folder.name if folder else None
        records = tuple(
            PublishedSampler(sampler_id, sampler.in_flight, folder_names[sampler.weights_key])
            for sampler_id, sampler in published.by_id.items()
        )
        return dataclasses.replace(base, published=records, newest=published.newest_frozen_id)

    async def restore_from_journal(
        self, engine: Engine, model_id: str, base: LogBase, journal_folder: Path
    ) -> None:
        """Brings back the samplers that `base` lists. Their weights stay on disk until used."""

        def measure_folders() -> dict[str, int]:
            names = {record.folder for record in base.published if record.folder}
            return {name: _folder_bytes(journal_folder / name) for name in names}

        folder_bytes = await self._store.scratch.run(measure_folders)
        published = self._published_by_model.setdefault(model_id, ModelSamplers())
        for record in base.published:
            key = _weights_key(model_id, record.sampler_id, in_flight=record.in_flight)
            published.by_id[record.sampler_id] = SamplerInfo(
                engine, weights_key=key, in_flight=record.in_flight
            )
            self._store.records.buffer_sampler(
                record.sampler_id, session_of(model_id), engine.info.name, None
            )
            if record.folder:
                self._cache.add_from_journal(
                    key,
                    journal_folder / record.folder,
                    folder_bytes[record.folder],
                    pinned=key in (model_id, base.newest),  # In flight, or the newest frozen.
                    user=engine.user_of(model_id),
                )
        if base.newest:
            published.newest_frozen_id = base.newest

    async def sample(
        self, sampler: SamplerInfo, request: SampleRequest, on_token: TokenCallback | None
    ) -> SampleResult:
        policy = await self._policy(sampler)
        return await sampler.engine.sample(policy, request, on_token)

    def offload_weights(self, weights_keys: Collection[str | None]) -> None:
        """Moves these weights to disk. The key None is the base model's, and is ignored."""
        for key in weights_keys:
            self._cache.offload(key)

    def discard(self, weights_keys: Collection[str | None], model_ids: Iterable[str]) -> None:
        """Frees these weights, and forgets the samplers that these models published."""
        for key in weights_keys:
            self._cache.discard(key)
        for model_id in model_ids:
            self._published_by_model.pop(model_id, None)

    def expired_error(self) -> NotFoundError:
        return self._cache.expired_error()

    def _expire_oldest(self, published: ModelSamplers) -> None:
        oldest_id = next(
            sampler_id for sampler_id in published.by_id if sampler_id != published.newest_frozen_id
        )
        key = published.by_id.pop(oldest_id).weights_key
        # A model's in-flight samplers share their weights, which go with the last of them.
        if all(sampler.weights_key != key for sampler in published.by_id.values()):
            self._cache.discard(key)
        self._store.records.buffer_sampler_deletions([oldest_id])

    async def _policy(self, sampler: SamplerInfo) -> Policy:
        """Returns the weights that a sampler stands for now."""
        key = sampler.weights_key
        if key is None:
            return None
        if key.startswith(NAMED_KEY_PREFIX):
            return self._named_weights(key)
        if sampler.path:
            # `hold` raises if the checkpoint has been deleted or has expired.
            async with self._store.hold(sampler.path) as checkpoint:
                if checkpoint.id == key:
                    return await self._checkpoint_weights(checkpoint, sampler.engine, sampler.user)
            # It was overwritten, so the sampler lasts only as long as its own weights are cached.
            if key not in self._cache:
                raise NotFoundError(
                    f"checkpoint {sampler.path} has been replaced. Create a new sampling client."
                )
        weights = await self._cache.get(key)
        if sampler.in_flight:
            return self._in_flight_weights.setdefault(key, InFlightWeights(weights))
        return weights

    def _named_weights(self, key: str) -> Weights:
        for checkpoint in self._engines.named_checkpoints.values():
            if checkpoint.key == key:
                return checkpoint.weights
        raise NotFoundError(
            "the server has restarted, and no longer serves the weights that this sampling client "
            "was made for. Create a new sampling client."
        )

    async def _checkpoint_weights(
        self, checkpoint: CheckpointRecord, engine: Engine, user: str
    ) -> Weights:
        """Returns a checkpoint's weights from the cache, or reads them into it."""
        async with self._checkpoint_lock(checkpoint.id):
            with contextlib.suppress(NotFoundError):
                self._cache.share(checkpoint.id, user)
                return await self._cache.get(checkpoint.id)
            state = await self._store.read(checkpoint, optimizer=False)
            engine.check_weights(state.weights)
            self._cache.put(checkpoint.id, state.weights, user=user)
            return state.weights


def _weights_key(model_id: str, sampler_id: str, *, in_flight: bool) -> str:
    """Returns a published sampler's key in the cache. A model's in-flight samplers share one."""
    return model_id if in_flight else sampler_id


def _folder_bytes(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.iterdir())
