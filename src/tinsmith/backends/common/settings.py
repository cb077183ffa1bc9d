"""The keys of `--backend-config` that every backend has."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import PositiveInt, field_validator

from tinsmith.core.errors import UserError
from tinsmith.core.settings import Settings


class BackendSettings(Settings):
    """The base class of each backend's settings."""

    micro_batch_tokens: PositiveInt | None = None
    """The most distinct tokens in one micro-batch, on each replica. A longer sequence runs whole.
    Unset, it is 1,024 on a CPU and 16,384 elsewhere, or less when memory is short. Except on JAX,
    it then grows where that keeps a long prefix shared."""
    gradient_checkpointing: bool | Literal["auto"] = "auto"
    """Computes each layer again in the backward pass. `"auto"` does so only as far as a micro-batch
    would not fit otherwise."""
    kv_cache_tokens: PositiveInt | None = None
    """The size of the built-in sampler's KV cache, in which one sample with its prompt must fit.
    Unset, on a GPU it grows into the free memory, and gives back what training needs. On a CPU it
    is 32,768, and on JAX's other devices or on the fallback path 1,048,576, or the context if that
    is longer, within 30% of the free memory."""
    max_batch_sequences: PositiveInt | None = None
    """The most samples that advance in one step. The others wait. Unset, it is 128 on a CPU and 512
    elsewhere. PyTorch's fast path halves that, down to 64, until a GPU has 256 tokens of KV cache
    for each."""
    prefill_tokens: PositiveInt | None = None
    """The most prompt tokens in one sampling step. Unset, it is 512 on a CPU and 4,096
    elsewhere."""

    @field_validator("gradient_checkpointing", mode="before")
    @classmethod
    def _check_gradient_checkpointing(cls, value: object) -> object:
        """Gives one message for a bad value, where pydantic would give one for each alternative."""
        if not isinstance(value, bool) and value != "auto":
            raise ValueError(f'should be true, false or "auto", not {value!r:.80}')
        return value

    @classmethod
    def from_mapping(cls, config: Mapping[str, Any]) -> Self:
        """Validates a user's backend config, or raises `UserError`."""
        for key in config:
            if "." in key:
                raise UserError(
                    f"--backend-config: {key[:80]!r} is a dotted key of SkyRL's trainer, "
                    "which has no meaning here. "
                    f"This server's settings are {', '.join(cls.model_fields)}; "
                    "see docs/settings.md"
                )
        return cls.parse(dict(config), "backend_config")
