"""LoRA slots: several adapters laid side by side as one of high rank, so that they share batches.

Each token then uses only its own adapter's range of ranks; see `RANK_RANGES`.
"""

import functools

import jax
import jax.numpy as jnp

from tinsmith.backends.jax.model.base_model import JaxBaseModel, Params, Tensors, split_name
from tinsmith.core.model_metadata import ModelMetadata


def factor_shapes(metadata: ModelMetadata, total_rank: int) -> dict[str, tuple[int, ...]]:
    """Returns the slots' shapes. They leave out the experts, whose rows are grouped by expert."""
    shapes: dict[str, tuple[int, ...]] = {}
    for target in metadata.targets:
        if not target.stack:
            shapes[f"{target.name}.lora_A.weight"] = total_rank, target.in_features
            shapes[f"{target.name}.lora_B.weight"] = target.out_features, total_rank
    return shapes


def create(model: JaxBaseModel, total_rank: int) -> Params:
    """Returns slots that hold no adapter."""
    slots = model.empty_params()
    for name, shape in factor_shapes(model.metadata, total_rank).items():
        sharding = model.static.mesh.sharding(*model.specs[name].axes)
        layer, local_name = split_name(name)
        slots[layer][local_name] = jnp.zeros(shape, model.static.dtype, device=sharding)
    return slots


def load(slots: Params, adapter: Params, start: int, rank: int) -> None:
    """Writes an adapter over the ranks from `start` on. A failure leaves the slots unusable."""
    for layer, factors in enumerate(adapter):
        shardings = tuple(sorted((name, factor.sharding) for name, factor in slots[layer].items()))
        slots[layer] = _load_layer(shardings, rank, slots[layer], factors, start)
    jax.block_until_ready(slots)


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnames="slots")
def _load_layer(
    shardings: tuple[tuple[str, jax.sharding.Sharding], ...],
    rank: int,
    slots: Tensors,
    factors: Tensors,
    start: int,
) -> Tensors:
    """Returns one layer's slots with `factors` written in, each sharded as it was before."""
    updated = {}
    for name, sharding in shardings:
        rank_axis = 1 if name.endswith("lora_B.weight") else 0
        # Zeros erase the previous adapter from a layer that this one does not adapt.
        zeros = jnp.zeros_like(jax.lax.slice_in_dim(slots[name], 0, rank, axis=rank_axis))
        factor = factors.get(name, zeros)
        loaded = jax.lax.dynamic_update_slice_in_dim(slots[name], factor, start, rank_axis)
        updated[name] = jax.lax.with_sharding_constraint(loaded, sharding)
    return updated
