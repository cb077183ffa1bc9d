"""Estimates from a model's shapes alone what each token keeps for the backward pass."""

from typing import TYPE_CHECKING, NamedTuple

import torch

from tinsmith.backends.torch.fused.modules import FusedMLP
from tinsmith.backends.torch.quantization.modules import quantized_weights
from tinsmith.backends.torch.training.memory import ActivationSizes

if TYPE_CHECKING:
    from tinsmith.backends.torch.model import TorchModel

_USUAL_TOP_K = 8  # For a model whose config does not say how many experts a token meets.
# How many tensors of an MLP's inner width a token keeps: the gate, the up projection and their
# product, and whatever else the activation function makes on the way.
_FUSED_MLP_TENSORS = 3
_PLAIN_MLP_TENSORS = 4
_CLAMPED_MLP_TENSORS = 7  # As in gpt-oss.
_PEAK_MLP_TENSORS = 5  # In the backward pass of a dense MLP, with the gradients.
# With SiLU through autograd there are more, as the simulated device counts them: in a dense MLP,
# further where gate and up are one matrix, and in an expert.
_PEAK_SILU_TENSORS = 8
_PEAK_JOINED_TENSORS = 2
_PEAK_EXPERT_TENSORS = 9.8
# In the backward pass, activations and their gradients come to these multiples of what was kept.
_PEAK_OUTSIDE_MLP = 1.35
_PEAK_OUTSIDE_UNFUSED_MLP = 1.5
_PLAIN_PEAK = 1.7


class _Entries(NamedTuple):
    """How many numbers a token has in memory, summed over the layers. See `ActivationSizes`."""

    kept: float
    mlp_peak: float
    other_peak: float


def activation_sizes(model: "TorchModel", *, with_margin: bool = True) -> ActivationSizes:
    """Returns the model's sizes. It reads no weight, so the model may be on the meta device.

    `with_margin` keeps them generous on a CPU, where running out of memory ends the process.
    """
    has_experts = any(target.stack for target in model.targets)
    if model.device.type == "cuda":
        is_counted = bool(model.fused) or _is_like_llama(model)
    else:  # On a CPU, only the tensors of fused dense layers have been counted.
        is_counted = _has_fused_mlp(model) and not (has_experts or with_margin)
    entries = _counted_entries(model) if is_counted else _plain_entries(model)
    num_layers = max(len(model.layers), 1)
    itemsize = model.dtype.itemsize
    return ActivationSizes(
        num_layers=num_layers,
        layer_bytes=entries.kept * itemsize / num_layers,
        input_bytes=model.hidden_size * itemsize,
        logit_bytes=model.info.vocab_size * torch.float32.itemsize,
        mlp_peak_bytes=entries.mlp_peak * itemsize / num_layers,
        other_peak_bytes=entries.other_peak * itemsize / num_layers,
        chunks_mlp=_has_fused_mlp(model) and not has_experts,
        dequantized_bytes=_largest_quantized_entries(model) * itemsize,
    )


def _counted_entries(model: "TorchModel") -> _Entries:
    """Counts the tensors that the modules of a layer like Llama's, and the kernels, save."""
    # A layer keeps each norm's input, and the inputs of the attention and of the MLP.
    others = 0
    for layer in model.layers:
        num_norms = sum(map(_is_norm, layer.children()))
        others += (num_norms + 2) * model.hidden_size
    # Attention keeps q and k before and after RoPE, v and its own output.
    for shape in model.attention_shapes.values():
        others += (shape.heads + shape.kv_heads) * (2 * shape.key_dim + shape.value_dim)
        if model.device.type == "cpu":  # There it works on copies of a pack's q, k, v and output.
            others += (shape.heads + shape.kv_heads) * (shape.key_dim + shape.value_dim)

    dense_tensors = _FUSED_MLP_TENSORS if _has_fused_mlp(model) else _PLAIN_MLP_TENSORS
    is_clamped = model.config.model_type == "gpt_oss"
    expert_tensors = _CLAMPED_MLP_TENSORS if is_clamped else _PLAIN_MLP_TENSORS
    mlp = 0
    mlp_peak = 0.0
    dense_peak_tensors = _dense_peak_tensors(model)
    for target in model.targets:
        if not target.name.endswith("down_proj"):
            continue
        if target.stack:  # Each expert's output is kept too, for the router's gradient.
            outputs = _top_k(model) * target.out_features
            kept = _top_k(model) * expert_tensors * target.in_features + outputs
            mlp += kept
            in_activation = _top_k(model) * _PEAK_EXPERT_TENSORS * target.in_features
            mlp_peak += max(kept + outputs, 0 if is_clamped else in_activation)
        else:
            mlp += dense_tensors * target.in_features
            mlp_peak += dense_peak_tensors * target.in_features
    if model.fused:
        return _Entries(mlp + others, mlp_peak, _PEAK_OUTSIDE_MLP * others)
    # A model's own norms keep their inputs in fp32, which takes twice as much.
    in_norms = sum(map(_is_norm, model.modules.values())) * model.hidden_size
    return _Entries(mlp + others + in_norms, mlp_peak, _PEAK_OUTSIDE_UNFUSED_MLP * others)


def _dense_peak_tensors(model: "TorchModel") -> int:
    """Returns how many tensors of its inner width a dense MLP's backward pass holds."""
    if _has_fused_mlp(model) or not _is_like_llama(model):
        return _PEAK_MLP_TENSORS
    is_joined = any(name.endswith("gate_up_proj") for name in model.linears)
    return _PEAK_SILU_TENSORS + (_PEAK_JOINED_TENSORS if is_joined else 0)


def _is_like_llama(model: "TorchModel") -> bool:
    """Returns whether a model takes the fast path, and its MLPs are gated by SiLU."""
    has_silu = getattr(model.config, "hidden_act", None) == "silu"
    has_down = any(target.name.endswith("down_proj") for target in model.targets)
    return model.is_packed and has_silu and has_down


def _is_norm(module: torch.nn.Module) -> bool:
    return type(module).__name__.endswith("Norm")


def _plain_entries(model: "TorchModel") -> _Entries:
    """Takes a multiple of the inputs and outputs of the matrices that a token meets."""
    if not model.is_packed:
        multiple = 4.0
    elif any(target.stack for target in model.targets):
        multiple = 2.0
    else:
        multiple = 1.5
    by_group = {"train_mlp": 0, "train_attn": 0, "train_unembed": 0}
    for target in model.targets:
        uses = _top_k(model) if target.stack else 1
        by_group[target.group] += (target.in_features + target.out_features) * uses
    mlp = multiple * by_group["train_mlp"]
    others = multiple * by_group["train_attn"]
    return _Entries(mlp + others, _PLAIN_PEAK * mlp, _PLAIN_PEAK * others)


def _largest_quantized_entries(model: "TorchModel") -> int:
    """Returns the size of the largest 4-bit weight that a pass dequantises at once, or 0."""
    fused_mlps = [fused.module for fused in model.fused if isinstance(fused, FusedMLP)]
    merged_with_another = {mlp.gate_proj for mlp in fused_mlps}
    largest = 0
    for module in model.modules.values():
        num_merged = 2 if module in merged_with_another else 1
        for weight in quantized_weights(module).values():
            largest = max(largest, num_merged * weight.shape.numel())
    return largest


def _has_fused_mlp(model: "TorchModel") -> bool:
    return any(isinstance(module, FusedMLP) for module in model.fused)


def _top_k(model: "TorchModel") -> int:
    return getattr(model.config, "num_experts_per_tok", None) or _USUAL_TOP_K
