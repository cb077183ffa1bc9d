"""The sampler's two ways of remembering a sequence: our pool of slots on the fast path, or the model's own cache."""

import itertools
import logging
import weakref
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tinsmith.backends.sampling.job import Draft, Job
from tinsmith.backends.sampling.sampler import Chunks
from tinsmith.backends.sampling.sizes import cache_capacity, step_limits
from tinsmith.backends.torch.adapter import Adapter
from tinsmith.backends.torch.cache_rows import join
from tinsmith.backends.torch.cached_attention import CachedAttention, Pool, attention_inputs
from tinsmith.backends.torch.device import free_memory, upload
from tinsmith.backends.torch.frozen import Routing
from tinsmith.backends.torch.fused_steps import FusedSteps
from tinsmith.backends.torch.graphs import Graphs
from tinsmith.backends.torch.model import BaseModel
from tinsmith.backends.torch.settings import TorchSettings
from tinsmith.core.errors import UserError
from tinsmith.core.images import FIRST_PATCH_ID
from tinsmith.core.training import Array
from tinsmith.planning.cohorts import CohortScheduler
from tinsmith.planning.kv_cache import KVCache
from tinsmith.planning.reads import Span, plan_reads
from tinsmith.planning.scheduler import Lane, Scheduler

logger = logging.getLogger(__name__)


class PooledCache:
    def __init__(self, model: BaseModel, settings: TorchSettings) -> None:
        shapes = model.kv_shapes
        self._model = model
        self._positions = _Positions(model)
        numbers = sum(key.numel() + value.numel() for key, value in shapes.values())
        self.capacity = _capacity(model, settings, numbers * model.dtype.itemsize)
        self.slots = KVCache(self.capacity)
        limits = step_limits(settings, on_cpu=model.device.type == "cpu")
        self.scheduler: Scheduler[Draft[Adapter]] = Scheduler(self.slots, *limits)
        self._pool = {layer: (self._allocate(key), self._allocate(value)) for layer, (key, value) in shapes.items()}
        self.fused = _fused_steps(model, self._pool, settings) if settings.fuses_on(model.device) else None

    def forget(self, version: int) -> None:
        self.slots.forget(version)

    def forward(self, chunks: Chunks[Adapter], routing: Routing) -> Tensor:
        """The hidden states of the chunks' tokens, one after another."""
        starts = itertools.accumulate((len(chunk.tokens) for chunk in chunks), initial=0)
        spans = [Span(row, len(chunk.tokens), chunk.lane.slots) for chunk, row in zip(chunks, starts, strict=False)]
        tokens = np.array([token for chunk in chunks for token in chunk.tokens])
        positions = np.concatenate(self._positions.of(chunks), 1)
        model, hidden = self._model, None
        with model.routed(routing):
            if self.fused and not routing.parameters and tokens.max() < FIRST_PATCH_ID:
                hidden = self.fused.run(tokens, positions[0], spans, chunks, routing.source)
            if hidden is None:
                images = [image for chunk in chunks for image in chunk.lane.owner.job.request.images]
                inputs = (upload(array, model.device) for array in attention_inputs(spans, plan_reads(spans)))
                hidden = model.packed_hidden(tokens, positions, CachedAttention(self._pool, *inputs), images)
        self.scheduler.commit(chunks)
        return hidden

    def _allocate(self, shape: torch.Size) -> Tensor:
        return torch.empty(self.capacity, *shape, dtype=self._model.dtype, device=self._model.device)


class OwnCache:
    fused = None

    def __init__(self, model: BaseModel, settings: TorchSettings) -> None:
        if settings.fusing_key:
            raise UserError(f"{settings.fusing_key} does not apply to {model.info.name}, which takes the general path")
        if settings.prefill_tokens and not model.splits_prompts:
            raise UserError(f"prefill_tokens does not apply to {model.info.name}, whose prompts must be run whole")
        self._model = model
        self._positions = _Positions(model)
        max_lanes, prefill_tokens = step_limits(settings, on_cpu=model.device.type == "cpu")
        # Where nothing grows, a token of a prompt still needs its hidden state.
        token_bytes = model.token_bytes or model.head.weight[0].nbytes
        lane_tokens = -(-model.lane_bytes // token_bytes)
        self.capacity = _capacity(model, settings, token_bytes, lane_tokens)
        self.scheduler: CohortScheduler[Draft[Adapter]] = CohortScheduler(
            self.capacity + lane_tokens,
            max_lanes,
            prefill_tokens if model.splits_prompts else self.capacity,
            lane_tokens=lane_tokens,
            joins=model.joins_caches,
        )

    def forget(self, version: int) -> None:
        """Nothing outlives its request."""

    def forward(self, chunks: Chunks[Adapter], routing: Routing) -> Tensor:
        tokens, images = np.array([chunk.tokens for chunk in chunks]), chunks[0].lane.owner.job.request.images
        positions, lengths = np.stack(self._positions.of(chunks), 1), [chunk.start for chunk in chunks]
        with self._model.routed(routing):
            hidden, cache = self._model.cached_hidden(tokens, positions, images, self._gathered(chunks), lengths)
        self.scheduler.record(cache, chunks)
        return hidden

    def _gathered(self, chunks: Chunks[Adapter]) -> Any:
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


class _Positions:
    """Those of a request's tokens are worked out once, as images make that slow."""

    def __init__(self, model: BaseModel) -> None:
        self._model = model
        self._known: weakref.WeakKeyDictionary[Job[Adapter], Array] = weakref.WeakKeyDictionary()

    def of(self, chunks: Chunks[Adapter]) -> list[Array]:
        return [self._whole(chunk.lane)[:, chunk.start : chunk.start + len(chunk.tokens)] for chunk in chunks]

    def _whole(self, lane: Lane[Draft[Adapter]]) -> Array:
        if (job := lane.owner.job) not in self._known:
            self._known[job] = self._model.positions(job.request.images, len(lane.prompt) + lane.max_tokens)
        return self._known[job]


def _fused_steps(model: BaseModel, pool: Pool, settings: TorchSettings) -> FusedSteps | None:
    try:
        return FusedSteps(model, pool, Graphs(model.device) if settings.cuda_graphs else None)
    except UserError as reason:
        if settings.fusing_key:
            raise UserError(f"{settings.fusing_key} does not apply to {model.info.name}, because {reason}") from None
        logger.info("%s samples through its own layers and not fused ones, because %s.", model.info.name, reason)
        return None


def _capacity(model: BaseModel, settings: TorchSettings, token_bytes: int, lane_tokens: int = 0) -> int:
    """In tokens, beside the fixed state of one lane. That of each further lane counts as `lane_tokens`."""
    fitting, on_cpu = free_memory(model.device) // token_bytes - lane_tokens, model.device.type == "cpu"
    return cache_capacity(settings, fitting, model.info.context_length, on_cpu=on_cpu, lane_tokens=lane_tokens)
