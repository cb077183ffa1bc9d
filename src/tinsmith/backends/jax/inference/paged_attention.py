"""The sampler's attention: writes a batch's keys and values to the cache, then reads its tiles."""

from dataclasses import dataclass, field
from typing import TypeAlias

import jax
import jax.numpy as jnp

from tinsmith.backends.jax.mesh import JaxMesh
from tinsmith.backends.jax.model.layers import einsum

# One layer's keys and values, both [kv_heads, slots, head_dim].
LayerCache: TypeAlias = tuple[jax.Array, jax.Array]
_Carry: TypeAlias = tuple[jax.Array, jax.Array, jax.Array]

_LOWEST_SCORE = -1e30


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class JaxPagedAttention:
    """An `AttentionFn` over a `LayerCache`. The arrays are a `StepBatch`'s, padded to its shape."""

    mesh: JaxMesh = field(metadata={"static": True})
    write_slots: jax.Array  # past the end of the cache, for a row of padding
    tile_bounds: jax.Array
    read_slots: jax.Array
    row_masks: jax.Array

    def __call__(
        self, q: jax.Array, k: jax.Array, v: jax.Array, scale: float, cache: LayerCache
    ) -> tuple[jax.Array, LayerCache]:
        def attend_locally(
            local: JaxPagedAttention, q: jax.Array, k: jax.Array, v: jax.Array, cache: LayerCache
        ) -> tuple[jax.Array, LayerCache]:
            cache = local._write(cache, k, v)
            return local._attend(cache, q, scale), cache

        qkv_spec = self.mesh.spec(None, "heads")
        cache_spec = self.mesh.spec("heads")
        in_specs = self.mesh.spec(), qkv_spec, qkv_spec, qkv_spec, cache_spec
        attend = self.mesh.shard_map(attend_locally, in_specs, (qkv_spec, cache_spec))
        result: tuple[jax.Array, LayerCache] = attend(self, q, k, v, cache)
        return result

    def _write(self, cache: LayerCache, k: jax.Array, v: jax.Array) -> LayerCache:
        # The other rows of a block multiply this value by zero, which would not hide a NaN. So a
        # NaN moves from the value to its key, whose score is masked for those rows.
        is_finite = jnp.isfinite(v).all(-1, keepdims=True)
        k = jnp.where(is_finite, k, jnp.nan)
        v = jnp.where(is_finite, v, 0)
        index = jnp.arange(k.shape[1])[None], self.write_slots[:, None]
        keys, values = cache
        return keys.at[index].set(k, mode="drop"), values.at[index].set(v, mode="drop")

    def _attend(self, cache: LayerCache, q: jax.Array, scale: float) -> jax.Array:
        """Runs an online softmax over each block's tiles, for all the blocks at once."""
        key_cache, value_cache = cache
        num_rows, num_heads, head_dim = q.shape
        num_kv_heads, _, v_head_dim = value_cache.shape
        num_blocks = len(self.tile_bounds) - 1
        heads_per_key = num_heads // num_kv_heads
        tile_counts = jnp.diff(self.tile_bounds)

        # The query heads that share a key head become further queries of their block.
        q = q.reshape(num_blocks, -1, num_kv_heads, heads_per_key, head_dim)
        q = q.transpose(2, 0, 1, 3, 4).reshape(num_kv_heads, num_blocks, -1, head_dim)
        row_bits = 1 << jnp.arange(num_rows // num_blocks, dtype=jnp.uint32).repeat(heads_per_key)

        def add_tile(index: jax.Array, carry: _Carry) -> _Carry:
            row_max, row_sum, output = carry
            tiles = jnp.minimum(self.tile_bounds[:-1] + index, len(self.read_slots) - 1)  # [blocks]
            is_visible = (self.row_masks[tiles][:, None] & row_bits[:, None]) != 0
            is_visible &= (index < tile_counts)[:, None, None]  # [blocks, queries, keys]
            slots = jnp.arange(num_kv_heads)[:, None, None], self.read_slots[tiles][None]
            keys = key_cache.at[slots].get(mode="promise_in_bounds")
            values = value_cache.at[slots].get(mode="promise_in_bounds")
            scores = einsum("hbqd,hbkd->hbqk", q, keys, jnp.float32) * scale
            scores = jnp.where(is_visible, scores, -jnp.inf)
            new_max = jnp.maximum(row_max, scores.max(-1, keepdims=True))
            probs = jnp.exp(scores - new_max)
            rescale = jnp.exp(row_max - new_max)
            tile_output = einsum("hbqk,hbkd->hbqd", probs.astype(values.dtype), values, jnp.float32)
            row_sum = row_sum * rescale + probs.sum(-1, keepdims=True)
            return new_max, row_sum, output * rescale + tile_output

        zeros = jnp.zeros((*q.shape[:3], 1))
        initial = zeros + _LOWEST_SCORE, zeros, jnp.zeros((*q.shape[:3], v_head_dim))
        _, row_sum, output = jax.lax.fori_loop(0, tile_counts.max(), add_tile, initial)
        # A real row's sum is at least 1, from its highest score. A row of padding has 0.
        result: jax.Array = (output / jnp.maximum(row_sum, 1)).astype(q.dtype)
        result = result.reshape(num_kv_heads, num_blocks, -1, heads_per_key, v_head_dim)
        return result.transpose(1, 2, 0, 3, 4).reshape(num_rows, num_heads, v_head_dim)
