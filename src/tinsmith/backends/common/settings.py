"""The keys of `--backend-config` that every backend has."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

from tinsmith.core.errors import UserError, reject_unknown


@dataclass(frozen=True)
class BackendSettings:
    micro_batch_tokens: int | None = None
    """Distinct tokens in one micro-batch, on each replica. A longer sequence runs whole. Unset, 1,024 on a CPU and
    16,384 elsewhere, or less when memory is short; and except on JAX, more where that keeps a long prefix shared."""
    gradient_checkpointing: bool | Literal["auto"] = "auto"
    """Computes each layer again in the backward pass. `"auto"` does so only as far as a micro-batch would not fit
    otherwise."""
    kv_cache_tokens: int | None = None
    """The built-in sampler's memory, in which one sample with its prompt must fit. Unset, on a GPU it grows into
    the free memory, and gives back what training needs. On a CPU it is 32,768, and on JAX's other devices or the
    general path 1,048,576, or the context if that is longer, within 30% of the free memory."""
    max_batch_sequences: int | None = None
    """Samples that advance in one step. The others wait their turn. Unset, 128 on a CPU and 512 elsewhere."""
    prefill_tokens: int | None = None
    """Prompt tokens that join one sampling step. Unset, 512 on a CPU and 4,096 elsewhere."""

    _NOT_COUNTS: ClassVar[tuple[str, ...]] = ()  # keys that a subclass checks for itself

    def __post_init__(self) -> None:
        for name, value in dataclasses.asdict(self).items():
            if name == "gradient_checkpointing":
                if not isinstance(value, bool) and value != "auto":
                    raise UserError(
                        f'gradient_checkpointing must be true, false or "auto", not {value!r}'
                    )
            elif (
                value is not None
                and name not in self._NOT_COUNTS
                and (type(value) is not int or value < 1)
            ):
                raise UserError(f"{name} must be a positive integer, not {value!r}")

    @classmethod
    def from_mapping(cls, config: Mapping[str, Any]) -> Self:
        known = [field.name for field in dataclasses.fields(cls)]
        for name in config:
            if "." in name:
                raise UserError(
                    f"--backend-config: {name[:80]!r} is a dotted key of SkyRL's trainer, "
                    "which has no meaning here. "
                    f"This server's settings are {', '.join(known)}; see docs/settings.md"
                )
        reject_unknown("backend setting", config, known)
        return cls(**config)
