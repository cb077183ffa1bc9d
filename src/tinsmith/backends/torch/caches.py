"""The sampler's two ways of remembering a sequence: our pool of slots on the fast path, or the model's own cache."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tinsmith.backends.torch.cache_rows import join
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
        numbers = sum(key.numel() + value.numel() for key, value in shapes.values())
        self.capacity = _capacity(model, settings, numbers * model.dtype.itemsize)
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
        max_lanes, prefill_tokens = _step_limits(model, settings)
        # Where nothing grows, a token of a prompt still needs its hidden state.
        token_bytes = model.token_bytes or model.head.weight[0].nbytes
        lane_tokens = -(-model.lane_bytes // token_bytes)
        self.capacity = _capacity(model, settings, token_bytes, lane_tokens)
        self.scheduler: CohortScheduler[Draft] = CohortScheduler(
            self.capacity + lane_tokens,
            max_lanes,
            prefill_tokens if model.splits_prompts else self.capacity,
            lane_tokens=lane_tokens,
            joins=model.joins_caches,
        )

    def forget(self, version: int) -> None:
        """Nothing outlives its request."""

    def forward(self, chunks: Sequence[Chunk[Draft]]) -> Tensor:
        tokens, images = np.array([chunk.tokens for chunk in chunks]), chunks[0].lane.owner.job.request.images
        positions, lengths = np.stack(list(map(_positions, chunks)), 1), [chunk.start for chunk in chunks]
        hidden, cache = self._model.cached_hidden(tokens, positions, images, self._gathered(chunks), lengths)
        self.scheduler.record(cache, chunks)
        return hidden

    def _gathered(self, chunks: Sequence[Chunk[Draft]]) -> Any:
        """The model's cache with a row for each chunk, or None at the start of a prompt."""
        if not (sources := self.scheduler.sources(chunks)):
            return None
        first, taken = sources[0]
        if len(sources) == 1 and taken == list(range(first.rows)):
            return first.state
        rows = [self._model.tensor(np.array(own)) for _, own in sources]
        if self._model.joins_caches:
            return join([cache.state for cache, _ in sources], rows, max(chunk.start for chunk in chunks))
        first.state.reorder_cache(rows[0])
        return first.state


def _positions(chunk: Chunk[Draft]) -> Array:
    return chunk.lane.owner.job.positions[:, chunk.start : chunk.start + len(chunk.tokens)]


def _step_limits(model: BaseModel, settings: TorchSettings) -> tuple[int, int]:
    kind = model.device.type
    return settings.max_batch_sequences or _MAX_SEQUENCES[kind], settings.prefill_tokens or _PREFILL_TOKENS[kind]


def _capacity(model: BaseModel, settings: TorchSettings, token_bytes: int, lane_tokens: int = 0) -> int:
    """In tokens, beside the fixed state of one lane. That of each further lane counts as `lane_tokens`."""
    fitting = free_memory(model.device) // token_bytes - lane_tokens
    if settings.kv_cache_tokens is None:
        wanted = max(_MAX_CACHE_TOKENS[model.device.type], model.info.context_length)
        return min(int(_CACHE_SHARE * fitting), wanted + (_step_limits(model, settings)[0] - 1) * lane_tokens)
    if settings.kv_cache_tokens > fitting:
        raise UserError(f"kv_cache_tokens is {settings.kv_cache_tokens}, but the free memory holds only {fitting}")
    return settings.kv_cache_tokens
