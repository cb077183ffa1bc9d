"""Reads a Hugging Face config into the decoder's sizes, and refuses what would not run exactly."""

from dataclasses import dataclass
from typing import Any

import transformers

from tinsmith.backends.common.pretrained import (
    check_quantisation,
    eos_tokens,
    optional_file,
    translate_load_errors,
)
from tinsmith.backends.jax.model.rope import ROPE_TYPES, Rope, mla_scale_correction
from tinsmith.core.errors import UserError
from tinsmith.core.weights import BaseModelInfo

_MODEL_TYPES = ("llama", "qwen3", "qwen3_moe", "deepseek_v3")


@dataclass(frozen=True)
class MLAConfig:
    """The sizes of DeepSeek's multi-head latent attention."""

    q_lora_rank: int | None  # None if the queries come from one full projection
    kv_lora_rank: int
    qk_rope_head_dim: int  # the last entries of each query and key, which alone are rotated


@dataclass(frozen=True)
class MoEConfig:
    """The sizes and routing of a mixture of experts.

    A `num_groups` above zero marks DeepSeek's kind, which routes by sigmoid within the best groups
    of experts, and has shared experts too.
    """

    num_experts: int
    top_k: int
    intermediate_size: int  # of one expert
    norm_topk_prob: bool
    num_groups: int = 0
    top_k_groups: int = 0
    routed_scaling_factor: float = 1.0
    shared_intermediate_size: int = 0


@dataclass(frozen=True)
class DecoderConfig:
    """The architecture of a model of any supported family."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int  # of a dense MLP
    is_moe_layer: tuple[bool, ...]
    num_heads: int
    num_kv_heads: int
    qk_head_dim: int
    v_head_dim: int
    attention_scale: float
    rope: Rope
    rms_norm_eps: float
    qk_norm: bool
    attention_bias: bool
    mlp_bias: bool
    tie_word_embeddings: bool
    pad_token_id: int | None
    eos_tokens: frozenset[int]
    mla: MLAConfig | None
    moe: MoEConfig | None

    @property
    def num_layers(self) -> int:
        return len(self.is_moe_layer)


def read_config(name: str) -> tuple[BaseModelInfo, DecoderConfig]:
    """Reads a model's configs. Raises `UserError` if this backend cannot run the model."""
    with translate_load_errors(name):
        hf_config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        generation_config = None
        if optional_file(name, transformers.utils.GENERATION_CONFIG_NAME):
            generation_config = transformers.GenerationConfig.from_pretrained(name)
        reason = _why_unsupported(hf_config)
        if reason:
            raise UserError(
                f"the jax backend cannot run {name}, because {reason}. Use --backend torch"
            )
        check_quantisation(hf_config)
        info = BaseModelInfo(
            name, hf_config.model_type, hf_config.vocab_size, hf_config.max_position_embeddings
        )
        return info, _decoder_config(hf_config, eos_tokens(hf_config, generation_config))


def _why_unsupported(hf_config: Any) -> str | None:
    if hf_config.model_type not in _MODEL_TYPES:
        return f"it is a {hf_config.model_type} model, and not one of {', '.join(_MODEL_TYPES)}"
    layer_types = getattr(hf_config, "layer_types", ["sliding_attention"])
    if getattr(hf_config, "sliding_window", None) and "sliding_attention" in layer_types:
        return "its config sets sliding_window"
    if hf_config.hidden_act not in ("silu", "swish"):
        return f"its hidden_act is {hf_config.hidden_act}, and not silu"
    rope_type = hf_config.rope_parameters["rope_type"]
    if rope_type not in ROPE_TYPES:
        return f"its rope_type is {rope_type}, and not one of {', '.join(ROPE_TYPES)}"
    if hf_config.rope_parameters.get("partial_rotary_factor", 1) != 1:
        return "its config sets partial_rotary_factor"
    if not getattr(hf_config, "is_causal", True):
        return "its config turns off is_causal"
    return None


def _decoder_config(hf_config: Any, eos: frozenset[int]) -> DecoderConfig:
    num_heads = hf_config.num_attention_heads
    is_moe_layer = tuple(_is_moe_layer(hf_config, i) for i in range(hf_config.num_hidden_layers))
    moe = _moe_config(hf_config) if any(is_moe_layer) else None

    if hf_config.model_type == "deepseek_v3":
        rope_dim = hf_config.qk_rope_head_dim
        qk_head_dim = hf_config.qk_nope_head_dim + rope_dim
        v_head_dim = hf_config.v_head_dim
        scale_correction = mla_scale_correction(hf_config.rope_parameters)
        mla = MLAConfig(hf_config.q_lora_rank, hf_config.kv_lora_rank, rope_dim)
    else:
        head_dim = getattr(hf_config, "head_dim", None) or hf_config.hidden_size // num_heads
        rope_dim = qk_head_dim = v_head_dim = head_dim
        scale_correction = 1.0
        mla = None
    rope = Rope.from_parameters(
        hf_config.rope_parameters,
        rope_dim,
        hf_config.max_position_embeddings,
        interleaved=bool(mla and hf_config.rope_interleave),
    )

    pad_token_id = hf_config.pad_token_id
    if pad_token_id is not None:
        pad_token_id %= hf_config.vocab_size  # a negative id counts from the end
    return DecoderConfig(
        vocab_size=hf_config.vocab_size,
        hidden_size=hf_config.hidden_size,
        intermediate_size=hf_config.intermediate_size,
        is_moe_layer=is_moe_layer,
        num_heads=num_heads,
        num_kv_heads=num_heads if mla else hf_config.num_key_value_heads,
        qk_head_dim=qk_head_dim,
        v_head_dim=v_head_dim,
        attention_scale=scale_correction * qk_head_dim**-0.5,
        rope=rope,
        rms_norm_eps=hf_config.rms_norm_eps,
        qk_norm=hf_config.model_type.startswith("qwen3"),
        attention_bias=hf_config.attention_bias,
        mlp_bias=hf_config.model_type == "llama" and hf_config.mlp_bias,
        tie_word_embeddings=hf_config.tie_word_embeddings,
        pad_token_id=pad_token_id,
        eos_tokens=eos,
        mla=mla,
        moe=moe,
    )


def _is_moe_layer(hf_config: Any, layer: int) -> bool:
    if hf_config.model_type == "qwen3_moe" and hf_config.num_experts:
        if layer in hf_config.mlp_only_layers:
            return False
        return bool((layer + 1) % hf_config.decoder_sparse_step == 0)
    return bool(hf_config.model_type == "deepseek_v3" and layer >= hf_config.first_k_dense_replace)


def _moe_config(hf_config: Any) -> MoEConfig:
    num_experts = hf_config.num_local_experts
    top_k = hf_config.num_experts_per_tok
    grouped_routing = {}
    if hf_config.model_type == "deepseek_v3":
        _check_groups(num_experts, hf_config.n_group, hf_config.topk_group)
        grouped_routing = {
            "num_groups": hf_config.n_group,
            "top_k_groups": hf_config.topk_group,
            "routed_scaling_factor": hf_config.routed_scaling_factor,
            "shared_intermediate_size": hf_config.n_shared_experts
            * hf_config.moe_intermediate_size,
        }
    if not 0 < top_k <= num_experts:
        raise ValueError(f"num_experts_per_tok is {top_k}, of {num_experts} experts")
    return MoEConfig(
        num_experts,
        top_k,
        hf_config.moe_intermediate_size,
        norm_topk_prob=bool(hf_config.norm_topk_prob),
        **grouped_routing,
    )


def _check_groups(num_experts: int, num_groups: int | None, top_k_groups: int | None) -> None:
    if num_groups and top_k_groups:
        divides_evenly = num_experts % num_groups == 0
        if divides_evenly and 0 < top_k_groups <= num_groups <= num_experts // 2:
            return
    raise ValueError(
        f"n_group is {num_groups} and topk_group is {top_k_groups}, but the first must divide its "
        f"{num_experts} experts into equal groups of two or more, and the second must be a number "
        "of those"
    )
