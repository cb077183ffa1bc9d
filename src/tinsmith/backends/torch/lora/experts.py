"""The experts of a mixture-of-experts layer, each with its own LoRA factors."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tinsmith.backends.torch.internals import expert_activation
from tinsmith.backends.torch.lora.adapter import LoRAFactors, Routing
from tinsmith.backends.torch.lora.grouped import Groups
from tinsmith.backends.torch.lora.linear import AUTOGRAD_ANCHOR
from tinsmith.backends.torch.lora.targets import expert_matrices
from tinsmith.backends.torch.quantization.weight import BaseWeight

_NO_LORA = (None, None)  # For the up and the down projection.


class GroupedLoRAFactors(NamedTuple):
    """LoRA factors with a first axis of groups, which need not be the base weight's groups."""

    groups: Groups
    lora: LoRAFactors
    scales: Tensor | None = None  # One for each group, used instead of `lora.scale`.


class LoRAExperts:
    """Replaces the `forward` of a module that follows the experts interface of `transformers`."""

    def __init__(
        self,
        name: str,
        module: Any,
        get_routing: Callable[[], Routing],
        use_kernel: Callable[[], bool],
    ) -> None:
        self._module = module
        self._original_forward = module.forward
        self._get_routing = get_routing
        self._use_kernel = use_kernel
        self._names = [f"{name}.{projection}" for projection in expert_matrices(module)]
        self._activation = expert_activation(module)

    def __call__(self, x: Tensor, *args: Tensor, **kwargs: Tensor) -> Tensor:
        """Runs each row of `x`, [rows, hidden_size], through the experts that it is routed to.

        The other two arguments are the router's expert ids and weights, both [rows, top_k]. Model
        families give them different keyword names.
        """
        topk_ids, topk_weights = [*args, *kwargs.values()]
        routing = self._get_routing()
        if routing.parameters and torch.is_grad_enabled():
            # Only the module's own code gives the experts' weights a gradient.
            output: Tensor = self._original_forward(x, topk_ids, topk_weights)
            return output
        if routing.slots and routing.slots.use_kernel:
            slot_loras = routing.slots.expert_factors(self._names, topk_ids)
            return self._run(x, topk_ids, topk_weights, slot_loras)

        def run_rows(rows: slice, loras: Sequence[LoRAFactors | None]) -> Tensor:
            return self._run(x[rows], topk_ids[rows], topk_weights[rows], loras)

        outputs = []
        next_row = 0
        for rows, adapter in routing.routes:
            loras = [adapter.lora.get(name) for name in self._names]
            if any(loras):
                start, stop, _ = rows.indices(len(x))
                if next_row < start:
                    outputs.append(run_rows(slice(next_row, start), _NO_LORA))
                outputs.append(run_rows(rows, loras))
                next_row = stop
        if next_row < len(x):
            outputs.append(run_rows(slice(next_row, None), _NO_LORA))
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]

    def _run(
        self,
        x: Tensor,
        topk_ids: Tensor,
        topk_weights: Tensor,
        loras: Sequence[LoRAFactors | GroupedLoRAFactors | None],
    ) -> Tensor:
        module = self._module
        # The weights are looked up each time, because FSDP gathers them only while the layer runs.
        weights = expert_matrices(module)
        up_weight, down_weight = weights.values()
        up_bias, down_bias = [
            getattr(module, f"{name}_bias") if module.has_bias else None for name in weights
        ]
        groups = Groups(topk_ids.flatten(), len(down_weight), use_kernel=self._use_kernel())
        up_lora, down_lora = [
            GroupedLoRAFactors(groups, lora) if isinstance(lora, LoRAFactors) else lora
            for lora in loras
        ]
        top_k = topk_ids.shape[1]
        activated = self._activation(grouped_linear(x, groups, up_weight, up_bias, up_lora, top_k))
        outputs = grouped_linear(activated, groups, down_weight, down_bias, down_lora)
        outputs = outputs.unflatten(0, topk_ids.shape)  # [rows, top_k, hidden_size]
        return torch.bmm(topk_weights.unsqueeze(1).to(x.dtype), outputs).squeeze(1)


def grouped_linear(
    x: Tensor,
    groups: Groups,
    weight: BaseWeight,
    bias: Tensor | None,
    lora: GroupedLoRAFactors | None,
    repeats: int = 1,
) -> Tensor:
    """Computes `Groups.matmul` with a frozen weight, plus LoRA, under autograd."""
    anchor = AUTOGRAD_ANCHOR if lora else None
    y: Tensor = _GroupedLinearFunction.apply(x, anchor, groups, weight, bias, lora, repeats)
    return y


class _GroupedLinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *inputs: Any) -> Tensor:
        _anchor, groups, weight, bias, grouped_lora, repeats = inputs
        ctx.groups = groups
        ctx.weight = weight
        ctx.grouped_lora = grouped_lora
        ctx.repeats = repeats
        y: Tensor = groups.matmul(x, weight, bias, repeats=repeats)
        if grouped_lora:
            lora_groups, lora, scales = grouped_lora
            low_rank = lora_groups.matmul(x, lora.a, repeats=repeats)
            scale = lora.scale if scales is None else scales
            lora_groups.matmul(low_rank, lora.b, total=y, scale=scale)
            ctx.save_for_backward(x, low_rank)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        groups = ctx.groups
        repeats = ctx.repeats
        grad_x = groups.matmul(grad, ctx.weight.mT) if ctx.needs_input_grad[0] else None
        if ctx.grouped_lora:
            lora = ctx.grouped_lora.lora
            x, low_rank = ctx.saved_tensors
            grad_low_rank = groups.matmul(grad, lora.b.mT)
            groups.add_outer(lora.a_gradient, grad_low_rank, x, repeats=repeats, scale=lora.scale)
            groups.add_outer(lora.b_gradient, grad, low_rank, scale=lora.scale)
            if grad_x is not None:
                groups.matmul(grad_low_rank, lora.a.mT, total=grad_x, scale=lora.scale)
        if grad_x is not None and repeats > 1:
            grad_x = grad_x.unflatten(0, (-1, repeats)).sum(1)
        return grad_x, None, None, None, None, None, None
