"""Builds one pipeline stage of Megatron's `GPTModel` for a Hugging Face config, with no weights."""

import copy
import importlib.util
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import ModuleSpec, TransformerConfig
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from torch import Tensor, nn
from torch.nn import functional
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

from tinsmith.backends.megatron.internals import keep_router_off_transformer_engine
from tinsmith.backends.megatron.process_groups import ProcessGroups
from tinsmith.backends.torch.attention.interface import Attention, AttentionOptions
from tinsmith.backends.torch.fused.ops import rms_norm
from tinsmith.backends.torch.lora.adapter import Routing
from tinsmith.backends.torch.lora.experts import LoRAExperts
from tinsmith.backends.torch.self_check.kernels import KernelChecks


class PackAttentionInputs(NamedTuple):
    """What a pack's attention needs. It travels as the attention mask, which Megatron passes on."""

    attention: Attention
    options: AttentionOptions
    num_tokens: int  # Any rows after these are padding.


class PackedGPT(GPTModel):  # type: ignore[misc]
    """A `GPTModel` that stops before the output layer, whose logits are made a tile at a time."""

    def forward(
        self, tokens: Tensor, rope_angles: Tensor, attention_inputs: PackAttentionInputs
    ) -> Tensor:
        """Returns the hidden states of this worker's tokens, as [local_tokens, 1, hidden_size].

        `rope_angles` is [tokens, head_dim]. It is given because in a prefix tree a token's
        position is not its index.
        """
        embedded = self.embedding(tokens[None], None) if self.pre_process else None
        rotary_pos_emb = rope_angles[:, None, None]
        hidden: Tensor = self.decoder(embedded, attention_inputs, rotary_pos_emb=rotary_pos_emb)
        return hidden


def build_gpt(
    hf_model: Any,
    groups: ProcessGroups,
    device: torch.device,
    dtype: torch.dtype,
    current_routing: Callable[[], Routing],
    kernels: KernelChecks,
) -> PackedGPT:
    """Builds this worker's stage of `hf_model`, a `transformers` model on the meta device.

    The experts call `current_routing` in each pass, to find the adapter that they apply.
    """
    config = hf_model.config
    # Transformer Engine multiplies float32 in TF32, which keeps only ten bits.
    suits_te = device.type == "cuda" and dtype == torch.bfloat16
    use_te = suits_te and importlib.util.find_spec("transformer_engine") is not None
    if use_te:
        norm = _transformer_engine().TENorm
    else:
        keep_router_off_transformer_engine()
        norm = ModuleSpec(_MegatronRMSNorm, params={"use_kernel": kernels.elementwise})
    layer_specs = [
        _layer_spec(hf_model, index, norm, use_te, current_routing, kernels)
        for index in groups.layer_indices
    ]
    head_dim = hf_model.model.layers[0].self_attn.head_dim
    tp_size = groups.tp.size()
    padded_vocab_size = math.ceil(config.vocab_size / tp_size) * tp_size
    gpt = PackedGPT(
        _transformer_config(config, head_dim, groups, device, dtype),
        TransformerBlockSubmodules(layer_specs, norm),
        vocab_size=padded_vocab_size,
        max_sequence_length=config.max_position_embeddings,
        pre_process=groups.is_first_stage,
        post_process=groups.is_last_stage,
        position_embedding_type="none",
    )
    gpt.output_layer = None
    gpt.requires_grad_(False)
    # Free the uninitialised weights, or the device would hold the stage twice while it loads.
    for parameter in gpt.parameters():
        parameter.data = parameter.new_empty(0)
    return gpt


def _transformer_config(
    config: Any, head_dim: int, groups: ProcessGroups, device: torch.device, dtype: torch.dtype
) -> Any:
    moe_options = {}
    if getattr(config, "num_experts", 0):
        moe_options = {
            "num_moe_experts": config.num_experts,
            "moe_ffn_hidden_size": config.moe_intermediate_size,
            "moe_router_topk": config.num_experts_per_tok,
            "moe_router_pre_softmax": not config.norm_topk_prob,
            "moe_router_load_balancing_type": "none",
        }
    return TransformerConfig(
        num_layers=config.num_hidden_layers,
        hidden_size=config.hidden_size,
        ffn_hidden_size=config.intermediate_size,
        num_attention_heads=config.num_attention_heads,
        num_query_groups=config.num_key_value_heads,
        kv_channels=head_dim,
        normalization="RMSNorm",
        layernorm_epsilon=config.rms_norm_eps,
        gated_linear_unit=True,
        activation_func=functional.silu,
        add_bias_linear=False,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        tensor_model_parallel_size=groups.tp.size(),
        pipeline_model_parallel_size=groups.pp.size(),
        expert_model_parallel_size=groups.ep.size(),
        expert_tensor_parallel_size=1,
        sequence_parallel=groups.tp.size() > 1,
        variable_seq_lengths=True,
        moe_token_dispatcher_type="alltoall",
        # Without this, the schedule divides the loss by the numbers of tokens and micro-batches.
        calculate_per_token_loss=True,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        bf16=dtype == torch.bfloat16,
        cuda_graph_scope=[],  # Megatron's own default is deprecated.
        perform_initialization=False,
        use_cpu_initialization=device.type == "cpu",
        **moe_options,
    )


def _layer_spec(
    hf_model: Any,
    index: int,
    norm: Any,
    use_te: bool,
    current_routing: Callable[[], Routing],
    kernels: KernelChecks,
) -> Any:
    """Returns the `ModuleSpec` of one decoder layer.

    No norm is fused into a linear layer, because LoRA needs the tensor between the two.
    """
    hf_layer = hf_model.model.layers[index]
    is_moe = hasattr(hf_layer.mlp, "experts")
    qk_norm = norm if hasattr(hf_layer.self_attn, "q_norm") else None
    spec = get_gpt_layer_local_spec(num_experts=hf_model.config.num_experts if is_moe else None)
    layer = spec.submodules
    layer.input_layernorm = norm
    layer.pre_mlp_layernorm = norm
    attention = layer.self_attention.submodules
    attention.q_layernorm = qk_norm
    attention.k_layernorm = qk_norm
    attention.core_attention = _PackCoreAttention
    mlp = layer.mlp.submodules
    if is_moe:
        params = {
            "hf_config": hf_model.config,
            "name": f"model.layers.{index}.mlp.experts",
            "current_routing": current_routing,
            "kernels": kernels,
        }
        mlp.experts = ModuleSpec(_LocalExperts, params=params)
    if use_te:
        te = _transformer_engine()
        attention.linear_qkv = te.TEColumnParallelLinear
        attention.linear_proj = te.TERowParallelLinear
        if not is_moe:
            mlp.linear_fc1 = te.TEColumnParallelLinear
            mlp.linear_fc2 = te.TERowParallelLinear
    return spec


def _transformer_engine() -> Any:
    return importlib.import_module("megatron.core.extensions.transformer_engine")


class _MegatronRMSNorm(nn.RMSNorm):
    """An RMSNorm with Megatron's constructor.

    Megatron's own wrapper refuses sequence parallelism. That is safe here, because
    `ProcessGroups.all_reduce_gradients` sums the norms' gradients.
    """

    def __init__(self, config: Any, hidden_size: int, eps: float, use_kernel: bool) -> None:
        super().__init__(hidden_size, eps)
        self._eps = eps
        self._use_kernel = use_kernel

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, offset=0.0, eps=self._eps, use_kernel=self._use_kernel)


class _PackCoreAttention(nn.Module):
    """Megatron's `core_attention`, computed by the PyTorch backend's attention over a pack."""

    def __init__(self, **_: Any) -> None:
        super().__init__()

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, inputs: PackAttentionInputs, **_: Any
    ) -> Tensor:
        """Takes [tokens, 1, heads, head_dim], and returns [tokens, 1, heads * head_dim]."""
        num_padding = len(q) - inputs.num_tokens
        q, k, v = (tensor[: inputs.num_tokens].squeeze(1) for tensor in (q, k, v))
        output = inputs.attention(self, q, k, v, inputs.options).flatten(1)
        return functional.pad(output, (0, 0, 0, num_padding)).unsqueeze(1)


class _LocalExperts(nn.Module):
    """This worker's experts as one stacked tensor, as checkpoints and grouped matmuls want them."""

    def __init__(
        self,
        num_local_experts: int,
        _megatron_config: Any,
        hf_config: Any,
        name: str,
        current_routing: Callable[[], Routing],
        kernels: KernelChecks,
        **_: Any,
    ) -> None:
        super().__init__()
        config = copy.copy(hf_config)
        config.num_experts = num_local_experts
        self.stack = Qwen3MoeExperts(config)
        self._experts = LoRAExperts(
            name, self.stack, current_routing, lambda: kernels.grouped_matmul
        )

    def forward(
        self, hidden: Tensor, tokens_per_expert: Tensor, router_probs: Tensor
    ) -> tuple[Tensor, None]:
        """Applies the experts to `hidden`, [rows, hidden_size], whose rows are sorted by expert."""
        # One row is added, because a worker that gets none must still run the backward pass.
        expert_ids = functional.pad(torch.repeat_interleave(tokens_per_expert), (0, 1))
        expert_ids = expert_ids.to(hidden.device)
        padded_hidden = functional.pad(hidden, (0, 0, 0, 1))
        padded_probs = functional.pad(router_probs, (0, 1))
        output = self._experts(padded_hidden, expert_ids[:, None], padded_probs[:, None])
        return output[:-1], None
