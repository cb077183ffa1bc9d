"""Splits the heads of attention and the units of dense MLPs among the workers of a replica.

Each worker's backward pass starts from a share of the loss's slopes, and carries only its own term of every gradient
from there. So a block needs one sum in each direction, and any gradient is the sum over the workers that made one.
"""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import PreTrainedModel

from tinsmith.backends.fsdp.mesh import Mesh
from tinsmith.backends.torch.lora.adapter import LoRAFactors
from tinsmith.backends.torch.model import language_model
from tinsmith.core.errors import UserError
from tinsmith.formats.parameter_layout import shard_slice

# In the plans of `transformers`: the axis of a weight that each style cuts, and the style that cuts nothing.
_AXES = {"colwise": 0, "rowwise": 1}
_WHOLE = "replicated_with_grad_allreduce"


class Split(NamedTuple):
    """A worker's part of a linear layer: some of its outputs (axis 0), or some of its inputs (axis 1)."""

    axis: int
    part: slice

    def of_lora(self, lora: LoRAFactors) -> LoRAFactors:
        """Views, so that the gradients land in those of the whole factors."""
        if self.axis == 0:
            gradient = None if lora.b_gradient is None else lora.b_gradient[self.part]
            return lora._replace(b=lora.b[self.part], b_gradient=gradient)
        gradient = None if lora.a_gradient is None else lora.a_gradient[:, self.part]
        return lora._replace(a=lora.a[:, self.part], a_gradient=gradient)


def split_model(model: PreTrainedModel, mesh: Mesh) -> dict[str, Split]:
    """Narrows the linear layers of a model on the meta device, and says which, by their names."""
    if mesh.ways == 1:
        return {}
    blocks, names = dict(_blocks(model)), {module: name for name, module in model.named_modules()}
    attention = [block for block in blocks if hasattr(block, "head_dim")]
    if not attention:
        raise UserError(
            "tensor parallelism cannot split its kind of attention. Leave tensor_parallel_size at 1"
        )
    splits = {}
    for block, axes in blocks.items():
        for linear, axis in axes.items():
            size = linear.weight.shape[axis]
            if block in attention and (heads := size // block.head_dim) % mesh.ways:
                raise UserError(
                    f"tensor_parallel_size ({mesh.ways}) does not divide the {heads} heads of "
                    f"{names[linear]}"
                )
            splits[names[linear]] = split = Split(axis, shard_slice(size, mesh.part, mesh.ways))
            _narrow(linear, split, mesh)
    return splits


def own_share(grad: Tensor, mesh: Mesh) -> Tensor:
    """The head goes back over only the positions that have a slope, so this divides its work too."""
    return grad.where(torch.arange(len(grad)) % mesh.ways == mesh.part, 0)


def _blocks(model: PreTrainedModel) -> Iterator[tuple[Any, dict[nn.Linear, int]]]:
    """The modules that the family's own plan splits throughout, each with the axes of its linear layers."""
    plan = getattr(model.config.get_text_config(), "base_model_tp_plan", None) or {}
    for path, block in language_model(model).named_modules():
        weighty = {
            name: child
            for name, child in block.named_children()
            if any(True for _ in child.parameters())
        }
        styles = {
            child: plan.get(re.sub(r"\d+(?=\.)", "*", f"{path}.{name}"))
            for name, child in weighty.items()
        }
        axes = {
            child: _AXES[style]
            for child, style in styles.items()
            if style in _AXES and type(child) is nn.Linear
        }
        last = [linear for linear, axis in axes.items() if axis == 1]
        is_planned = all(child in axes or style == _WHOLE for child, style in styles.items())
        # Each worker would add the last layer's bias, and a block's own parameters may be one for each head.
        if (
            is_planned
            and len(last) == 1
            and last[0].bias is None
            and not list(block.parameters(recurse=False))
        ):
            yield block, axes


def _narrow(linear: nn.Linear, split: Split, mesh: Mesh) -> None:
    if split.axis == 0:
        for name, parameter in list(linear.named_parameters()):
            setattr(linear, name, nn.Parameter(parameter[split.part].clone()))
    else:
        linear.weight = nn.Parameter(linear.weight[:, split.part].contiguous())
        linear.register_forward_hook(lambda _, __, output: _Sum.apply(output, mesh.parts))
    linear.out_features, linear.in_features = linear.weight.shape


class _Sum(torch.autograd.Function):
    """Over a group. It is its own adjoint."""

    @staticmethod
    def forward(ctx: Any, term: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        return _summed(term, group)

    @staticmethod
    def backward(ctx: Any, term: Tensor) -> tuple[Tensor, None]:
        return _summed(term, ctx.group), None


def _summed(term: Tensor, group: dist.ProcessGroup) -> Tensor:
    total = term.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total
