"""The private names of `torch` and `transformers` that this backend uses.

None of them has a public equivalent. `tests/backends/torch/test_internals.py` fails if one
changes. Besides these, `inference/hf_cache.py` relies on the attributes of a cache's layers.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


def onednn_supports_bfloat16() -> bool:
    return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


def onednn_pack(weight: Tensor, expected_rows: int) -> Tensor:
    """Returns a copy of a linear layer's weight in oneDNN's blocked layout."""
    packed: Tensor = torch.ops.mkldnn._reorder_linear_weight.default(weight, expected_rows)
    return packed


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Returns `x @ weight.T + bias`, computed by oneDNN. The weight may be packed."""
    y: Tensor = torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
    return y


# The CPU kernels behind `scaled_dot_product_attention`, which does not return their log-sum-exp.
cpu_flash_attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
cpu_flash_attention_backward = (
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default
)


def softmax_backward_(grad: Tensor, probabilities: Tensor, dim: int) -> Tensor:
    """Turns the gradient of a softmax's output into that of its input, in place."""
    return torch._softmax_backward_data(
        grad, probabilities, dim, probabilities.dtype, grad_input=grad
    )


def end_graph_allocation(device: torch.device, pool: Any) -> None:
    """Stops the CUDA allocator from serving a graph's `pool`, which a failed capture omits."""
    torch._C._cuda_endAllocateToPool(device.index, pool)


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def parameter_dict(module: nn.Module) -> dict[str, Any]:
    """Returns the dict of a module's own parameters. Unlike `setattr`, it accepts any tensor."""
    return module._parameters


def attention_implementation(config: Any) -> str:
    """Returns the name that `set_attn_implementation` last gave a `transformers` config."""
    name: str = config._attn_implementation
    return name


def expert_activation(experts: Any) -> Any:
    """Returns the function between the two projections of a `transformers` experts module."""
    return experts._apply_gate if experts.has_gate else experts.act_fn


def names_in_checkpoint(model: Any, name: str, tensor: Tensor) -> list[str]:
    """Returns the names that a parameter has in the files from which `transformers` loaded it."""
    from transformers.core_model_loading import revert_weight_conversion

    return list(revert_weight_conversion(model, {name: tensor}))


def is_skipped_by_quantizer(model: Any, skip_list: list[str] | None) -> Callable[[str], bool]:
    """Returns a function that says of a module's name whether `transformers` would not quantise it.

    With no `skip_list`, those are the head, tied weights and the modules that are kept in fp32.
    """
    from transformers.quantizers.base import HfQuantizer
    from transformers.quantizers.quantizers_utils import should_convert_module

    patterns = HfQuantizer.get_modules_to_not_convert(model, skip_list, model._keep_in_fp32_modules)
    return lambda name: not should_convert_module(name, patterns)


def dequantize_mxfp4(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns a stack of experts, which is stored in MXFP4, as [experts, inputs, outputs]."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    return convert_moe_packed_tensors(codes, scales, dtype=dtype, rows_per_chunk=2**18)
