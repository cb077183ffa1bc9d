"""Attention over a pack's prefix trees, a tile at a time. Its time follows the tiles that can see each other, and its
memory only the tokens.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from tinsmith.backends.jax.mesh import Grid
from tinsmith.backends.jax.model.layers import kept, product

_Carry = tuple[jax.Array, jax.Array, jax.Array]


class Tiles(NamedTuple):
    """As in `Feed`."""

    subtree_end: jax.Array
    visits: jax.Array
    counts: jax.Array


def attend_in_tree(
    grid: Grid, tiles: Tiles, q: jax.Array, k: jax.Array, v: jax.Array, scale: float, state: Any
) -> tuple[jax.Array, Any]:
    """An `Attend`, given its first two arguments. Each device has a whole pack and some heads, and needs no other."""

    def own_heads(tiles: Tiles, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        def tiled(x: jax.Array) -> jax.Array:
            """[tiles, kv_heads, rows, size]. The query heads that share a key are further rows."""
            return (
                x.reshape(*leading, -1, x.shape[-1])
                .swapaxes(1, 2)
                .reshape(count, k.shape[1], -1, x.shape[-1])
            )

        count = len(tiles.counts)
        leading = count, len(q) // count, k.shape[1]
        mixed = _attend(scale, tiles, tiled(q), tiled(k), tiled(v))
        return (
            mixed.reshape(count, k.shape[1], leading[1], -1)
            .swapaxes(1, 2)
            .reshape(*q.shape[:2], -1)
        )

    heads = grid.spec("tokens", "heads")
    return grid.locally(own_heads, (grid.spec("tokens"), heads, heads, heads), heads)(
        tiles, q, k, v
    ), state


def _scores(
    scale: float, tiles: Tiles, queries: jax.Array, k: jax.Array, own: jax.Array, other: jax.Array
) -> jax.Array:
    """Of tile `own` of the queries against tile `other` of the keys."""
    size, rows = k.shape[2], queries.shape[1]
    nodes, keys = (
        (own * size + jnp.arange(rows) // (rows // size))[:, None],
        other * size + jnp.arange(size),
    )
    visible = (keys <= nodes) & (nodes < tiles.subtree_end.reshape(-1, size)[other])
    return jnp.where(
        visible, scale * product("hqd,hkd->hqk", queries, k[other], jnp.float32), -jnp.inf
    )


def _forward(
    scale: float, tiles: Tiles, q: jax.Array, k: jax.Array, v: jax.Array
) -> tuple[jax.Array, Any]:
    def one_tile(own: jax.Array) -> tuple[jax.Array, jax.Array]:
        def visit(index: jax.Array, carry: _Carry) -> _Carry:
            top, mass, mixed = carry
            other = tiles.visits[own, index]
            scores = _scores(scale, tiles, queries, k, own, other)
            new_top = jnp.maximum(top, scores.max(-1, keepdims=True))
            shares, fade = jnp.exp(scores - new_top), jnp.exp(top - new_top)
            added = product("hqk,hkd->hqd", shares.astype(v.dtype), v[other], jnp.float32)
            return new_top, mass * fade + shares.sum(-1, keepdims=True), mixed * fade + added

        queries, zeros = q[own], jnp.zeros((*q.shape[1:3], 1), jnp.float32)
        # A finite start, since a query may see nothing in the first tiles.
        start = (
            zeros + jnp.finfo(jnp.float32).min,
            zeros,
            jnp.zeros((*q.shape[1:3], v.shape[-1]), jnp.float32),
        )
        top, mass, mixed = jax.lax.fori_loop(0, tiles.counts[own], visit, start)
        return (mixed / mass).astype(v.dtype), top + jnp.log(mass)

    mixed, normalisers = map(kept, jax.lax.map(one_tile, jnp.arange(len(q))))
    return mixed, (tiles, q, k, v, mixed, normalisers)


def _backward(
    scale: float, saved: Any, slope: jax.Array
) -> tuple[None, jax.Array, jax.Array, jax.Array]:
    tiles, q, k, v, mixed, normalisers = saved
    expected = (slope.astype(jnp.float32) * mixed).sum(-1, keepdims=True)

    def add(sums: jax.Array, index: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
        total = sums[index] + product("hqk,hqd->hkd", a, b, sums.dtype)
        return jax.lax.dynamic_update_slice_in_dim(sums, total[None], index, 0)

    def one_tile(
        sums: tuple[jax.Array, jax.Array], own: jax.Array
    ) -> tuple[tuple[jax.Array, jax.Array], jax.Array]:
        def visit(index: jax.Array, carry: _Carry) -> _Carry:
            dq, dk, dv = carry
            other = tiles.visits[own, index]
            shares = jnp.exp(_scores(scale, tiles, queries, k, own, other) - normalisers[own])
            dshares = product("hqd,hkd->hqk", own_slope, v[other], jnp.float32)
            dscores = (scale * shares * (dshares - expected[own])).astype(q.dtype)
            dq += product("hqk,hkd->hqd", dscores, k[other], jnp.float32)
            return (
                dq,
                add(dk, other, dscores, queries),
                add(dv, other, shares.astype(q.dtype), own_slope),
            )

        queries, own_slope = q[own], slope[own]
        dq, dk, dv = jax.lax.fori_loop(
            0, tiles.counts[own], visit, (jnp.zeros(queries.shape, jnp.float32), *sums)
        )
        return (dk, dv), dq.astype(q.dtype)

    zeros = jnp.zeros(k.shape, jnp.float32), jnp.zeros(v.shape, jnp.float32)
    (dk, dv), dq = jax.lax.scan(one_tile, zeros, jnp.arange(len(q)))
    return None, dq, dk.astype(k.dtype), dv.astype(v.dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(scale: float, tiles: Tiles, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    return _forward(scale, tiles, q, k, v)[0]


_attend.defvjp(_forward, _backward)
