"""Builds a stage of Megatron's `GPTModel` for a Hugging Face config, with no weights in it yet."""

import copy
import importlib.util
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import ModuleSpec, TransformerConfig
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from torch import Tensor, nn
from torch.nn import functional
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

from tinsmith.backends.megatron.process_groups import Grid
from tinsmith.backends.torch.attention.interface import Attention, AttentionOptions
from tinsmith.backends.torch.fused.ops import rms_norm
from tinsmith.backends.torch.lora.adapter import Routing
from tinsmith.backends.torch.lora.experts import LoRAExperts
from tinsmith.backends.torch.self_check.kernels import KernelChecks


class Plan(NamedTuple):
    """What a pack's attention needs. It travels as the attention mask, which Megatron only passes on."""

    attention: Attention
    options: AttentionOptions
    tokens: int  # any rows after these are padding


class PackedGPT(GPTModel):  # type: ignore[misc]
    """It stops before the output layer, so that the logits can be made a tile at a time."""

    def forward(self, tokens: Tensor, angles: Tensor, plan: Plan) -> Tensor:
        """`angles` are RoPE's for each token, because in a tree a token's position is not its index."""
        embedded = self.embedding(tokens[None], None) if self.pre_process else None
        hidden: Tensor = self.decoder(embedded, plan, rotary_pos_emb=angles[:, None, None])
        return hidden


def build_gpt(
    model: Any,
    grid: Grid,
    device: torch.device,
    dtype: torch.dtype,
    current: Callable[[], Routing],
    kernels: KernelChecks,
) -> PackedGPT:
    """`model` is the `transformers` model, on the meta device."""
    config, ways = model.config, grid.tensor.size()
    # Transformer Engine multiplies float32 in TF32, which keeps only ten bits.
    suits_engine = device.type == "cuda" and dtype == torch.bfloat16
    with_engine = suits_engine and importlib.util.find_spec("transformer_engine") is not None
    if not with_engine:
        moe_utils.te_general_gemm = None  # the router would use it wherever it is installed
    norm = (
        _engine().TENorm
        if with_engine
        else ModuleSpec(_Norm, params={"use_kernel": kernels.elementwise})
    )
    layers = [
        _layer_spec(model, index, norm, with_engine, current, kernels) for index in grid.layers
    ]
    gpt = PackedGPT(
        _transformer_config(config, model.model.layers[0].self_attn.head_dim, grid, device, dtype),
        TransformerBlockSubmodules(layers, norm),
        vocab_size=-(-config.vocab_size // ways) * ways,
        max_sequence_length=config.max_position_embeddings,
        pre_process=grid.is_first,
        post_process=grid.is_last,
        position_embedding_type="none",
    )
    gpt.output_layer = None
    for parameter in gpt.requires_grad_(
        False
    ).parameters():  # or the device would hold the stage twice as it loads
        parameter.data = parameter.new_empty(0)
    return gpt


def _transformer_config(
    config: Any, head_width: int, grid: Grid, device: torch.device, dtype: torch.dtype
) -> Any:
    experts = {}
    if getattr(config, "num_experts", 0):
        experts = {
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
        kv_channels=head_width,
        normalization="RMSNorm",
        layernorm_epsilon=config.rms_norm_eps,
        gated_linear_unit=True,
        activation_func=functional.silu,
        add_bias_linear=False,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        tensor_model_parallel_size=grid.tensor.size(),
        pipeline_model_parallel_size=grid.pipeline.size(),
        expert_model_parallel_size=grid.expert.size(),
        expert_tensor_parallel_size=1,
        sequence_parallel=grid.tensor.size() > 1,
        variable_seq_lengths=True,
        moe_token_dispatcher_type="alltoall",
        calculate_per_token_loss=True,  # or else the schedule divides the loss by counts of tokens and packs
        params_dtype=dtype,
        pipeline_dtype=dtype,
        bf16=dtype == torch.bfloat16,
        cuda_graph_scope=[],  # its own default is deprecated
        perform_initialization=False,
        use_cpu_initialization=device.type == "cpu",
        **experts,
    )


def _layer_spec(
    model: Any,
    index: int,
    norm: Any,
    with_engine: bool,
    current: Callable[[], Routing],
    kernels: KernelChecks,
) -> Any:
    """No norm is fused into a linear layer, because LoRA needs what passes between them."""
    own = model.model.layers[index]
    routed, normed = hasattr(own.mlp, "experts"), hasattr(own.self_attn, "q_norm")
    spec = get_gpt_layer_local_spec(num_experts=model.config.num_experts if routed else None)
    layer = spec.submodules
    attention, mlp = layer.self_attention.submodules, layer.mlp.submodules
    layer.input_layernorm = layer.pre_mlp_layernorm = norm
    attention.q_layernorm = attention.k_layernorm = norm if normed else None
    attention.core_attention = _PlannedAttention
    if routed:
        name = f"model.layers.{index}.mlp.experts"
        arguments = {
            "own_config": model.config,
            "name": name,
            "current": current,
            "kernels": kernels,
        }
        mlp.experts = ModuleSpec(_LocalExperts, params=arguments)
    if with_engine:
        by_output, by_input = _engine().TEColumnParallelLinear, _engine().TERowParallelLinear
        attention.linear_qkv, attention.linear_proj = by_output, by_input
        if not routed:
            mlp.linear_fc1, mlp.linear_fc2 = by_output, by_input
    return spec


def _engine() -> Any:
    return importlib.import_module("megatron.core.extensions.transformer_engine")


class _Norm(nn.RMSNorm):
    """Megatron's own wrapper refuses sequence parallelism, whose gradients we sum ourselves."""

    def __init__(self, config: Any, hidden_size: int, eps: float, use_kernel: bool) -> None:
        super().__init__(hidden_size, eps)
        self._eps = eps
        self._use_kernel = use_kernel

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, 0.0, self._eps, self._use_kernel)


class _PlannedAttention(nn.Module):
    def __init__(self, **_: Any) -> None:
        super().__init__()

    def forward(self, q: Tensor, k: Tensor, v: Tensor, plan: Plan, **_: Any) -> Tensor:
        """From [tokens, 1, heads, width] to [tokens, 1, heads * width]."""
        real = (each[: plan.tokens].squeeze(1) for each in (q, k, v))
        output = plan.attention(self, *real, plan.options).flatten(1)  # type: ignore[call-arg, arg-type]
        return functional.pad(output, (0, 0, 0, len(q) - plan.tokens)).unsqueeze(1)


class _LocalExperts(nn.Module):
    """This worker's experts as one stack, which is how checkpoints and grouped products want them."""

    def __init__(
        self,
        count: int,
        _: Any,
        own_config: Any,
        name: str,
        current: Callable[[], Routing],
        kernels: KernelChecks,
        **__: Any,
    ) -> None:
        super().__init__()
        config = copy.copy(own_config)
        config.num_experts = count
        self.stack = Qwen3MoeExperts(config)
        self._experts = LoRAExperts(name, self.stack, current, lambda: kernels.grouped_matmul)

    def forward(self, x: Tensor, counts: Tensor, shares: Tensor) -> tuple[Tensor, None]:
        """The rows come sorted by expert. One more is added, since a worker that gets none must still run backward."""
        choices = functional.pad(torch.repeat_interleave(counts), (0, 1)).to(x.device)
        y = self._experts(
            functional.pad(x, (0, 0, 0, 1)),
            choices[:, None],
            functional.pad(shares, (0, 1))[:, None],
        )
        return y[:-1], None
