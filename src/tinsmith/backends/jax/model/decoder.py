"""The decoder of every family: a `Layer`, repeated between its `Ends`. Tokens lie on one flat axis."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from tinsmith.backends.jax.model.attention import Attend, Attention
from tinsmith.backends.jax.model.layers import Linear, Mlp, Norm, product
from tinsmith.backends.jax.model.moe import Experts
from tinsmith.backends.jax.model.scope import Scope, Slot
from tinsmith.formats.parameter_layout import VALUE_NAMES

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"


class Layer(nnx.Module):
    def __init__(self, scope: Scope, *, sparse: bool) -> None:
        model, self.grid = scope.plan.model, scope.plan.grid
        self.attention = Attention(scope["self_attn"])
        self.mlp = (
            Experts(scope["mlp"], model.mixture)
            if sparse and model.mixture
            else Mlp(scope["mlp"], model.units)
        )
        self.attention_norm = Norm(scope["input_layernorm"], model.width)
        self.mlp_norm = Norm(scope["post_attention_layernorm"], model.width)

    def __call__(
        self, x: jax.Array, turns: jax.Array, attend: Attend, state: Any
    ) -> tuple[jax.Array, Any]:
        rows = self.grid.rows(len(x))
        mixed, state = self.attention(self.attention_norm(x), turns, attend, state)
        x = self.grid.cut(x + mixed, rows)
        return self.grid.cut(x + self.mlp(self.mlp_norm(x)), rows), state


class Ends(nnx.Module):
    """All that is outside the layers. `logits` and `values` take the last layer's output."""

    def __init__(self, scope: Scope) -> None:
        model = self.model = scope.plan.model
        self.grid = scope.plan.grid
        shape = model.vocabulary, model.width
        self.embedding = scope.take(EMBEDDING, Slot(shape, ("vocabulary", None)))
        self.norm = Norm(scope["model.norm"], model.width)
        tied = self.embedding if model.tied else None
        self.head = Linear(
            scope["lm_head"], "train_unembed", shape, ("vocabulary", None), weight=tied
        )
        slots = value_slots(model.width).items()
        self.value_head = nnx.List(
            [scope.take(name, slot) for name, slot in slots if scope.has(name)]
        )

    def embed(self, tokens: jax.Array, positions: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The first layer's input, and the `turns` of every layer."""
        x, rows = self.embedding[...][tokens], self.grid.rows(len(tokens))
        if self.model.padding_token is not None:  # `transformers` never trains this one's embedding
            x = jnp.where(
                (tokens == self.model.padding_token)[:, None], jax.lax.stop_gradient(x), x
            )
        return self.grid.cut(x, rows), self.grid.cut(self.model.rope.turns(positions), rows)

    def logits(self, hidden: jax.Array) -> jax.Array:
        """[rows, vocabulary], in fp32."""
        return self.grid.cut(
            self.head(self.norm(hidden), jnp.float32), self.grid.rows(len(hidden)), "vocabulary"
        )

    def values(self, hidden: jax.Array) -> jax.Array:
        weight, bias = (each[...] for each in self.value_head)
        return product("ti,i->t", self.norm(hidden).astype(jnp.float32), weight[0]) + bias


def value_slots(width: int) -> dict[str, Slot]:
    weight, bias = VALUE_NAMES
    return {
        weight: Slot((1, width), (None, None), precise=True),
        bias: Slot((1,), (None,), precise=True),
    }
