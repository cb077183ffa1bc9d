"""The mesh of devices, and how each axis of a tensor is cut over it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tinsmith.backends.jax.devices import Device
from tinsmith.backends.jax.model.config import Architecture
from tinsmith.backends.jax.settings import MESH_KEYS, JaxSettings
from tinsmith.core.errors import UserError
from tinsmith.core.training import Array

FSDP, EXPERT, TENSOR = "fsdp", "ep", "tp"

# What an axis of a tensor counts. None is never cut.
Axis: TypeAlias = Literal["tokens", "heads", "units", "vocabulary", "experts"] | None
Axes: TypeAlias = tuple[Axis, ...]


@dataclass(frozen=True)
class Grid:
    mesh: Mesh
    cuts: tuple[
        tuple[Axis, str], ...
    ]  # each kind of axis that is cut, with the mesh's axis that cuts it

    @classmethod
    def of(cls, devices: Sequence[Device], settings: JaxSettings, model: Architecture) -> "Grid":
        _check_sizes(settings, model)
        sizes = [getattr(settings, key) for key in MESH_KEYS]
        if (count := math.prod(sizes)) > len(devices):
            hint = (
                f". JAX_NUM_CPU_DEVICES={count} makes virtual ones"
                if devices[0].platform == "cpu"
                else ""
            )
            raise UserError(
                f"{' x '.join(MESH_KEYS)} is {count}, but JAX has {len(devices)} such devices{hint}"
            )
        # Only a whole slice of TPUs has a topology to follow.
        whole = count == len(devices) and devices[0].platform == "tpu"
        placed = (
            mesh_utils.create_device_mesh(sizes, devices)
            if whole
            else np.reshape(devices[:count], sizes)
        )
        mesh = Mesh(placed, (FSDP, EXPERT, TENSOR))
        cuts: dict[Axis, str] = {"tokens": FSDP, "experts": EXPERT, "units": TENSOR}
        if settings.shard_attention_heads:
            cuts["heads"] = TENSOR
        if model.vocabulary % settings.tensor_parallel_size == 0:
            cuts["vocabulary"] = TENSOR
        return cls(mesh, tuple(cut for cut in cuts.items() if mesh.shape[cut[1]] > 1))

    @property
    def platform(self) -> str:
        return str(self.mesh.devices.flat[0].platform)

    @property
    def replicas(self) -> int:
        """How many ways a batch's tokens are cut."""
        return int(self.mesh.shape[FSDP])

    def spec(self, *axes: Axis) -> PartitionSpec:
        return _spec([dict(self.cuts).get(axis) for axis in axes])

    def sharding(self, *axes: Axis) -> NamedSharding:
        return NamedSharding(self.mesh, self.spec(*axes))

    def resting(self, shape: tuple[int, ...], axes: Axes) -> NamedSharding:
        """Between uses, a matrix is also cut over the replicas, on the last of its axes that allows it."""
        names = [dict(self.cuts).get(axis) for axis in axes]
        free = [
            index
            for index, name in enumerate(names)
            if name is None and shape[index] % self.replicas == 0
        ]
        if free and len(shape) > 1 and self.replicas > 1:
            names[free[-1]] = FSDP
        return NamedSharding(self.mesh, _spec(names))

    def rows(self, count: int) -> Axis:
        """The axis of this many tokens. Where the replicas cannot have equal shares, each has them all."""
        return None if count % self.replicas else "tokens"

    def cut(self, x: jax.Array, *axes: Axis) -> jax.Array:
        """Within a program, fixes how `x` is cut."""
        return (
            x if self.mesh.size == 1 else jax.lax.with_sharding_constraint(x, self.sharding(*axes))
        )

    def locally(
        self, function: Callable[..., Any], inputs: Any, outputs: Any
    ) -> Callable[..., Any]:
        """Makes each device run `function` on its own shards. `inputs` and `outputs` are trees of specs."""
        if self.mesh.size == 1:
            return function
        return jax.shard_map(
            function, mesh=self.mesh, in_specs=inputs, out_specs=outputs, check_vma=False
        )

    def put(self, array: Array, *axes: Axis) -> jax.Array:
        """From a value that every process has."""
        return jax.make_array_from_callback(array.shape, self.sharding(*axes), array.__getitem__)

    def fetch(self, x: jax.Array) -> Array:
        """The whole of it, in every process. It is read-only, and may be the device's own memory."""
        if not (x.is_fully_addressable or x.is_fully_replicated):
            x = jax.device_put(x, self.sharding())
        return np.asarray(x)

    def fetch_lasting(self, x: jax.Array) -> Array:
        """For an array that lives on. JAX keeps a host copy for as long as the handle, so this takes another handle."""
        shards = [shard.data for shard in x.addressable_shards]
        return self.fetch(jax.make_array_from_single_device_arrays(x.shape, x.sharding, shards))


def _spec(names: list[str | None]) -> PartitionSpec:
    """Spelled as a program's results are, since another spelling of the same thing would compile again."""
    while names and names[-1] is None:
        names = names[:-1]
    return PartitionSpec(*names)


def _check_sizes(settings: JaxSettings, model: Architecture) -> None:
    mixture = model.mixture
    if settings.expert_parallel_size > 1 and not mixture:
        raise UserError(
            f"expert_parallel_size is {settings.expert_parallel_size}, but the model has no experts"
        )
    heads = "key-value heads, unless shard_attention_heads is false"
    for key, count, what in (
        ("fully_sharded_data_parallel_size", model.width, "entries of a hidden state"),
        ("tensor_parallel_size", model.kv_heads if settings.shard_attention_heads else 0, heads),
        ("tensor_parallel_size", 0 if all(model.sparse) else model.units, "units of an MLP"),
        ("tensor_parallel_size", mixture.units if mixture else 0, "units of an expert"),
        ("expert_parallel_size", mixture.experts if mixture else 0, "experts"),
    ):
        if count % (size := getattr(settings, key)):
            raise UserError(f"{key} is {size}, but it must divide the model's {count} {what}")
