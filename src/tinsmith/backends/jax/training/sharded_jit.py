"""Jits functions so that their results are sharded exactly as an argument is.

Left to choose, the compiler may shard a result differently, and the next call would compile again.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

Pytree = TypeVar("Pytree")


def update_in_place(
    function: Callable[..., Any], static: Any, state: Pytree, *arguments: Any
) -> Pytree:
    """Returns `function(static, state, *arguments)`, in the memory of `state`, which is donated.

    `static` is a hashable value that the program is compiled for, or None if it needs none.
    """
    result: Pytree = _jit_like(function, state, donate=True)(static, state, *arguments)
    return result


def zeros_like(tensors: Pytree) -> Pytree:
    result: Pytree = _jit_like(_zeros_like, tensors, donate=False)(None, tensors)
    return result


def copy_to_fp32(tensors: Pytree) -> Pytree:
    """Returns a copy in fp32, even of tensors that are fp32 already."""
    result: Pytree = _jit_like(_copy_to_fp32, tensors, donate=False)(None, tensors)
    return result


def _jit_like(function: Callable[..., Any], tensors: Any, *, donate: bool) -> Any:
    leaves, treedef = jax.tree.flatten(tensors)
    shardings = tuple(leaf.sharding for leaf in leaves)
    return _cached_jit(function, treedef, shardings, donate)


@functools.lru_cache(1024)
def _cached_jit(function: Any, treedef: Any, shardings: Any, donate: bool) -> Any:
    return jax.jit(
        function,
        static_argnums=0,
        donate_argnums=(1,) if donate else (),
        out_shardings=jax.tree.unflatten(treedef, shardings),
    )


def _zeros_like(_: None, tensors: Any) -> Any:
    return jax.tree.map(jnp.zeros_like, tensors)


def _copy_to_fp32(_: None, tensors: Any) -> Any:
    return jax.tree.map(lambda tensor: jnp.array(tensor, jnp.float32), tensors)
