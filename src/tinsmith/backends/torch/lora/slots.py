"""LoRA slots: the adapters of one sampling batch, stacked so that one product applies them all."""

import functools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tinsmith.backends.torch.device import upload_all
from tinsmith.backends.torch.lora.adapter import Adapter, LoRAFactors
from tinsmith.backends.torch.lora.experts import GroupedLoRAFactors
from tinsmith.backends.torch.lora.grouped import Groups
from tinsmith.core.model_metadata import LoRATarget
from tinsmith.core.training import Array

NO_SLOT = 2**20  # The slot of a row that uses the base model.
_MAX_RANK_PADDING = 4  # Slots are reused while their rank is at most this many times the need.


class SlotsShape(NamedTuple):
    """The size of a `LoRASlots`."""

    layers: Sequence[Sequence[LoRATarget]]  # Each entry has the targets that read one input.
    num_slots: int
    rank: int

    def nbytes(self, dtype: torch.dtype) -> int:
        entries_per_rank = 0
        for targets in self.layers:
            for target in targets:
                entries_per_rank += math.prod(target.stack) * (
                    target.in_features + target.out_features
                )
        return self.num_slots * self.rank * entries_per_rank * dtype.itemsize


class LoRASlots:
    """Stacked LoRA factors. Each slot holds one adapter, padded with zeros to the slots' rank.

    The tensors never move, so a CUDA graph can read them.
    """

    def __init__(self, shape: SlotsShape, like: Tensor) -> None:
        """The tensors get the device and the dtype of `like`."""
        layers, num_slots, rank = shape
        self.num_slots = num_slots
        self.rank = rank
        self.nbytes = shape.nbytes(like.dtype)
        self.scales = like.new_zeros(num_slots, dtype=torch.float32)
        # The A factors of targets that read one input are one matrix, with a view for each target.
        self.a: dict[tuple[str, ...], Tensor] = {}  # [slots, (experts), targets * rank, inputs]
        self.b: dict[str, Tensor] = {}  # [slots, (experts), outputs, rank]
        self._versions: list[int | None] = [None] * num_slots
        for targets in layers:
            first = targets[0]
            all_a = like.new_empty(num_slots, *first.stack, len(targets) * rank, first.in_features)
            self.a[tuple(target.name for target in targets)] = all_a
            for target, a in zip(targets, all_a.split(rank, -2), strict=True):
                self.a[(target.name,)] = a
                self.b[target.name] = like.new_empty(
                    num_slots, *target.stack, target.out_features, rank
                )

    def can_hold(self, count: int, rank: int, names: Collection[str]) -> bool:
        """Returns whether `count` adapters of these layers fit, without too much padding."""
        return (
            count <= self.num_slots
            and rank <= self.rank <= _MAX_RANK_PADDING * max(rank, 4)
            and self.b.keys() >= set(names)
        )

    def load(self, adapters: Mapping[int, Adapter]) -> dict[int, int]:
        """Puts the adapters in the first slots, and returns the slot of each by its version.

        An adapter that is in one of those slots already stays where it is.
        """
        slot_of = {
            version: slot
            for slot, version in enumerate(self._versions[: len(adapters)])
            if version is not None and version in adapters
        }
        free_slots = sorted(set(range(len(adapters))) - set(slot_of.values()))
        new_versions = [version for version in adapters if version not in slot_of]
        for version, slot in zip(new_versions, free_slots, strict=True):
            self._versions = [None if other == version else other for other in self._versions]
            self._versions[slot] = None  # The copy may fail half way.
            self._copy_into(slot, adapters[version])
            self._versions[slot] = version
            slot_of[version] = slot
        return slot_of

    def _copy_into(self, slot: int, adapter: Adapter) -> None:
        for name, all_b in self.b.items():
            a = self.a[(name,)][slot]
            b = all_b[slot]
            lora = adapter.lora.get(name)
            rank = lora.b.shape[-1] if lora else 0
            if rank < self.rank:
                a.zero_()
                b.zero_()
            if lora:
                a[..., :rank, :].copy_(lora.a)
                b[..., :rank].copy_(lora.b)
        any_layer = next(iter(adapter.lora.values()))
        self.scales[slot : slot + 1].fill_(any_layer.scale)


class _PaddedRows(NamedTuple):
    """A batch's rows arranged by slot, for the batched products of the plain implementation."""

    by_slot: Tensor  # [used slots, most rows in a slot], padded with row 0.
    adapted: Tensor  # The rows that have a slot.
    offsets: Tensor  # Where each of those is in the flattened `by_slot`.


class SlotBatch:
    """Applies each row's adapter from the slots, in a fixed number of operations."""

    def __init__(self, slots: LoRASlots, row_slots: Tensor | Array) -> None:
        """`row_slots` has each row's slot, or `NO_SLOT`.

        If it is a tensor on the device, the kernel is used. The plain implementation takes an
        array.
        """
        self._slots = slots
        self._row_slots = row_slots
        self.use_kernel = isinstance(row_slots, Tensor)

    def add_lora(self, names: tuple[str, ...], x: Tensor, outputs: Sequence[Tensor]) -> None:
        """Adds each row's LoRA update to the outputs of the named layers, which all read `x`."""
        if names not in self._slots.a:
            return
        if self.use_kernel:
            self._add_with_kernel(names, x, outputs)
        else:
            self._add_with_bmm(names, x, outputs)

    def expert_factors(
        self, names: Sequence[str], topk_ids: Tensor
    ) -> list[GroupedLoRAFactors | None]:
        """Returns the factors of each named stack of experts, grouped by slot and expert."""
        slots = self._slots
        adapted_names = [name for name in names if name in slots.b]
        if not adapted_names:
            return [None] * len(names)
        assert isinstance(self._row_slots, Tensor)
        num_experts = slots.b[adapted_names[0]].shape[1]
        group_ids = topk_ids + self._row_slots[:, None] * num_experts
        groups = Groups(group_ids.flatten(), slots.num_slots * num_experts, use_kernel=True)
        scales = slots.scales[:, None].expand(-1, num_experts).contiguous().flatten()
        factors = {}
        for name in adapted_names:
            lora = LoRAFactors(slots.a[(name,)].flatten(0, 1), slots.b[name].flatten(0, 1), 1.0)
            factors[name] = GroupedLoRAFactors(groups, lora, scales)
        return [factors.get(name) for name in names]

    def _add_with_kernel(
        self, names: tuple[str, ...], x: Tensor, outputs: Sequence[Tensor]
    ) -> None:
        slots = self._slots
        low_ranks = self._groups.matmul(x, slots.a[names]).split(slots.rank, 1)
        for name, low_rank, output in zip(names, low_ranks, outputs, strict=True):
            self._groups.matmul(low_rank, slots.b[name], total=output, scale=slots.scales)

    def _add_with_bmm(self, names: tuple[str, ...], x: Tensor, outputs: Sequence[Tensor]) -> None:
        slots = self._slots
        rows = self._padded_rows
        num_used = len(rows.by_slot)
        x_by_slot = x.index_select(0, rows.by_slot.flatten()).unflatten(0, rows.by_slot.shape)
        all_low_rank = torch.bmm(x_by_slot, slots.a[names][:num_used].mT)
        all_low_rank.mul_(slots.scales[:num_used, None, None])
        low_ranks = all_low_rank.split(slots.rank, 2)
        for name, low_rank, output in zip(names, low_ranks, outputs, strict=True):
            updates = torch.bmm(low_rank, slots.b[name][:num_used].mT).flatten(0, 1)
            updates = updates.index_select(0, rows.offsets).to(output.dtype)
            if len(rows.adapted) == len(output):
                output.add_(updates)
            else:
                output.index_add_(0, rows.adapted, updates)

    @functools.cached_property
    def _groups(self) -> Groups:
        assert isinstance(self._row_slots, Tensor)
        return Groups(self._row_slots, self._slots.num_slots, use_kernel=True)

    @functools.cached_property
    def _padded_rows(self) -> _PaddedRows:
        assert isinstance(self._row_slots, np.ndarray)
        adapted = np.flatnonzero(self._row_slots != NO_SLOT)
        rows_per_slot = np.bincount(self._row_slots[adapted], minlength=1)
        is_filled = np.arange(rows_per_slot.max(initial=1)) < rows_per_slot[:, None]
        order = np.argsort(self._row_slots[adapted], kind="stable")
        by_slot = np.zeros(is_filled.shape, np.int64)
        by_slot[is_filled] = adapted[order]
        offsets = np.empty(len(adapted), np.int64)
        offsets[order] = np.flatnonzero(is_filled)
        return _PaddedRows(*upload_all([by_slot, adapted, offsets], self._slots.scales.device))
