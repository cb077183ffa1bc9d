"""Measures a model's own cache, and gathers rows of several such caches into one."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tinsmith.core.errors import UserError

# Layers whose whole state is what `join` gathers. A subclass may hold more, so these are matched exactly.
_KNOWN_LAYERS = {
    "DynamicLayer",
    "DynamicSlidingWindowLayer",
    "LinearAttentionLayer",
    "LinearAttentionAndFullAttentionLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer",
    "DummyLayer",
}


def cache_bytes(held: object) -> int:
    """Of all the tensors in it, whatever its make."""
    if isinstance(held, Tensor):
        return held.nbytes
    if isinstance(held, dict):
        return cache_bytes(list(held.values()))
    if isinstance(held, list | tuple):
        return sum(map(cache_bytes, held))
    return cache_bytes(getattr(held, "__dict__", ()))


def join(caches: Sequence[Any], rows: Sequence[Tensor], width: int) -> Any:
    """The given rows of each cache, with keys padded on the left to end at `width`.

    The caches are used up a layer at a time, so that there is never a second copy of them all.
    """
    for layers in zip(*(cache.layers for cache in caches), strict=True):
        joined = layers[0]
        if type(joined).__name__ not in _KNOWN_LAYERS:
            raise UserError(f"its cache has a {type(joined).__name__}")
        for name in ("keys", "values", "conv_states", "recurrent_states"):
            if getattr(joined, name, None) is not None:
                parts = [vars(layer).pop(name) for layer in layers]
                setattr(
                    joined,
                    name,
                    _gather(_aligned(parts, width) if name in ("keys", "values") else parts, rows),
                )
        if hasattr(joined, "cumulative_length"):
            joined.cumulative_length = width
        if hasattr(joined, "cumulative_length_linear"):
            joined.cumulative_length_linear.fill_(width)
    return caches[0]


def _aligned(parts: list[Tensor], width: int) -> list[Tensor]:
    """Each is [rows, heads, tokens, width of a head]. A sliding window holds fewer than `width` tokens."""
    kept = min(width, max(part.shape[-2] for part in parts))
    return [
        part if part.shape[-2] == kept else functional.pad(part, (0, 0, kept - part.shape[-2], 0))
        for part in parts
    ]


def _gather(parts: list[Any], rows: Sequence[Tensor]) -> Any:
    if isinstance(parts[0], dict):
        return {key: _gather([part[key] for part in parts], rows) for key in parts[0]}
    if parts[0] is None:
        return None
    return torch.cat([part.index_select(0, own) for part, own in zip(parts, rows, strict=True)])
