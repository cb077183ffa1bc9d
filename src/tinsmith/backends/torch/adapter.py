"""One tenant's LoRA matrices: which exist, how they start, and how they lie in one flat tensor."""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tinsmith.core.errors import UserError
from tinsmith.core.training import Array
from tinsmith.core.weights import LORA_ALPHA, ModelSpec, Weights


class Target(NamedTuple):
    """A linear layer that can be adapted, under its Hugging Face name."""

    name: str
    group: Literal["train_attn", "train_mlp", "train_unembed"]
    inputs: int
    outputs: int


class Factors(NamedTuple):
    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank]


@dataclass(frozen=True, eq=False)
class Adapter:
    """What a forward pass needs of a tenant. Given `gradients`, the backward pass adds to them."""

    scale: float
    factors: Mapping[str, Factors]
    gradients: Mapping[str, Factors] | None = None

    @classmethod
    def of(cls, weights: Weights, device: torch.device, dtype: torch.dtype) -> "Adapter":
        """On the CPU in fp32, this copies nothing."""
        tensors = {name: torch.from_numpy(array).to(device, dtype) for name, array in weights.tensors.items()}
        factors = {
            name: Factors(tensors[f"{name}.lora_A.weight"], tensors[f"{name}.lora_B.weight"])
            for name in weights.modules
        }
        return cls(LORA_ALPHA / weights.spec.rank, factors)


class Layout:
    """The matrices of a spec, end to end, so that an optimizer step or a copy is a single operation."""

    def __init__(self, spec: ModelSpec, targets: list[Target]) -> None:
        for group in ("train_attn", "train_mlp", "train_unembed"):
            if getattr(spec, group) and not any(target.group == group for target in targets):
                raise UserError(
                    f"{group} is not offered for this model, whose layers of that kind are not plain linear"
                )
        self.spec = spec
        trained = [target for target in targets if getattr(spec, target.group)]
        self._modules = [target.name for target in trained]
        self._shapes: dict[str, tuple[int, int]] = {}
        for target in trained:
            self._shapes[f"{target.name}.lora_A.weight"] = (spec.rank, target.inputs)
            self._shapes[f"{target.name}.lora_B.weight"] = (target.outputs, spec.rank)
        self._sizes = [rows * columns for rows, columns in self._shapes.values()]
        self.size = sum(self._sizes)

    def initial(self) -> Tensor:
        """As PEFT starts: A uniform within 1/sqrt(inputs), B zero. Each A depends only on the seed and its name."""
        flat = np.zeros(self.size, np.float32)
        for name, array in self.arrays(flat).items():
            if name.endswith("lora_A.weight"):
                entropy = hashlib.sha256(f"{self.spec.seed}/{name}".encode()).digest()
                bound = 1 / math.sqrt(array.shape[1])
                array[:] = np.random.default_rng(int.from_bytes(entropy)).uniform(-bound, bound, array.shape)
        return torch.from_numpy(flat)

    def adapter(self, weights: Tensor, gradient: Tensor | None = None) -> Adapter:
        gradients = None if gradient is None else self._factors(gradient)
        return Adapter(LORA_ALPHA / self.spec.rank, self._factors(weights), gradients)

    def arrays(self, flat: Array) -> dict[str, Array]:
        parts = np.split(flat, np.cumsum(self._sizes)[:-1])
        return {name: part.reshape(shape) for (name, shape), part in zip(self._shapes.items(), parts, strict=True)}

    def flatten(self, arrays: Mapping[str, Array]) -> Tensor:
        self.check(arrays)
        return torch.from_numpy(np.concatenate([arrays[name].ravel() for name in self._shapes], dtype=np.float32))

    def check(self, arrays: Mapping[str, Array]) -> None:
        for name in arrays.keys() - self._shapes.keys():
            raise UserError(f"the checkpoint has a tensor {name!r} that this model has no place for")
        for name, shape in self._shapes.items():
            if name not in arrays:
                raise UserError(f"the checkpoint lacks the tensor {name!r}")
            if arrays[name].shape != shape:
                raise UserError(
                    f"the checkpoint's {name!r} has shape {arrays[name].shape}, but this model's is {shape}"
                )

    def _factors(self, flat: Tensor) -> dict[str, Factors]:
        views = [part.view(shape) for part, shape in zip(flat.split(self._sizes), self._shapes.values(), strict=True)]
        return dict(zip(self._modules, map(Factors, views[::2], views[1::2]), strict=True))
