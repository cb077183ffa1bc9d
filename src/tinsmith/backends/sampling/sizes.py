"""How large the KV cache and a sampling step are, unless the settings say."""

from typing import NamedTuple

from tinsmith.core.errors import UserError

_CACHE_SHARE = 0.3  # of the memory that is free at start-up


class Sizes(NamedTuple):
    sequences: int
    prefill_tokens: int
    cache_tokens: int  # or the model's context, if that is longer


def usual_sizes(*, on_cpu: bool) -> Sizes:
    return Sizes(128, 512, 2**15) if on_cpu else Sizes(512, 4096, 2**20)


def cache_capacity(setting: int | None, wanted: int, fitting: int) -> int:
    """In tokens. The free memory would hold `fitting` of them."""
    if setting is None:
        return min(int(_CACHE_SHARE * fitting), wanted)
    if setting > fitting:
        raise UserError(f"kv_cache_tokens is {setting}, but the free memory holds only {fitting}")
    return setting
