"""The KV cache on the devices, and the sampler's calls of the model, which use host arrays."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tinsmith.backends.jax.inference import sampling
from tinsmith.backends.jax.inference.batching import StepBatch
from tinsmith.backends.jax.inference.paged_attention import JaxPagedAttention
from tinsmith.backends.jax.inference.sampling import SamplingInputs
from tinsmith.backends.jax.model.base_model import (
    EMBEDDING_AND_HEADS,
    JaxBaseModel,
    Params,
    Tensors,
)
from tinsmith.backends.jax.model.decoder import EmbeddingAndHeads
from tinsmith.backends.jax.model.scope import LORA_SCALE, RANK_RANGES, Scope, StaticConfig
from tinsmith.core.limits import MAX_TOP_LOGPROBS
from tinsmith.core.sampling import ScoredTokens
from tinsmith.core.training import Array
from tinsmith.inference.paged_batch import pad_rows
from tinsmith.inference.prompt_logprobs import LogprobQuery, LogprobResult

_COLUMNS_PER_CALL = 32  # tokens that one program scores or samples in each row
_MAX_GATHERED_COLUMNS = 1024  # To score more tokens in a row, fetching the whole row is faster.

_sample = jax.jit(sampling.sample)
_sample_at_quantiles = jax.jit(sampling.sample_at_quantiles)
_gather_logprobs = jax.jit(sampling.gather_logprobs)
_top_k = jax.jit(jax.lax.top_k, static_argnums=1)


class BatchRows(NamedTuple):
    """The rows of a step that one call works on."""

    indices: Array  # among the step's rows
    padded_size: int
    rank_ranges: Array | None  # [rows, 2] as for `RANK_RANGES`, if the call runs on LoRA slots
    lora_scales: Array  # fp32, as for `LORA_SCALE`: [rows, 1] on LoRA slots, and else [1, 1]


class SampledRows(NamedTuple):
    """What was sampled for each row of a call."""

    tokens: Array
    logprobs: Array
    top: ScoredTokens | None


def bytes_per_slot(static: StaticConfig) -> int:
    """Returns the bytes that one token's keys and values take on each device."""
    config = static.config
    (local_kv_heads,) = static.mesh.sharding("heads").shard_shape((config.num_kv_heads,))
    elements = config.num_layers * local_kv_heads * (config.qk_head_dim + config.v_head_dim)
    return int(elements * jnp.dtype(static.dtype).itemsize)


class JaxKVCache:
    """Every layer's keys and values, and the last layer's output for each row of the current step.

    The cache is updated in place, so it is unusable after a `run_batch` that failed.
    """

    def __init__(self, model: JaxBaseModel, capacity: int, max_step_rows: int) -> None:
        self._model = model
        self._mesh = model.static.mesh
        self._capacity = capacity
        config = model.static.config
        dtype = model.static.dtype

        def zeros(head_dim: int) -> jax.Array:
            shape = config.num_kv_heads, capacity, head_dim
            return jnp.zeros(shape, dtype, device=self._mesh.sharding("heads"))

        self._layer_caches = [
            (zeros(config.qk_head_dim), zeros(config.v_head_dim)) for _ in range(config.num_layers)
        ]
        self._step_hidden = jnp.zeros(
            (max_step_rows, config.hidden_size), dtype, device=self._mesh.sharding()
        )

    def run_batch(self, weights: Params, rows: BatchRows, tokens: Array, batch: StepBatch) -> None:
        """Runs the layers on a batch, and stores its keys, values and outputs."""
        size = rows.padded_size
        max_tiles = batch.shape.max_tiles(self._capacity)
        attention_fn = JaxPagedAttention(
            self._mesh,
            self._to_device(batch.write_slots, size, fill=self._capacity),
            self._to_device(batch.tile_bounds, len(batch.tile_bounds)),
            self._to_device(batch.read_slots, max_tiles),
            self._to_device(batch.row_masks, max_tiles),
        )
        hidden_states, self._layer_caches = self._model.forward(
            self._with_lora_inputs(weights, rows),
            self._to_device(tokens.astype(np.int32), size),
            self._to_device(batch.positions, size),
            attention_fn,
            self._layer_caches,
        )
        indices = self._to_device(rows.indices, size, fill=len(self._step_hidden))
        self._step_hidden = _store_rows(
            self._model.static, self._step_hidden, indices, hidden_states
        )
        # Waiting makes any failure surface in this call, before the scheduler relies on the slots.
        self._step_hidden.block_until_ready()

    def sample(
        self, weights: Params, rows: BatchRows, inputs: SamplingInputs, top_logprobs: int
    ) -> SampledRows:
        """Samples the next token for rows that have run in this step."""
        logprobs = self._logprobs(weights, rows)
        size = rows.padded_size
        on_device = SamplingInputs(
            self._to_device(inputs.temperature, size, fill=1),
            self._to_device(inputs.top_k, size),
            self._to_device(inputs.top_p, size, fill=1),
            self._to_device(inputs.noise, size, fill=1),
        )
        tokens, token_logprobs = _sample(logprobs, on_device)
        return SampledRows(
            self._to_host(tokens, rows),
            self._to_host(token_logprobs, rows),
            self._top_logprobs(logprobs, rows, top_logprobs),
        )

    def prompt_logprobs(
        self, weights: Params, rows: BatchRows, query: LogprobQuery
    ) -> LogprobResult:
        """Answers a query about rows that have run in this step."""
        logprobs = self._logprobs(weights, rows)
        alternatives = self._sample_alternatives(logprobs, rows, query)
        return LogprobResult(
            self._token_logprobs(logprobs, rows, query.tokens),
            self._top_logprobs(logprobs, rows, query.top_k),
            alternatives,
        )

    def _with_lora_inputs(self, weights: Params, rows: BatchRows) -> Params:
        if rows.rank_ranges is None:
            inputs = {LORA_SCALE: self._mesh.to_device(rows.lora_scales)}
        else:
            inputs = {
                LORA_SCALE: self._to_device(rows.lora_scales, rows.padded_size),
                RANK_RANGES: self._to_device(rows.rank_ranges, rows.padded_size),
            }
        return [tensors | inputs for tensors in weights]

    def _logprobs(self, weights: Params, rows: BatchRows) -> jax.Array:
        """Runs the head on the rows' stored outputs, and returns [padded_size, vocab_size]."""
        weights = self._with_lora_inputs(weights, rows)
        tensors = self._model.layer_tensors(weights, EMBEDDING_AND_HEADS)
        indices = self._to_device(rows.indices, rows.padded_size)
        logprobs: jax.Array = _head_logprobs(
            self._model.static, tensors, self._step_hidden, indices
        )
        return logprobs

    def _token_logprobs(self, logprobs: jax.Array, rows: BatchRows, tokens: Array) -> Array:
        num_columns = tokens.shape[1]
        if num_columns > _MAX_GATHERED_COLUMNS:
            return np.take_along_axis(self._to_host(logprobs, rows), tokens, 1)
        token_parts = self._split_columns(tokens.astype(np.int32), rows)
        parts = [_gather_logprobs(logprobs, part) for part in token_parts]
        return self._join_columns(parts, rows, num_columns)

    def _top_logprobs(
        self, logprobs: jax.Array, rows: BatchRows, count: int
    ) -> ScoredTokens | None:
        if not count:
            return None
        # The count is rounded up to one of two, since each count is a program to compile.
        compiled_count = _COLUMNS_PER_CALL if count <= _COLUMNS_PER_CALL else MAX_TOP_LOGPROBS
        values, tokens = _top_k(logprobs, min(compiled_count, logprobs.shape[1]))
        top_tokens = self._to_host(tokens, rows)[:, :count].astype(np.int64)
        return ScoredTokens(top_tokens, self._to_host(values, rows)[:, :count])

    def _sample_alternatives(
        self, logprobs: jax.Array, rows: BatchRows, query: LogprobQuery
    ) -> ScoredTokens | None:
        """Samples a token at each of the query's quantiles, or returns None if it has none."""
        count = query.quantiles.shape[1]
        if not count:
            return None
        temperature = self._mesh.to_device(np.full(rows.padded_size, query.temperature, np.float32))
        quantile_parts = self._split_columns(query.quantiles.astype(np.float32), rows)
        parts = [_sample_at_quantiles(logprobs, part, temperature) for part in quantile_parts]
        token_parts, logprob_parts = zip(*parts, strict=True)
        return ScoredTokens(
            self._join_columns(token_parts, rows, count),
            self._join_columns(logprob_parts, rows, count),
        )

    def _to_device(self, array: Array, size: int, *, fill: int = 0) -> jax.Array:
        """Pads an array to `size` rows, and replicates it on the devices."""
        return self._mesh.to_device(pad_rows(array, size, fill))

    def _to_host(self, x: jax.Array, rows: BatchRows) -> Array:
        return self._mesh.to_host(x)[: len(rows.indices)]

    def _split_columns(self, array: Array, rows: BatchRows) -> list[jax.Array]:
        """Cuts an array into device arrays of a fixed width, so any width runs the same program."""
        padded = np.pad(array, ((0, 0), (0, -array.shape[1] % _COLUMNS_PER_CALL)))
        parts = np.split(padded, padded.shape[1] // _COLUMNS_PER_CALL, 1)
        return [self._to_device(part, rows.padded_size) for part in parts]

    def _join_columns(self, parts: Sequence[jax.Array], rows: BatchRows, num_columns: int) -> Array:
        return np.concatenate([self._to_host(part, rows) for part in parts], 1)[:, :num_columns]


@functools.partial(jax.jit, static_argnums=0, donate_argnames="step_hidden")
def _store_rows(
    static: StaticConfig, step_hidden: jax.Array, indices: jax.Array, hidden_states: jax.Array
) -> jax.Array:
    return static.mesh.constrain(step_hidden.at[indices].set(hidden_states, mode="drop"))


@functools.partial(jax.jit, static_argnums=0)
def _head_logprobs(
    static: StaticConfig, tensors: Tensors, step_hidden: jax.Array, indices: jax.Array
) -> jax.Array:
    logits = EmbeddingAndHeads(Scope(static, tensors)).logits(step_hidden[indices])
    # Sampling reads along a whole row many times, so the vocabulary is not left sharded.
    logits = static.mesh.constrain(logits, static.mesh.token_axis(len(indices)))
    return jax.nn.log_softmax(logits)
