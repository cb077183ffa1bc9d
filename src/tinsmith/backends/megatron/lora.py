"""A tenant's LoRA factors on Megatron's parallel linear layers, of which only the narrow middle crosses workers."""

from collections.abc import Callable
from typing import Any

import torch
from megatron.core.tensor_parallel import (
    gather_from_sequence_parallel_region,
    reduce_scatter_to_sequence_parallel_region,
)
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from tinsmith.backends.megatron.fused_layers import Fusion
from tinsmith.backends.torch.lora.adapter import Adapter
from tinsmith.backends.torch.lora.linear import lora_factor


class LoraHook:
    """A forward hook. Tensors are [tokens, 1, width].

    A layer that is split by output reads this worker's tokens, and gives all tokens. It has the whole of A and some
    rows of B. One that is split by input is the reverse, with some columns of A and the whole of B.
    """

    def __init__(
        self,
        fusion: Fusion,
        widths: list[int],
        by_input: bool,
        group: ProcessGroup,
        current: Callable[[], Adapter],
    ) -> None:
        """`widths` are this worker's outputs of each module."""
        self._fusion, self._widths, self._group, self._current = fusion, widths, group, current
        self._cross = (
            reduce_scatter_to_sequence_parallel_region
            if by_input
            else gather_from_sequence_parallel_region
        )

    def __call__(
        self, _layer: nn.Module, inputs: tuple[Tensor], outputs: tuple[Tensor, Any]
    ) -> tuple[Tensor, Any]:
        loras = [self._current().lora.get(name) for name in self._fusion.modules]
        if not any(loras):
            return outputs
        all_lows = torch.cat(
            [lora_factor(inputs[0], lora.a, lora.a_gradient) for lora in loras if lora], 2
        )
        middle = self._cross(all_lows, group=self._group)
        lows = iter(middle.chunk(sum(map(bool, loras)), 2))
        parts = [
            lora_factor(next(lows) * lora.scale, lora.b, lora.b_gradient)
            if lora
            else middle.new_zeros(len(middle), 1, width)
            for lora, width in zip(loras, self._widths, strict=True)
        ]
        return outputs[0] + self._fusion.join(parts, 2), outputs[1]
