"""The decoder of every family: a repeated `DecoderLayer`, between the embedding and the heads."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from tinsmith.backends.jax.model.attention import AttentionFn, SelfAttention
from tinsmith.backends.jax.model.layers import MLP, Linear, RMSNorm, einsum
from tinsmith.backends.jax.model.moe import SparseMoE
from tinsmith.backends.jax.model.scope import Scope, WeightSpec
from tinsmith.formats.parameter_layout import VALUE_HEAD_NAMES

EMBEDDING_NAME = "model.embed_tokens.weight"
LM_HEAD_NAME = "lm_head.weight"


class DecoderLayer(nnx.Module):
    """One pre-norm transformer block, with either a dense MLP or a mixture of experts."""

    def __init__(self, scope: Scope, *, is_moe: bool) -> None:
        config = scope.config
        self.mesh = scope.mesh
        self.self_attn = SelfAttention(scope["self_attn"])
        self.mlp: SparseMoE | MLP
        if is_moe and config.moe:
            self.mlp = SparseMoE(scope["mlp"], config.moe)
        else:
            self.mlp = MLP(scope["mlp"], config.intermediate_size)
        self.input_layernorm = RMSNorm(scope["input_layernorm"], config.hidden_size)
        self.post_attention_layernorm = RMSNorm(
            scope["post_attention_layernorm"], config.hidden_size
        )

    def __call__(
        self, hidden_states: jax.Array, cos_sin: jax.Array, attention_fn: AttentionFn, cache: Any
    ) -> tuple[jax.Array, Any]:
        """Returns the next hidden states, [tokens, hidden_size], and the layer's updated cache."""
        token_axis = self.mesh.token_axis(len(hidden_states))
        normalized = self.input_layernorm(hidden_states)
        attention_output, cache = self.self_attn(normalized, cos_sin, attention_fn, cache)
        hidden_states = self.mesh.constrain(hidden_states + attention_output, token_axis)

        mlp_output = self.mlp(self.post_attention_layernorm(hidden_states))
        return self.mesh.constrain(hidden_states + mlp_output, token_axis), cache


class EmbeddingAndHeads(nnx.Module):
    """All that is outside the layers: the embedding, the final norm, and the LM and value heads.

    They are one module because the LM head may be tied to the embedding.
    """

    def __init__(self, scope: Scope) -> None:
        config = self.config = scope.config
        self.mesh = scope.mesh
        shape = config.vocab_size, config.hidden_size
        self.embed_tokens = scope.param(EMBEDDING_NAME, WeightSpec(shape, ("vocab", None)))
        self.norm = RMSNorm(scope["model.norm"], config.hidden_size)
        tied_weight = self.embed_tokens if config.tie_word_embeddings else None
        self.lm_head = Linear(
            scope["lm_head"], "train_unembed", shape, ("vocab", None), tied_weight=tied_weight
        )
        value_specs = value_head_specs(config.hidden_size)
        self.value_head = nnx.List(
            [scope.param(name, spec) for name, spec in value_specs.items() if scope.has(name)]
        )

    def embed(self, tokens: jax.Array, positions: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the first layer's input, [tokens, hidden_size], and every layer's `cos_sin`."""
        embeddings = self.embed_tokens[...][tokens]
        if self.config.pad_token_id is not None:  # `transformers` never trains this token's row
            is_padding = (tokens == self.config.pad_token_id)[:, None]
            embeddings = jnp.where(is_padding, jax.lax.stop_gradient(embeddings), embeddings)
        token_axis = self.mesh.token_axis(len(tokens))
        embeddings = self.mesh.constrain(embeddings, token_axis)
        return embeddings, self.mesh.constrain(self.config.rope.cos_sin(positions), token_axis)

    def logits(self, hidden_states: jax.Array) -> jax.Array:
        """Returns [tokens, vocab_size] in fp32, from the last layer's output."""
        logits = self.lm_head(self.norm(hidden_states), jnp.float32)
        return self.mesh.constrain(logits, self.mesh.token_axis(len(hidden_states)), "vocab")

    def values(self, hidden_states: jax.Array) -> jax.Array:
        """Returns a critic's values, [tokens] in fp32, from the last layer's output."""
        weight, bias = (param[...] for param in self.value_head)
        normalized = self.norm(hidden_states).astype(jnp.float32)
        return einsum("ti,i->t", normalized, weight[0]) + bias


def value_head_specs(hidden_size: int) -> dict[str, WeightSpec]:
    weight_name, bias_name = VALUE_HEAD_NAMES
    return {
        weight_name: WeightSpec((1, hidden_size), (None, None), keep_fp32=True),
        bias_name: WeightSpec((1,), (None,), keep_fp32=True),
    }
