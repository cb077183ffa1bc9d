"""A grouped matmul, which multiplies each group of consecutive rows by its own expert's matrix.

TPUs have `ragged_dot` for that. Elsewhere XLA expands it into every row times every matrix, so
here a loop goes through the groups a tile of rows at a time.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from tinsmith.backends.jax.model.layers import einsum, matmul_precision

_MAX_TILE_SIZE = {"cpu": 128, "gpu": 4096}


class _RowTile(NamedTuple):
    """Consecutive rows that begin inside one expert's group, and may run past its end."""

    expert: jax.Array
    start: jax.Array
    in_group: jax.Array  # [tile_size, 1]

    def read(self, x: jax.Array) -> jax.Array:
        """Returns the tile's rows of `x`, with zeros for those past the end of the group."""
        rows = jax.lax.dynamic_slice_in_dim(x, self.start, len(self.in_group))
        return jnp.where(self.in_group, rows, 0)

    def write(self, output: jax.Array, rows: jax.Array) -> jax.Array:
        """Writes the tile's rows. The next group's tiles replace the zeros past this one's end."""
        return jax.lax.dynamic_update_slice_in_dim(output, rows, self.start, 0)


def grouped_matmul(
    x: jax.Array, matrices: jax.Array, group_sizes: jax.Array, platform: str
) -> jax.Array:
    """Returns [rows, out] from `x`, [rows, in], and `matrices`, [experts, out, in].

    `group_sizes` has the number of rows for each expert. Rows after the last group give zero.
    """
    if platform == "tpu":
        in_a_group = (jnp.arange(len(x)) < group_sizes.sum())[:, None]
        x = jnp.where(in_a_group, x, 0)
        y = jax.lax.ragged_dot(x, matrices.mT, group_sizes, precision=matmul_precision(x))
        return jnp.where(in_a_group, y, 0)
    mean_group_size = max(len(x) // len(matrices), 4)
    next_power_of_two = 1 << (mean_group_size - 1).bit_length()
    tile_size = min(next_power_of_two, _MAX_TILE_SIZE[platform])
    return _tiled_matmul(tile_size, x, matrices, group_sizes)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _tiled_matmul(
    tile_size: int, x: jax.Array, matrices: jax.Array, group_sizes: jax.Array
) -> jax.Array:
    padded_x = _pad_by_a_tile(x, tile_size)

    def multiply_tile(y: jax.Array, tile: _RowTile) -> jax.Array:
        return tile.write(y, einsum("ti,oi->to", tile.read(padded_x), matrices[tile.expert]))

    zeros = jnp.zeros((len(padded_x), matrices.shape[1]), x.dtype)
    return _for_each_tile(tile_size, group_sizes, multiply_tile, zeros)[: len(x)]


def _forward(tile_size: int, *arguments: jax.Array) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    return _tiled_matmul(tile_size, *arguments), arguments


def _backward(
    tile_size: int, residuals: tuple[jax.Array, ...], grad_y: jax.Array
) -> tuple[jax.Array, jax.Array, None]:
    x, matrices, group_sizes = residuals
    padded_x = _pad_by_a_tile(x, tile_size)
    padded_grad_y = _pad_by_a_tile(grad_y, tile_size)

    def write_grad_x(grad_x: jax.Array, tile: _RowTile) -> jax.Array:
        rows = einsum("to,oi->ti", tile.read(padded_grad_y), matrices[tile.expert])
        return tile.write(grad_x, rows)

    def add_grad_matrix(grad_matrices: jax.Array, tile: _RowTile) -> jax.Array:
        so_far = grad_matrices[tile.expert]
        tile_grad = einsum("to,ti->oi", tile.read(padded_grad_y), tile.read(padded_x), jnp.float32)
        total = so_far + tile_grad
        return jax.lax.dynamic_update_slice_in_dim(grad_matrices, total[None], tile.expert, 0)

    # There are two loops, so that the compiler can drop the second where the matrices are frozen.
    grad_x = _for_each_tile(tile_size, group_sizes, write_grad_x, jnp.zeros_like(padded_x))
    zeros = jnp.zeros(matrices.shape, jnp.float32)
    grad_matrices = _for_each_tile(tile_size, group_sizes, add_grad_matrix, zeros)
    return grad_x[: len(x)], grad_matrices.astype(matrices.dtype), None


_tiled_matmul.defvjp(_forward, _backward)


def _pad_by_a_tile(x: jax.Array, tile_size: int) -> jax.Array:
    return jnp.pad(x, ((0, tile_size), (0, 0)))


def _for_each_tile(
    tile_size: int,
    group_sizes: jax.Array,
    update: Callable[[jax.Array, _RowTile], jax.Array],
    initial: jax.Array,
) -> jax.Array:
    """Folds `update` over the tiles of every group, in order."""
    tile_counts = -(-group_sizes // tile_size)  # rounded up
    group_ends = jnp.cumsum(group_sizes)
    tile_ends = jnp.cumsum(tile_counts)

    def body(tile_index: jax.Array, carry: jax.Array) -> jax.Array:
        expert = (tile_ends <= tile_index).sum()  # the number of groups that are finished
        group_start = group_ends[expert] - group_sizes[expert]
        index_in_group = tile_index - tile_ends[expert] + tile_counts[expert]
        start = group_start + index_in_group * tile_size
        in_group = (start + jnp.arange(tile_size) < group_ends[expert])[:, None]
        return update(carry, _RowTile(expert, start, in_group))

    result: jax.Array = jax.lax.fori_loop(0, tile_ends[-1], body, initial)
    return result
