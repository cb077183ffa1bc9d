"""How large the KV cache and a sampling step are."""

from tinsmith.backends.settings import Settings
from tinsmith.core.errors import UserError

_CACHE_SHARE = 0.3  # of the memory that is free at start-up


def step_limits(settings: Settings, *, on_cpu: bool) -> tuple[int, int]:
    """The most lanes in a step, and the most prompt tokens."""
    lanes, tokens = (128, 512) if on_cpu else (512, 4096)
    return settings.max_batch_sequences or lanes, settings.prefill_tokens or tokens


def cache_capacity(settings: Settings, fitting: int, context_length: int, *, on_cpu: bool, lane_tokens: int = 0) -> int:
    """In tokens, of which the free memory holds `fitting`. Each lane after the first takes `lane_tokens` besides."""
    if (setting := settings.kv_cache_tokens) is None:
        lanes, _ = step_limits(settings, on_cpu=on_cpu)
        wanted = max(2**15 if on_cpu else 2**20, context_length) + (lanes - 1) * lane_tokens
        return min(int(_CACHE_SHARE * fitting), wanted)
    if setting > fitting:
        raise UserError(f"kv_cache_tokens is {setting}, but the free memory holds only {fitting}")
    return setting
