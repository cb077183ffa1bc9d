"""Multiplies each run of rows by its own expert's matrix, and by no other.

TPUs have an instruction for that. Elsewhere XLA turns it into every row times every matrix, so a loop goes through the
runs a tile at a time.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from tinsmith.backends.jax.model.layers import precision_of, product

_LARGEST_TILE = {"cpu": 128, "gpu": 4096}


def grouped_product(
    x: jax.Array, matrices: jax.Array, sizes: jax.Array, platform: str
) -> jax.Array:
    """From [rows, inputs] and [experts, outputs, inputs]. `sizes` has each run's rows. Any after them give zero."""
    if platform == "tpu":
        used = (jnp.arange(len(x)) < sizes.sum())[:, None]
        y = jax.lax.ragged_dot(jnp.where(used, x, 0), matrices.mT, sizes, precision=precision_of(x))
        return jnp.where(used, y, 0)
    usual = max(len(x) // len(matrices), 4)
    return _tiled(min(1 << (usual - 1).bit_length(), _LARGEST_TILE[platform]), x, matrices, sizes)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _tiled(tile: int, x: jax.Array, matrices: jax.Array, sizes: jax.Array) -> jax.Array:
    def visit(
        y: jax.Array, expert: jax.Array, start: jax.Array, part: Callable[[jax.Array], jax.Array]
    ) -> jax.Array:
        # What it writes past the end of its run is zero, and the next run's tile replaces that.
        rows = product("ti,oi->to", part(padded), matrices[expert])
        return jax.lax.dynamic_update_slice_in_dim(y, rows, start, 0)

    padded = _padded(x, tile)
    return _over_tiles(tile, sizes, visit, jnp.zeros((len(padded), matrices.shape[1]), x.dtype))[
        : len(x)
    ]


def _forward(tile: int, *arguments: jax.Array) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    return _tiled(tile, *arguments), arguments


def _backward(
    tile: int, saved: tuple[jax.Array, ...], dy: jax.Array
) -> tuple[jax.Array, jax.Array, None]:
    x, matrices, sizes = saved
    padded_x, padded_dy = _padded(x, tile), _padded(dy, tile)

    def for_rows(
        dx: jax.Array, expert: jax.Array, start: jax.Array, part: Callable[[jax.Array], jax.Array]
    ) -> jax.Array:
        rows = product("to,oi->ti", part(padded_dy), matrices[expert])
        return jax.lax.dynamic_update_slice_in_dim(dx, rows, start, 0)

    def for_matrices(
        sums: jax.Array, expert: jax.Array, _: jax.Array, part: Callable[[jax.Array], jax.Array]
    ) -> jax.Array:
        total = sums[expert] + product("to,ti->oi", part(padded_dy), part(padded_x), jnp.float32)
        return jax.lax.dynamic_update_slice_in_dim(sums, total[None], expert, 0)

    # Two loops, so that the second is dropped where the matrices are frozen.
    dx = _over_tiles(tile, sizes, for_rows, jnp.zeros_like(padded_x))[: len(x)]
    sums = _over_tiles(tile, sizes, for_matrices, jnp.zeros(matrices.shape, jnp.float32))
    return dx, sums.astype(matrices.dtype), None


_tiled.defvjp(_forward, _backward)


def _padded(x: jax.Array, tile: int) -> jax.Array:
    return jnp.pad(x, ((0, tile), (0, 0)))


def _over_tiles(
    tile: int, sizes: jax.Array, visit: Callable[..., jax.Array], result: jax.Array
) -> jax.Array:
    """`visit` takes the result so far, the expert, the tile's first row, and a way to cut the tile out of an array."""
    counts = -(-sizes // tile)
    run_ends, tile_ends = jnp.cumsum(sizes), jnp.cumsum(counts)

    def step(index: jax.Array, result: jax.Array) -> jax.Array:
        expert = (tile_ends <= index).sum()
        start = (
            run_ends[expert] - sizes[expert] + (index - tile_ends[expert] + counts[expert]) * tile
        )
        inside = (start + jnp.arange(tile) < run_ends[expert])[:, None]
        return visit(
            result,
            expert,
            start,
            lambda x: jnp.where(inside, jax.lax.dynamic_slice_in_dim(x, start, tile), 0),
        )

    result = jax.lax.fori_loop(0, tile_ends[-1], step, result)
    return result
