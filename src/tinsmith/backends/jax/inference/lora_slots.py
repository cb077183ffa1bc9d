"""A bank: several adapters laid side by side as one of a high rank, so that their rows can share a call."""

import functools

import jax
import jax.numpy as jnp

from tinsmith.backends.jax.model.base_model import Model, Tensors, Tree, locate
from tinsmith.core.model_metadata import ModelMetadata


def bank_shapes(metadata: ModelMetadata, rank: int) -> dict[str, tuple[int, ...]]:
    """It has every layer but the experts, whose rows are already parted by expert."""
    shapes: dict[str, tuple[int, ...]] = {}
    for name, _, inputs, outputs, stack in metadata.targets:
        if not stack:
            shapes |= {
                f"{name}.lora_A.weight": (rank, inputs),
                f"{name}.lora_B.weight": (outputs, rank),
            }
    return shapes


def empty_bank(model: Model, rank: int) -> Tree:
    bank = model.empty()
    for name, shape in bank_shapes(model.metadata, rank).items():
        index, short = locate(name)
        bank[index][short] = jnp.zeros(
            shape, model.plan.dtype, device=model.plan.grid.sharding(*model.slots[name].axes)
        )
    return bank


def seat(bank: Tree, own: Tree, start: int, rank: int) -> None:
    """Writes an adapter over the bank's ranks from `start` on. The bank is of no use if that fails."""
    for index, tensors in enumerate(own):
        shardings = tuple(sorted((name, factor.sharding) for name, factor in bank[index].items()))
        bank[index] = _seat(shardings, rank, bank[index], tensors, start)
    jax.block_until_ready(bank)


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnames="bank")
def _seat(
    shardings: tuple[tuple[str, jax.sharding.Sharding], ...],
    rank: int,
    bank: Tensors,
    own: Tensors,
    start: int,
) -> Tensors:
    seated = {}
    for name, sharding in shardings:
        axis = int(name.endswith("lora_B.weight"))
        unadapted = jnp.zeros_like(jax.lax.slice_in_dim(bank[name], 0, rank, axis=axis))
        factor = jax.lax.dynamic_update_slice_in_dim(
            bank[name], own.get(name, unadapted), start, axis
        )
        seated[name] = jax.lax.with_sharding_constraint(factor, sharding)
    return seated
