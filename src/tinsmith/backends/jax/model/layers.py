"""The decoder's smallest parts: a product, a linear layer with its LoRA, a norm and an MLP."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike

from tinsmith.backends.jax.mesh import Axes
from tinsmith.backends.jax.model.scope import Scope, Slot
from tinsmith.core.weights import LORA_ALPHA, LayerGroup

KEPT = "kept"
_FEW_ROWS = 32


def kept(x: jax.Array) -> jax.Array:
    """Marks what is too dear to compute again. The backward pass makes all else anew from these."""
    marked: jax.Array = checkpoint_name(x, KEPT)
    return marked


def precision_of(x: jax.Array) -> jax.lax.Precision:
    """By default, GPUs and TPUs round the factors of an fp32 product."""
    return jax.lax.Precision.HIGHEST if x.dtype == jnp.float32 else jax.lax.Precision.DEFAULT


def product(formula: str, a: jax.Array, b: jax.Array, dtype: DTypeLike | None = None) -> jax.Array:
    return jnp.einsum(formula, a, b, precision=precision_of(a), preferred_element_type=dtype)


class Linear(nnx.Module):
    """`shape` is [outputs, inputs]. Given a `weight`, it shares that one."""

    def __init__(
        self,
        scope: Scope,
        group: LayerGroup,
        shape: tuple[int, int],
        axes: Axes,
        *,
        bias: bool = False,
        weight: nnx.Param[jax.Array] | None = None,
    ) -> None:
        self.weight = scope.take("weight", Slot(shape, axes)) if weight is None else weight
        self.bias = scope.take("bias", Slot(shape[:1], axes[:1])) if bias else None
        self.factors = nnx.List(scope.factors(group, Slot(shape, axes)))
        self.own_ranks = nnx.data(scope.own_ranks)
        self.on_cpu = scope.plan.grid.platform == "cpu"

    def __call__(self, x: jax.Array, dtype: DTypeLike | None = None) -> jax.Array:
        y = self._unadapted(x, dtype)
        if self.factors:
            a, b = (factor[...] for factor in self.factors)
            low = kept(self._scaled(product("ti,ri->tr", x, a)))
            y += product("tr,or->to", low, b, dtype)
        return kept(y if self.bias is None else y + self.bias[...])

    def _unadapted(self, x: jax.Array, dtype: DTypeLike | None) -> jax.Array:
        if not self.on_cpu or len(x) > _FEW_ROWS:
            return product("ti,oi->to", x, self.weight[...], dtype)
        # XLA repacks a product's second factor each time, so that had better be the small one. It would swap them back.
        fixed: Callable[[jax.Array], jax.Array] = jax.lax.optimization_barrier
        return fixed(product("oi,it->ot", self.weight[...], fixed(x.T), dtype)).T

    def _scaled(self, low: jax.Array) -> jax.Array:
        if self.own_ranks is None:
            return low * (LORA_ALPHA / low.shape[1])
        ranks, (start, stop) = jnp.arange(low.shape[1]), jnp.split(self.own_ranks, 2, 1)
        return jnp.where(
            (start <= ranks) & (ranks < stop), low * (LORA_ALPHA / (stop - start)), 0
        ).astype(low.dtype)


class Norm(nnx.Module):
    def __init__(self, scope: Scope, size: int, eps: float | None = None) -> None:
        self.weight = scope.take("weight", Slot((size,), (None,)))
        self.eps = eps or scope.plan.model.norm_eps

    def __call__(self, x: jax.Array) -> jax.Array:
        exact = x.astype(jnp.float32)
        scale = jax.lax.rsqrt(jnp.mean(exact * exact, -1, keepdims=True) + self.eps)
        return self.weight[...] * (exact * scale).astype(x.dtype)


class Mlp(nnx.Module):
    def __init__(self, scope: Scope, units: int) -> None:
        width, bias = scope.plan.model.width, scope.plan.model.mlp_bias
        self.gate = Linear(
            scope["gate_proj"], "train_mlp", (units, width), ("units", None), bias=bias
        )
        self.up = Linear(scope["up_proj"], "train_mlp", (units, width), ("units", None), bias=bias)
        self.down = Linear(
            scope["down_proj"], "train_mlp", (width, units), (None, "units"), bias=bias
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.down(jax.nn.silu(self.gate(x)) * self.up(x))
