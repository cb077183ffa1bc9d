"""The sampler's two ways of remembering a sequence: our pool of slots on the fast path, or the model's own cache."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tinsmith.backends.torch.cached_attention import CachedAttention
from tinsmith.backends.torch.device import free_memory
from tinsmith.backends.torch.job import Draft
from tinsmith.backends.torch.model import BaseModel
from tinsmith.backends.torch.settings import TorchSettings
from tinsmith.core.errors import UserError
from tinsmith.core.training import Array
from tinsmith.planning.cohorts import CohortScheduler
from tinsmith.planning.kv_cache import KVCache
from tinsmith.planning.reads import Span
from tinsmith.planning.scheduler import Chunk, Scheduler

_MAX_SEQUENCES = {"cpu": 128, "cuda": 512}
_PREFILL_TOKENS = {"cpu": 512, "cuda": 4096}
_MAX_CACHE_TOKENS = {"cpu": 2**15, "cuda": 2**20}
_CACHE_SHARE = 0.3  # of the memory that is free at start-up


class PooledCache:
    def __init__(self, model: BaseModel, settings: TorchSettings) -> None:
        shapes = model.kv_shapes
        self._model = model
        self.capacity = _capacity(model, settings, sum(key.numel() + value.numel() for key, value in shapes.values()))
        self.slots = KVCache(self.capacity)
        self.scheduler: Scheduler[Draft] = Scheduler(self.slots, *_step_limits(model, settings))
        self._pool = {layer: (self._allocate(key), self._allocate(value)) for layer, (key, value) in shapes.items()}

    def forget(self, version: int) -> None:
        self.slots.forget(version)

    def forward(self, chunks: Sequence[Chunk[Draft]]) -> Tensor:
        """The hidden states of the chunks' tokens, one after another."""
        starts = itertools.accumulate((len(chunk.tokens) for chunk in chunks), initial=0)
        spans = [Span(row, len(chunk.tokens), chunk.lane.slots) for chunk, row in zip(chunks, starts, strict=False)]
        tokens = np.array([token for chunk in chunks for token in chunk.tokens])
        positions = np.concatenate([_positions(chunk) for chunk in chunks], 1)
        images = [image for chunk in chunks for image in chunk.lane.owner.job.request.images]
        attention = CachedAttention(self._pool, spans, self._model.device)
        hidden = self._model.packed_hidden(tokens, positions, attention, images)
        self.scheduler.commit(chunks)
        return hidden

    def _allocate(self, shape: torch.Size) -> Tensor:
        return torch.empty(self.capacity, *shape, dtype=self._model.dtype, device=self._model.device)


class OwnCache:
    def __init__(self, model: BaseModel, settings: TorchSettings) -> None:
        if settings.prefill_tokens and not model.splits_prompts:
            raise UserError(f"prefill_tokens does not apply to {model.info.name}, whose prompts must be run whole")
        self._model = model
        # No more than a key and a value as wide as the model in each layer.
        self.capacity = _capacity(model, settings, 2 * model.config.num_hidden_layers * model.head.weight.shape[1])
        max_lanes, prefill_tokens = _step_limits(model, settings)
        prefill_tokens = prefill_tokens if model.splits_prompts else self.capacity
        self.scheduler: CohortScheduler[Draft] = CohortScheduler(self.capacity, max_lanes, prefill_tokens)

    def forget(self, version: int) -> None:
        """Nothing outlives its request."""

    def forward(self, chunks: Sequence[Chunk[Draft]]) -> Tensor:
        cohort = self.scheduler.cohort_of(chunks[0].lane)
        cache: Any = cohort.state
        if (rows := cohort.rows_to_take(chunks)) is not None:
            cache.reorder_cache(self._model.tensor(np.array(rows)))
        tokens, images = np.array([chunk.tokens for chunk in chunks]), chunks[0].lane.owner.job.request.images
        hidden, cache = self._model.cached_hidden(tokens, _positions(chunks[0])[:, None], images, cache)
        cohort.record(cache, chunks)
        return hidden


def _positions(chunk: Chunk[Draft]) -> Array:
    return chunk.lane.owner.job.positions[:, chunk.start : chunk.start + len(chunk.tokens)]


def _step_limits(model: BaseModel, settings: TorchSettings) -> tuple[int, int]:
    kind = model.device.type
    return settings.max_batch_sequences or _MAX_SEQUENCES[kind], settings.prefill_tokens or _PREFILL_TOKENS[kind]


def _capacity(model: BaseModel, settings: TorchSettings, numbers_per_token: int) -> int:
    fitting = free_memory(model.device) // (numbers_per_token * model.dtype.itemsize)
    if settings.kv_cache_tokens is None:
        return min(int(_CACHE_SHARE * fitting), max(_MAX_CACHE_TOKENS[model.device.type], model.info.context_length))
    if settings.kv_cache_tokens > fitting:
        raise UserError(f"kv_cache_tokens is {settings.kv_cache_tokens}, but the free memory holds only {fitting}")
    return settings.kv_cache_tokens
