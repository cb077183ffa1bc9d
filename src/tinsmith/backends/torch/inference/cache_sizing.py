"""Sizes the sampler's KV cache from a model's shapes, for the sampler and the memory estimate.

Throughout, `available` is the bytes of the device that the weights leave.
"""

import math
from collections.abc import Iterable

import torch

from tinsmith.backends.common.memory_budget import cache_capacity, step_limits
from tinsmith.backends.common.settings import BackendSettings
from tinsmith.backends.torch.attention.interface import AttentionShape
from tinsmith.backends.torch.model import TorchModel
from tinsmith.core.errors import UserError

_FRAGMENTATION_SLACK = 0.03  # A fraction of the GPU memory that the weights leave.
_LOGIT_COPIES = 4  # A full batch's logits exist in the step itself, and in the graphs of all sizes.
_DEQUANTIZED_COPIES = 2  # Of a 4-bit weight: one in the step itself, and one in the graphs' pool.
_SHORT_SEQUENCE_TOKENS = 256
_MIN_SEQUENCES = 64
# If it can, training leaves this fraction of the cache's capacity for requests that arrive.
MIN_CACHE_FRACTION = 0.05


def token_bytes(model: TorchModel) -> int:
    """Returns the bytes that one token takes in the cache."""
    if not model.is_packed:
        # Even if the cache does not grow with the tokens, each prompt token has a hidden state.
        return model.cache_bytes_per_token or model.hidden_size * model.dtype.itemsize
    return keys_and_values_bytes(model.attention_shapes.values(), model.dtype)


def keys_and_values_bytes(layers: Iterable[AttentionShape], dtype: torch.dtype) -> int:
    """Returns one token's keys and values in these layers. A sliding window saves none of them."""
    entries = sum(shape.kv_heads * (shape.key_dim + shape.value_dim) for shape in layers)
    return entries * dtype.itemsize


def fixed_state_tokens(model: TorchModel) -> int:
    """Returns the size, in tokens, of the state that a sequence has whatever its length."""
    return math.ceil(model.cache_bytes_per_sequence / token_bytes(model))


def paged_step_limits(
    model: TorchModel, settings: BackendSettings, available: int
) -> tuple[int, int]:
    """Returns the most sequences and the most prompt tokens in one step on the fast path.

    Each possible sequence takes working memory from the cache. So by default a small GPU has no
    more of them than its cache could serve.
    """
    on_cpu = model.device.type == "cpu"
    max_sequences, prefill_tokens = step_limits(settings, on_cpu=on_cpu)
    if not on_cpu and not settings.max_batch_sequences:
        servable = available / token_bytes(model) / _SHORT_SEQUENCE_TOKENS
        while max_sequences > max(servable, _MIN_SEQUENCES):
            max_sequences //= 2
    return max_sequences, prefill_tokens


def working_bytes(model: TorchModel, settings: BackendSettings, available: int) -> int:
    """Returns the bytes that a paged cache must leave free on a GPU, for the largest step."""
    if model.device.type == "cpu" or not model.is_packed:
        return 0
    max_sequences, prefill_tokens = paged_step_limits(model, settings, available)
    sizes = model.activation_sizes
    activations = (max_sequences + prefill_tokens) * sizes.layer_bytes
    weights = _DEQUANTIZED_COPIES * sizes.dequantized_bytes
    logits = _LOGIT_COPIES * max_sequences * model.info.vocab_size * torch.float32.itemsize
    # While the cache is resized, one layer's keys are held twice.
    resizing = available / (2 * len(model.attention_shapes))
    return math.ceil(activations + weights + logits + resizing + _FRAGMENTATION_SLACK * available)


def capacity(
    model: TorchModel, settings: BackendSettings, available: int, *, elastic: bool = True
) -> int:
    """Returns the most tokens that the cache may hold, or raises `UserError` if it cannot fit.

    With `elastic`, a paged cache may by default grow to fill a GPU.
    """
    on_cpu = model.device.type == "cpu"
    cache_bytes = available - working_bytes(model, settings, available)
    fitting_tokens = cache_bytes // token_bytes(model) - fixed_state_tokens(model)
    if fitting_tokens < 1:
        raise UserError(
            f"there is no memory left for a KV cache, beside the weights of {model.info.name}"
        )
    if model.is_packed and elastic and not on_cpu and not settings.kv_cache_tokens:
        return fitting_tokens
    return cache_capacity(
        settings,
        fitting_tokens,
        model.info.context_length,
        on_cpu=on_cpu,
        fixed_state_tokens=fixed_state_tokens(model),
    )
