"""How large the KV cache and a sampling step are."""

from tinsmith.backends.common.settings import BackendSettings
from tinsmith.core.errors import UserError

_CACHE_SHARE = 0.3  # of the memory that is free at start-up


def step_limits(settings: BackendSettings, *, on_cpu: bool) -> tuple[int, int]:
    """The most sequences in a step, and the most prompt tokens."""
    sequences, tokens = (128, 512) if on_cpu else (512, 4096)
    return settings.max_batch_sequences or sequences, settings.prefill_tokens or tokens


def cache_capacity(
    settings: BackendSettings,
    fitting: int,
    context_length: int,
    *,
    on_cpu: bool,
    sequence_tokens: int = 0,
) -> int:
    """Returns tokens, of which memory holds `fitting`. Each sequence after the first takes `sequence_tokens` too."""
    if (setting := settings.kv_cache_tokens) is None:
        sequences, _ = step_limits(settings, on_cpu=on_cpu)
        wanted = max(2**15 if on_cpu else 2**20, context_length) + (sequences - 1) * sequence_tokens
        return min(int(_CACHE_SHARE * fitting), wanted)
    if setting > fitting:
        raise UserError(f"kv_cache_tokens is {setting}, but the free memory holds only {fitting}")
    return setting
