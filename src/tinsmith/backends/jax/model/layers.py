"""The decoder's basic layers: a linear layer with its LoRA, RMSNorm and the gated MLP."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike

from tinsmith.backends.jax.mesh import Axes
from tinsmith.backends.jax.model.scope import Scope, WeightSpec
from tinsmith.core.weights import LayerGroup

SAVED_FOR_BACKWARD = "saved_for_backward"  # the name that the rematerialisation policy keeps
_CPU_SMALL_BATCH = 32  # tokens


def save_for_backward(x: jax.Array) -> jax.Array:
    """Marks a value that is costly to recompute. The backward pass recomputes all the others."""
    marked: jax.Array = checkpoint_name(x, SAVED_FOR_BACKWARD)
    return marked


def matmul_precision(x: jax.Array) -> jax.lax.Precision:
    """Returns full precision for fp32, whose factors GPUs and TPUs would round by default."""
    return jax.lax.Precision.HIGHEST if x.dtype == jnp.float32 else jax.lax.Precision.DEFAULT


def einsum(formula: str, a: jax.Array, b: jax.Array, dtype: DTypeLike | None = None) -> jax.Array:
    """Returns `jnp.einsum` of two arrays at `matmul_precision`, with a result in `dtype`."""
    return jnp.einsum(formula, a, b, precision=matmul_precision(a), preferred_element_type=dtype)


class Linear(nnx.Module):
    """A linear layer, which adds a LoRA update if its scope has the factors."""

    def __init__(
        self,
        scope: Scope,
        group: LayerGroup,
        shape: tuple[int, int],
        axes: Axes,
        *,
        bias: bool = False,
        tied_weight: nnx.Param[jax.Array] | None = None,
    ) -> None:
        """`shape` is [out_features, in_features]. `group` is the setting that turns its LoRA on."""
        spec = WeightSpec(shape, axes)
        self.weight = scope.param("weight", spec) if tied_weight is None else tied_weight
        self.bias = scope.param("bias", WeightSpec(shape[:1], axes[:1])) if bias else None
        self.lora_factors = nnx.List(scope.lora_factors(group, spec))
        self.rank_ranges = nnx.data(scope.rank_ranges)
        self.lora_scale = nnx.data(scope.lora_scale)
        self.on_cpu = scope.mesh.on_cpu

    def __call__(self, x: jax.Array, dtype: DTypeLike | None = None) -> jax.Array:
        y = self._base_matmul(x, dtype)
        if self.lora_factors:
            lora_a, lora_b = (factor[...] for factor in self.lora_factors)
            low_rank = self._scale_lora(einsum("ti,ri->tr", x, lora_a))
            y += einsum("tr,or->to", save_for_backward(low_rank), lora_b, dtype)
        if self.bias is not None:
            y += self.bias[...]
        return save_for_backward(y)

    def _base_matmul(self, x: jax.Array, dtype: DTypeLike | None) -> jax.Array:
        if not self.on_cpu or len(x) > _CPU_SMALL_BATCH:
            return einsum("ti,oi->to", x, self.weight[...], dtype)
        # On a CPU, XLA repacks a matmul's second operand on every call, so that should be the
        # small one. The barriers stop it from swapping the operands back.
        barrier: Callable[[jax.Array], jax.Array] = jax.lax.optimization_barrier
        y_transposed = einsum("oi,it->ot", self.weight[...], barrier(x.T), dtype)
        return barrier(y_transposed).T

    def _scale_lora(self, low_rank: jax.Array) -> jax.Array:
        """Scales [tokens, rank] by `LORA_SCALE`.

        With `RANK_RANGES`, each token keeps only its own adapter's columns, and the rest are zero.
        """
        assert self.lora_scale is not None
        scaled = (low_rank * self.lora_scale).astype(low_rank.dtype)
        if self.rank_ranges is None:
            return scaled
        ranks = jnp.arange(low_rank.shape[1])
        start, stop = jnp.split(self.rank_ranges, 2, 1)
        is_own_rank = (start <= ranks) & (ranks < stop)
        return jnp.where(is_own_rank, scaled, 0)


class RMSNorm(nnx.Module):
    def __init__(self, scope: Scope, size: int, eps: float | None = None) -> None:
        self.weight = scope.param("weight", WeightSpec((size,), (None,)))
        self.eps = eps or scope.config.rms_norm_eps

    def __call__(self, x: jax.Array) -> jax.Array:
        x_fp32 = x.astype(jnp.float32)
        variance = jnp.mean(x_fp32 * x_fp32, -1, keepdims=True)
        normalized = x_fp32 * jax.lax.rsqrt(variance + self.eps)
        return self.weight[...] * normalized.astype(x.dtype)


class MLP(nnx.Module):
    """The gated feed-forward network (SwiGLU)."""

    def __init__(self, scope: Scope, intermediate_size: int) -> None:
        hidden_size = scope.config.hidden_size

        def linear(name: str, shape: tuple[int, int], axes: Axes) -> Linear:
            return Linear(scope[name], "train_mlp", shape, axes, bias=scope.config.mlp_bias)

        self.gate_proj = linear("gate_proj", (intermediate_size, hidden_size), ("mlp", None))
        self.up_proj = linear("up_proj", (intermediate_size, hidden_size), ("mlp", None))
        self.down_proj = linear("down_proj", (hidden_size, intermediate_size), (None, "mlp"))

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.down_proj(jax.nn.silu(self.gate_proj(x)) * self.up_proj(x))
