"""Splits attention heads and dense MLPs among the workers of a replica.

Each worker starts its backward pass from its own part of the loss's gradient, and from there
carries only its own term of every gradient. So a block needs one all-reduce in each direction, and
any parameter's gradient is the plain sum over the workers that computed one.
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import PreTrainedModel

from tinsmith.backends.fsdp.mesh import FsdpMesh
from tinsmith.backends.torch.lora.adapter import LoRAFactors
from tinsmith.backends.torch.model import language_model
from tinsmith.core.errors import UserError
from tinsmith.formats.parameter_layout import shard_slice

# The axes of a linear layer's weight, [out_features, in_features].
_OUTPUT_AXIS = 0
_INPUT_AXIS = 1
# The styles in a `transformers` tensor-parallel plan that split a weight, and the one that doesn't.
_AXIS_BY_STYLE = {"colwise": _OUTPUT_AXIS, "rowwise": _INPUT_AXIS}
_REPLICATED_STYLE = "replicated_with_grad_allreduce"


class LinearSplit(NamedTuple):
    """One worker's part of a linear layer: a range of its outputs, or a range of its inputs."""

    axis: int
    local_range: slice

    def narrow_lora(self, lora: LoRAFactors) -> LoRAFactors:
        """Returns views of the matching part, so that gradients land in the whole factors'."""
        part = self.local_range
        if self.axis == _OUTPUT_AXIS:
            gradient = None if lora.b_gradient is None else lora.b_gradient[part]
            return lora._replace(b=lora.b[part], b_gradient=gradient)
        gradient = None if lora.a_gradient is None else lora.a_gradient[:, part]
        return lora._replace(a=lora.a[:, part], a_gradient=gradient)


def apply_tensor_parallel(model: PreTrainedModel, mesh: FsdpMesh) -> dict[str, LinearSplit]:
    """Narrows the linear layers of a model on the meta device, and returns the splits by name."""
    if mesh.tp_size == 1:
        return {}
    blocks = _splittable_blocks(model)
    attention_blocks = [block for block in blocks if hasattr(block, "head_dim")]
    if not attention_blocks:
        raise UserError(
            "tensor parallelism cannot split its kind of attention. Leave tensor_parallel_size at 1"
        )
    names = {module: name for name, module in model.named_modules()}
    splits = {}
    for block, axes in blocks.items():
        for linear, axis in axes.items():
            size = linear.weight.shape[axis]
            if block in attention_blocks:
                _check_heads_divide(size // block.head_dim, mesh.tp_size, names[linear])
            linear_split = LinearSplit(axis, shard_slice(size, mesh.tp_rank, mesh.tp_size))
            _narrow_linear(linear, linear_split, mesh)
            splits[names[linear]] = linear_split
    return splits


def local_loss_grad(grad: Tensor, mesh: FsdpMesh) -> Tensor:
    """Keeps this worker's positions of the loss's gradient, and zeroes the others.

    The head's backward pass skips positions whose gradient is zero, so this divides its work too.
    """
    is_local = torch.arange(len(grad)) % mesh.tp_size == mesh.tp_rank
    return grad.where(is_local, 0)


def _check_heads_divide(num_heads: int, tp_size: int, layer_name: str) -> None:
    if num_heads % tp_size:
        raise UserError(
            f"tensor_parallel_size ({tp_size}) does not divide the {num_heads} heads of "
            f"{layer_name}"
        )


def _splittable_blocks(model: PreTrainedModel) -> dict[Any, dict[nn.Linear, int]]:
    """Returns the attention and MLP modules that can be split, with each linear layer's axis."""
    plan = getattr(model.config.get_text_config(), "base_model_tp_plan", None) or {}
    blocks = {}
    for name, module in language_model(model).named_modules():
        axes = _split_axes(name, module, plan)
        if axes:
            blocks[module] = axes
    return blocks


def _split_axes(
    block_name: str, block: nn.Module, plan: Mapping[str, str]
) -> dict[nn.Linear, int] | None:
    """Returns the axis to split in each linear layer, or None unless the plan covers the block."""
    if list(block.parameters(recurse=False)):
        return None  # The block's own parameters may have an entry for each head.
    axes = {}
    for name, child in block.named_children():
        if not list(child.parameters()):
            continue
        # The plan has "layers.*.mlp.up_proj" for "layers.3.mlp.up_proj".
        pattern = re.sub(r"\d+(?=\.)", "*", f"{block_name}.{name}")
        style = plan.get(pattern)
        if style in _AXIS_BY_STYLE and type(child) is nn.Linear:
            axes[child] = _AXIS_BY_STYLE[style]
        elif style != _REPLICATED_STYLE:
            return None
    output_layers = [linear for linear, axis in axes.items() if axis == _INPUT_AXIS]
    # Each worker would add the output layer's bias, so the sum would have it several times.
    if len(output_layers) != 1 or output_layers[0].bias is not None:
        return None
    return axes


def _narrow_linear(linear: nn.Linear, linear_split: LinearSplit, mesh: FsdpMesh) -> None:
    """Keeps this worker's part of a layer. A layer that is split by input sums its outputs."""
    part = linear_split.local_range
    if linear_split.axis == _OUTPUT_AXIS:
        for name, parameter in list(linear.named_parameters()):
            setattr(linear, name, nn.Parameter(parameter[part].clone()))
    else:
        linear.weight = nn.Parameter(linear.weight[:, part].contiguous())
        linear.register_forward_hook(
            lambda _module, _inputs, output: _AllReduce.apply(output, mesh.tp_group)
        )
    linear.out_features, linear.in_features = linear.weight.shape


class _AllReduce(torch.autograd.Function):
    """Sums a tensor over a process group. The backward pass is the same sum."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        return _all_reduce_copy(tensor, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _all_reduce_copy(grad, ctx.group), None


def _all_reduce_copy(tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
    total = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total
