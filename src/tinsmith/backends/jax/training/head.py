"""Runs the LM and value heads on one chunk of a pack, so its logits never all exist at once."""

import functools

import jax
import jax.numpy as jnp

from tinsmith.backends.jax.model.base_model import Tensors
from tinsmith.backends.jax.model.decoder import EmbeddingAndHeads
from tinsmith.backends.jax.model.scope import Scope, StaticConfig
from tinsmith.packing.static_shapes import HeadChunk


@functools.partial(jax.jit, static_argnums=(0, 1))
def forward(
    static: StaticConfig,
    names: tuple[str, ...],
    tensors: Tensors,
    hidden_states: jax.Array,
    chunk: HeadChunk,
) -> Tensors:
    """Returns the outputs in `names`, of `logprobs`, `entropy` and `values`.

    Each is [replicas, targets], and is replicated on every device.
    """
    outputs = _head_outputs(static, names, tensors, _gather_rows(hidden_states, chunk), chunk)
    return {name: static.mesh.constrain(output) for name, output in outputs.items()}


def backward(
    static: StaticConfig,
    grad_sums: tuple[Tensors, jax.Array],
    base: Tensors,
    trained: Tensors,
    hidden_states: jax.Array,
    chunk: HeadChunk,
    grad_outputs: Tensors,
) -> tuple[Tensors, jax.Array]:
    """Adds this chunk's gradients of `trained` and `hidden_states` to `grad_sums`."""

    def outputs(trained: Tensors, rows: jax.Array) -> Tensors:
        return _head_outputs(static, tuple(grad_outputs), base | trained, rows, chunk)

    _, vjp = jax.vjp(outputs, trained, _gather_rows(hidden_states, chunk))
    chunk_grad_trained, grad_rows = vjp(grad_outputs)
    grad_trained, grad_hidden = grad_sums
    scatter_add = jax.vmap(lambda pack, nodes, rows: pack.at[nodes].add(rows))
    grad_hidden = scatter_add(_by_replica(grad_hidden, chunk), chunk.nodes, grad_rows)
    grad_trained = jax.tree.map(jnp.add, grad_trained, chunk_grad_trained)
    return grad_trained, grad_hidden.reshape(hidden_states.shape)


def _by_replica(hidden_states: jax.Array, chunk: HeadChunk) -> jax.Array:
    """Reshapes [tokens, hidden_size] to [replicas, nodes, hidden_size]."""
    return hidden_states.reshape(len(chunk.nodes), -1, hidden_states.shape[1])


def _gather_rows(hidden_states: jax.Array, chunk: HeadChunk) -> jax.Array:
    """Returns the hidden states of the chunk's nodes, [replicas, rows, hidden_size]."""
    gather = jax.vmap(lambda pack, nodes: pack[nodes])
    rows: jax.Array = gather(_by_replica(hidden_states, chunk), chunk.nodes)
    return rows


def _head_outputs(
    static: StaticConfig,
    names: tuple[str, ...],
    tensors: Tensors,
    rows: jax.Array,
    chunk: HeadChunk,
) -> Tensors:
    def for_each_target(by_row: jax.Array) -> jax.Array:
        """Turns [replicas * rows] into [replicas, targets]."""
        return jnp.take_along_axis(by_row.reshape(chunk.nodes.shape), chunk.rows, 1)

    heads = EmbeddingAndHeads(Scope(static, tensors))
    hidden_states = rows.reshape(-1, rows.shape[2])
    logits = heads.logits(hidden_states)  # [replicas * rows, vocab_size]
    logsumexp = jax.nn.logsumexp(logits, 1)
    gather = jax.vmap(lambda replica_logits, rows, targets: replica_logits[rows, targets])
    target_logits = gather(logits.reshape(*chunk.nodes.shape, -1), chunk.rows, chunk.targets)
    logprobs = logits - logsumexp[:, None]
    outputs = {
        "logprobs": target_logits - for_each_target(logsumexp),
        "entropy": for_each_target(-(jnp.exp(logprobs) * logprobs).sum(1)),
    }
    if "values" in names:
        outputs["values"] = for_each_target(heads.values(hidden_states))
    return {name: outputs[name] for name in names}  # the compiler drops what is not returned
