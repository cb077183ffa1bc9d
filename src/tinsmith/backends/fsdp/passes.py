"""The PyTorch backend's pass, on workers that must all make the same collective calls whatever their share."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from tinsmith.backends.fsdp.loading import ShardedModel
from tinsmith.backends.fsdp.tensor_parallel import own_share
from tinsmith.backends.torch.adapter import Adapter
from tinsmith.backends.torch.pack_loss import PackLoss, no_loss, pack_loss
from tinsmith.backends.torch.passes import Pass
from tinsmith.backends.torch.tenant import Tenant
from tinsmith.backends.torch.views import split
from tinsmith.core.anatomy import Anatomy
from tinsmith.core.training import Datum
from tinsmith.losses import Loss
from tinsmith.planning.layout import Layout, Piece
from tinsmith.planning.padding import Batch
from tinsmith.planning.tree import Pack

# What a worker runs when it has no pack left, because the others need its shards.
_FILLER = Datum(np.zeros(1, np.int64), {"target_tokens": np.zeros(1, np.int64)})


def added_tensors(layout: Layout, anatomy: Anatomy) -> Layout:
    """The whole of a tenant's LoRA factors and value head, which each worker has for the length of a pass."""
    return Layout(layout.spec, anatomy, {name: Piece() for name in layout.shapes if name not in anatomy.parameters})


class ShardedPass(Pass):
    def __init__(self, model: ShardedModel, tenant: Tenant, loss: Loss, *, backward: bool) -> None:
        super().__init__(model.base, tenant, loss, backward=backward)
        self._shards, self._mesh = model.shards, model.mesh
        self._added = added_tensors(tenant.layout, model.anatomy)
        self._weights = split(tenant.layout, tenant.weights)
        self._gradients: dict[str, Tensor] | None = None

    @contextlib.contextmanager
    def _adapter(self, gradient: Tensor | None) -> Iterator[Adapter]:
        added, layout = self._added, self._tenant.layout
        dtype = torch.float32 if layout.spec.value_head else self._model.dtype
        weights = torch.zeros(added.size, dtype=dtype, device=self._mesh.device)
        for name, whole in split(added, weights).items():
            whole[layout.pieces[name].index] = self._weights[name]
        _sum_over_workers(weights)
        total = None if gradient is None else torch.zeros_like(weights, dtype=torch.float32)
        self._gradients = None if gradient is None else split(layout, gradient)
        adapter, splits = self._model.views(added).for_training(weights, total), self._shards.splits
        yield Adapter(
            {name: splits[name].of_lora(lora) if name in splits else lora for name, lora in adapter.lora.items()},
            {} if layout.spec.is_lora else self._model.parameters.originals,  # which will hold the tenant's values
            adapter.value_head,
        )
        if total is not None and self._gradients is not None:
            _sum_over_workers(total)
            for name, whole in split(added, total).items():
                self._gradients[name].copy_(whole[layout.pieces[name].index])

    def _packs(self, data: Sequence[Datum], budget: int) -> Iterator[Pack | Batch]:
        packs = list(super()._packs(data, budget))
        filler = dataclasses.replace(next(super()._packs([_FILLER], budget)), members=[])
        return itertools.chain(packs, [filler] * (self._mesh.most(len(packs)) - len(packs)))

    def _run_pack(self, pack: Pack | Batch, data: list[Datum], adapter: Adapter) -> PackLoss:
        lent = self._shards.lent(self._weights, self._gradients) if adapter.parameters else contextlib.nullcontext()
        with lent, self._shards.gathering() as gathered:
            flats = gathered(functools.partial(self._outputs, pack, data or [_FILLER], adapter))
            found = pack_loss(flats, data, self._loss) if data else no_loss(flats, self._loss)
            if self._backward and self._mesh.any(any(slope.any() for slope in found.slopes)):
                found._replace(slopes=[own_share(slope, self._mesh) for slope in found.slopes]).backward()
        return found


def _sum_over_workers(flat: Tensor) -> None:
    if len(flat):
        dist.all_reduce(flat)
