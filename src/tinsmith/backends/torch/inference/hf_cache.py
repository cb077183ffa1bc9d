"""Measures a `transformers` cache, and joins rows of several such caches into one.

The joining reaches into the attributes of the cache's layers. `ModelCheck.check_joined_caches`
proves at start-up that it works for the model at hand.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tinsmith.core.errors import UserError

# The layers whose whole state `join_caches` knows. A subclass may hold more, so it does not count.
_KNOWN_LAYERS = {
    "DynamicLayer",
    "DynamicSlidingWindowLayer",
    "LinearAttentionLayer",
    "LinearAttentionAndFullAttentionLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer",
    "DummyLayer",
}


def cache_bytes(cache: object) -> int:
    """Returns the bytes of all the tensors within an object, whatever its structure."""
    if isinstance(cache, Tensor):
        return cache.nbytes
    if isinstance(cache, dict):
        return cache_bytes(list(cache.values()))
    if isinstance(cache, list | tuple):
        return sum(map(cache_bytes, cache))
    return cache_bytes(getattr(cache, "__dict__", ()))


def join_caches(caches: Sequence[Any], rows: Sequence[Tensor], length: int) -> Any:
    """Returns one cache with the `rows[i]` of each `caches[i]`, left-padded to `length` tokens.

    The caches are consumed a layer at a time, so that there is never a second copy of them all.
    Raises `UserError` for an unknown kind of layer.
    """
    for layers in zip(*(cache.layers for cache in caches), strict=True):
        joined = layers[0]
        if type(joined).__name__ not in _KNOWN_LAYERS:
            raise UserError(f"its cache has a {type(joined).__name__}")
        for name in ("keys", "values", "conv_states", "recurrent_states"):
            if getattr(joined, name, None) is not None:
                states = [vars(layer).pop(name) for layer in layers]
                if name in ("keys", "values"):
                    states = _pad_left(states, length)
                setattr(joined, name, _gather_rows(states, rows))
        if hasattr(joined, "cumulative_length"):
            joined.cumulative_length = length
        if hasattr(joined, "cumulative_length_linear"):
            joined.cumulative_length_linear.fill_(length)
    return caches[0]


def _pad_left(states: list[Tensor], length: int) -> list[Tensor]:
    """Pads or trims [rows, heads, tokens, head_dim] tensors on the left, to the same length."""
    # A sliding window's layer holds fewer than `length` tokens.
    num_tokens = min(length, max(state.shape[-2] for state in states))
    padded = []
    for state in states:
        padding = num_tokens - state.shape[-2]
        padded.append(functional.pad(state, (0, 0, padding, 0)) if padding else state)
    return padded


def _gather_rows(states: list[Any], rows: Sequence[Tensor]) -> Any:
    """Concatenates the `rows[i]` of each `states[i]`, which is a tensor, a dict of them or None."""
    if isinstance(states[0], dict):
        return {key: _gather_rows([state[key] for state in states], rows) for key in states[0]}
    if states[0] is None:
        return None
    selected = [state.index_select(0, index) for state, index in zip(states, rows, strict=True)]
    return torch.cat(selected)
