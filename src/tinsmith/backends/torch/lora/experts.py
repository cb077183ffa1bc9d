"""What a stack of experts runs: each expert on the rows that chose it, with its own LoRA factors."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tinsmith.backends.torch.lora.adapter import LoRAFactors, Routing
from tinsmith.backends.torch.lora.grouped import Groups
from tinsmith.backends.torch.lora.linear import ANCHOR
from tinsmith.backends.torch.lora.targets import expert_matrices


class GroupedLoRAFactors(NamedTuple):
    """LoRA factors with a first axis of groups, which may be other groups than the base weight's."""

    groups: Groups
    lora: LoRAFactors
    scales: Tensor | None = None  # one for each group, in the place of `lora.scale`


class LoRAExperts:
    """Stands for the `forward` of a module that follows the experts interface of `transformers`."""

    def __init__(
        self, name: str, module: Any, current: Callable[[], Routing], use_kernel: Callable[[], bool]
    ) -> None:
        self._module = module
        self._own_forward = module.forward
        self._current = current
        self._use_kernel = use_kernel
        self._names = [f"{name}.{part}" for part in expert_matrices(module)]
        self._activation = module._apply_gate if module.has_gate else module.act_fn

    def __call__(self, x: Tensor, *args: Tensor, **kwargs: Tensor) -> Tensor:
        """`x` is [rows, hidden_size]. The router's choices, and their shares of the output, are [rows, top_k]."""
        choices, shares = *args, *kwargs.values()
        routing = self._current()
        if routing.parameters and torch.is_grad_enabled():
            output: Tensor = self._own_forward(
                x, choices, shares
            )  # which gives the experts' own weights a gradient
            return output
        if routing.slots and routing.slots.use_kernel:
            return self._run(x, choices, shares, routing.slots.for_experts(self._names, choices))
        parts, start = [], 0
        for rows, adapter in routing.routes:
            loras = [adapter.lora.get(name) for name in self._names]
            first, stop, _ = rows.indices(len(x))
            if any(loras):
                if start < first:
                    parts.append(
                        self._run(
                            x[start:first], choices[start:first], shares[start:first], [None, None]
                        )
                    )
                parts.append(self._run(x[rows], choices[rows], shares[rows], loras))
                start = stop
        if start < len(x):
            parts.append(self._run(x[start:], choices[start:], shares[start:], [None, None]))
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    def _run(
        self,
        x: Tensor,
        choices: Tensor,
        shares: Tensor,
        loras: Sequence[LoRAFactors | GroupedLoRAFactors | None],
    ) -> Tensor:
        module = self._module
        matrices = expert_matrices(
            module
        )  # each time, because FSDP puts them there only while their layer runs
        biases = [getattr(module, f"{part}_bias") if module.has_bias else None for part in matrices]
        groups = Groups(
            choices.flatten(), len(matrices["down_proj"]), use_kernel=self._use_kernel()
        )
        grouped = [
            GroupedLoRAFactors(groups, lora) if isinstance(lora, LoRAFactors) else lora
            for lora in loras
        ]
        up, down = zip(matrices.values(), biases, grouped, strict=True)
        intermediate = self._activation(grouped_linear(x, groups, *up, repeats=choices.shape[1]))
        by_choice = grouped_linear(intermediate, groups, *down).unflatten(0, choices.shape)
        return torch.bmm(shares.unsqueeze(1).to(x.dtype), by_choice).squeeze(1)


def grouped_linear(
    x: Tensor,
    groups: Groups,
    weight: Tensor,
    bias: Tensor | None,
    lora: GroupedLoRAFactors | None,
    repeats: int = 1,
) -> Tensor:
    """As `Groups.matmul`, under autograd and with LoRA."""
    y: Tensor = _GroupedFunction.apply(
        x, ANCHOR if lora else None, groups, weight, bias, lora, repeats
    )
    return y


class _GroupedFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *inputs: Any) -> Tensor:
        _anchor, groups, weight, bias, grouped_lora, repeats = inputs
        ctx.arguments = groups, weight, grouped_lora, repeats
        y: Tensor = groups.matmul(x, weight, bias, repeats=repeats)
        if grouped_lora:
            lora_groups, lora, scales = grouped_lora
            low = lora_groups.matmul(x, lora.a, repeats=repeats)
            lora_groups.matmul(low, lora.b, total=y, scale=lora.scale if scales is None else scales)
            ctx.save_for_backward(x, low)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        groups, weight, grouped_lora, repeats = ctx.arguments
        grad_x = groups.matmul(grad, weight.mT) if ctx.needs_input_grad[0] else None
        if grouped_lora:
            lora = grouped_lora.lora
            x, low = ctx.saved_tensors
            grad_low = groups.matmul(grad, lora.b.mT)
            groups.add_outer(lora.a_gradient, grad_low, x, repeats=repeats, scale=lora.scale)
            groups.add_outer(lora.b_gradient, grad, low, scale=lora.scale)
            if grad_x is not None:
                groups.matmul(grad_low, lora.a.mT, total=grad_x, scale=lora.scale)
        if grad_x is not None and repeats > 1:
            grad_x = grad_x.unflatten(0, (-1, repeats)).sum(1)
        return grad_x, *[None] * 6
