"""Runs programs whose results are cut over the mesh exactly as an argument is, whatever the compiler would choose."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

State = TypeVar("State")


def update(function: Callable[..., Any], static: Any, state: State, *arguments: Any) -> State:
    """`function(static, state, *arguments)` gives the next state, in the memory of this one, which is used up."""
    result: State = _program(function, *_layout(state), donated=(1,))(static, state, *arguments)
    return result


def zeros_like(tensors: State) -> State:
    result: State = _program(_zeros, *_layout(tensors))(None, tensors)
    return result


def in_fp32(tensors: State) -> State:
    """Always a copy."""
    result: State = _program(_widened, *_layout(tensors))(None, tensors)
    return result


def _layout(tensors: Any) -> tuple[Any, tuple[jax.sharding.Sharding, ...]]:
    leaves, structure = jax.tree.flatten(tensors)
    return structure, tuple(leaf.sharding for leaf in leaves)


@functools.lru_cache(1024)
def _program(function: Any, structure: Any, shardings: Any, donated: tuple[int, ...] = ()) -> Any:
    results = jax.tree.unflatten(structure, shardings)
    return jax.jit(function, static_argnums=0, donate_argnums=donated, out_shardings=results)


def _zeros(_: None, tensors: Any) -> Any:
    return jax.tree.map(jnp.zeros_like, tensors)


def _widened(_: None, tensors: Any) -> Any:
    return jax.tree.map(lambda tensor: jnp.array(tensor, jnp.float32), tensors)
