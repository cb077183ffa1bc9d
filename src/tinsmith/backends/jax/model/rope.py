"""Rotary positions, with the ways of stretching them that do not depend on a batch's length."""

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
    frequencies: tuple[float, ...]
    gain: float
    paired: bool  # whether neighbouring entries turn together, and not the two halves

    @classmethod
    def of(cls, settings: Mapping[str, Any], size: int, context: int, *, paired: bool) -> "Rope":
        # Rounded to fp32 where `transformers` rounds, since a position multiplies any difference.
        exponents = np.arange(0, size, 2, dtype=np.float32) / size
        frequencies = 1 / (settings["rope_theta"] ** exponents.astype(np.float64)).astype(
            np.float32
        )
        kind, gain = settings["rope_type"], 1.0
        if kind != "default":
            original = settings.get("original_max_position_embeddings", context)
            factor = settings.get("factor") or context / original
            kept = np.zeros_like(
                frequencies
            )  # how far each frequency escapes being slowed by the factor
            if kind == "llama3":
                low, high = settings["low_freq_factor"], settings["high_freq_factor"]
                kept = np.clip((original * frequencies / (2 * math.pi) - low) / (high - low), 0, 1)
            elif kind == "yarn":
                kept, gain = _yarn_kept(settings, size, original), _yarn_gain(settings, factor)
            frequencies = frequencies * kept + frequencies / factor * (1 - kept)
        return cls(tuple(frequencies.tolist()), gain, paired)

    def turns(self, positions: jax.Array) -> jax.Array:
        """[tokens, 2, size / 2]: the cosines and the sines, which every layer shares."""
        angles = positions.astype(jnp.float32)[:, None] * np.array(self.frequencies, np.float32)
        return self.gain * jnp.stack([jnp.cos(angles), jnp.sin(angles)], 1)

    def rotate(self, x: jax.Array, turns: jax.Array) -> jax.Array:
        """`x` is [tokens, heads, size]."""
        cos, sin = turns[:, :1], turns[:, 1:]
        first, second = (
            jnp.unstack(x.reshape(*x.shape[:2], -1, 2), axis=-1)
            if self.paired
            else jnp.split(x, 2, -1)
        )
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1).astype(
            x.dtype
        )


def latent_gain(settings: Mapping[str, Any]) -> float:
    """What stretching multiplies the scores of latent attention by."""
    if settings["rope_type"] == "default" or not settings.get("mscale_all_dim"):
        return 1.0
    return _magnitude(settings["factor"], settings["mscale_all_dim"]) ** 2


def _yarn_kept(settings: Mapping[str, Any], size: int, original: int) -> Array:
    def index_of(rotations: float) -> float:
        return (
            size
            * math.log(original / (2 * math.pi * rotations))
            / (2 * math.log(settings["rope_theta"]))
        )

    low, high = index_of(settings.get("beta_fast") or 32), index_of(settings.get("beta_slow") or 1)
    if settings.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, size - 1)
    slowed = (np.arange(size // 2, dtype=np.float32) - low) / (high - low or 1e-3)
    kept: Array = 1 - slowed.clip(0, 1)
    return kept


def _yarn_gain(settings: Mapping[str, Any], factor: float) -> float:
    if (stated := settings.get("attention_factor")) is not None:
        return float(stated)
    if settings.get("mscale") and settings.get("mscale_all_dim"):
        return _magnitude(factor, settings["mscale"]) / _magnitude(
            factor, settings["mscale_all_dim"]
        )
    return _magnitude(factor, 1)


def _magnitude(factor: float, slope: float) -> float:
    return 1 + 0.1 * slope * math.log(max(factor, 1))
