"""Takes one request through the model, a micro-batch at a time."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from tinsmith.backends.torch.attention.tree import TreeAttention
from tinsmith.backends.torch.lora.adapter import ALL_ROWS, Adapter, Routing
from tinsmith.backends.torch.model import TorchModel
from tinsmith.backends.torch.training.checkpointing import Checkpointing
from tinsmith.backends.torch.training.loss import (
    PackLoss,
    PackReport,
    pack_loss,
    value_head_outputs,
)
from tinsmith.backends.torch.training.memory import PackSizes
from tinsmith.backends.torch.training.train_state import TorchTrainState
from tinsmith.core.protocols import Pause
from tinsmith.core.training import Array, Datum, ForwardBackwardResult
from tinsmith.losses.registry import Loss
from tinsmith.packing.outputs import OutputAccumulator, flatten_targets
from tinsmith.packing.padding import PaddedBatch, plan_batches
from tinsmith.packing.prefix_tree import Pack, plan_packs

MicroBatch: TypeAlias = Pack | PaddedBatch


class ForwardBackward:
    """Runs micro-batches and gathers their results. The caller sizes them and owns the gradient."""

    def __init__(
        self,
        model: TorchModel,
        state: TorchTrainState,
        data: Sequence[Datum],
        loss: Loss,
        *,
        backward: bool,
        attention_kernel: bool,
        run_ahead: bool = False,
    ) -> None:
        """With `run_ahead`, the loss is computed on the device, and nothing is read back before `result`."""
        self.state = state
        self.data = data
        self.backward = backward
        self._model = model
        self._loss = loss
        self._attention_kernel = attention_kernel
        self._run_ahead = run_ahead
        self._reports: list[tuple[list[int], PackReport]] = []
        self._computed = 0

    def plan(self, members: Sequence[int], sizes: PackSizes) -> list[MicroBatch]:
        """Cuts some of the request's data into micro-batches."""
        micro_batches = self._plan_sequences(
            [self.data[member].tokens for member in members], sizes
        )
        for micro_batch in micro_batches:
            micro_batch.members[:] = [members[index] for index in micro_batch.members]
        return micro_batches

    @contextlib.contextmanager
    def adapter(self, gradient: Tensor | None) -> Iterator[Adapter]:
        """Gives the weights for `run`. When it ends, `gradient` has gained that of what was run inside it."""
        yield self._model.adapter_builder(self.state.layout).for_training(
            self.state.weights, gradient
        )

    def run(
        self,
        micro_batch: MicroBatch,
        adapter: Adapter,
        checkpointing: Checkpointing,
        pause: Pause | None = None,
    ) -> None:
        data = [self.data[member] for member in micro_batch.members]
        routing = Routing([(ALL_ROWS, adapter)])
        with (
            torch.set_grad_enabled(self.backward),
            self._model.routed(routing, checkpointing, pause),
        ):
            report = self._run(micro_batch, data, adapter).report
        self._reports.append((micro_batch.members, report))
        self._computed += micro_batch.tokens.size

    def result(self) -> ForwardBackwardResult:
        """Waits for the device."""
        outputs = OutputAccumulator()
        outputs.computed = self._computed
        for members, report in self._reports:
            outputs.add(members, *report.read())
        return outputs.result(self._loss.metrics, with_values=self.state.layout.spec.value_head)

    def _plan_sequences(self, sequences: list[Array], sizes: PackSizes) -> list[MicroBatch]:
        if self._model.is_packed:
            return list(plan_packs(sequences, sizes.budget, stretch=sizes.stretch))
        return list(plan_batches(sequences, sizes.budget))

    def _run(self, micro_batch: MicroBatch, data: list[Datum], adapter: Adapter) -> PackLoss:
        reach = self._loss.gradient_mask(data) if self._run_ahead else None
        outputs = self._outputs(micro_batch, data, adapter, reach)
        loss = pack_loss(outputs, data, self._loss, on_cpu=reach is None)
        if loss.roots and any(each.any() for each in (loss.grads if reach is None else [reach])):
            loss.backward()
        return loss

    def _outputs(
        self,
        micro_batch: MicroBatch,
        data: list[Datum],
        adapter: Adapter,
        reach: Array | None = None,
    ) -> dict[str, Tensor]:
        """Returns all that a loss can read, with the data end to end."""
        model = self._model
        hidden = self._hidden(micro_batch, data)
        rows, targets = flatten_targets(micro_batch.paths, data)
        kept_bytes = model.logit_budget(len(hidden)) if self._loss.reads == "logprobs" else 0
        with_entropy = self._loss.reads_entropy
        logprobs, entropy = model.head.logprobs(
            hidden, adapter, rows, targets, with_entropy, reach, kept_bytes
        )
        outputs = (
            {"logprobs": logprobs}
            if entropy is None
            else {"logprobs": logprobs, "entropy": entropy}
        )
        return outputs | value_head_outputs(hidden, micro_batch.paths, adapter)

    def _hidden(self, micro_batch: MicroBatch, data: list[Datum]) -> Tensor:
        model, tokens = self._model, micro_batch.tokens
        images = [image for datum in data for image in datum.images]
        if isinstance(micro_batch, PaddedBatch):
            positions = np.stack(
                [model.positions(datum.images, tokens.shape[1]) for datum in data], 1
            )
            return model.batch_hidden(tokens, positions, images)
        by_datum = [model.positions(datum.images, len(datum.tokens)) for datum in data]
        positions = np.empty((len(by_datum[0]), len(tokens)), np.int64)
        positions[:, np.concatenate(micro_batch.paths)] = np.concatenate(by_datum, 1)
        attention = TreeAttention(micro_batch, model.device, use_kernel=self._attention_kernel)
        return model.packed_hidden(tokens, positions, attention, images)
