"""The mesh of devices, and the rules by which a tensor's logical axes are sharded over it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tinsmith.backends.jax.devices import Device
from tinsmith.backends.jax.model.config import DecoderConfig
from tinsmith.backends.jax.settings import MESH_KEYS, JaxSettings
from tinsmith.core.errors import UserError
from tinsmith.core.training import Array

# The axes of the mesh, in the order of `MESH_KEYS`.
FSDP = "fsdp"
EXPERT = "ep"
TENSOR = "tp"

# The logical axis of a tensor, which says what it counts. An axis of None is replicated.
Axis: TypeAlias = Literal["tokens", "heads", "mlp", "vocab", "experts"] | None
Axes: TypeAlias = tuple[Axis, ...]


@dataclass(frozen=True)
class JaxMesh:
    """A `jax.sharding.Mesh`, with the rules that map logical axes to its own."""

    jax_mesh: Mesh
    rules: tuple[tuple[Axis, str], ...]  # each sharded logical axis, with its axis of the mesh

    @classmethod
    def create(
        cls, devices: Sequence[Device], settings: JaxSettings, config: DecoderConfig
    ) -> "JaxMesh":
        """Builds the mesh on the first devices. Raises `UserError` if its sizes do not fit."""
        _check_divisibility(settings, config)
        jax_mesh = Mesh(_arrange_devices(devices, settings), (FSDP, EXPERT, TENSOR))
        rules: dict[Axis, str] = {"tokens": FSDP, "experts": EXPERT, "mlp": TENSOR}
        if settings.shard_attention_heads:
            rules["heads"] = TENSOR
        if config.vocab_size % settings.tensor_parallel_size == 0:
            rules["vocab"] = TENSOR
        in_effect = [(axis, name) for axis, name in rules.items() if jax_mesh.shape[name] > 1]
        return cls(jax_mesh, tuple(in_effect))

    @property
    def size(self) -> int:
        return int(self.jax_mesh.size)

    @property
    def local_devices(self) -> list[Device]:
        return list(self.jax_mesh.local_devices)

    @property
    def platform(self) -> str:
        return str(self.jax_mesh.devices.flat[0].platform)

    @property
    def on_cpu(self) -> bool:
        return self.platform == "cpu"

    @property
    def num_replicas(self) -> int:
        """The number of data-parallel shards of a batch's tokens."""
        return int(self.jax_mesh.shape[FSDP])

    def spec(self, *axes: Axis) -> PartitionSpec:
        return _canonical_spec(self._mesh_axes(axes))

    def sharding(self, *axes: Axis) -> NamedSharding:
        return NamedSharding(self.jax_mesh, self.spec(*axes))

    def storage_sharding(self, shape: tuple[int, ...], axes: Axes) -> NamedSharding:
        """Returns a weight's sharding between uses.

        As in FSDP, a matrix is then also sharded over the replicas, on its last axis that allows
        it.
        """
        mesh_axes = self._mesh_axes(axes)
        candidates = [
            index
            for index, mesh_axis in enumerate(mesh_axes)
            if mesh_axis is None and shape[index] % self.num_replicas == 0
        ]
        if candidates and len(shape) > 1 and self.num_replicas > 1:
            mesh_axes[candidates[-1]] = FSDP
        return NamedSharding(self.jax_mesh, _canonical_spec(mesh_axes))

    def token_axis(self, num_tokens: int) -> Axis:
        """Returns the logical axis of this many tokens: None if the replicas cannot split them."""
        return None if num_tokens % self.num_replicas else "tokens"

    def constrain(self, x: jax.Array, *axes: Axis) -> jax.Array:
        """Fixes the sharding of `x` inside a jitted function."""
        if self.size == 1:
            return x
        constrained: jax.Array = jax.lax.with_sharding_constraint(x, self.sharding(*axes))
        return constrained

    def shard_map(
        self, function: Callable[..., Any], in_specs: Any, out_specs: Any
    ) -> Callable[..., Any]:
        """Makes each device run `function` on its own shards."""
        if self.size == 1:
            return function
        return jax.shard_map(
            function, mesh=self.jax_mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
        )

    def to_device(self, array: Array, *axes: Axis) -> jax.Array:
        """Shards a host array, which every process must have, over the devices."""
        return jax.make_array_from_callback(array.shape, self.sharding(*axes), array.__getitem__)

    def to_host(self, x: jax.Array) -> Array:
        """Gathers `x` in every process. The result is read-only, and may be the device's memory."""
        if not (x.is_fully_addressable or x.is_fully_replicated):
            x = jax.device_put(x, self.sharding())
        return np.asarray(x)

    def to_host_uncached(self, x: jax.Array) -> Array:
        """Gathers an array that lives on, without leaving a copy of it on the host.

        JAX caches the host copy for as long as the `jax.Array` exists, so this reads a temporary
        one.
        """
        shards = [shard.data for shard in x.addressable_shards]
        return self.to_host(jax.make_array_from_single_device_arrays(x.shape, x.sharding, shards))

    def _mesh_axes(self, axes: Axes) -> list[str | None]:
        rules = dict(self.rules)
        return [rules.get(axis) for axis in axes]


def _canonical_spec(mesh_axes: list[str | None]) -> PartitionSpec:
    """Returns a spec with no trailing None, as a jitted function's results have.

    Another spelling of the same sharding would compile the function again.
    """
    while mesh_axes and mesh_axes[-1] is None:
        mesh_axes = mesh_axes[:-1]
    return PartitionSpec(*mesh_axes)


def _arrange_devices(devices: Sequence[Device], settings: JaxSettings) -> Any:
    """Returns an array of devices in the shape of the mesh."""
    shape = [getattr(settings, key) for key in MESH_KEYS]
    size = math.prod(shape)
    platform = devices[0].platform
    if size > len(devices):
        hint = f". JAX_NUM_CPU_DEVICES={size} makes virtual ones" if platform == "cpu" else ""
        raise UserError(
            f"{' x '.join(MESH_KEYS)} is {size}, but JAX has {len(devices)} such devices{hint}"
        )
    if platform == "tpu" and size == len(devices):  # only a whole slice has a topology to follow
        return mesh_utils.create_device_mesh(shape, devices)
    return np.reshape(devices[:size], shape)


def _check_divisibility(settings: JaxSettings, config: DecoderConfig) -> None:
    """Raises `UserError` unless each size of the mesh divides the dimensions that it shards."""

    def check(key: str, dimension: int, description: str) -> None:
        size = getattr(settings, key)
        if dimension % size:
            raise UserError(
                f"{key} is {size}, but it must divide the model's {dimension} {description}"
            )

    if settings.expert_parallel_size > 1 and not config.moe:
        raise UserError(
            f"expert_parallel_size is {settings.expert_parallel_size}, but the model has no experts"
        )
    check("fully_sharded_data_parallel_size", config.hidden_size, "entries of a hidden state")
    if settings.shard_attention_heads:
        description = "key-value heads, unless shard_attention_heads is false"
        check("tensor_parallel_size", config.num_kv_heads, description)
    if not all(config.is_moe_layer):
        check("tensor_parallel_size", config.intermediate_size, "units of an MLP")
    if config.moe:
        check("tensor_parallel_size", config.moe.intermediate_size, "units of an expert")
        check("expert_parallel_size", config.moe.num_experts, "experts")
