"""Chooses how a sampling step applies its adapters.

Adapters are applied all at once from LoRA slots, or one by one. On a CPU, a lone adapter may
instead be merged into the packed copy of the weights. Every slot in this module is a LoRA slot.
"""

import dataclasses
import itertools
import logging
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from tinsmith.backends.torch.device import free_memory, upload
from tinsmith.backends.torch.inference.packed_weights import PackedWeights
from tinsmith.backends.torch.lora.adapter import ALL_ROWS, Adapter, Routing, WeightCopy
from tinsmith.backends.torch.lora.slots import NO_SLOT, LoRASlots, SlotBatch, SlotsShape
from tinsmith.backends.torch.model import TorchModel
from tinsmith.core.training import Array
from tinsmith.core.weights import ModelSpec
from tinsmith.formats.parameter_layout import ParameterLayout
from tinsmith.inference.sampler import Chunks

logger = logging.getLogger(__name__)

_MAX_SLOTS_FRACTION = 0.8  # The fraction of the free memory that the slots may take.
# On a CPU, this many rows of padding cost about as much as applying an adapter by itself.
_AFFORDABLE_PADDING_ROWS = 32


@dataclass(frozen=True)
class StepAdapters:
    """The adapters of one step, from which a `Routing` is made for any of its rows."""

    adapters: dict[int, Adapter]  # By the weights' version. The base model has no entry.
    copy: WeightCopy
    fused: bool
    slots: LoRASlots | None
    slot_of: dict[int, int]  # By the weights' version.
    use_kernel: bool

    def row_slots(self, versions: Sequence[int]) -> Array:
        """Returns the LoRA slot of each row, given the version of each."""
        return np.array([self.slot_of.get(version, NO_SLOT) for version in versions], np.int64)

    def routing(self, versions: Sequence[int]) -> Routing:
        """Returns the routing for rows of these versions. Rows of one version must be adjacent."""
        routes = []
        start = 0
        for version, run in itertools.groupby(versions):
            stop = start + len(list(run))
            if version in self.adapters:
                rows = ALL_ROWS if stop - start == len(versions) else slice(start, stop)
                routes.append((rows, self.adapters[version]))
            start = stop
        if not (self.slots and routes):
            return Routing(routes, None, self.copy, self.fused)
        row_slots = self.row_slots(versions)
        if self.use_kernel:
            slot_batch = SlotBatch(self.slots, upload(row_slots, self.slots.scales.device))
        else:
            slot_batch = SlotBatch(self.slots, row_slots)
        return Routing(routes, slot_batch, self.copy, self.fused)

    @property
    def can_be_captured(self) -> bool:
        """Whether a CUDA graph can run the step.

        A graph launches fixed kernels, so any LoRA must be chosen by a tensor of the rows' slots.
        """
        if self.slots:
            return self.use_kernel
        return not any(adapter.lora for adapter in self.adapters.values())

    @property
    def weights_owner(self) -> object | None:
        """The object that holds the trained tensors which the step's graph reads, if any."""
        return self.slots or next(iter(self.adapters.values()), None)

    def graph_routing(self, row_slots: Tensor) -> Routing:
        """Returns the routing inside a graph, where `row_slots` is one of the graph's inputs."""
        if self.slots:
            return Routing((), SlotBatch(self.slots, row_slots), self.copy, self.fused)
        routes = [(ALL_ROWS, adapter) for adapter in self.adapters.values()]
        return Routing(routes, None, self.copy, self.fused)


class AdapterRouter:
    """Owns a sampler's LoRA slots and packed weights, and prepares them for each step."""

    def __init__(self, model: TorchModel, *, fused: bool) -> None:
        self._model = model
        self._fused = fused
        self._linears = model.linear_groups(fused=fused)
        self._packed = PackedWeights(model, self._linears)
        self._slots: LoRASlots | None = None
        self._slot_versions: set[int] = set()  # The versions that were last found to fit the slots.
        # Only the kernel can apply experts' factors from slots.
        self._targets = {
            target.name: target
            for target in model.targets
            if model.kernels.grouped_matmul or not target.stack
        }
        self._has_warned = False

    def slot_bytes_needed(self, specs: Sequence[ModelSpec]) -> int:
        """Returns the further bytes that slots would need to run weights of these specs at once."""
        model = self._model
        lora_specs = [spec for spec in specs if spec.is_lora]
        if not (lora_specs and model.mixes_adapters and model.kernels.grouped_matmul):
            return 0
        names: set[str] = set()
        for spec in {dataclasses.replace(spec, seed=0) for spec in lora_specs}:
            names.update(target.name for target in ParameterLayout(spec, model.metadata).targets)
        shape = self._slots_shape(len(lora_specs), max(spec.rank for spec in lora_specs), names)
        current_bytes = self._slots.nbytes if self._slots else 0
        return max(shape.nbytes(model.dtype) - current_bytes, 0)

    def prepare(self, chunks: Chunks[Adapter]) -> StepAdapters:
        """Loads a step's adapters into the packed weights or the slots, where that is faster."""
        by_version = {
            chunk.sequence.version: chunk.sequence.output.state.adapter for chunk in chunks
        }
        adapters = {version: adapter for version, adapter in by_version.items() if adapter}
        copy = self._packed.prepare(chunks)
        slots = None
        if copy is not WeightCopy.PACKED_WITH_ADAPTER and self._wants_slots(adapters, chunks):
            slots = self._slots_for(adapters)
        slot_of = slots.load(adapters) if slots else {}
        use_kernel = self._model.kernels.grouped_matmul
        return StepAdapters(adapters, copy, self._fused, slots, slot_of, use_kernel)

    def _wants_slots(self, adapters: dict[int, Adapter], chunks: Chunks[Adapter]) -> bool:
        """Returns whether slots are likely to be faster than applying the adapters one by one."""
        if not (self._model.mixes_adapters and any(adapter.lora for adapter in adapters.values())):
            return False
        if self._model.kernels.grouped_matmul:
            return True
        rows_by_version: Counter[int] = Counter()
        for chunk in chunks:
            rows_by_version[chunk.sequence.version] += len(chunk.tokens)
        # Without the kernel, each adapter's rows are padded to the most that any adapter has.
        num_versions = len(rows_by_version)
        padding = num_versions * max(rows_by_version.values()) - rows_by_version.total()
        return len(adapters) > 1 and padding <= num_versions * _AFFORDABLE_PADDING_ROWS

    def _slots_for(self, adapters: dict[int, Adapter]) -> LoRASlots | None:
        """Returns slots that can hold these adapters, or None if there is no memory for them."""
        if self._slots and adapters.keys() == self._slot_versions:
            return self._slots
        model = self._model
        names: set[str] = set()
        rank = 0
        for adapter in adapters.values():
            names |= adapter.lora.keys() & self._targets.keys()
            any_layer = next(iter(adapter.lora.values()))
            rank = max(rank, any_layer.b.shape[-1])
        if not (self._slots and self._slots.can_hold(len(adapters), rank, names)):
            shape = self._slots_shape(len(adapters), rank, names)
            self._slots = None  # The old slots are freed first, so that there are never two sets.
            if shape.nbytes(model.dtype) > _MAX_SLOTS_FRACTION * free_memory(model.device):
                self._warn_of_no_slots(len(adapters), rank)
                return None
            self._slots = LoRASlots(shape, like=model.head.weight)
        self._slot_versions = set(adapters)
        return self._slots

    def _slots_shape(self, count: int, rank: int, names: set[str]) -> SlotsShape:
        """Returns the shape of slots for `count` adapters of the named layers."""
        # A group is the layers that read the same input. Each stack of experts is a group alone.
        groups = [linear.names for linear in [*self._linears, self._model.head]]
        groups += [(name,) for name, target in self._targets.items() if target.stack]
        layers = []
        for group in groups:
            if not names.isdisjoint(group):
                layers.append([self._targets[name] for name in group])
        if self._model.kernels.grouped_matmul:
            rank = math.ceil(rank / 16) * 16  # The kernel reads a multiple of 16 faster.
        num_slots = 1 << (count - 1).bit_length()  # The next power of two.
        return SlotsShape(layers, num_slots, rank)

    def _warn_of_no_slots(self, count: int, rank: int) -> None:
        if self._model.kernels.grouped_matmul and not self._has_warned:
            self._has_warned = True
            message = (
                "There is no memory to stack %d adapters of rank %d, so they sample one by one, "
                "which is SLOWER."
            )
            logger.warning(message, count, rank)
