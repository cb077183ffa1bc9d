"""The two ways of making queries, keys and values. What is done with them is the caller's `Attend`."""

from typing import Any, Protocol

import jax
import jax.numpy as jnp
from flax import nnx

from tinsmith.backends.jax.mesh import Axes
from tinsmith.backends.jax.model.config import Latent
from tinsmith.backends.jax.model.layers import Linear, Norm
from tinsmith.backends.jax.model.scope import Scope

_LATENT_EPS = 1e-6  # whatever the config says of the other norms
_TO_HEADS: Axes = ("heads", None)


class Attend(Protocol):
    """A pytree, such as a registered dataclass or a `jax.tree_util.Partial`, so that it can be a program's argument."""

    def __call__(
        self, q: jax.Array, k: jax.Array, v: jax.Array, scale: float, state: Any
    ) -> tuple[jax.Array, Any]:
        """Gives [tokens, heads, value_size] and this layer's next state.

        `q` is [tokens, heads, key_size], `k` is [tokens, kv_heads, key_size] and `v` is [tokens, kv_heads, value_size].
        Neighbouring query heads share a key head. `scale` multiplies the scores.
        """


class GroupedHeads(nnx.Module):
    def __init__(self, scope: Scope) -> None:
        model = self.model = scope.plan.model

        def to_heads(name: str, heads: int) -> Linear:
            shape = heads * model.key_size, model.width
            return Linear(scope[name], "train_attn", shape, _TO_HEADS, bias=model.attention_bias)

        self.q = to_heads("q_proj", model.heads)
        self.k = to_heads("k_proj", model.kv_heads)
        self.v = to_heads("v_proj", model.kv_heads)
        self.q_norm = Norm(scope["q_norm"], model.key_size) if model.head_norms else None
        self.k_norm = Norm(scope["k_norm"], model.key_size) if model.head_norms else None

    def __call__(self, x: jax.Array, turns: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        q, k, v = (
            layer(x).reshape(len(x), -1, self.model.key_size) for layer in (self.q, self.k, self.v)
        )
        if self.q_norm and self.k_norm:
            q, k = self.q_norm(q), self.k_norm(k)
        return self.model.rope.rotate(q, turns), self.model.rope.rotate(k, turns), v


class LatentHeads(nnx.Module):
    def __init__(self, scope: Scope, latent: Latent) -> None:
        model = self.model = scope.plan.model
        self.latent = latent

        def narrowing(name: str, outputs: int) -> Linear:
            return Linear(
                scope[name],
                "train_attn",
                (outputs, model.width),
                (None, None),
                bias=model.attention_bias,
            )

        def to_heads(name: str, size: int, inputs: int) -> Linear:
            return Linear(scope[name], "train_attn", (model.heads * size, inputs), _TO_HEADS)

        self.q = (
            nnx.Sequential(
                narrowing("q_a_proj", latent.query_rank),
                Norm(scope["q_a_layernorm"], latent.query_rank, _LATENT_EPS),
                to_heads("q_b_proj", model.key_size, latent.query_rank),
            )
            if latent.query_rank
            else to_heads("q_proj", model.key_size, model.width)
        )
        self.kv_a = narrowing("kv_a_proj_with_mqa", latent.rank + latent.rotary_size)
        self.kv_norm = Norm(scope["kv_a_layernorm"], latent.rank, _LATENT_EPS)
        self.kv_b = to_heads(
            "kv_b_proj", model.key_size - latent.rotary_size + model.value_size, latent.rank
        )

    def __call__(self, x: jax.Array, turns: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        model, still = self.model, self.model.key_size - self.latent.rotary_size
        q, q_rotary = jnp.split(self.q(x).reshape(len(x), model.heads, -1), [still], -1)
        narrow, k_rotary = jnp.split(self.kv_a(x), [self.latent.rank], -1)
        k, v = jnp.split(
            self.kv_b(self.kv_norm(narrow)).reshape(len(x), model.heads, -1), [still], -1
        )
        k_rotary = jnp.broadcast_to(model.rope.rotate(k_rotary[:, None], turns), q_rotary.shape)
        return (
            jnp.concatenate([q, model.rope.rotate(q_rotary, turns)], -1),
            jnp.concatenate([k, k_rotary], -1),
            v,
        )


class Attention(nnx.Module):
    def __init__(self, scope: Scope) -> None:
        model = scope.plan.model
        self.scale = model.score_scale
        self.heads = LatentHeads(scope, model.latent) if model.latent else GroupedHeads(scope)
        shape = model.width, model.heads * model.value_size
        self.out = Linear(
            scope["o_proj"], "train_attn", shape, (None, "heads"), bias=model.attention_bias
        )

    def __call__(
        self, x: jax.Array, turns: jax.Array, attend: Attend, state: Any
    ) -> tuple[jax.Array, Any]:
        mixed, state = attend(*self.heads(x, turns), self.scale, state)
        return self.out(mixed.reshape(len(x), -1)), state
