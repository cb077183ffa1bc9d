"""Rotary position embeddings, with the scalings that do not depend on a batch's length."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tinsmith.core.training import Array

ROPE_TYPES = ("default", "linear", "llama3", "yarn")


@dataclass(frozen=True)
class Rope:
    """A model's rotary embedding. It is hashable, so that it can be part of a static argument."""

    inv_freq: tuple[float, ...]
    attention_factor: float  # multiplies the cosines and the sines
    interleaved: bool  # whether each pair is two neighbouring entries, and not one from each half

    @classmethod
    def from_parameters(
        cls, parameters: Mapping[str, Any], dim: int, max_positions: int, *, interleaved: bool
    ) -> "Rope":
        """Builds the embedding for `dim` entries from a config's `rope_parameters`."""
        # Values are rounded to fp32 where `transformers` rounds, since a position multiplies any
        # difference.
        exponents = np.arange(0, dim, 2, dtype=np.float32) / dim
        positions_per_radian = parameters["rope_theta"] ** exponents.astype(np.float64)
        inv_freq = 1 / positions_per_radian.astype(np.float32)
        rope_type = parameters["rope_type"]
        if rope_type == "default":
            return cls(tuple(inv_freq.tolist()), 1.0, interleaved)

        original_positions = parameters.get("original_max_position_embeddings", max_positions)
        factor = parameters.get("factor") or max_positions / original_positions
        attention_factor = 1.0
        # A frequency is divided by the factor where `unscaled` is 0, and unchanged where it is 1.
        if rope_type == "llama3":
            unscaled = _llama3_ramp(parameters, inv_freq, original_positions)
        elif rope_type == "yarn":
            unscaled = _yarn_ramp(parameters, dim, original_positions)
            attention_factor = _yarn_attention_factor(parameters, factor)
        else:
            unscaled = np.zeros_like(inv_freq)
        inv_freq = inv_freq * unscaled + inv_freq / factor * (1 - unscaled)
        return cls(tuple(inv_freq.tolist()), attention_factor, interleaved)

    def cos_sin(self, positions: jax.Array) -> jax.Array:
        """Returns the cosines and the sines, [tokens, 2, dim / 2], which every layer shares."""
        angles = positions.astype(jnp.float32)[:, None] * np.array(self.inv_freq, np.float32)
        return self.attention_factor * jnp.stack([jnp.cos(angles), jnp.sin(angles)], 1)

    def apply(self, x: jax.Array, cos_sin: jax.Array) -> jax.Array:
        """Rotates `x`, which is [tokens, heads, dim].

        Interleaved pairs come out split into halves. Queries and keys are reordered alike, so their
        products do not change.
        """
        cos = cos_sin[:, :1]
        sin = cos_sin[:, 1:]
        if self.interleaved:
            x1, x2 = jnp.unstack(x.reshape(*x.shape[:2], -1, 2), axis=-1)
        else:
            x1, x2 = jnp.split(x, 2, -1)
        rotated = jnp.concatenate([x1 * cos - x2 * sin, x2 * cos + x1 * sin], -1)
        return rotated.astype(x.dtype)


def mla_scale_correction(parameters: Mapping[str, Any]) -> float:
    """Returns the factor by which RoPE scaling multiplies the scores of latent attention."""
    if parameters["rope_type"] == "default" or not parameters.get("mscale_all_dim"):
        return 1.0
    return _yarn_mscale(parameters["factor"], parameters["mscale_all_dim"]) ** 2


def _llama3_ramp(parameters: Mapping[str, Any], inv_freq: Array, original_positions: int) -> Array:
    """Returns how much of each frequency stays unscaled, from 0 to 1, as in Llama 3."""
    low = parameters["low_freq_factor"]
    high = parameters["high_freq_factor"]
    rotations = original_positions * inv_freq / (2 * math.pi)
    ramp: Array = np.clip((rotations - low) / (high - low), 0, 1)
    return ramp


def _yarn_ramp(parameters: Mapping[str, Any], dim: int, original_positions: int) -> Array:
    """Returns how much of each frequency stays unscaled, from 0 to 1, as in YaRN."""

    def index_with(rotations: float) -> float:
        """Returns the index of the frequency that rotates this often in the original context."""
        log_period = math.log(original_positions / (2 * math.pi * rotations))
        return dim * log_period / (2 * math.log(parameters["rope_theta"]))

    low = index_with(parameters.get("beta_fast") or 32)
    high = index_with(parameters.get("beta_slow") or 1)
    if parameters.get("truncate", True):
        low = math.floor(low)
        high = math.ceil(high)
    low = max(low, 0)
    high = min(high, dim - 1)
    scaled = (np.arange(dim // 2, dtype=np.float32) - low) / (high - low or 1e-3)
    ramp: Array = 1 - scaled.clip(0, 1)
    return ramp


def _yarn_attention_factor(parameters: Mapping[str, Any], factor: float) -> float:
    if parameters.get("attention_factor") is not None:
        return float(parameters["attention_factor"])
    mscale = parameters.get("mscale")
    mscale_all_dim = parameters.get("mscale_all_dim")
    if mscale and mscale_all_dim:
        return _yarn_mscale(factor, mscale) / _yarn_mscale(factor, mscale_all_dim)
    return _yarn_mscale(factor, 1)


def _yarn_mscale(factor: float, mscale: float) -> float:
    return 1 + 0.1 * mscale * math.log(max(factor, 1))
