"""The PyTorch backend's pass, on workers that must all make the same collective calls whatever their share."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from tinsmith.backends.fsdp.loading import ShardedModel
from tinsmith.backends.fsdp.tensor_parallel import own_share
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

# What a worker runs when it has no pack left, because the others need its shards.
_FILLER = Datum(np.zeros(1, np.int64), {"target_tokens": np.zeros(1, np.int64)})


def added_tensors(layout: ParameterLayout, metadata: ModelMetadata) -> ParameterLayout:
    """The whole of a tenant's LoRA factors and value head, which each worker has for the length of a pass."""
    return ParameterLayout(
        layout.spec,
        metadata,
        {name: Shard() for name in layout.shapes if name not in metadata.parameters},
    )


class ShardedForwardBackward(ForwardBackward):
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
        self._shards, self._mesh = model.shards, model.mesh
        self._added = added_tensors(state.layout, model.metadata)
        self._weights = split_flat(state.layout, state.weights)
        self._gradients: dict[str, Tensor] | None = None

    def plan(self, members: Sequence[int], sizes: PackSizes) -> list[MicroBatch]:
        """Every worker gets as many."""
        micro_batches = super().plan(members, sizes)
        filler = dataclasses.replace(self._plan_sequences([_FILLER.tokens], sizes)[0], members=[])
        return micro_batches + [filler] * (self._mesh.most(len(micro_batches)) - len(micro_batches))

    @contextlib.contextmanager
    def adapter(self, gradient: Tensor | None) -> Iterator[Adapter]:
        added, layout = self._added, self.state.layout
        dtype = torch.float32 if layout.spec.value_head else self._model.dtype
        weights = torch.zeros(added.size, dtype=dtype, device=self._mesh.device)
        for name, whole in split_flat(added, weights).items():
            whole[layout.shards[name].index] = self._weights[name]
        _sum_over_workers(weights)
        total = None if gradient is None else torch.zeros_like(weights, dtype=torch.float32)
        self._gradients = None if gradient is None else split_flat(layout, gradient)
        adapter, splits = (
            self._model.adapter_builder(added).for_training(weights, total),
            self._shards.splits,
        )
        yield Adapter(
            {
                name: splits[name].of_lora(lora) if name in splits else lora
                for name, lora in adapter.lora.items()
            },
            {}
            if layout.spec.is_lora
            else self._model.parameters.originals,  # which will hold the tenant's values
            adapter.value_head,
        )
        if total is not None and self._gradients is not None:
            _sum_over_workers(total)
            for name, whole in split_flat(added, total).items():
                self._gradients[name].copy_(whole[layout.shards[name].index])

    def _run(self, micro_batch: MicroBatch, data: list[Datum], adapter: Adapter) -> PackLoss:
        lent = (
            self._shards.lent(self._weights, self._gradients)
            if adapter.parameters
            else contextlib.nullcontext()
        )
        with lent, self._shards.gathering() as gathered:
            flats = gathered(
                functools.partial(self._outputs, micro_batch, data or [_FILLER], adapter)
            )
            found = pack_loss(flats, data, self._loss) if data else zero_loss(flats, self._loss)
            if self.backward and self._mesh.any(any(grad.any() for grad in found.grads)):
                found._replace(
                    grads=[own_share(grad, self._mesh) for grad in found.grads]
                ).backward()
        return found


def _sum_over_workers(flat: Tensor) -> None:
    if len(flat):
        dist.all_reduce(flat)
