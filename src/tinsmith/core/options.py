"""The options with which a base model is loaded, and what a backend's factory returns for them."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from tinsmith.core.errors import UserError, reject_unknown
from tinsmith.core.protocols import Backend, Sampler, Tokenizer

BACKENDS = ("torch", "jax", "fsdp", "megatron")
QUANTIZATIONS = ("nf4", "none")
_RAY_BACKENDS = ("fsdp", "megatron")


@dataclass(frozen=True)
class ModelOptions:
    """How to run one base model. Options that conflict raise `UserError`.

    An `inference_config` moves sampling to vLLM. Without one, the built-in sampler is used.
    With no `quantization`, a model is held in 4 bits only if bitsandbytes saved it so.
    """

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
    quantization: str | None = None
    response_template: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        reject_unknown("backend", [self.backend], BACKENDS)
        if self.quantization is not None:
            reject_unknown("quantization", [self.quantization], QUANTIZATIONS)
        if self.quantization == "nf4" and self.backend != "torch":
            raise UserError(
                f"quantization nf4 needs the torch backend, and not {self.backend}. "
                "Use that backend, or quantization none"
            )
        if self.quantization == "nf4" and self.inference_config:
            raise UserError(
                "quantization nf4 needs the built-in sampler, because vLLM would sample from other "
                "weights than are trained. Leave out vLLM's settings, or use quantization none"
            )
        if self.inference_api_key is not None and "urls" not in self.inference_config:
            raise UserError(
                "--external-inference-api-key has no effect without --external-inference-url"
            )
        for key in ("cuda_graphs", "fused_decoding"):
            if self.inference_config and self.backend_config.get(key) is True:
                raise UserError(
                    f"{key} is a setting of the built-in sampler, and has no effect on vLLM"
                )
        uses_ray = self.backend in _RAY_BACKENDS or "replicas" in self.inference_config
        if self.ray_address is not None and not uses_ray:
            raise UserError(
                f"a Ray address has no effect unless the backend is {' or '.join(_RAY_BACKENDS)}, "
                "or the inference config has replicas"
            )

    @property
    def spans_hosts(self) -> bool:
        """Whether the model runs on a JAX mesh of several hosts, which holds one base model."""
        return self.backend == "jax" and self.backend_config.get("num_processes") not in (None, 1)

    def without_gpu(self) -> "ModelOptions":
        """Returns the same options, less those that only a machine with a GPU accepts."""
        device = "cpu" if self.device.startswith("cuda") else self.device
        backend_config = dict(self.backend_config)
        if backend_config.get("cuda_graphs") is True:
            del backend_config["cuda_graphs"]
        return replace(self, device=device, backend_config=backend_config)

    def without_inference(self) -> "ModelOptions":
        """Returns the same options for the built-in sampler in place of vLLM."""
        ray_address = self.ray_address if self.backend in _RAY_BACKENDS else None
        return replace(self, inference_config={}, inference_api_key=None, ray_address=ray_address)


class DevicePlacement(NamedTuple):
    """The node and the device on which one rank of a training backend runs."""

    node: str | None  # Ray's id for the node, or None for this machine.
    gpu: str | None  # The GPU's entry in that node's CUDA_VISIBLE_DEVICES, or None for the CPU.

    @classmethod
    def local(cls, gpu: int | None) -> "DevicePlacement":
        """Returns a placement on this machine. `gpu` indexes the GPUs that this process sees."""
        if gpu is None:
            return cls(None, None)
        visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
        if not visible_devices:
            return cls(None, str(gpu))
        return cls(None, visible_devices.split(",")[gpu].strip())


@dataclass(frozen=True)
class LoadedBackend:
    """A training backend that has loaded its base model."""

    backend: Backend
    create_sampler: Callable[[Tokenizer | None], Sampler]  # Creates its built-in sampler.
    placements: Sequence[DevicePlacement]  # The devices that it occupies.
