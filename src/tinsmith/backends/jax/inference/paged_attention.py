"""The sampler's attention: writes a call's keys and values to their slots, then reads the planned tiles."""

from dataclasses import dataclass, field
from typing import TypeAlias

import jax
import jax.numpy as jnp

from tinsmith.backends.jax.mesh import Grid
from tinsmith.backends.jax.model.layers import product

# One layer's keys and values, both [kv_heads, slots, size].
Pool: TypeAlias = tuple[jax.Array, jax.Array]
_Sums: TypeAlias = tuple[jax.Array, jax.Array, jax.Array]

_LOWEST = -1e30


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class CachedAttention:
    """An `Attend`, with a `Pool` as its state. The arrays are those of a `Call`, padded to its shape."""

    grid: Grid = field(metadata={"static": True})
    written: jax.Array  # past the end of the pool, for a row of padding
    bounds: jax.Array
    slots: jax.Array
    seen_by: jax.Array

    def __call__(
        self, q: jax.Array, k: jax.Array, v: jax.Array, scale: float, state: Pool
    ) -> tuple[jax.Array, Pool]:
        def own_heads(
            own: CachedAttention, q: jax.Array, k: jax.Array, v: jax.Array, pool: Pool
        ) -> tuple[jax.Array, Pool]:
            pool = own._write(pool, k, v)
            return own._read(pool, q, scale), pool

        by_row, pooled = self.grid.spec(None, "heads"), self.grid.spec("heads")
        run = self.grid.locally(
            own_heads, (self.grid.spec(), by_row, by_row, by_row, pooled), (by_row, pooled)
        )
        result: tuple[jax.Array, Pool] = run(self, q, k, v, state)
        return result

    def _write(self, pool: Pool, k: jax.Array, v: jax.Array) -> Pool:
        # Other rows of a block give a value a weight of zero, which would not hide a NaN. A key's is masked.
        sound = jnp.isfinite(v).all(-1, keepdims=True)
        new = jnp.where(sound, k, jnp.nan), jnp.where(sound, v, 0)
        places = jnp.arange(k.shape[1])[None], self.written[:, None]
        keys, values = (
            old.at[places].set(rows, mode="drop") for old, rows in zip(pool, new, strict=True)
        )
        return keys, values

    def _read(self, pool: Pool, q: jax.Array, scale: float) -> jax.Array:
        """A running softmax over each block's tiles. The query heads of a key head go in as further queries."""
        (rows, query_heads, size), (heads, _, value_size), blocks = (
            q.shape,
            pool[1].shape,
            len(self.bounds) - 1,
        )
        repeats, counts = query_heads // heads, jnp.diff(self.bounds)
        q = (
            q.reshape(blocks, -1, heads, repeats, size)
            .transpose(2, 0, 1, 3, 4)
            .reshape(heads, blocks, -1, size)
        )
        bits = 1 << jnp.arange(rows // blocks, dtype=jnp.uint32).repeat(repeats)

        def add_tile(turn: jax.Array, sums: _Sums) -> _Sums:
            tiles = jnp.minimum(self.bounds[:-1] + turn, len(self.slots) - 1)
            seen = (self.seen_by[tiles][:, None] & bits[:, None] != 0) & (turn < counts)[
                :, None, None
            ]
            places = jnp.arange(heads)[:, None, None], self.slots[tiles][None]
            keys, values = (each.at[places].get(mode="promise_in_bounds") for each in pool)
            scores = jnp.where(
                seen, product("hbqd,hbkd->hbqk", q, keys, jnp.float32) * scale, -jnp.inf
            )
            old_peak, mass, total = sums
            peak = jnp.maximum(old_peak, scores.max(-1, keepdims=True))
            weights, fade = jnp.exp(scores - peak), jnp.exp(old_peak - peak)
            mixed = product("hbqk,hbkd->hbqd", weights.astype(values.dtype), values, jnp.float32)
            return peak, mass * fade + weights.sum(-1, keepdims=True), total * fade + mixed

        zeros = jnp.zeros((*q.shape[:3], 1))
        start = zeros + _LOWEST, zeros, jnp.zeros((*q.shape[:3], value_size))
        _, mass, total = jax.lax.fori_loop(0, counts.max(), add_tile, start)
        mixed: jax.Array = (total / jnp.maximum(mass, 1)).astype(
            q.dtype
        )  # the peak weighs 1; padding has no mass
        mixed = mixed.reshape(heads, blocks, -1, repeats, value_size).transpose(1, 2, 0, 3, 4)
        return mixed.reshape(rows, query_heads, value_size)
