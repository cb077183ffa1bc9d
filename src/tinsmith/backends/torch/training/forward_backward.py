"""Runs the micro-batches of one `forward_backward` request through the model."""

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
    """One request's computation and results. The caller sizes the micro-batches and runs them."""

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
        """With `run_ahead` the loss is computed on the device, and only `result` waits for it."""
        self.state = state
        self.data = data
        self.backward = backward
        self._model = model
        self._loss = loss
        self._attention_kernel = attention_kernel
        self._run_ahead = run_ahead
        self._reports: list[tuple[list[int], PackReport]] = []  # Each with its indices in `data`.
        self._computed_tokens = 0

    def plan(self, members: Sequence[int], sizes: PackSizes) -> list[MicroBatch]:
        """Splits the data at the indices `members` into micro-batches.

        The `members` of each micro-batch are indices into the whole request's `data`.
        """
        sequences = [self.data[member].tokens for member in members]
        micro_batches = self._plan_sequences(sequences, sizes)
        for micro_batch in micro_batches:
            micro_batch.members[:] = [members[index] for index in micro_batch.members]
        return micro_batches

    @contextlib.contextmanager
    def adapter(self, gradient: Tensor | None) -> Iterator[Adapter]:
        """Yields the model's trained weights, as the `adapter` to pass to `run`.

        By the end of the `with` block, the gradients of those runs are added to the flat buffer
        `gradient`. It is a context manager so that a sharded subclass can add them at the end.
        """
        builder = self._model.adapter_builder(self.state.layout)
        yield builder.for_training(self.state.weights, gradient)

    def run(
        self,
        micro_batch: MicroBatch,
        adapter: Adapter,
        checkpointing: Checkpointing,
        pause: Pause | None = None,
    ) -> None:
        """Runs one micro-batch, and keeps its outputs for `result`."""
        data = [self.data[member] for member in micro_batch.members]
        routing = Routing([(ALL_ROWS, adapter)])
        with (
            torch.set_grad_enabled(self.backward),
            self._model.use_routing(routing, checkpointing, pause),
        ):
            report = self._run(micro_batch, data, adapter).report
        self._reports.append((micro_batch.members, report))
        self._computed_tokens += micro_batch.tokens.size

    def result(self) -> ForwardBackwardResult:
        """Waits for the device, and returns the outputs of all micro-batches."""
        outputs = OutputAccumulator()
        outputs.computed_tokens = self._computed_tokens
        for members, report in self._reports:
            outputs.add(members, *report.read())
        return outputs.result(self._loss.metrics, with_values=self.state.layout.spec.value_head)

    def _plan_sequences(self, sequences: list[Array], sizes: PackSizes) -> list[MicroBatch]:
        if self._model.is_packed:
            return list(plan_packs(sequences, sizes.budget, stretch=sizes.stretch))
        return list(plan_batches(sequences, sizes.budget))

    def _run(self, micro_batch: MicroBatch, data: list[Datum], adapter: Adapter) -> PackLoss:
        """Runs the forward pass and the loss, and the backward pass if there is any gradient."""
        # Knowing from the inputs which targets have a gradient saves waiting for the device.
        gradient_mask = self._loss.gradient_mask(data) if self._run_ahead else None
        outputs = self._outputs(micro_batch, data, adapter, gradient_mask)
        loss = pack_loss(outputs, data, self._loss, on_cpu=gradient_mask is None)
        if gradient_mask is None:
            has_gradient = any(grad.any() for grad in loss.grads)
        else:
            has_gradient = bool(gradient_mask.any())
        if loss.roots and has_gradient:
            loss.backward()
        return loss

    def _outputs(
        self,
        micro_batch: MicroBatch,
        data: list[Datum],
        adapter: Adapter,
        gradient_mask: Array | None = None,
    ) -> dict[str, Tensor]:
        """Runs the forward pass, and returns the `outputs` that `pack_loss` takes."""
        model = self._model
        hidden = self._hidden_states(micro_batch, data)
        rows, targets = flatten_targets(micro_batch.paths, data)
        # The head keeps this many bytes of logits for the backward pass, and recomputes the rest.
        kept_bytes = model.logit_budget(len(hidden)) if self._loss.reads == "logprobs" else 0
        logprobs, entropy = model.head.logprobs(
            hidden, adapter, rows, targets, self._loss.reads_entropy, gradient_mask, kept_bytes
        )
        outputs = {"logprobs": logprobs}
        if entropy is not None:
            outputs["entropy"] = entropy
        return outputs | value_head_outputs(hidden, micro_batch.paths, adapter)

    def _hidden_states(self, micro_batch: MicroBatch, data: list[Datum]) -> Tensor:
        """Runs the model's layers, and returns a row for each of the micro-batch's tokens."""
        model = self._model
        tokens = micro_batch.tokens
        images = [image for datum in data for image in datum.images]
        if isinstance(micro_batch, PaddedBatch):
            by_datum = [model.positions(datum.images, tokens.shape[1]) for datum in data]
            return model.forward_padded(tokens, np.stack(by_datum, 1), images)
        by_datum = [model.positions(datum.images, len(datum.tokens)) for datum in data]
        # A datum's path lists its tokens' rows in the pack. Data that share a row agree on its
        # position. There is one axis of positions, or several where images lie on a grid.
        positions = np.empty((len(by_datum[0]), len(tokens)), np.int64)  # [axes, tokens]
        positions[:, np.concatenate(micro_batch.paths)] = np.concatenate(by_datum, 1)
        attention = TreeAttention(micro_batch, model.device, use_kernel=self._attention_kernel)
        return model.forward_packed(tokens, positions, attention, images)
