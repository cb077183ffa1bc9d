"""AdamW, a layer at a time. Its settings are arguments, so a new learning rate compiles nothing."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from tinsmith.backends.jax.mesh import Grid
from tinsmith.backends.jax.model.base_model import Tensors, Tree
from tinsmith.backends.jax.training.sharded_jit import update
from tinsmith.core.training import AdamParams


def norm_of(grid: Grid, tree: Tree) -> float:
    sums = [_squares(tensors) for tensors in tree if tensors]
    return math.sqrt(sum(grid.fetch(each).sum(dtype=np.float64) for each in sums))


def added(tree: Tree, other: Tree) -> Tree:
    """It uses up `tree`."""
    return [update(_add, None, *pair) for pair in zip(tree, other, strict=True)]


def adamw(
    grid: Grid, trees: list[Tree], gradient: Tree, params: AdamParams, steps: int, scale: float
) -> None:
    """Changes `trees`, the weights and the two moments, by the gradient times `scale`. `steps` have gone before."""
    # As floats of 64 bits where there are any, since 1 - beta in fp32 keeps few digits.
    settings = {name: float(value) for name, value in dataclasses.asdict(params).items()}
    with jax.enable_x64(grid.platform != "tpu"):
        for index, slopes in enumerate(gradient):
            if slopes:
                state = update(
                    _step,
                    None,
                    [tree[index] for tree in trees],
                    slopes,
                    settings,
                    np.int32(steps),
                    scale,
                )
                for tree, tensors in zip(trees, state, strict=True):
                    tree[index] = tensors


@jax.jit
def _squares(tensors: Tensors) -> jax.Array:
    """By rows first, because one fp32 sum over millions of squares loses digits."""
    return jnp.stack([jnp.square(tensor).sum(-1).sum() for tensor in tensors.values()])


def _add(_: None, tensors: Tensors, others: Tensors) -> Any:
    return optax.tree.add(tensors, others)


def _step(
    _: None,
    state: list[Tensors],
    gradient: Tensors,
    settings: dict[str, Any],
    steps: Any,
    scale: Any,
) -> Any:
    weights, *moments = state
    rate, beta1, beta2, eps = (
        settings[name] for name in ("learning_rate", "beta1", "beta2", "eps")
    )
    optimizer = optax.adamw(rate, beta1, beta2, eps, weight_decay=settings["weight_decay"])
    before = optax.ScaleByAdamState(steps, *moments), *optimizer.init(weights)[1:]
    changes, (after, *_) = optimizer.update(optax.tree.scale(scale, gradient), before, weights)
    return [optax.apply_updates(weights, changes), after.mu, after.nu]
