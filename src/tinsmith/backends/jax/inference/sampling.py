"""Samples tokens from [rows, vocab_size] log-probabilities, on the device.

Every setting is an array, so changing one compiles nothing. A token's *weight* here is its
probability after temperature, up to a factor for the whole row.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from tinsmith.inference.gumbel import BLOCK, LOWEST_TEMPERATURE

_BITS_OF_TWO = 0x40000000  # the fp32 value 2.0, which is above every weight


class SamplingInputs(NamedTuple):
    """Each row's sampling settings and random numbers, in arrays on the host or on the device."""

    temperature: Any  # 0 is greedy
    top_k: Any  # 0 keeps every token
    top_p: Any
    noise: Any  # from `exponential_noise`


def sample(logprobs: Array, inputs: SamplingInputs) -> tuple[Array, Array]:
    """Returns each row's token, by temperature, then top-k, then top-p, and its log-probability."""
    weights = _apply_temperature(logprobs, inputs.temperature)
    uses_top_k = jnp.any(inputs.top_k > 0)
    uses_top_p = jnp.any(inputs.top_p < 1)

    def apply_filter(index: Array, weights: Array) -> Array:
        is_top_k = (index == 0) & uses_top_k
        top_p_mass = jnp.where(inputs.top_p < 1, inputs.top_p * weights.sum(1), 0)
        return _keep_top(weights, jnp.where(is_top_k, inputs.top_k, top_p_mass), is_top_k)

    # A loop skips a filter that no row uses, with only one copy of the search to compile.
    num_filters = uses_top_k.astype(int) + uses_top_p
    weights = jax.lax.fori_loop(0, num_filters, apply_filter, weights)
    tokens = jnp.minimum(_gumbel_max(weights, inputs.noise), logprobs.shape[1] - 1)
    tokens = jnp.where(inputs.temperature == 0, logprobs.argmax(1), tokens)
    return tokens, gather_logprobs(logprobs, tokens[:, None])[:, 0]


def sample_at_quantiles(
    logprobs: Array, quantiles: Array, temperature: Array
) -> tuple[Array, Array]:
    """Returns the token at each of the [rows, samples] `quantiles`, and its log-probability."""
    # The search has two levels, since an fp32 sum over the whole vocabulary would lose rare tokens.
    blocks = _to_blocks(_apply_temperature(logprobs, temperature))
    block_masses = blocks.sum(2)
    levels = quantiles * block_masses.sum(1, keepdims=True)
    block, level_in_block = _search_cumsum(block_masses[:, None], levels)
    offset, _ = _search_cumsum(jnp.take_along_axis(blocks, block[..., None], 1), level_in_block)
    greedy_tokens = logprobs.argmax(1, keepdims=True)
    tokens = jnp.where(temperature[:, None] == 0, greedy_tokens, block * BLOCK + offset)
    return tokens, gather_logprobs(logprobs, tokens)


def gather_logprobs(logprobs: Array, tokens: Array) -> Array:
    return jnp.take_along_axis(logprobs, tokens, 1, mode="clip")


def _apply_temperature(logprobs: Array, temperature: Array) -> Array:
    """Returns weights, with 1 for each row's likeliest token."""
    shifted = logprobs - logprobs.max(1, keepdims=True)
    return jnp.exp(shifted / jnp.maximum(temperature, LOWEST_TEMPERATURE)[:, None])


def _keep_top(weights: Array, needed: Array, by_count: Array) -> Array:
    """Keeps each row's largest weights, and zeroes the others.

    With `by_count` it keeps `needed` of them (top-k), and without, the fewest that sum to `needed`
    (top-p). Ties with the last one are kept too, and a `needed` of zero keeps everything. Positive
    floats are ordered like their bits, so the threshold is found a bit at a time, which is far
    faster than a sort.
    """
    weight_bits = jax.lax.bitcast_convert_type(weights, jnp.int32)

    def try_bit(index: Array, threshold: Array) -> Array:
        candidate = threshold | (_BITS_OF_TWO >> index)
        is_kept = weight_bits >= candidate[:, None]
        reached = jnp.where(is_kept, jnp.where(by_count, 1, weights), 0).sum(1)
        return jnp.where((reached >= needed) & (needed > 0), candidate, threshold)

    zeros = jnp.zeros(len(weights), jnp.int32)
    threshold = jax.lax.fori_loop(1, _BITS_OF_TWO.bit_length(), try_bit, zeros)
    return jnp.where(weight_bits >= threshold[:, None], weights, 0)


def _to_blocks(weights: Array) -> Array:
    """Pads [rows, vocab_size] with zeros and reshapes it to [rows, blocks, BLOCK]."""
    padded = jnp.pad(weights, ((0, 0), (0, -weights.shape[1] % BLOCK)))
    return padded.reshape(len(weights), -1, BLOCK)


def _gumbel_max(weights: Array, noise: Array) -> Array:
    """Samples a block of the vocabulary and then a token in it; see `inference/gumbel.py`."""
    blocks = _to_blocks(weights)
    block = (blocks.sum(2) / noise[:, BLOCK:]).argmax(1)
    block_weights = blocks[jnp.arange(len(block)), block]
    return block * BLOCK + (block_weights / noise[:, :BLOCK]).argmax(1)


def _search_cumsum(weights: Array, levels: Array) -> tuple[Array, Array]:
    """Returns where the last axis's running sum reaches each level, and how far into that entry.

    The entry's weight is never zero, whatever the rounding.
    """
    sum_before = weights.cumsum(-1) - weights
    is_reached = (weights > 0) & ((sum_before < levels[..., None]) | (sum_before <= 0))
    index = jnp.where(is_reached, jnp.arange(weights.shape[-1]), 0).max(-1)
    return index, levels - jnp.where(is_reached, sum_before, 0).max(-1)
