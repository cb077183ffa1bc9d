"""Runs packs through Megatron's pipeline schedule, with the loss at the last stage."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from tinsmith.backends.megatron.stage import Stage
from tinsmith.backends.torch.lora.adapter import Adapter
from tinsmith.backends.torch.training.checkpointing import Checkpointing
from tinsmith.backends.torch.training.loss import pack_loss, value_head_outputs
from tinsmith.core.training import Datum
from tinsmith.losses.registry import Loss
from tinsmith.packing.outputs import OutputAccumulator, flatten_targets
from tinsmith.packing.prefix_tree import Pack, plan_packs

# For a worker whose share has run out, while others still need its experts. It has no loss.
FILLER = next(plan_packs([np.zeros(1, np.int64)], 1))


class Schedule:
    """One request's, on one worker. Only the last stage's `tally` fills."""

    def __init__(
        self, stage: Stage, adapter: Adapter, data: Sequence[Datum], loss: Loss, backward: bool
    ) -> None:
        self.accumulator = OutputAccumulator()
        self._stage, self._adapter, self._data, self._loss, self._backward = (
            stage,
            adapter,
            data,
            loss,
            backward,
        )
        self._fused = stage.fused(adapter)

    def run(self, packs: Sequence[Pack], checkpointing: Checkpointing) -> None:
        """All of them are in flight together: once the pipeline is full, a stage goes forward and backward in turn."""
        with (
            torch.set_grad_enabled(self._backward),
            self._stage.using(self._adapter, self._fused, checkpointing),
        ):
            get_forward_backward_func()(
                forward_step_func=self._forward,
                data_iterator=iter(packs),
                model=self._stage.gpt,
                num_microbatches=len(packs),
                seq_length=max(len(pack.tokens) for pack in packs),
                micro_batch_size=1,
                forward_only=not self._backward,
            )

    def _forward(self, packs: Iterator[Pack], _model: Any) -> tuple[Tensor, Any]:
        pack = next(packs)
        return self._stage.forward(pack), functools.partial(self._stand_in, pack)

    def _stand_in(self, pack: Pack, hidden: Tensor) -> tuple[Tensor, int, None]:
        """A number with the loss's gradient in `hidden`, since the schedule starts its backward pass from one number.

        So it runs even where every slope is zero, as it must: other workers are waiting in its collectives.
        """
        leaf = hidden.detach().requires_grad_(self._backward)
        if pack is not FILLER:
            self._score(pack, leaf)
        return (hidden * (0 if leaf.grad is None else leaf.grad)).sum(), 0, None

    def _score(self, pack: Pack, hidden: Tensor) -> None:
        head, data = self._stage.head, [self._data[member] for member in pack.members]
        assert head is not None
        rows, targets = flatten_targets(pack.paths, data)
        logprobs, entropy = head.logprobs(
            hidden, self._adapter, rows, targets, self._loss.reads_entropy
        )
        outputs = (
            {"logprobs": logprobs}
            if entropy is None
            else {"logprobs": logprobs, "entropy": entropy}
        )
        # Every tensor-parallel worker has the whole value head and all the tokens, so only one may add its gradient.
        with torch.set_grad_enabled(self._backward and self._stage.grid.tensor.rank() == 0):
            outputs |= value_head_outputs(hidden, pack.paths, self._adapter)
        found = pack_loss(outputs, data, self._loss)
        if any(grad.any() for grad in found.grads):
            found.backward()
        self.accumulator.add(pack.members, *found.report.read())
        self.accumulator.computed += pack.tokens.size
