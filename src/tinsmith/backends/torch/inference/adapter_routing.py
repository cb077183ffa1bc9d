"""Chooses how a step's adapters are applied: from LoRA slots, from a packed copy of the weights, or one by one."""

import dataclasses
import itertools
import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from tinsmith.backends.torch.device import free_memory, upload
from tinsmith.backends.torch.inference.packed_weights import PackedWeights
from tinsmith.backends.torch.lora.adapter import ALL_ROWS, Adapter, Routing, WeightCopy
from tinsmith.backends.torch.lora.slots import NO_SLOT, LoRASlots, SlotBatch
from tinsmith.backends.torch.model import TorchModel
from tinsmith.core.model_metadata import LoRATarget
from tinsmith.core.training import Array
from tinsmith.core.weights import ModelSpec
from tinsmith.formats.parameter_layout import ParameterLayout
from tinsmith.inference.sampler import Chunks

logger = logging.getLogger(__name__)

_SLOTS_SHARE = 0.8  # of the memory that is free, which the slots may take
_WORTH_PADDING = (
    32  # rows for each adapter, which cost a CPU about as much as applying it by itself
)


@dataclass(frozen=True)
class StepAdapters:
    """The weights of one step, from which the routing of any of its rows is made."""

    adapters: dict[int, Adapter]  # by version. The base model has none.
    copy: WeightCopy
    fused: bool
    slots: LoRASlots | None
    slot_of: dict[int, int]  # by version
    use_kernel: bool

    def row_slots(self, versions: Sequence[int]) -> Array:
        return np.array([self.slot_of.get(version, NO_SLOT) for version in versions], np.int64)

    def routing(self, versions: Sequence[int]) -> Routing:
        """Takes each row's version. Rows of one version are next to each other."""
        routes, start = [], 0
        for version, run in itertools.groupby(versions):
            stop = start + len(list(run))
            if version in self.adapters:
                rows = ALL_ROWS if stop - start == len(versions) else slice(start, stop)
                routes.append((rows, self.adapters[version]))
            start = stop
        if not (self.slots and routes):
            return Routing(routes, None, self.copy, self.fused)
        row_slots = self.row_slots(versions)
        batch = SlotBatch(
            self.slots,
            upload(row_slots, self.slots.scales.device) if self.use_kernel else row_slots,
        )
        return Routing(routes, batch, self.copy, self.fused)

    @property
    def can_be_recorded(self) -> bool:
        """Whether a graph can serve it, which reads the rows' adapters as data."""
        return (
            self.use_kernel
            if self.slots
            else not any(adapter.lora for adapter in self.adapters.values())
        )

    @property
    def owner(self) -> object | None:
        """What holds the tensors that such a graph reads, unless they are all the base model's."""
        return self.slots or next(iter(self.adapters.values()), None)

    def recorded_routing(self, row_slots: Tensor) -> Routing:
        if self.slots:
            return Routing((), SlotBatch(self.slots, row_slots), self.copy, self.fused)
        return Routing(
            [(ALL_ROWS, adapter) for adapter in self.adapters.values()], None, self.copy, self.fused
        )


class AdapterRouter:
    def __init__(self, model: TorchModel, *, fused: bool) -> None:
        self._model = model
        self._fused = fused
        self._linears = model.linear_groups(fused=fused)
        self._packed = PackedWeights(model, self._linears)
        self._slots: LoRASlots | None = None
        self._slot_versions: set[int] = set()  # that were last found to suit the slots
        self._targets = {
            each.name: each
            for each in model.targets
            if model.kernels.grouped_matmul or not each.stack
        }
        self._has_warned = False

    def slot_bytes_needed(self, specs: Sequence[ModelSpec]) -> int:
        """Returns the further memory that slots would take, if versions with these specs all ran in one step."""
        model, loras = self._model, [spec for spec in specs if spec.is_lora]
        if not (loras and model.mixes_adapters and model.kernels.grouped_matmul):
            return 0
        kinds = {dataclasses.replace(spec, seed=0) for spec in loras}
        names = {
            target.name
            for spec in kinds
            for target in ParameterLayout(spec, model.metadata).targets
        }
        shape = self._slots_shape(len(loras), max(spec.rank for spec in loras), names)
        held = self._slots.nbytes if self._slots else 0
        return max(LoRASlots.entries(*shape) * model.dtype.itemsize - held, 0)

    def prepare(self, chunks: Chunks[Adapter]) -> StepAdapters:
        by_version = {
            chunk.sequence.version: chunk.sequence.output.state.adapter for chunk in chunks
        }
        adapters = {version: adapter for version, adapter in by_version.items() if adapter}
        copy, use_kernel = self._packed.prepare(chunks), self._model.kernels.grouped_matmul
        slots = None
        if copy is not WeightCopy.PACKED_WITH_ADAPTER and self._wants_slots(adapters, chunks):
            slots = self._slots_for(adapters)
        return StepAdapters(
            adapters, copy, self._fused, slots, slots.load(adapters) if slots else {}, use_kernel
        )

    def _wants_slots(self, adapters: dict[int, Adapter], chunks: Chunks[Adapter]) -> bool:
        if not (self._model.mixes_adapters and any(adapter.lora for adapter in adapters.values())):
            return False
        if self._model.kernels.grouped_matmul:
            return True
        rows: Counter[int] = Counter()
        for chunk in chunks:
            rows[chunk.sequence.version] += len(chunk.tokens)
        # Without the kernel, every adapter's rows are padded to the most that any has.
        return (
            len(adapters) > 1 and len(rows) * (max(rows.values()) - _WORTH_PADDING) <= rows.total()
        )

    def _slots_for(self, adapters: dict[int, Adapter]) -> LoRASlots | None:
        """Returns None if there is no memory for them."""
        if self._slots and adapters.keys() == self._slot_versions:
            return self._slots
        model = self._model
        names = {
            name for adapter in adapters.values() for name in adapter.lora if name in self._targets
        }
        rank = max(next(iter(adapter.lora.values())).b.shape[-1] for adapter in adapters.values())
        if not (self._slots and self._slots.suits(len(adapters), rank, names)):
            shape = self._slots_shape(len(adapters), rank, names)
            self._slots = None  # first, so that there are never two
            if LoRASlots.entries(*shape) * model.dtype.itemsize > _SLOTS_SHARE * free_memory(
                model.device
            ):
                self._warn_of_no_slots(len(adapters), rank)
                return None
            self._slots = LoRASlots(*shape, like=model.head.weight)
        self._slot_versions = set(adapters)
        return self._slots

    def _slots_shape(
        self, count: int, rank: int, names: set[str]
    ) -> tuple[list[list[LoRATarget]], int, int]:
        """Returns the layers, size and rank of slots for `count` adapters."""
        groups = [linear.names for linear in [*self._linears, self._model.head]]
        groups += [(name,) for name, target in self._targets.items() if target.stack]
        layers = [
            [self._targets[name] for name in group]
            for group in groups
            if not names.isdisjoint(group)
        ]
        aligned_rank = (
            -(-rank // 16) * 16 if self._model.kernels.grouped_matmul else rank
        )  # which it reads faster
        return layers, 1 << (count - 1).bit_length(), aligned_rank

    def _warn_of_no_slots(self, count: int, rank: int) -> None:
        if self._model.kernels.grouped_matmul and not self._has_warned:
            self._has_warned = True
            message = (
                "There is no memory to stack %d adapters of rank %d, so they sample one by one, "
                "which is SLOWER."
            )
            logger.warning(message, count, rank)
