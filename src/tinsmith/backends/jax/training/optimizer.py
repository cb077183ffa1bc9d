"""AdamW, a layer at a time. Its hyperparameters are traced, so changing one compiles nothing."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from tinsmith.backends.jax.mesh import JaxMesh
from tinsmith.backends.jax.model.base_model import Params, Tensors
from tinsmith.backends.jax.training.sharded_jit import update_in_place
from tinsmith.core.training import AdamParams


def global_norm(mesh: JaxMesh, gradient: Params) -> float:
    """Returns the L2 norm of all the tensors together."""
    squared_norms = [_squared_norms(tensors) for tensors in gradient if tensors]
    layer_sums = [mesh.to_host(layer).sum(dtype=np.float64) for layer in squared_norms]
    return math.sqrt(sum(layer_sums))


def add_in_place(params: Params, other: Params) -> Params:
    """Returns `params + other`, in the memory of `params`, which is donated."""
    return [
        update_in_place(_add, None, tensors, other_tensors)
        for tensors, other_tensors in zip(params, other, strict=True)
    ]


def adamw(
    mesh: JaxMesh,
    buffers: list[Params],
    gradient: Params,
    params: AdamParams,
    steps: int,
    grad_scale: float,
) -> None:
    """Updates `buffers`, which are the weights and the two moments, after `steps` earlier steps."""
    # The hyperparameters are fp64 where the device has it, since 1 - beta keeps few digits in fp32.
    hyperparameters = {name: float(value) for name, value in dataclasses.asdict(params).items()}
    with jax.enable_x64(mesh.platform != "tpu"):
        for layer, grads in enumerate(gradient):
            if not grads:
                continue
            state = [buffer[layer] for buffer in buffers]
            state = update_in_place(
                _adamw_step, None, state, grads, hyperparameters, np.int32(steps), grad_scale
            )
            for buffer, tensors in zip(buffers, state, strict=True):
                buffer[layer] = tensors


@jax.jit
def _squared_norms(tensors: Tensors) -> jax.Array:
    """Sums each tensor's squares by rows first, because one long fp32 sum loses digits."""
    return jnp.stack([jnp.square(tensor).sum(-1).sum() for tensor in tensors.values()])


def _add(_: None, tensors: Tensors, other_tensors: Tensors) -> Any:
    return optax.tree.add(tensors, other_tensors)


def _adamw_step(
    _: None,
    state: list[Tensors],
    grads: Tensors,
    hyperparameters: dict[str, Any],
    steps: Any,
    grad_scale: Any,
) -> Any:
    weights, exp_avg, exp_avg_sq = state
    optimizer = optax.adamw(
        hyperparameters["learning_rate"],
        hyperparameters["beta1"],
        hyperparameters["beta2"],
        hyperparameters["eps"],
        weight_decay=hyperparameters["weight_decay"],
    )
    # optax's AdamW is a chain of transforms, of which only the first has any state.
    empty_states = optimizer.init(weights)[1:]
    opt_state = optax.ScaleByAdamState(steps, exp_avg, exp_avg_sq), *empty_states
    updates, opt_state = optimizer.update(optax.tree.scale(grad_scale, grads), opt_state, weights)
    adam_state = opt_state[0]
    return [optax.apply_updates(weights, updates), adam_state.mu, adam_state.nu]
