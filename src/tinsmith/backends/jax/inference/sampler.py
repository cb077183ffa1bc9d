"""The built-in sampler on JAX, which runs each of the scheduler's steps in a few fixed shapes."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tinsmith.backends.common.memory_budget import cache_capacity, step_limits
from tinsmith.backends.common.settings import BackendSettings
from tinsmith.backends.jax.devices import is_out_of_memory
from tinsmith.backends.jax.inference.batching import (
    BatchShape,
    SequenceRows,
    StepBatch,
    decode_shapes,
    plan_step_batches,
    shape_for,
)
from tinsmith.backends.jax.inference.device_adapters import (
    JaxAdapter,
    JaxAdapterCache,
    LoRASlotAllocator,
)
from tinsmith.backends.jax.inference.kv_cache import BatchRows, bytes_per_slot
from tinsmith.backends.jax.inference.sampling import SamplingInputs
from tinsmith.backends.jax.model_runner import ModelRunner, new_key
from tinsmith.core.protocols import Tokenizer
from tinsmith.core.sampling import SampleResult, ScoredTokens
from tinsmith.core.training import Array
from tinsmith.core.weights import BASE_VERSION
from tinsmith.inference.gumbel import exponential_noise
from tinsmith.inference.paged_scheduler import PagedScheduler
from tinsmith.inference.prompt_logprobs import LogprobQuery, LogprobResult
from tinsmith.inference.radix_cache import RadixCache
from tinsmith.inference.request import SequenceOutput
from tinsmith.inference.sampler import BuiltInSampler, Chunks, SamplerOutput
from tinsmith.inference.sampling_batch import SamplingBatch

_CPU_SHAPES = (
    BatchShape(num_rows=8, min_rows=1, block_size=8, tile_size=128),
    BatchShape(num_rows=32, min_rows=9, block_size=8, tile_size=128),
    BatchShape(num_rows=256, min_rows=129, block_size=32, tile_size=128),
)
_ACCELERATOR_SHAPES = (
    BatchShape(num_rows=32, min_rows=1, block_size=8, tile_size=512),
    BatchShape(num_rows=256, min_rows=33, block_size=8, tile_size=512),
    BatchShape(num_rows=1024, min_rows=257, block_size=32, tile_size=512),
)


class _Route(NamedTuple):
    """The weights that a row runs on in this step."""

    key: str
    lora_scale: float
    # If `key` is that of the LoRA slots, the range of their ranks that holds the row's adapter.
    ranks: range | None = None


class JaxSampler(BuiltInSampler[JaxAdapter]):
    """A `Sampler` on the same `ModelRunner`, and so the same base weights, as the trainer."""

    def __init__(
        self, runner: ModelRunner, settings: BackendSettings, tokenizer: Tokenizer | None
    ) -> None:
        on_cpu = runner.static.mesh.on_cpu
        context_length = runner.info.context_length
        slots_that_fit = runner.free_memory() // bytes_per_slot(runner.static)
        capacity = cache_capacity(settings, slots_that_fit, context_length, on_cpu=on_cpu)
        max_sequences, prefill_tokens = step_limits(settings, on_cpu=on_cpu)
        self._runner = runner
        self._max_step_rows = max_sequences + prefill_tokens
        shapes = _CPU_SHAPES if on_cpu else _ACCELERATOR_SHAPES
        self._shapes = [shape for shape in shapes if shape.min_rows <= self._max_step_rows]
        self._decode_shapes = decode_shapes(self._shapes)
        self._radix_cache = RadixCache(capacity)
        self._paged_scheduler: PagedScheduler[SequenceOutput[JaxAdapter]] = PagedScheduler(
            self._radix_cache, max_sequences, prefill_tokens
        )
        self._adapter_cache = JaxAdapterCache(runner)
        self._lora_slots = LoRASlotAllocator(runner)
        self._base_adapter = JaxAdapter(new_key("adapter"), rank=0)
        self._kv_cache_key = new_key("kv_cache")
        self._has_kv_cache = False
        self._warmed_up: set[tuple[int, frozenset[str] | None]] = set()
        super().__init__(
            self._paged_scheduler,
            self._adapter_cache,
            tokenizer,
            eos_tokens=runner.metadata.eos_tokens,
            capacity=capacity,
            context_length=context_length,
        )
        runner.upload(self._base_adapter.key, {}, for_training=False)
        if not on_cpu:  # allocate it now, before training counts on that memory
            self._ensure_kv_cache()

    def step(self) -> Mapping[int, SampleResult | Exception]:
        outcomes = super().step()
        if not self._has_kv_cache:
            self._restart_sequences()
        self._free_unused_weights()
        self.stats.cache_tokens = self.capacity
        return outcomes

    def cancel(self, request_id: int) -> None:
        super().cancel(request_id)
        self._free_unused_weights()

    def _restart_sequences(self) -> None:
        """Has every sequence computed again, after a failed batch has destroyed the KV cache."""
        for state in self._requests.values():
            # A move to the version that they already have takes away their cached tokens.
            self._paged_scheduler.move(state.sequences, state.sequences[0].version)
        for version in (BASE_VERSION, *self._live_versions):
            self._radix_cache.drop_version(version)

    def _free_unused_weights(self) -> None:
        self._adapter_cache.drop_dead_adapters()
        if not self._requests:
            self._lora_slots.close()

    def _can_share_batch(self, adapter: JaxAdapter | None) -> bool:
        return True  # `_launch` takes the whole step, and `_route` divides it

    def _drop_version(self, version: int) -> None:
        self._radix_cache.drop_version(version)

    def _is_out_of_memory(self, error: Exception) -> bool:
        return is_out_of_memory(error)

    def _launch(self, chunks: Chunks[JaxAdapter]) -> Callable[[], SamplerOutput]:
        self._ensure_kv_cache()
        routes: list[_Route] = []  # for each row of the step
        chunk_rows = []
        for chunk, route in zip(chunks, self._route(chunks), strict=True):
            chunk_rows.append(SequenceRows(len(routes), len(chunk.tokens), chunk.sequence.slots))
            routes += [route] * len(chunk.tokens)
        tokens = np.array([token for chunk in chunks for token in chunk.tokens])
        self._run_layers(tokens, chunk_rows, routes)
        self._paged_scheduler.commit(chunks)

        sampled_rows = []
        for chunk, rows in zip(chunks, chunk_rows, strict=True):
            compute = functools.partial(self._prompt_logprobs, routes, rows.first_row)
            self._score_prompt(chunk, compute)
            sampled_rows += [rows.first_row + rows.count - 1] * len(chunk.sampling)
        output = self._sample(chunks, np.array(sampled_rows, np.int32), routes)
        return lambda: output

    def _route(self, chunks: Chunks[JaxAdapter]) -> list[_Route]:
        """Chooses each chunk's weights, and compiles for any that are new.

        Adapters with few rows share batches through the LoRA slots. Others have batches of their
        own.
        """
        adapters = [chunk.sequence.output.state.adapter or self._base_adapter for chunk in chunks]
        row_counts: Counter[JaxAdapter] = Counter()
        for adapter, chunk in zip(adapters, chunks, strict=True):
            row_counts[adapter] += len(chunk.tokens)
        rank_ranges = self._assign_lora_slots(row_counts)
        if rank_ranges:
            self._warm_up(self._lora_slots.key, self._lora_slots.total_rank, None)
        routes = {}
        for adapter in row_counts:
            if adapter.key in rank_ranges:
                routes[adapter] = _Route(
                    self._lora_slots.key, adapter.scale, rank_ranges[adapter.key]
                )
            else:
                self._warm_up(adapter.key, adapter.rank, adapter.factor_names)
                routes[adapter] = _Route(adapter.key, adapter.scale)
        return [routes[adapter] for adapter in adapters]

    def _assign_lora_slots(self, row_counts: Counter[JaxAdapter]) -> dict[str, range]:
        """Returns the ranks of the adapters that will share batches: none, or at least two."""
        full_batch = self._decode_shapes[-1].num_rows
        small = [adapter for adapter, count in row_counts.items() if count < full_batch]
        candidates = [adapter for adapter in small if adapter.fits_lora_slots]
        includes_base = self._base_adapter in small
        if len(candidates) + includes_base < 2:
            return {}
        rank_ranges = dict(self._lora_slots.assign(candidates))
        if includes_base:
            rank_ranges[self._base_adapter.key] = range(0)  # Its rows use none of the ranks.
        return rank_ranges if len(rank_ranges) >= 2 else {}

    def _warm_up(self, key: str, rank: int, factor_names: frozenset[str] | None) -> None:
        """Runs every shape once on no rows, so that no later request waits for a compilation.

        `factor_names` is None for the LoRA slots.
        """
        if (rank, factor_names) in self._warmed_up:
            return
        # It counts as done even if a shape runs out of memory, since smaller steps may still fit.
        self._warmed_up.add((rank, factor_names))
        no_rows = np.zeros(0, np.int32)
        rank_ranges = no_rows.reshape(0, 2) if factor_names is None else None
        lora_scales = np.ones((1, 1), np.float32)
        no_settings = SamplingBatch.from_params([], [], [], 1)  # a batch of no sequences
        for shape in self._shapes:
            rows = BatchRows(no_rows, shape.num_rows, rank_ranges, lora_scales)
            self._run_batch(key, rows, no_rows, StepBatch.empty(shape))
            if shape in self._decode_shapes:
                inputs = self._sampling_inputs(no_settings, no_rows)
                self._runner.sample(self._kv_cache_key, key, rows, inputs, 0)  # no top logprobs

    def _ensure_kv_cache(self) -> None:
        if not self._has_kv_cache:
            self._runner.create_kv_cache(self._kv_cache_key, self.capacity, self._max_step_rows)
            self._has_kv_cache = True

    def _run_layers(
        self, tokens: Array, chunk_rows: list[SequenceRows], routes: Sequence[_Route]
    ) -> None:
        rows_by_key: dict[str, list[SequenceRows]] = {}
        for rows in chunk_rows:
            rows_by_key.setdefault(routes[rows.first_row].key, []).append(rows)
        for key, sequences in rows_by_key.items():
            for batch in plan_step_batches(sequences, self._shapes, self.capacity):
                batch_rows = _batch_rows(batch.rows, batch.shape, routes)
                self._run_batch(key, batch_rows, tokens[batch.rows], batch)

    def _run_batch(self, key: str, rows: BatchRows, tokens: Array, batch: StepBatch) -> None:
        try:
            self._runner.run_batch(self._kv_cache_key, key, rows, tokens, batch)
        except Exception:
            # The cache was donated to the failed program, so `step` starts every sequence again.
            self._has_kv_cache = False
            self._runner.drop(self._kv_cache_key)
            self._lora_slots.close()
            raise

    def _sample(
        self, chunks: Chunks[JaxAdapter], step_rows: Array, routes: Sequence[_Route]
    ) -> SamplerOutput:
        """Samples a token for each sequence that needs one, from the output at its step row."""
        requests = [
            sequence.output.state.request for chunk in chunks for sequence in chunk.sampling
        ]
        settings = SamplingBatch.from_chunks(chunks, self._runner.info.vocab_size)
        top_logprobs = max((request.top_logprobs for request in requests), default=0)
        tokens = np.empty(len(requests), np.int64)
        logprobs = np.empty(len(requests), np.float32)
        top_shape = len(requests), top_logprobs
        top = ScoredTokens(np.empty(top_shape, np.int64), np.empty(top_shape, np.float32))
        for key, selected in self._head_batches(step_rows, routes):
            rows = self._head_rows(step_rows[selected], routes)
            inputs = self._sampling_inputs(settings, selected)
            sampled = self._runner.sample(self._kv_cache_key, key, rows, inputs, top_logprobs)
            tokens[selected] = sampled.tokens
            logprobs[selected] = sampled.logprobs
            if sampled.top:
                top.tokens[selected] = sampled.top.tokens
                top.logprobs[selected] = sampled.top.logprobs
        return SamplerOutput(tokens.tolist(), logprobs.tolist(), top)

    def _sampling_inputs(self, settings: SamplingBatch, selected: Array) -> SamplingInputs:
        noise = exponential_noise(
            settings.noise_keys[selected],
            settings.positions[selected],
            self._runner.info.vocab_size,
        )
        return SamplingInputs(
            settings.temperature[selected].astype(np.float32),
            settings.top_k[selected].astype(np.int32),
            settings.top_p[selected].astype(np.float32),
            noise,
        )

    def _prompt_logprobs(
        self, routes: Sequence[_Route], first_row: int, chunk_rows: slice, query: LogprobQuery
    ) -> LogprobResult:
        """Answers a query about some rows of the chunk that begins at the step's `first_row`."""
        step_rows = first_row + np.arange(chunk_rows.start, chunk_rows.stop, dtype=np.int32)
        results = []
        for key, selected in self._head_batches(step_rows, routes):
            rows = self._head_rows(step_rows[selected], routes)
            part = query.select(selected)
            results.append(self._runner.prompt_logprobs(self._kv_cache_key, key, rows, part))
        return LogprobResult.concatenate(results)

    def _head_batches(
        self, step_rows: Array, routes: Sequence[_Route]
    ) -> Iterator[tuple[str, Array]]:
        """Yields each call of the LM head: the key of its weights, and indices into `step_rows`."""
        keys = np.array([routes[row].key for row in step_rows])
        for key in dict.fromkeys(keys.tolist()):
            remaining = np.flatnonzero(keys == key)
            while len(remaining):
                size = shape_for(self._decode_shapes, len(remaining)).num_rows
                yield key, remaining[:size]
                remaining = remaining[size:]

    def _head_rows(self, step_rows: Array, routes: Sequence[_Route]) -> BatchRows:
        return _batch_rows(step_rows, shape_for(self._decode_shapes, len(step_rows)), routes)


def _batch_rows(step_rows: Array, shape: BatchShape, routes: Sequence[_Route]) -> BatchRows:
    """Describes a call on some of a step's rows, whose routes all have the same key."""
    row_routes = [routes[row] for row in step_rows]
    scales = np.array([[route.lora_scale] for route in row_routes], np.float32)
    rank_ranges = [
        (route.ranks.start, route.ranks.stop) for route in row_routes if route.ranks is not None
    ]
    if not rank_ranges:
        return BatchRows(step_rows, shape.num_rows, None, scales[:1])
    return BatchRows(step_rows, shape.num_rows, np.array(rank_ranges, np.int32), scales)
