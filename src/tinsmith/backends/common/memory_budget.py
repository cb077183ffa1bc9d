"""Says how much of a device's memory goes to training, and how much to the sampler's KV cache."""

import abc

from tinsmith.backends.common.settings import BackendSettings
from tinsmith.core.errors import UserError

_TRAINING_SHARE = 0.7  # of the free memory
_KV_CACHE_SHARE = 0.3  # of the memory that is free at start-up


class MemoryBudget(abc.ABC):
    """The memory that training may use on one device."""

    @property
    @abc.abstractmethod
    def on_cpu(self) -> bool: ...

    @abc.abstractmethod
    def free(self) -> float:
        """Returns the bytes that could be allocated now, or taken back from a cache."""

    @property
    def default_micro_batch_tokens(self) -> int:
        """The size of a micro-batch when memory is plentiful."""
        return 1024 if self.on_cpu else 16384

    def usable(self) -> float:
        """Returns the bytes that training may plan to use, which leaves a margin for error."""
        return _TRAINING_SHARE * self.free()


def step_limits(settings: BackendSettings, *, on_cpu: bool) -> tuple[int, int]:
    """Returns the most sequences and the most prompt tokens in one sampling step."""
    max_sequences = settings.max_batch_sequences or (128 if on_cpu else 512)
    prefill_tokens = settings.prefill_tokens or (512 if on_cpu else 4096)
    return max_sequences, prefill_tokens


def cache_capacity(
    settings: BackendSettings,
    tokens_that_fit: int,
    context_length: int,
    *,
    on_cpu: bool,
    fixed_state_tokens: int = 0,
) -> int:
    """Returns the KV cache's size in tokens, given how many would fill the free memory.

    `fixed_state_tokens` is the size, in tokens, of a state that each sequence needs whatever its
    length. Raises `UserError` if the `kv_cache_tokens` setting does not fit.
    """
    configured = settings.kv_cache_tokens
    if configured is None:
        max_sequences, _ = step_limits(settings, on_cpu=on_cpu)
        default_tokens = max(2**15 if on_cpu else 2**20, context_length)
        wanted = default_tokens + (max_sequences - 1) * fixed_state_tokens
        return min(int(_KV_CACHE_SHARE * tokens_that_fit), wanted)
    if configured > tokens_that_fit:
        raise UserError(
            f"kv_cache_tokens is {configured}, but the free memory holds only {tokens_that_fit}"
        )
    return configured
