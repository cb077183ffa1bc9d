"""Adds up a workload's memory on one device, and says whether it fits. Sizes are in bytes."""

import bisect
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from tinsmith.backends.estimate.devices import TargetDevice
from tinsmith.backends.estimate.planned_model import PlannedModel
from tinsmith.backends.estimate.shares import ModelShare
from tinsmith.backends.torch.inference import cache_sizing
from tinsmith.backends.torch.inference.kv_cache import INITIAL_SLOTS, table_shape
from tinsmith.backends.torch.inference.packed_weights import MAX_COPY_FRACTION
from tinsmith.backends.torch.memory_pool import MemoryPool
from tinsmith.backends.torch.training.checkpointing import Checkpointing
from tinsmith.backends.torch.training.memory import DeviceMemory
from tinsmith.core.errors import UserError
from tinsmith.core.memory import Workload
from tinsmith.core.weights import ModelSpec
from tinsmith.formats.parameter_layout import FLOAT32_BYTES

# A model on a GPU also has buffers, and whatever its start-up checks have not yet freed.
_START_UP_BYTES = 2**26
# A pass also holds each token's position, rotation, target and the like.
_ACTIVATION_SLACK = 1.02
# The lower bound counts this fraction of the activations, whose estimate can be far too high.
_SURE_ACTIVATIONS = 0.25
# It counts this fraction of the weights that a CPU can read from their files, without a copy.
_SURE_MAPPED_WEIGHTS = 0.5
_DEVICE_SIZES = range(0, 10**16, 10**7)


class Usage(NamedTuple):
    """The most that each thing holds, and the most that they hold together."""

    weights: float
    optimizer: float
    cache: float
    activations: float
    total: float


class _AssumedPool(MemoryPool):
    """A pool of a given size, whose samplers are idle."""

    def __init__(self, device: torch.device, total: float, floor: float = 0) -> None:
        super().__init__(device)
        self._total = int(total)
        self._floor = int(floor)

    def total(self) -> int:
        return self._total

    def sampler_demand(self) -> int:
        return self._floor

    def sampler_floor(self) -> int:
        return self._floor


@dataclass(frozen=True)
class Footprint:
    """The memory of base models that share a device. Only the first of them is trained.

    Training borrows the KV cache's memory, so a total is that of the larger of two phases.
    """

    shares: Sequence[ModelShare]
    samplers: Sequence[ModelShare]  # Those of the `shares` that have a KV cache on the device.
    workload: Workload
    device: TargetDevice
    # A sampler in another process, which must fit on a device of the same size.
    elsewhere: "Footprint | None" = None

    @property
    def share(self) -> ModelShare:
        return self.shares[0]

    @property
    def model(self) -> PlannedModel:
        return self.share.model

    @property
    def context_length(self) -> int:
        return min(share.model.info.context_length for share in self.shares)

    @property
    def counts_activations(self) -> bool:
        return bool(self.workload.trained) and self.share.has_known_activations

    def fits(self, tokens: int) -> bool:
        """Returns whether the workload runs with sequences of this length."""
        if self.least(tokens).total > self.device.free or self.rule_against(tokens):
            return False
        return not self.elsewhere or self.elsewhere.fits(tokens)

    def rule_against(self, tokens: int) -> str | None:
        """Returns the rule by which the backend would refuse the work, even if it had the bytes."""
        if sum(self._states) > self._budget(self._available - self._tables(1)).usable():
            return "the optimizer may have only part of what the weights leave"
        try:
            if self.workload.cached_tokens(tokens) <= min(self.capacities(), default=tokens):
                return None
        except UserError:
            if self.share.settings.kv_cache_tokens:
                return "for kv_cache_tokens"
        return "the cache may have only part of what the weights leave"

    def longest(self) -> int:
        """Returns the most tokens in a sequence that fits, or 0 if none does."""
        lengths = range(1, self.context_length + 1)
        return bisect.bisect(lengths, False, key=lambda tokens: not self.fits(tokens))

    def smallest_device(self, tokens: int) -> int:
        """Returns the least memory with which sequences of this length run."""
        index = bisect.bisect(_DEVICE_SIZES, False, key=lambda size: self.on(size).fits(tokens))
        return _DEVICE_SIZES[index]

    def on(self, size: int) -> "Footprint":
        """Returns the footprint of this device's work alone, if it had this much memory free."""
        return replace(self, device=self.device._replace(free=size), elsewhere=None)

    def is_hopeless(self) -> bool:
        """Returns whether the work surely cannot run, even with the whole device and any swap."""
        left = self.device.total + self.device.swap - sum(map(self._sure_weights, self.shares))
        activations = 0.0
        if self.counts_activations:
            activations = self._memory.needed(self.workload.shortest, self._choices[-1])
            activations -= self._memory.needed(0, self._choices[-1])
        if left < _SURE_ACTIVATIONS * activations:
            return True
        if not self._states:
            return False
        # A checkpoint may adapt fewer layers, and the fallback path's check may rule some out.
        has_known_layers = self.model.is_packed and not self.workload.has_fixed_specs
        if self.workload.trained[0].is_lora and not has_known_layers:
            return False
        # Admission is kindest to the last state if the earlier ones are wholly allocated.
        *earlier, last = self._states
        return last > self._budget(min(left, self.device.total) - sum(earlier)).usable()

    def least(self, tokens: int) -> Usage:
        """Returns the memory for one sequence of this length, with all that can be saved."""
        # Each cache has an equal share, which must hold the sequence and what a step works in.
        caches = [
            cache_sizing.working_bytes(share.model, share.settings, self._available)
            + self.workload.cached_tokens(tokens) * cache_sizing.token_bytes(share.model)
            for share in self.samplers
        ]
        activations = 0.0
        if self.counts_activations:
            activations = self._activations(tokens, self._choices_for(tokens)[-1])
        return self._usage(tokens, len(caches) * max(caches, default=0), activations)

    def peak(self) -> Usage:
        """Returns what the work would use here, where spare memory buys speed. It must fit."""
        tokens = self.workload.longest
        cache = self._grown_cache()
        activations = self._activations(*self.largest_pass()) if self.counts_activations else 0
        kept_cache = 0.0
        if self.counts_activations and self.model.is_packed:
            loan = self._optimizer(tokens) + self._memory.with_margin(self._loan(activations))
            kept_cache = min(cache, max(self._available - self._working_bytes - loan, 0))
        usage = self._usage(tokens, cache, activations, kept_cache)
        copy = self._packed_copy()
        total = min(usage.total + copy, self.device.free)
        return usage._replace(weights=usage.weights + copy, total=total)

    def capacities(self) -> list[int]:
        """Returns the most tokens that each cache may hold, or raises `UserError` as it would."""
        return [
            cache_sizing.capacity(share.model, share.settings, self._available)
            for share in self.samplers
        ]

    def largest_pass(self) -> tuple[int, Checkpointing]:
        """Returns the tokens of the largest micro-batch, and the checkpointing that it gets."""
        tokens = max(self.workload.longest, min(self.workload.batch_tokens, self._pack_budget))
        spare = self._memory.spare(self._state_bytes(accumulates=True))
        choices = self._choices_for(tokens)
        return tokens, choices[self._memory.fastest_within(tokens, choices, spare)]

    def offloaded(self, tokens: int) -> float:
        """Returns the bytes that a micro-batch of this many tokens can move to the host."""
        return self._memory.offloaded(tokens)

    def host_bytes(self, tokens: int) -> float:
        """Returns the host's memory without which a sequence of this length does not fit."""
        if not (self.counts_activations and self._choices_for(tokens)[-1].offload):
            return 0
        on_device = self._usage(tokens, 0, self._activations(tokens, self._choices[-2]))
        return self.offloaded(tokens) if on_device.total > self.device.free else 0

    def _usage(self, tokens: int, cache: float, activations: float, kept_cache: float = 0) -> Usage:
        """Adds up sampling with this cache, and training beside the part of it that is kept."""
        tables = self._tables(tokens)
        sampling = cache
        # A cache that is never used only has to fit at start-up.
        if self.workload.samples:
            sampling += sum(self._states) + self._copies + tables
        optimizer = self._optimizer(tokens)
        training = optimizer + activations + kept_cache + tables
        total = self._loaded + max(sampling, training)
        return Usage(self._weights, optimizer, cache, activations, total)

    @functools.cached_property
    def _weights(self) -> float:
        return sum(share.weights() for share in self.shares)

    @functools.cached_property
    def _loaded(self) -> float:
        """The bytes that are in use once the models have loaded."""
        return self._weights + (0 if self.device.on_cpu else _START_UP_BYTES * len(self.shares))

    @functools.cached_property
    def _available(self) -> int:
        return int(max(self.device.free - self._loaded, 0))

    def _sure_weights(self, share: ModelShare) -> float:
        may_stay_in_files = self.device.on_cpu and share.model.is_stored_as_used
        return share.weights() * (_SURE_MAPPED_WEIGHTS if may_stay_in_files else 1)

    def _packed_copy(self) -> float:
        """Returns the bytes of the second copy of the weights, which a CPU samples with."""
        if not (self.device.on_cpu and self.workload.samples):
            return 0
        sizes = [share.weights() for share in self.samplers if not share.model.info.is_four_bit]
        return sum(size for size in sizes if size <= MAX_COPY_FRACTION * self._available)

    @functools.cached_property
    def _states(self) -> list[float]:
        return [self.share.state(spec) for spec in self.workload.trained]

    def _state_bytes(self, *, accumulates: bool) -> float:
        """Returns the bytes of the train states, while one of them runs a request."""
        requests = [
            self.share.request(spec, accumulates=accumulates) for spec in self.workload.trained
        ]
        return sum(self._states) + max(requests, default=0)

    @functools.cached_property
    def _copies(self) -> int:
        """The bytes that the sampler holds of trained weights."""
        if self.share not in self.samplers:
            return 0
        return sum(map(self._sampled_bytes, self.workload.sampled))

    def _sampled_bytes(self, spec: ModelSpec) -> int:
        itemsize = self.model.dtype.itemsize
        if self.device.on_cpu:  # The published arrays are in this memory too, and serve in fp32.
            entry_bytes = FLOAT32_BYTES + (0 if itemsize == FLOAT32_BYTES else itemsize)
        else:  # A running adapter is held once more, stacked.
            entry_bytes = 2 * itemsize if spec.is_lora else itemsize
        return entry_bytes * self.model.layout(spec).size

    def _optimizer(self, tokens: int) -> float:
        """Returns the bytes of all trained weights, with their gradients, moments and copies."""
        if not self.workload.trained:
            return self._copies
        other_tokens = self.workload.batch_tokens - self.workload.longest
        accumulates = other_tokens > 0 and tokens + other_tokens > self._pack_budget
        return self._state_bytes(accumulates=accumulates) + self._copies

    @functools.cached_property
    def _working_bytes(self) -> int:
        return sum(
            cache_sizing.working_bytes(share.model, share.settings, self._available)
            for share in self.samplers
        )

    def _tables(self, tokens: int) -> int:
        """Returns the bytes of a GPU's tables of cache slots, which training cannot borrow."""
        longest = self.workload.cached_tokens(tokens)
        entries = 0
        for share in self.samplers:
            model = share.model
            if model.is_packed and not self.device.on_cpu:
                rows, _ = cache_sizing.paged_step_limits(model, share.settings, self._available)
                entries += math.prod(table_shape(model, rows, longest))
        return entries * torch.int32.itemsize

    def _grown_cache(self) -> float:
        """Returns the bytes that the caches grow to, if every reply is as long as it may be."""
        size = 0
        for share, capacity in zip(self.samplers, self.capacities(), strict=True):
            tokens = self.workload.batch_tokens if self.workload.samples else 0
            # A GPU's cache doubles from its first size. A CPU's pages are free until they are used.
            if share.model.is_packed and not self.device.on_cpu:
                doublings = math.ceil(math.log2(max(tokens / INITIAL_SLOTS, 1)))
                tokens = INITIAL_SLOTS * 2**doublings
            size += min(tokens, capacity) * cache_sizing.token_bytes(share.model)
        unclaimed = self._available - sum(self._states) - self._copies - self._working_bytes
        return max(min(size, unclaimed), 0)

    def _budget(self, available: float, floor: float = 0) -> DeviceMemory:
        pool = _AssumedPool(self.device.torch_device, available, floor)
        workers = getattr(self.share.settings, "world_size", 1)
        return DeviceMemory(pool, self.model.activation_sizes, host_sharers=workers)

    @functools.cached_property
    def _memory(self) -> DeviceMemory:
        """The planner of micro-batches, as it would be on this device."""
        floor = 0.0
        if self.samplers and self.model.is_packed and not self.device.on_cpu:
            floor = self._working_bytes + cache_sizing.MIN_CACHE_FRACTION * self._available
        return self._budget(self._available - self._copies, floor)

    @functools.cached_property
    def _choices(self) -> list[Checkpointing]:
        return self._memory.choices(self.share.settings.gradient_checkpointing)

    def _choices_for(self, tokens: int) -> list[Checkpointing]:
        """Returns the levels of checkpointing, less offloading if this host could not take it."""
        offloads = self._choices[-1].offload
        if offloads and not (self.device.is_assumed or self._memory.can_offload(tokens)):
            return self._choices[:-1]
        return self._choices

    @functools.cached_property
    def _pack_budget(self) -> int:
        """The usual limit of a micro-batch, in tokens."""
        configured: int | None = self.share.settings.micro_batch_tokens
        reserved = self._state_bytes(accumulates=True)
        return configured or self._memory.pack_sizes(self._choices, reserved).budget

    def _loan(self, activations: float) -> float:
        """Returns what a pass borrows: all that is spare, up to what would save recomputing."""
        tokens, _ = self.largest_pass()
        spare = self._memory.spare(self._state_bytes(accumulates=True))
        return max(min(self._memory.needed(tokens, self._choices[0]), spare), activations)

    def _activations(self, tokens: int, checkpointing: Checkpointing) -> float:
        expected = replace(self._memory, sizes=self.model.expected_activation_sizes)
        return _ACTIVATION_SLACK * expected.needed(tokens, checkpointing)
