"""Runs packs through Megatron's pipeline schedule, with the loss at the last stage."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from tinsmith.backends.megatron.stage import PipelineStage
from tinsmith.backends.torch.lora.adapter import Adapter
from tinsmith.backends.torch.training.checkpointing import Checkpointing
from tinsmith.backends.torch.training.loss import pack_loss, value_head_outputs
from tinsmith.core.training import Datum
from tinsmith.losses.registry import Loss
from tinsmith.packing.outputs import OutputAccumulator, flatten_targets
from tinsmith.packing.prefix_tree import Pack, plan_packs

# A worker that has no pack left runs this while others still need its experts. It has no loss.
DUMMY_PACK = next(plan_packs([np.zeros(1, np.int64)], 1))


class PipelineRunner:
    """Runs one request on one worker. Only on the last stage does `accumulator` get outputs."""

    def __init__(
        self,
        stage: PipelineStage,
        adapter: Adapter,
        data: Sequence[Datum],
        loss: Loss,
        backward: bool,
    ) -> None:
        self.accumulator = OutputAccumulator()
        self._stage = stage
        self._adapter = adapter
        self._data = data
        self._loss = loss
        self._backward = backward
        self._fused_parameters = stage.fuse_parameters(adapter)

    def run(self, packs: Sequence[Pack], checkpointing: Checkpointing) -> None:
        """Runs the packs as the micro-batches of one one-forward-one-backward schedule."""
        with (
            torch.set_grad_enabled(self._backward),
            self._stage.use_adapter(self._adapter, self._fused_parameters, checkpointing),
        ):
            schedule = get_forward_backward_func()
            schedule(
                forward_step_func=self._forward_step,
                data_iterator=iter(packs),
                model=self._stage.gpt,
                num_microbatches=len(packs),
                seq_length=max(len(pack.tokens) for pack in packs),
                micro_batch_size=1,
                forward_only=not self._backward,
            )

    def _forward_step(self, packs: Iterator[Pack], _model: Any) -> tuple[Tensor, Any]:
        """Runs the next pack, and returns the stage's output with Megatron's `loss_func` for it."""
        pack = next(packs)
        return self._stage.forward(pack), functools.partial(self._surrogate_loss, pack)

    def _surrogate_loss(self, pack: Pack, hidden: Tensor) -> tuple[Tensor, int, None]:
        """Returns a scalar whose gradient with respect to `hidden` is that of the real loss.

        The schedule starts its backward pass from one scalar. That pass then runs even where the
        gradient is all zero, as it must: other workers are waiting in its collectives. The other
        two results are the token count and the metrics that Megatron expects. Neither is used.
        """
        leaf = hidden.detach().requires_grad_(self._backward)
        if pack is not DUMMY_PACK:
            self._run_head_and_loss(pack, leaf)
        hidden_grad = 0 if leaf.grad is None else leaf.grad
        return (hidden * hidden_grad).sum(), 0, None

    def _run_head_and_loss(self, pack: Pack, hidden: Tensor) -> None:
        """Records the pack's outputs, and backpropagates its loss as far as `hidden`."""
        head = self._stage.head
        assert head is not None
        data = [self._data[member] for member in pack.members]
        rows, targets = flatten_targets(pack.paths, data)
        logprobs, entropy = head.logprobs(
            hidden, self._adapter, rows, targets, self._loss.reads_entropy
        )
        outputs = {"logprobs": logprobs}
        if entropy is not None:
            outputs["entropy"] = entropy
        # Every tensor-parallel worker has the whole value head and all the tokens, so only one
        # may add its gradient.
        with torch.set_grad_enabled(self._backward and self._stage.groups.tp.rank() == 0):
            outputs |= value_head_outputs(hidden, pack.paths, self._adapter)
        loss = pack_loss(outputs, data, self._loss)
        if any(grad.any() for grad in loss.grads):
            loss.backward()
        self.accumulator.add(pack.members, *loss.report.read())
        self.accumulator.computed_tokens += pack.tokens.size
