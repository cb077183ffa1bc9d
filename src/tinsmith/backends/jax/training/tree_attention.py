"""Flash attention over a pack's prefix trees, in plain JAX.

Each tile of queries visits only the tiles of keys that it can see, with an online softmax. So time
follows the number of visible tiles, and memory only the number of tokens.

Tiled arrays are [tiles, kv_heads, rows, head_dim]. For keys and values a row is a token. For
queries it is a token and one of the query heads that share a key head.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from tinsmith.backends.jax.mesh import JaxMesh
from tinsmith.backends.jax.model.layers import einsum, save_for_backward

_Carry = tuple[jax.Array, jax.Array, jax.Array]


class TreeMask(NamedTuple):
    """Says which keys each query sees. The fields are those of `PaddedPacks`, on the devices."""

    subtree_end: jax.Array
    key_tiles: jax.Array
    num_key_tiles: jax.Array


def tree_attention(
    mesh: JaxMesh,
    mask: TreeMask,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    scale: float,
    cache: Any,
) -> tuple[jax.Array, Any]:
    """Attends from each node to itself and its ancestors.

    With `mesh` and `mask` bound, this is an `AttentionFn` that returns `cache` untouched. `q`, `k`,
    `v` and the output are [tokens, heads, head_dim]. Each device has a whole pack and some of the
    heads, so there is no communication.
    """

    def attend_locally(mask: TreeMask, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        num_tokens, num_heads, _ = q.shape
        num_kv_heads = k.shape[1]
        num_tiles = len(mask.num_key_tiles)
        tile_size = num_tokens // num_tiles

        def to_tiles(x: jax.Array) -> jax.Array:
            head_dim = x.shape[-1]
            x = x.reshape(num_tiles, tile_size, num_kv_heads, -1, head_dim).swapaxes(1, 2)
            return x.reshape(num_tiles, num_kv_heads, -1, head_dim)

        output = _tiled_attention(scale, mask, to_tiles(q), to_tiles(k), to_tiles(v))
        output = output.reshape(num_tiles, num_kv_heads, tile_size, -1).swapaxes(1, 2)
        return output.reshape(num_tokens, num_heads, -1)

    by_head = mesh.spec("tokens", "heads")
    in_specs = mesh.spec("tokens"), by_head, by_head, by_head
    return mesh.shard_map(attend_locally, in_specs, by_head)(mask, q, k, v), cache


def _masked_scores(
    scale: float,
    mask: TreeMask,
    queries: jax.Array,
    k: jax.Array,
    query_tile: jax.Array,
    key_tile: jax.Array,
) -> jax.Array:
    """Returns one tile's scores, [kv_heads, query rows, keys], with -inf where a key is hidden."""
    tile_size = k.shape[2]
    num_rows = queries.shape[1]
    heads_per_key = num_rows // tile_size
    query_nodes = (query_tile * tile_size + jnp.arange(num_rows) // heads_per_key)[:, None]
    key_nodes = key_tile * tile_size + jnp.arange(tile_size)
    subtree_end = mask.subtree_end.reshape(-1, tile_size)[key_tile]
    is_visible = (key_nodes <= query_nodes) & (query_nodes < subtree_end)
    scores = scale * einsum("hqd,hkd->hqk", queries, k[key_tile], jnp.float32)
    return jnp.where(is_visible, scores, -jnp.inf)


def _forward(
    scale: float, mask: TreeMask, q: jax.Array, k: jax.Array, v: jax.Array
) -> tuple[jax.Array, Any]:
    """Returns the tiled output, and the residuals that `_backward` reads."""

    def attend_from(query_tile: jax.Array) -> tuple[jax.Array, jax.Array]:
        queries = q[query_tile]

        def add_key_tile(index: jax.Array, carry: _Carry) -> _Carry:
            row_max, row_sum, output = carry
            key_tile = mask.key_tiles[query_tile, index]
            scores = _masked_scores(scale, mask, queries, k, query_tile, key_tile)
            new_max = jnp.maximum(row_max, scores.max(-1, keepdims=True))
            probs = jnp.exp(scores - new_max)
            rescale = jnp.exp(row_max - new_max)
            tile_output = einsum("hqk,hkd->hqd", probs.astype(v.dtype), v[key_tile], jnp.float32)
            row_sum = row_sum * rescale + probs.sum(-1, keepdims=True)
            return new_max, row_sum, output * rescale + tile_output

        zeros = jnp.zeros((*q.shape[1:3], 1), jnp.float32)
        # The maximum starts finite, since a query may see nothing in its first tiles.
        lowest = zeros + jnp.finfo(jnp.float32).min
        initial = lowest, zeros, jnp.zeros((*q.shape[1:3], v.shape[-1]), jnp.float32)
        row_max, row_sum, output = jax.lax.fori_loop(
            0, mask.num_key_tiles[query_tile], add_key_tile, initial
        )
        return (output / row_sum).astype(v.dtype), row_max + jnp.log(row_sum)

    output, logsumexp = jax.lax.map(attend_from, jnp.arange(len(q)))
    output = save_for_backward(output)
    logsumexp = save_for_backward(logsumexp)
    return output, (mask, q, k, v, output, logsumexp)


def _backward(
    scale: float, residuals: Any, grad_output: jax.Array
) -> tuple[None, jax.Array, jax.Array, jax.Array]:
    mask, q, k, v, output, logsumexp = residuals
    # The softmax's backward pass subtracts each row's mean of `grad_probs`, weighted by `probs`.
    delta = (grad_output.astype(jnp.float32) * output).sum(-1, keepdims=True)

    def add_to_tile(grad: jax.Array, key_tile: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
        """Adds `a.T @ b`, for each head, to one tile of the keys' or the values' gradient."""
        total = grad[key_tile] + einsum("hqk,hqd->hkd", a, b, grad.dtype)
        return jax.lax.dynamic_update_slice_in_dim(grad, total[None], key_tile, 0)

    def backward_from(
        grad_kv: tuple[jax.Array, jax.Array], query_tile: jax.Array
    ) -> tuple[tuple[jax.Array, jax.Array], jax.Array]:
        queries = q[query_tile]
        tile_grad_output = grad_output[query_tile]

        def add_key_tile(index: jax.Array, carry: _Carry) -> _Carry:
            grad_q, grad_k, grad_v = carry
            key_tile = mask.key_tiles[query_tile, index]
            scores = _masked_scores(scale, mask, queries, k, query_tile, key_tile)
            probs = jnp.exp(scores - logsumexp[query_tile])
            grad_probs = einsum("hqd,hkd->hqk", tile_grad_output, v[key_tile], jnp.float32)
            grad_scores = (scale * probs * (grad_probs - delta[query_tile])).astype(q.dtype)
            grad_q += einsum("hqk,hkd->hqd", grad_scores, k[key_tile], jnp.float32)
            grad_k = add_to_tile(grad_k, key_tile, grad_scores, queries)
            grad_v = add_to_tile(grad_v, key_tile, probs.astype(q.dtype), tile_grad_output)
            return grad_q, grad_k, grad_v

        initial = jnp.zeros(queries.shape, jnp.float32), *grad_kv
        grad_q, grad_k, grad_v = jax.lax.fori_loop(
            0, mask.num_key_tiles[query_tile], add_key_tile, initial
        )
        return (grad_k, grad_v), grad_q.astype(q.dtype)

    zeros = jnp.zeros(k.shape, jnp.float32), jnp.zeros(v.shape, jnp.float32)
    (grad_k, grad_v), grad_q = jax.lax.scan(backward_from, zeros, jnp.arange(len(q)))
    return None, grad_q, grad_k.astype(k.dtype), grad_v.astype(v.dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _tiled_attention(
    scale: float, mask: TreeMask, q: jax.Array, k: jax.Array, v: jax.Array
) -> jax.Array:
    output, _ = _forward(scale, mask, q, k, v)
    return output


_tiled_attention.defvjp(_forward, _backward)
