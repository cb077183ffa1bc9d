"""How a base model is to be run, and what a backend gives once it has opened one."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from tinsmith.core.errors import UserError, refuse_unknown
from tinsmith.core.protocols import Backend, Sampler, Tokenizer

BACKENDS = ("torch", "jax", "fsdp", "megatron")
_ON_RAY = ("fsdp", "megatron")


@dataclass(frozen=True)
class ModelOptions:
    """With an empty `inference_config`, the backend's own sampler is used."""

    base_model: str
    device: str = "auto"
    dtype: str = "auto"
    backend_config: Mapping[str, Any] = field(default_factory=dict)
    language_model_only: bool = False
    chat_template: str | None = None
    backend: str = "torch"
    inference_config: Mapping[str, Any] = field(default_factory=dict)
    inference_api_key: str | None = field(default=None, repr=False)
    ray_address: str | None = None

    def __post_init__(self) -> None:
        refuse_unknown("backend", [self.backend], BACKENDS)
        if self.inference_api_key is not None and "urls" not in self.inference_config:
            raise UserError(
                "--external-inference-api-key has no effect without --external-inference-url"
            )
        for key in ("cuda_graphs", "fused_decoding"):
            if self.inference_config and self.backend_config.get(key) is True:
                raise UserError(
                    f"{key} is a setting of the built-in sampler, and has no effect on vLLM"
                )
        if (
            self.ray_address is not None
            and self.backend not in _ON_RAY
            and "replicas" not in self.inference_config
        ):
            raise UserError(
                f"a Ray address has no effect unless the backend is {' or '.join(_ON_RAY)}, "
                "or the inference config has replicas"
            )

    @property
    def spans_hosts(self) -> bool:
        """As one JAX mesh, which has room for one base model."""
        return self.backend == "jax" and self.backend_config.get("num_processes") not in (None, 1)

    def without_inference(self) -> "ModelOptions":
        address = self.ray_address if self.backend in _ON_RAY else None
        return replace(self, inference_config={}, inference_api_key=None, ray_address=address)


class Seat(NamedTuple):
    """Where a part of the trainer runs."""

    node: str | None  # Ray's id, or None for this machine
    gpu: str | None  # as CUDA_VISIBLE_DEVICES would name it there, or None for the CPU

    @classmethod
    def here(cls, gpu: int | None) -> "Seat":
        """`gpu` counts among those that this process sees."""
        if gpu is None:
            return cls(None, None)
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        return cls(None, visible.split(",")[gpu].strip() if visible else str(gpu))


@dataclass(frozen=True)
class Opened:
    backend: Backend
    own_sampler: Callable[[Tokenizer | None], Sampler]
    seats: Sequence[Seat]
