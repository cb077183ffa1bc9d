"""The PyTorch backend's `ForwardBackward`, for workers that must all make the same collectives."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from tinsmith.backends.fsdp.loading import ShardedModel
from tinsmith.backends.fsdp.tensor_parallel import local_loss_grad
from tinsmith.backends.torch.lora.adapter import Adapter
from tinsmith.backends.torch.lora.adapter_builder import split_flat
from tinsmith.backends.torch.training.forward_backward import ForwardBackward, MicroBatch
from tinsmith.backends.torch.training.loss import PackLoss, pack_loss, zero_loss
from tinsmith.backends.torch.training.memory import PackSizes
from tinsmith.backends.torch.training.train_state import TorchTrainState
from tinsmith.core.model_metadata import ModelMetadata
from tinsmith.core.training import Datum
from tinsmith.formats.parameter_layout import ParameterLayout, Shard
from tinsmith.losses.registry import Loss

# A worker that has no micro-batch left runs this, because the others need its shards.
_DUMMY_DATUM = Datum(np.zeros(1, np.int64), {"target_tokens": np.zeros(1, np.int64)})


def adapter_layout(layout: ParameterLayout, metadata: ModelMetadata) -> ParameterLayout:
    """Returns the unsharded layout of a model's LoRA factors and value head.

    These are the trained tensors that the base model lacks. FSDP does not manage them, and each
    worker has them whole for the length of a request.
    """
    unsharded = {name: Shard() for name in layout.shapes if name not in metadata.parameters}
    return ParameterLayout(layout.spec, metadata, unsharded)


class ShardedForwardBackward(ForwardBackward):
    """Runs one replica's data in lockstep with the other workers, however much each has."""

    def __init__(
        self,
        model: ShardedModel,
        state: TorchTrainState,
        data: Sequence[Datum],
        loss: Loss,
        *,
        backward: bool,
        attention_kernel: bool,
    ) -> None:
        super().__init__(
            model.base, state, data, loss, backward=backward, attention_kernel=attention_kernel
        )
        self._sharded = model.sharded
        self._mesh = model.mesh
        self._adapter_layout = adapter_layout(state.layout, model.metadata)
        self._weight_shards = split_flat(state.layout, state.weights)
        self._gradient_shards: dict[str, Tensor] | None = None

    def plan(self, members: Sequence[int], sizes: PackSizes) -> list[MicroBatch]:
        """Plans the micro-batches, and pads them with dummies until every worker has as many."""
        micro_batches = super().plan(members, sizes)
        planned_dummy = self._plan_sequences([_DUMMY_DATUM.tokens], sizes)[0]
        dummy = dataclasses.replace(planned_dummy, members=[])  # It stands for no real datum.
        num_dummies = self._mesh.all_reduce_max(len(micro_batches)) - len(micro_batches)
        return micro_batches + [dummy] * num_dummies

    @contextlib.contextmanager
    def adapter(self, gradient: Tensor | None) -> Iterator[Adapter]:
        """Gathers the adapter on entry. On exit, sums its gradient and keeps this worker's part."""
        layout = self.state.layout
        full_weights = self._gather_adapter_weights()
        full_gradient = None
        self._gradient_shards = None
        if gradient is not None:
            full_gradient = torch.zeros_like(full_weights, dtype=torch.float32)
            self._gradient_shards = split_flat(layout, gradient)
        builder = self._model.adapter_builder(self._adapter_layout)
        yield self._local_adapter(builder.for_training(full_weights, full_gradient))
        if full_gradient is not None and self._gradient_shards is not None:
            _all_reduce(full_gradient)
            for name, tensor in split_flat(self._adapter_layout, full_gradient).items():
                self._gradient_shards[name].copy_(tensor[layout.shards[name].index])

    def _gather_adapter_weights(self) -> Tensor:
        """Returns the whole flat adapter, as the sum of every worker's shards among zeros."""
        layout = self.state.layout
        dtype = torch.float32 if layout.spec.value_head else self._model.dtype
        flat = torch.zeros(self._adapter_layout.size, dtype=dtype, device=self._mesh.device)
        for name, tensor in split_flat(self._adapter_layout, flat).items():
            tensor[layout.shards[name].index] = self._weight_shards[name]
        _all_reduce(flat)
        return flat

    def _local_adapter(self, full_adapter: Adapter) -> Adapter:
        """Narrows the LoRA factors of tensor-parallel layers to this worker's part."""
        tp_splits = self._sharded.tp_splits
        loras = {
            name: tp_splits[name].narrow_lora(lora) if name in tp_splits else lora
            for name, lora in full_adapter.lora.items()
        }
        # In full fine-tuning, `swapped_in` puts the trained values in the model's own parameters.
        parameters = {} if self.state.layout.spec.is_lora else self._model.parameters.originals
        return Adapter(loras, parameters, full_adapter.value_head)

    def _run(self, micro_batch: MicroBatch, data: list[Datum], adapter: Adapter) -> PackLoss:
        """Runs one micro-batch with FSDP's collectives. `data` is empty for a dummy."""
        trained_weights: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
        if adapter.parameters:
            trained_weights = self._sharded.swapped_in(self._weight_shards, self._gradient_shards)
        forward = functools.partial(self._outputs, micro_batch, data or [_DUMMY_DATUM], adapter)
        with trained_weights, self._sharded.unsharding() as run_as_forward:
            outputs = run_as_forward(forward)
            loss = pack_loss(outputs, data, self._loss) if data else zero_loss(outputs, self._loss)
            if self.backward:
                has_gradient = any(grad.any() for grad in loss.grads)
                # The backward pass has collectives, so either every worker runs it or none does.
                if self._mesh.all_reduce_any(has_gradient):
                    local_grads = [local_loss_grad(grad, self._mesh) for grad in loss.grads]
                    loss._replace(grads=local_grads).backward()
        return loss


def _all_reduce(flat: Tensor) -> None:
    """Sums a flat adapter over all workers, in place. It is empty on all of them or on none."""
    if len(flat):
        dist.all_reduce(flat)
