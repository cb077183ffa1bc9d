"""Decides which versions of the weights are on the devices, and which are in the LoRA slots."""

import weakref
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

from tinsmith.backends.jax.devices import is_out_of_memory
from tinsmith.backends.jax.inference import lora_slots
from tinsmith.backends.jax.model_runner import ModelRunner, new_key
from tinsmith.core.weights import Weights
from tinsmith.formats.parameter_layout import VALUE_HEAD_NAMES, ParameterLayout
from tinsmith.inference.adapter_cache import AdapterCache

_SLOT_RANKS = 64, 256, 1024  # the total ranks that the LoRA slots may have
_SLOT_MEMORY_SHARE = 0.1  # of the memory that is free at start-up
_MAX_FINITE = 1e38  # An fp32 value below this is still finite when it is cast to bf16.


@dataclass(frozen=True, eq=False)
class JaxAdapter:
    """A version of the weights, which the runner holds under `key`."""

    key: str
    rank: int  # 0 for full weights and for the base model
    # Adapters with the same rank and the same names of LoRA factors run the same programs.
    factor_names: frozenset[str] = frozenset()
    fits_lora_slots: bool = False
    scale: float = 1.0


class JaxAdapterCache(AdapterCache[JaxAdapter]):
    """Uploads versions of the weights, and frees each once its `JaxAdapter` has been collected."""

    def __init__(self, runner: ModelRunner) -> None:
        super().__init__(runner.free_memory())
        self._runner = runner
        # The keys of collected adapters. They wait here because a finalizer may run on any thread,
        # and only the sampler's thread may call the runner.
        self._dead_keys: deque[str] = deque()

    def drop_dead_adapters(self) -> None:
        while self._dead_keys:
            self._runner.drop(self._dead_keys.popleft())

    def device_bytes(self, weights: Weights) -> int:
        return _bytes_per_device(
            self._runner, ParameterLayout(weights.spec, self._runner.metadata).shapes
        )

    def _copy_to_device(self, weights: Weights) -> JaxAdapter | None:
        """Uploads the weights, or returns None if the devices run out of memory."""
        self.drop_dead_adapters()
        layout = ParameterLayout(weights.spec, self._runner.metadata)
        key = new_key("adapter")
        factor_names: frozenset[str] = frozenset()
        if weights.spec.is_lora:
            factor_names = frozenset(layout.shapes.keys() - VALUE_HEAD_NAMES)
        adapts_experts = any(target.stack for target in layout.targets)
        fits_lora_slots = bool(factor_names) and not adapts_experts
        try:
            for name, array in layout.validated(weights.tensors):
                if name in VALUE_HEAD_NAMES:
                    continue
                # In the slots, one adapter's NaN or infinity would reach the rows of the others.
                fits_lora_slots = fits_lora_slots and bool(np.abs(array).max() < _MAX_FINITE)
                self._runner.upload(key, {name: array}, for_training=False)
        except Exception as error:
            self._runner.drop(key)
            if not is_out_of_memory(error):
                raise
            return None
        adapter = JaxAdapter(
            key, weights.spec.rank, factor_names, fits_lora_slots, weights.spec.scale
        )
        weakref.finalize(adapter, self._dead_keys.append, key)
        return adapter


class LoRASlotAllocator:
    """Gives adapters ranges of ranks in the LoRA slots. A rank here is LoRA's, not a worker.

    An adapter keeps its range until an `assign` leaves it out.
    """

    def __init__(self, runner: ModelRunner) -> None:
        self.key = new_key("lora_slots")
        self.total_rank = 0  # while the slots do not exist
        self._runner = runner
        self._ranges: dict[str, range] = {}  # by the adapter's key
        max_bytes = _SLOT_MEMORY_SHARE * runner.free_memory()
        max_rank = 256 if runner.static.mesh.on_cpu else 1024
        self._allowed_ranks = []
        for rank in _SLOT_RANKS:
            shapes = lora_slots.factor_shapes(runner.metadata, rank)
            if rank <= max_rank and _bytes_per_device(runner, shapes) <= max_bytes:
                self._allowed_ranks.append(rank)

    def assign(self, adapters: Sequence[JaxAdapter]) -> dict[str, range]:
        """Loads as many of the adapters as fit, and returns their ranges of ranks by key."""
        max_rank = max(self._allowed_ranks, default=0)
        adapters = [adapter for adapter in adapters if adapter.rank <= max_rank]
        if not adapters:
            return {}
        needed_rank = sum(adapter.rank for adapter in adapters)
        total_rank = next((rank for rank in self._allowed_ranks if rank >= needed_rank), max_rank)
        try:
            if total_rank > self.total_rank:
                self.close()
                self._runner.create_lora_slots(self.key, total_rank)
                self.total_rank = total_rank
            self._load(adapters)
        except Exception as error:
            self.close()
            if not is_out_of_memory(error):
                raise
            self._allowed_ranks = [rank for rank in self._allowed_ranks if rank < total_rank]
        return self._ranges

    def close(self) -> None:
        """Frees the slots. The next `assign` creates them again."""
        if self.total_rank:
            self._runner.drop(self.key)
        self.total_rank = 0
        self._ranges = {}

    def _load(self, adapters: Sequence[JaxAdapter]) -> None:
        keys = [adapter.key for adapter in adapters]
        self._ranges = {key: self._ranges[key] for key in keys if key in self._ranges}
        for adapter in adapters:
            if adapter.key in self._ranges:
                continue
            ranks = self._first_free_range(adapter.rank)
            if ranks:
                self._runner.load_lora_slot(self.key, adapter.key, ranks.start, adapter.rank)
                self._ranges[adapter.key] = ranks

    def _first_free_range(self, rank: int) -> range | None:
        start = 0
        for used in sorted(self._ranges.values(), key=lambda ranks: ranks.start):
            if start + rank <= used.start:
                break
            start = used.stop
        return range(start, start + rank) if start + rank <= self.total_rank else None


def _bytes_per_device(runner: ModelRunner, shapes: dict[str, tuple[int, ...]]) -> int:
    return int(runner.elements_per_device(shapes) * jnp.dtype(runner.static.dtype).itemsize)
