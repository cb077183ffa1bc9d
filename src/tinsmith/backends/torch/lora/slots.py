"""LoRA slots: the adapters that sample together, stacked so that one product applies them all."""

import functools
import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from tinsmith.backends.torch.device import upload_all
from tinsmith.backends.torch.lora.adapter import Adapter, LoRAFactors
from tinsmith.backends.torch.lora.experts import GroupedLoRAFactors
from tinsmith.backends.torch.lora.grouped import Groups
from tinsmith.core.model_metadata import LoRATarget
from tinsmith.core.training import Array

NO_SLOT = 2**20  # for a row of the base model
_MOST_PADDING = 4  # times the rank that is needed


class LoRASlots:
    """Each slot holds an adapter, padded with zeros to the slots' rank. The tensors stay put, as graphs need."""

    def __init__(
        self, layers: Sequence[Sequence[LoRATarget]], size: int, rank: int, like: Tensor
    ) -> None:
        """Each of `layers` has the targets that read one input. Their A factors are kept as one matrix."""
        self.size = size
        self.rank = rank
        self.nbytes = self.entries(layers, size, rank) * like.itemsize
        self.scales = like.new_zeros(size, dtype=torch.float32)
        self.a: dict[
            tuple[str, ...], Tensor
        ] = {}  # [slots, experts if any, targets * rank, inputs]
        self.b: dict[str, Tensor] = {}  # [slots, experts if any, outputs, rank]
        self._versions: list[int | None] = [None] * size
        for targets in layers:
            joined = like.new_empty(
                size, *targets[0].stack, len(targets) * rank, targets[0].in_features
            )
            self.a[tuple(target.name for target in targets)] = joined
            for target, own in zip(targets, joined.split(rank, -2), strict=True):
                self.a[(target.name,)] = own
                self.b[target.name] = like.new_empty(size, *target.stack, target.out_features, rank)

    @staticmethod
    def entries(layers: Sequence[Sequence[LoRATarget]], size: int, rank: int) -> int:
        targets = [target for targets in layers for target in targets]
        return (
            size
            * rank
            * sum(
                math.prod(target.stack) * (target.in_features + target.out_features)
                for target in targets
            )
        )

    def suits(self, count: int, rank: int, names: Collection[str]) -> bool:
        return (
            count <= self.size
            and rank <= self.rank <= _MOST_PADDING * max(rank, 4)
            and self.b.keys() >= {*names}
        )

    def load(self, adapters: Mapping[int, Adapter]) -> dict[int, int]:
        """Puts these versions in the first slots, and returns the slot of each. One that is there already stays."""
        held = enumerate(self._versions[: len(adapters)])
        slots = {
            version: slot for slot, version in held if version is not None and version in adapters
        }
        spare = sorted({*range(len(adapters))} - {*slots.values()})
        for version, slot in zip(
            [each for each in adapters if each not in slots], spare, strict=True
        ):
            self._versions = [None if each == version else each for each in self._versions]
            self._versions[slot] = None  # in case the copy fails half way
            self._copy(adapters[version], slot)
            self._versions[slot] = version
            slots[version] = slot
        return slots

    def _copy(self, adapter: Adapter, slot: int) -> None:
        for name, all_b in self.b.items():
            a, b, lora = self.a[(name,)][slot], all_b[slot], adapter.lora.get(name)
            rank = lora.b.shape[-1] if lora else 0
            if rank < self.rank:
                a.zero_()
                b.zero_()
            if lora:
                a[..., :rank, :].copy_(lora.a)
                b[..., :rank].copy_(lora.b)
        self.scales[slot : slot + 1].fill_(next(iter(adapter.lora.values())).scale)


class SlotBatch:
    """Applies each row's adapter from the slots, with a number of operations that does not depend on the adapters."""

    def __init__(self, slots: LoRASlots, row_slots: Tensor | Array) -> None:
        """`row_slots` has each row's slot, or `NO_SLOT`: on the device for the kernel, and else on the host."""
        self._slots = slots
        self._row_slots = row_slots
        self.use_kernel = isinstance(row_slots, Tensor)

    def add_linear(self, names: tuple[str, ...], x: Tensor, outputs: Sequence[Tensor]) -> None:
        """Adds to the outputs of layers that all read `x`."""
        slots = self._slots
        if names not in slots.a:
            return
        if self.use_kernel:
            lows = self._groups.matmul(x, slots.a[names]).split(slots.rank, 1)
            for name, low, output in zip(names, lows, outputs, strict=True):
                self._groups.matmul(low, slots.b[name], total=output, scale=slots.scales)
            return
        grid, rows, cells = self._grid
        used = len(grid)
        by_slot = x.index_select(0, grid.flatten()).unflatten(0, grid.shape)
        all_lows = torch.bmm(by_slot, slots.a[names][:used].mT).mul_(
            slots.scales[:used, None, None]
        )
        for name, low, output in zip(names, all_lows.split(slots.rank, 2), outputs, strict=True):
            updates = (
                torch.bmm(low, slots.b[name][:used].mT)
                .flatten(0, 1)
                .index_select(0, cells)
                .to(output.dtype)
            )
            if len(rows) == len(output):
                output.add_(updates)
            else:
                output.index_add_(0, rows, updates)

    def for_experts(self, names: Sequence[str], choices: Tensor) -> list[GroupedLoRAFactors | None]:
        """Returns the factors of each of a stack's matrices, with a group for each expert in each slot."""
        slots = self._slots
        present = [name for name in names if name in slots.b]
        if not present:
            return [None] * len(names)
        assert isinstance(self._row_slots, Tensor)
        experts = slots.b[present[0]].shape[1]
        group_ids = choices + self._row_slots[:, None] * experts
        groups = Groups(group_ids.flatten(), slots.size * experts, use_kernel=True)
        scales = slots.scales[:, None].expand(-1, experts).contiguous().flatten()
        loras = {
            name: LoRAFactors(slots.a[(name,)].flatten(0, 1), slots.b[name].flatten(0, 1), 1.0)
            for name in present
        }
        return [
            GroupedLoRAFactors(groups, loras[name], scales) if name in loras else None
            for name in names
        ]

    @functools.cached_property
    def _groups(self) -> Groups:
        assert isinstance(self._row_slots, Tensor)
        return Groups(self._row_slots, self._slots.size, use_kernel=True)

    @functools.cached_property
    def _grid(self) -> list[Tensor]:
        """The rows of each slot, padded to [slots, most]; the rows that have a slot; and where each is there."""
        assert isinstance(self._row_slots, np.ndarray)
        rows = np.flatnonzero(self._row_slots != NO_SLOT)
        counts = np.bincount(self._row_slots[rows], minlength=1)
        filled = np.arange(counts.max(initial=1)) < counts[:, None]
        order = np.argsort(self._row_slots[rows], kind="stable")
        grid, cells = np.zeros(filled.shape, np.int64), np.empty(len(rows), np.int64)
        grid[filled] = rows[order]
        cells[order] = np.flatnonzero(filled)
        return upload_all([grid, rows, cells], self._slots.scales.device)
