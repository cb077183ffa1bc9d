"""Reads [rows, vocabulary] log-probabilities on the device. Every setting is data, so changing one compiles nothing."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from tinsmith.inference.gumbel import BLOCK, LOWEST_TEMPERATURE

_ABOVE_ONE = 0x40000000  # the bits of 2.0


class Dice(NamedTuple):
    """How each row draws, in arrays on the host or the device."""

    temperature: Any
    top_k: Any  # 0 keeps every token
    top_p: Any
    times: Any  # from `exponential_noise`


def draw(logprobs: Array, dice: Dice) -> tuple[Array, Array]:
    """A token for each row, by temperature, then top-k, then top-p; and its log-probability."""
    weights = _heat(logprobs, dice.temperature)

    def cut(turn: Array, weights: Array) -> Array:
        by_count = (turn == 0) & cuts_count
        needed = jnp.where(
            by_count, dice.top_k, jnp.where(dice.top_p < 1, dice.top_p * weights.sum(1), 0)
        )
        return _keep_best(weights, needed, by_count)

    cuts_count, cuts_mass = jnp.any(dice.top_k > 0), jnp.any(dice.top_p < 1)
    weights = jax.lax.fori_loop(0, cuts_count.astype(int) + cuts_mass, cut, weights)
    tokens = jnp.minimum(_race(weights, dice.times), logprobs.shape[1] - 1)
    tokens = jnp.where(dice.temperature == 0, logprobs.argmax(1), tokens)
    return tokens, look_up(logprobs, tokens[:, None])[:, 0]


def draw_many(logprobs: Array, points: Array, temperature: Array) -> tuple[Array, Array]:
    """A token for each of the [rows, draws] points of a `LogprobQuery`, and its log-probability."""
    blocks = _blocks(_heat(logprobs, temperature))
    # In two levels, since a float32 sum over the whole vocabulary would lose the rare tokens.
    masses = blocks.sum(2)
    levels = points * masses.sum(1, keepdims=True)
    block, rest = _reach(masses[:, None], levels)
    within, _ = _reach(jnp.take_along_axis(blocks, block[..., None], 1), rest)
    tokens = jnp.where(
        temperature[:, None] == 0, logprobs.argmax(1, keepdims=True), block * BLOCK + within
    )
    return tokens, look_up(logprobs, tokens)


def look_up(logprobs: Array, tokens: Array) -> Array:
    return jnp.take_along_axis(logprobs, tokens, 1, mode="clip")


def _heat(logprobs: Array, temperature: Array) -> Array:
    """In proportion to the probabilities, with the likeliest at 1."""
    return jnp.exp(
        (logprobs - logprobs.max(1, keepdims=True))
        / jnp.maximum(temperature, LOWEST_TEMPERATURE)[:, None]
    )


def _keep_best(weights: Array, needed: Array, by_count: Array) -> Array:
    """Keeps the fewest that reach the count or the mass `needed`, and any that tie with the last. Zero keeps them all.

    It finds the floor a bit at a time, as floats are ordered like their bits. That is far faster than a sort.
    """

    def try_bit(index: Array, floor: Array) -> Array:
        higher = floor | (_ABOVE_ONE >> index)
        reached = jnp.where(bits >= higher[:, None], jnp.where(by_count, 1, weights), 0).sum(1)
        return jnp.where((reached >= needed) & (needed > 0), higher, floor)

    bits = jax.lax.bitcast_convert_type(weights, jnp.int32)
    floor = jax.lax.fori_loop(
        1, _ABOVE_ONE.bit_length(), try_bit, jnp.zeros(len(weights), jnp.int32)
    )
    return jnp.where(bits >= floor[:, None], weights, 0)


def _blocks(weights: Array) -> Array:
    return jnp.pad(weights, ((0, 0), (0, -weights.shape[1] % BLOCK))).reshape(
        len(weights), -1, BLOCK
    )


def _race(weights: Array, times: Array) -> Array:
    blocks = _blocks(weights)
    block = (blocks.sum(2) / times[:, BLOCK:]).argmax(1)
    return block * BLOCK + (blocks[jnp.arange(len(block)), block] / times[:, :BLOCK]).argmax(1)


def _reach(weights: Array, levels: Array) -> tuple[Array, Array]:
    """Where the running sum of the last axis reaches each level, and what is left of the level at that entry's start.

    That entry is never a zero, whatever the rounding.
    """
    before = weights.cumsum(-1) - weights
    passed = (weights > 0) & ((before < levels[..., None]) | (before <= 0))
    index = jnp.where(passed, jnp.arange(weights.shape[-1]), 0).max(-1)
    return index, levels - jnp.where(passed, before, 0).max(-1)
