"""Self-attention's projections, for grouped-query attention and DeepSeek's latent attention.

The attention itself is an `AttentionFn` from the caller: over prefix trees in training, and over
the paged KV cache in sampling.
"""

from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from flax import nnx

from tinsmith.backends.jax.mesh import Axes
from tinsmith.backends.jax.model.config import MLAConfig
from tinsmith.backends.jax.model.layers import Linear, RMSNorm
from tinsmith.backends.jax.model.scope import Scope

_MLA_NORM_EPS = 1e-6  # as in `transformers`, whatever the config's rms_norm_eps
_HEAD_AXES: Axes = ("heads", None)


class AttentionFn(Protocol):
    """Computes attention. To be an argument of a jitted function, it must be a pytree."""

    def __call__(
        self, q: jax.Array, k: jax.Array, v: jax.Array, scale: float, cache: Any
    ) -> tuple[jax.Array, Any]:
        """Returns the output, [tokens, heads, v_head_dim], and this layer's updated cache.

        The shapes are those of `QKV`. Neighbouring query heads share a key head, and `scale`
        multiplies the scores.
        """


class QKV(NamedTuple):
    q: jax.Array  # [tokens, heads, qk_head_dim]
    k: jax.Array  # [tokens, kv_heads, qk_head_dim]
    v: jax.Array  # [tokens, kv_heads, v_head_dim]


class GQAProjections(nnx.Module):
    """Makes the queries, keys and values of grouped-query attention."""

    def __init__(self, scope: Scope) -> None:
        config = self.config = scope.config
        head_dim = config.qk_head_dim

        def project_to_heads(name: str, num_heads: int) -> Linear:
            shape = num_heads * head_dim, config.hidden_size
            return Linear(scope[name], "train_attn", shape, _HEAD_AXES, bias=config.attention_bias)

        self.q_proj = project_to_heads("q_proj", config.num_heads)
        self.k_proj = project_to_heads("k_proj", config.num_kv_heads)
        self.v_proj = project_to_heads("v_proj", config.num_kv_heads)
        self.q_norm = RMSNorm(scope["q_norm"], head_dim) if config.qk_norm else None
        self.k_norm = RMSNorm(scope["k_norm"], head_dim) if config.qk_norm else None

    def __call__(self, hidden_states: jax.Array, cos_sin: jax.Array) -> QKV:
        shape = len(hidden_states), -1, self.config.qk_head_dim
        q = self.q_proj(hidden_states).reshape(shape)
        k = self.k_proj(hidden_states).reshape(shape)
        v = self.v_proj(hidden_states).reshape(shape)
        if self.q_norm and self.k_norm:
            q = self.q_norm(q)
            k = self.k_norm(k)
        rope = self.config.rope
        return QKV(rope.apply(q, cos_sin), rope.apply(k, cos_sin), v)


class MLAProjections(nnx.Module):
    """Makes the queries, keys and values of multi-head latent attention from low-rank latents."""

    def __init__(self, scope: Scope, mla: MLAConfig) -> None:
        config = self.config = scope.config
        self.mla = mla
        self.qk_nope_head_dim = config.qk_head_dim - mla.qk_rope_head_dim

        def project_to_latent(name: str, latent_size: int) -> Linear:
            shape = latent_size, config.hidden_size
            return Linear(
                scope[name], "train_attn", shape, (None, None), bias=config.attention_bias
            )

        def project_to_heads(name: str, head_dim: int, in_features: int) -> Linear:
            shape = config.num_heads * head_dim, in_features
            return Linear(scope[name], "train_attn", shape, _HEAD_AXES)

        self.q_proj: nnx.Sequential | Linear
        if mla.q_lora_rank:
            self.q_proj = nnx.Sequential(
                project_to_latent("q_a_proj", mla.q_lora_rank),
                RMSNorm(scope["q_a_layernorm"], mla.q_lora_rank, _MLA_NORM_EPS),
                project_to_heads("q_b_proj", config.qk_head_dim, mla.q_lora_rank),
            )
        else:
            self.q_proj = project_to_heads("q_proj", config.qk_head_dim, config.hidden_size)
        self.kv_a_proj = project_to_latent(
            "kv_a_proj_with_mqa", mla.kv_lora_rank + mla.qk_rope_head_dim
        )
        self.kv_a_layernorm = RMSNorm(scope["kv_a_layernorm"], mla.kv_lora_rank, _MLA_NORM_EPS)
        self.kv_b_proj = project_to_heads(
            "kv_b_proj", self.qk_nope_head_dim + config.v_head_dim, mla.kv_lora_rank
        )

    def __call__(self, hidden_states: jax.Array, cos_sin: jax.Array) -> QKV:
        rope = self.config.rope
        shape = len(hidden_states), self.config.num_heads, -1
        q = self.q_proj(hidden_states).reshape(shape)
        q_nope, q_rope = jnp.split(q, [self.qk_nope_head_dim], -1)

        kv_latent, k_rope = jnp.split(self.kv_a_proj(hidden_states), [self.mla.kv_lora_rank], -1)
        kv = self.kv_b_proj(self.kv_a_layernorm(kv_latent)).reshape(shape)
        k_nope, v = jnp.split(kv, [self.qk_nope_head_dim], -1)

        # All heads share the rotated part of the key.
        k_rope = jnp.broadcast_to(rope.apply(k_rope[:, None], cos_sin), q_rope.shape)
        q = jnp.concatenate([q_nope, rope.apply(q_rope, cos_sin)], -1)
        k = jnp.concatenate([k_nope, k_rope], -1)
        return QKV(q, k, v)


class SelfAttention(nnx.Module):
    """A layer's attention block, from its projections to `o_proj`."""

    def __init__(self, scope: Scope) -> None:
        config = scope.config
        self.scale = config.attention_scale
        self.qkv = MLAProjections(scope, config.mla) if config.mla else GQAProjections(scope)
        shape = config.hidden_size, config.num_heads * config.v_head_dim
        self.o_proj = Linear(
            scope["o_proj"], "train_attn", shape, (None, "heads"), bias=config.attention_bias
        )

    def __call__(
        self, hidden_states: jax.Array, cos_sin: jax.Array, attention_fn: AttentionFn, cache: Any
    ) -> tuple[jax.Array, Any]:
        q, k, v = self.qkv(hidden_states, cos_sin)
        output, cache = attention_fn(q, k, v, self.scale, cache)
        return self.o_proj(output.reshape(len(hidden_states), -1)), cache
