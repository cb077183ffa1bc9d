"""Reads a model's config into the sizes that the decoder is built from, and refuses what it would not run exactly."""

from dataclasses import dataclass
from typing import Any

import transformers

from tinsmith.backends.common.pretrained import (
    check_quantisation,
    eos_tokens,
    optional_file,
    translate_load_errors,
)
from tinsmith.backends.jax.model.rope import ROPE_TYPES, Rope, latent_gain
from tinsmith.core.errors import UserError
from tinsmith.core.weights import BaseModelInfo

_FAMILIES = ("llama", "qwen3", "qwen3_moe", "deepseek_v3")


@dataclass(frozen=True)
class Latent:
    """The sizes of DeepSeek's attention, which makes its queries, keys and values from narrow vectors."""

    query_rank: int | None
    rank: int
    rotary_size: int  # the end of each query and key


@dataclass(frozen=True)
class Mixture:
    """With `groups`, it routes as DeepSeek does: by sigmoid, and within the best groups of experts."""

    experts: int
    choices: int
    units: int
    normalised: bool
    groups: int = 0
    kept_groups: int = 0
    gain: float = 1.0
    shared_units: int = 0


@dataclass(frozen=True)
class Architecture:
    vocabulary: int
    width: int
    units: int  # of a dense MLP
    sparse: tuple[bool, ...]  # for each layer, whether it has experts
    heads: int
    kv_heads: int
    key_size: int
    value_size: int
    score_scale: float
    rope: Rope
    norm_eps: float
    head_norms: bool
    attention_bias: bool
    mlp_bias: bool
    tied: bool
    padding_token: int | None
    eos_tokens: frozenset[int]
    latent: Latent | None
    mixture: Mixture | None


def read_config(name: str) -> tuple[BaseModelInfo, Architecture]:
    with translate_load_errors(name):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        has_generation = optional_file(name, transformers.utils.GENERATION_CONFIG_NAME)
        generation = transformers.GenerationConfig.from_pretrained(name) if has_generation else None
        if not (reason := _unsupported(config)):
            check_quantisation(config)
            info = BaseModelInfo(
                name, config.model_type, config.vocab_size, config.max_position_embeddings
            )
            return info, _architecture(config, eos_tokens(config, generation))
    raise UserError(f"the jax backend cannot run {name}, because {reason}. Use --backend torch")


def _unsupported(config: Any) -> str | None:
    if config.model_type not in _FAMILIES:
        return f"it is a {config.model_type} model, and not one of {', '.join(_FAMILIES)}"
    if getattr(config, "sliding_window", None) and "sliding_attention" in getattr(
        config, "layer_types", ["sliding_attention"]
    ):
        return "its config sets sliding_window"
    if config.hidden_act not in ("silu", "swish"):
        return f"its hidden_act is {config.hidden_act}, and not silu"
    if (kind := config.rope_parameters["rope_type"]) not in ROPE_TYPES:
        return f"its rope_type is {kind}, and not one of {', '.join(ROPE_TYPES)}"
    if config.rope_parameters.get("partial_rotary_factor", 1) != 1:
        return "its config sets partial_rotary_factor"
    if not getattr(config, "is_causal", True):
        return "its config turns off is_causal"
    return None


def _architecture(config: Any, eos: frozenset[int]) -> Architecture:
    layers, heads = range(config.num_hidden_layers), config.num_attention_heads
    rotary_size = key_size = value_size = (
        getattr(config, "head_dim", None) or config.hidden_size // heads
    )
    sparse, latent, mixture, gain = [False for _ in layers], None, None, 1.0
    if config.model_type == "qwen3_moe" and config.num_experts:
        sparse = [
            i not in config.mlp_only_layers and (i + 1) % config.decoder_sparse_step == 0
            for i in layers
        ]
        mixture = _mixture(config)
    elif config.model_type == "deepseek_v3":
        sparse = [i >= config.first_k_dense_replace for i in layers]
        if any(sparse):
            _check_groups(config.num_local_experts, config.n_group, config.topk_group)
        mixture = _mixture(
            config,
            groups=config.n_group,
            kept_groups=config.topk_group,
            gain=config.routed_scaling_factor,
            shared_units=config.n_shared_experts * config.moe_intermediate_size,
        )
        rotary_size, value_size = config.qk_rope_head_dim, config.v_head_dim
        key_size, gain = config.qk_nope_head_dim + rotary_size, latent_gain(config.rope_parameters)
        latent = Latent(config.q_lora_rank, config.kv_lora_rank, rotary_size)
    paired = bool(latent and config.rope_interleave)
    return Architecture(
        vocabulary=config.vocab_size,
        width=config.hidden_size,
        units=config.intermediate_size,
        sparse=tuple(sparse),
        heads=heads,
        kv_heads=heads if latent else config.num_key_value_heads,
        key_size=key_size,
        value_size=value_size,
        score_scale=gain * key_size**-0.5,
        rope=Rope.of(
            config.rope_parameters, rotary_size, config.max_position_embeddings, paired=paired
        ),
        norm_eps=config.rms_norm_eps,
        head_norms=config.model_type.startswith("qwen3"),
        attention_bias=config.attention_bias,
        mlp_bias=config.model_type == "llama" and config.mlp_bias,
        tied=config.tie_word_embeddings,
        padding_token=None
        if config.pad_token_id is None
        else config.pad_token_id % config.vocab_size,
        eos_tokens=eos,
        latent=latent,
        mixture=mixture if any(sparse) else None,
    )


def _check_groups(experts: int, groups: int | None, kept: int | None) -> None:
    if not (groups and kept and 0 < kept <= groups <= experts // 2 and experts % groups == 0):
        raise ValueError(
            f"n_group is {groups} and topk_group is {kept}, "
            f"but the first must part its {experts} experts into equal "
            "groups of two or more, and the second must be a number of those"
        )


def _mixture(config: Any, **routing: Any) -> Mixture:
    if not 0 < config.num_experts_per_tok <= config.num_local_experts:
        raise ValueError(
            f"num_experts_per_tok is {config.num_experts_per_tok}, "
            f"of {config.num_local_experts} experts"
        )
    sizes = config.num_local_experts, config.num_experts_per_tok, config.moe_intermediate_size
    return Mixture(*sizes, normalised=bool(config.norm_topk_prob), **routing)
