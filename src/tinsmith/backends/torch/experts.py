"""What a stack of experts runs: each expert on the rows that chose it, with its own LoRA factors."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tinsmith.backends.torch.adapter import Lora
from tinsmith.backends.torch.frozen import Routing
from tinsmith.backends.torch.grouped import Groups, grouped_linear
from tinsmith.backends.torch.targets import expert_matrices


class Experts:
    def __init__(self, name: str, module: Any, current: Callable[[], Routing]) -> None:
        self._module = module
        self._own_forward = module.forward
        self._current = current
        self._names = [f"{name}.{part}" for part in expert_matrices(module)]
        self._activation = module._apply_gate if module.has_gate else module.act_fn

    def __call__(self, x: Tensor, *args: Tensor, **kwargs: Tensor) -> Tensor:
        """`x` is [rows, width]. The router's choices, and their shares of the output, are [rows, choices]."""
        choices, shares = *args, *kwargs.values()
        parts, start = [], 0
        for rows, adapter in self._current().routes:
            loras = [adapter.lora.get(name) for name in self._names]
            if any(loras):
                first, stop, _ = rows.indices(len(x))
                if start < first:
                    parts.append(self._own_forward(x[start:first], choices[start:first], shares[start:first]))
                parts.append(self._adapted(x[rows], choices[rows], shares[rows], loras))
                start = stop
        if start < len(x):
            parts.append(self._own_forward(x[start:], choices[start:], shares[start:]))
        return torch.cat(parts)

    def _adapted(self, x: Tensor, choices: Tensor, shares: Tensor, loras: list[Lora | None]) -> Tensor:
        module = self._module
        matrices = expert_matrices(module)  # each time, because FSDP puts them there only while their layer runs
        biases = [getattr(module, f"{part}_bias") if module.has_bias else None for part in matrices]
        groups = Groups(choices, len(matrices["down_proj"]))
        up, down = zip(matrices.values(), biases, loras, strict=True)
        inner = self._activation(grouped_linear(x.index_select(0, groups.sources), groups, *up))
        by_row = grouped_linear(inner, groups, *down).index_select(0, groups.places).view(*choices.shape, -1)
        return (by_row * shares.unsqueeze(-1)).sum(1).to(x.dtype)
