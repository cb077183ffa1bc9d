"""Gives the decoder's modules their weights, by Hugging Face name.

A module's constructor is the one statement of which weights it has. Inside a jitted function it
runs on a `Scope` of real tensors. At start-up it runs on a `ShapeRecorder`, which notes each shape.
"""

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

import jax
from flax import nnx

from tinsmith.backends.jax.mesh import Axes, JaxMesh
from tinsmith.backends.jax.model.config import DecoderConfig
from tinsmith.core.model_metadata import LoRATarget
from tinsmith.core.weights import LayerGroup

# To sample several adapters in one batch, `inference/lora_slots.py` joins their factors along the
# LoRA rank axis. This names the extra tensor, [tokens, 2], that says where each token's adapter
# starts and stops on that axis.
RANK_RANGES = "rank_ranges"
# This names the fp32 tensor by which LoRA's updates are multiplied: [1, 1], or with `RANK_RANGES`
# [tokens, 1]. Since it is not a constant, adapters of any alpha share their compiled programs.
LORA_SCALE = "lora_scale"


@dataclass(frozen=True)
class StaticConfig:
    """All that a jitted function depends on besides its arrays. Pass it as a static argument."""

    config: DecoderConfig
    mesh: JaxMesh
    dtype: str


class WeightSpec(NamedTuple):
    """A weight's shape on the devices, and its logical axes.

    The experts' `gate_up_proj` is [experts, 2, intermediate, hidden] there, so that both of its
    halves are sharded alike. A checkpoint has it as [experts, 2 * intermediate, hidden].
    """

    shape: tuple[int, ...]  # a LoRA factor has 0 for its rank
    axes: Axes
    keep_fp32: bool = False
    trainable: bool = True

    @property
    def checkpoint_shape(self) -> tuple[int, ...]:
        if len(self.shape) < 4:
            return self.shape
        num_experts, _, intermediate_size, hidden_size = self.shape
        return num_experts, 2 * intermediate_size, hidden_size

    def device_shape(self, checkpoint_shape: tuple[int, ...]) -> tuple[int, ...]:
        """Returns `shape`, with any LoRA rank worked out from the shape in a checkpoint."""
        known_sizes = [size for size in self.shape if size]
        rank = math.prod(checkpoint_shape) // math.prod(known_sizes)
        return tuple(size or rank for size in self.shape)

    def dtype(self, model_dtype: str) -> str:
        return "float32" if self.keep_fp32 else model_dtype

    def lora_specs(self) -> dict[str, "WeightSpec"]:
        """Returns the specs of this matrix's LoRA factors, by the ends of their names."""
        stack_dims = 1 if len(self.shape) > 2 else 0  # experts have a pair of factors each
        lora_a = WeightSpec(
            (*self.shape[:stack_dims], 0, self.shape[-1]),
            (*self.axes[:stack_dims], None, self.axes[-1]),
        )
        lora_b = WeightSpec((*self.shape[:-1], 0), (*self.axes[:-1], None))
        return {"lora_A.weight": lora_a, "lora_B.weight": lora_b}


class Scope:
    """The tensors whose names begin with one prefix. `scope["mlp"]` is the scope of a submodule."""

    def __init__(self, static: StaticConfig, tensors: Mapping[str, jax.Array]) -> None:
        self.config = static.config
        self.mesh = static.mesh
        self.dtype = static.dtype
        self.rank_ranges = tensors.get(RANK_RANGES)
        self.lora_scale = tensors.get(LORA_SCALE)
        self._tensors = tensors
        self._prefix = ""

    def __getitem__(self, name: str) -> Self:
        inner = copy.copy(self)
        inner._prefix = f"{self._prefix}{name}."
        return inner

    def has(self, name: str) -> bool:
        return self._prefix + name in self._tensors

    def param(self, name: str, spec: WeightSpec) -> nnx.Param[jax.Array]:
        """Returns a weight, cast to its compute dtype and gathered from its FSDP shards."""
        tensor = self._tensors[self._prefix + name].astype(spec.dtype(self.dtype))
        return nnx.Param(self.mesh.constrain(tensor, *spec.axes))

    def lora_factors(self, group: LayerGroup, matrix: WeightSpec) -> list[nnx.Param[jax.Array]]:
        """Returns LoRA's A and B for the matrix with this scope's name, or [] if it has none."""
        specs = matrix.lora_specs()
        return [self.param(name, spec) for name, spec in specs.items() if self.has(name)]


class ShapeRecorder(Scope):
    """A scope with no tensors, which records the weights and LoRA targets that modules ask for."""

    def __init__(self, static: StaticConfig) -> None:
        super().__init__(static, {})
        self.base_specs: dict[str, WeightSpec] = {}
        self.lora_specs: dict[str, WeightSpec] = {}
        self.targets: list[LoRATarget] = []

    def param(self, name: str, spec: WeightSpec) -> nnx.Param[jax.Array]:
        self.base_specs[self._prefix + name] = spec
        return nnx.Param(jax.ShapeDtypeStruct(spec.shape, self.dtype))  # type: ignore[arg-type]

    def lora_factors(self, group: LayerGroup, matrix: WeightSpec) -> list[nnx.Param[jax.Array]]:
        *stack, out_features, in_features = matrix.checkpoint_shape
        module_name = self._prefix.removesuffix(".")
        self.targets.append(LoRATarget(module_name, group, in_features, out_features, tuple(stack)))
        for name, spec in matrix.lora_specs().items():
            self.lora_specs[self._prefix + name] = spec
        return []
