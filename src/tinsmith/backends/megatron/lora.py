"""LoRA on Megatron's parallel linear layers. Only the low-rank activations cross workers."""

from collections.abc import Callable
from typing import Any

import torch
from megatron.core.tensor_parallel import (
    gather_from_sequence_parallel_region,
    reduce_scatter_to_sequence_parallel_region,
)
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from tinsmith.backends.megatron.fused_layers import FusedLayer
from tinsmith.backends.torch.lora.adapter import Adapter
from tinsmith.backends.torch.lora.linear import lora_factor

_FEATURE_AXIS = 2  # Activations are [tokens, 1, features].


class ParallelLoRAHook:
    """A forward hook that adds the current adapter's output to a parallel linear layer's.

    A column-parallel layer reads this worker's tokens and returns all tokens. It has the whole of
    A and some rows of B. A row-parallel layer is the reverse: it reads all tokens and returns this
    worker's, and has some columns of A and the whole of B.
    """

    def __init__(
        self,
        fused_layer: FusedLayer,
        output_sizes: list[int],
        is_row_parallel: bool,
        tp_group: ProcessGroup,
        current_adapter: Callable[[], Adapter],
    ) -> None:
        """`output_sizes` has this worker's number of outputs for each module of the fused layer."""
        self._fused_layer = fused_layer
        self._output_sizes = output_sizes
        self._tp_group = tp_group
        self._current_adapter = current_adapter
        if is_row_parallel:
            self._collective = reduce_scatter_to_sequence_parallel_region
        else:
            self._collective = gather_from_sequence_parallel_region

    def __call__(
        self, _layer: nn.Module, inputs: tuple[Tensor], outputs: tuple[Tensor, Any]
    ) -> tuple[Tensor, Any]:
        adapter = self._current_adapter()
        loras = [adapter.lora.get(name) for name in self._fused_layer.hf_modules]
        present = [lora for lora in loras if lora]
        if not present:
            return outputs

        # The modules' low-rank activations share one collective.
        local_low_ranks = [lora_factor(inputs[0], lora.a, lora.a_gradient) for lora in present]
        joined = self._collective(torch.cat(local_low_ranks, _FEATURE_AXIS), group=self._tp_group)
        low_ranks = iter(joined.chunk(len(present), _FEATURE_AXIS))

        deltas = []
        for lora, output_size in zip(loras, self._output_sizes, strict=True):
            if lora:
                deltas.append(lora_factor(next(low_ranks) * lora.scale, lora.b, lora.b_gradient))
            else:  # The adapter leaves this module of the fused layer unchanged.
                deltas.append(joined.new_zeros(len(joined), 1, output_size))
        output, bias = outputs
        return output + self._fused_layer.fuse(deltas, _FEATURE_AXIS), bias
