"""The output head and the value head on one chunk of a pack, so that a pack's logits never exist at once."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from tinsmith.backends.jax.model.base_model import Tensors
from tinsmith.backends.jax.model.decoder import Ends
from tinsmith.backends.jax.model.scope import Blueprint, Scope
from tinsmith.packing.static_shapes import Chunk


@functools.partial(jax.jit, static_argnums=(0, 1))
def score(
    plan: Blueprint, names: tuple[str, ...], tensors: Tensors, hidden: jax.Array, chunk: Chunk
) -> Tensors:
    """Those named of `logprobs`, `entropy` and `values`, for each target: [replicas, targets], on every device."""
    found = _outputs(plan, names, tensors, _rows(hidden, chunk), chunk)
    return {name: plan.grid.cut(each) for name, each in found.items()}


def pull_back(
    plan: Blueprint,
    sums: Any,
    base: Tensors,
    own: Tensors,
    hidden: jax.Array,
    chunk: Chunk,
    slopes: Tensors,
) -> Any:
    """Adds to `sums`, which has the gradients of `own` and of `hidden`, what follows from the outputs' slopes."""

    def outputs(own: Tensors, rows: jax.Array) -> Tensors:
        return _outputs(plan, tuple(slopes), base | own, rows, chunk)

    own_slopes, row_slopes = jax.vjp(outputs, own, _rows(hidden, chunk))[1](slopes)
    gradient, hidden_slopes = sums
    packs = hidden_slopes.reshape(len(chunk.nodes), -1, hidden.shape[1])
    packs = jax.vmap(lambda pack, nodes, rows: pack.at[nodes].add(rows))(
        packs, chunk.nodes, row_slopes
    )
    return jax.tree.map(jnp.add, gradient, own_slopes), packs.reshape(hidden.shape)


def _rows(hidden: jax.Array, chunk: Chunk) -> jax.Array:
    """[replicas, rows, width]."""
    packs = hidden.reshape(len(chunk.nodes), -1, hidden.shape[1])
    rows: jax.Array = jax.vmap(lambda pack, nodes: pack[nodes])(packs, chunk.nodes)
    return rows


def _outputs(
    plan: Blueprint, names: tuple[str, ...], tensors: Tensors, rows: jax.Array, chunk: Chunk
) -> Tensors:
    def at_targets(by_row: jax.Array) -> jax.Array:
        return jnp.take_along_axis(by_row.reshape(chunk.nodes.shape), chunk.rows, 1)

    ends, flat = Ends(Scope(plan, tensors)), rows.reshape(-1, rows.shape[2])
    logits = ends.logits(flat)
    normalisers = jax.nn.logsumexp(logits, 1)
    by_replica = logits.reshape(*chunk.nodes.shape, -1)
    chosen = jax.vmap(lambda own, rows, targets: own[rows, targets])(
        by_replica, chunk.rows, chunk.targets
    )
    logprobs = logits - normalisers[:, None]
    found = {
        "logprobs": chosen - at_targets(normalisers),
        "entropy": at_targets(-(jnp.exp(logprobs) * logprobs).sum(1)),
    }
    if "values" in names:
        found["values"] = at_targets(ends.values(flat))
    return {name: found[name] for name in names}  # the compiler drops the rest
