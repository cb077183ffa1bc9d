"""Adds up a workload's memory on one device, and says whether it fits. Sizes are in bytes."""

import bisect
import functools
import math
from collections.abc import Sequence

import torch

from tinsmith.backends.estimate.devices import TargetDevice
from tinsmith.backends.estimate.shares import ModelShare
from tinsmith.backends.torch.inference import cache_sizing
from tinsmith.backends.torch.inference.kv_cache import INITIAL_SLOTS
from tinsmith.backends.torch.inference.packed_weights import MAX_COPY_FRACTION
from tinsmith.backends.torch.memory_pool import MemoryPool
from tinsmith.backends.torch.training.checkpointing import Checkpointing
from tinsmith.backends.torch.training.memory import DeviceMemory
from tinsmith.core.errors import UserError
from tinsmith.core.memory import MemoryPart, Workload, gigabytes
from tinsmith.core.weights import ModelSpec
from tinsmith.formats.parameter_layout import FLOAT32_BYTES

# The lower bound counts this fraction of the activations, whose estimate can be far too high.
_SURE_ACTIVATIONS = 0.25
# It counts this fraction of the weights that a CPU can read from their files, without a copy.
_SURE_MAPPED_WEIGHTS = 0.5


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


class Footprint:
    """The memory of base models that share a device. Only the first of them is trained.

    Training borrows the KV cache's memory, so the total is that of the larger of two phases.
    """

    def __init__(
        self,
        shares: Sequence[ModelShare],
        samplers: Sequence[ModelShare],
        workload: Workload,
        device: TargetDevice,
        elsewhere: "Footprint | None" = None,
    ) -> None:
        """`samplers` are those of the `shares` that have a KV cache on the device.

        `elsewhere` is a sampler in another process, which must fit on a device of the same size.
        """
        self._elsewhere = elsewhere
        self.workload = workload
        self.device = device
        self.share = shares[0]
        self.model = self.share.model
        self.context_length = min(share.model.info.context_length for share in shares)
        self._shares = shares
        self._samplers = samplers
        self._weights = sum(share.weights() for share in shares)
        self._available = int(max(device.free - self._weights, 0))
        self._states = [self.share.state(spec) for spec in workload.trained]
        self._copies = 0
        if self.share in samplers:
            self._copies = sum(map(self._sampled_bytes, workload.sampled))
        self.counts_activations = bool(workload.trained) and self.share.has_known_activations

    def needs(self, tokens: int) -> float:
        """Returns the least memory with which sequences of this length run."""
        return self._total(self._least_cache(tokens), self._least_activations(tokens))

    def problem(self, tokens: int) -> str | None:
        """Returns why sequences of this length do not fit, or None if they do."""
        excess = self.needs(tokens) - self.device.free
        if excess > 0:
            return f"it needs {gigabytes(excess)} more"
        usable = self._budget(self._available).usable()
        if sum(self._states) > usable:
            return (
                f"the optimizer needs {gigabytes(sum(self._states))} set aside, and may have only "
                f"{gigabytes(usable)} of the {gigabytes(self._available)} that the weights leave"
            )
        if self._elsewhere and self._elsewhere.problem(tokens):
            return "the built-in sampler needs more than one device has. Sample with vLLM"
        try:
            capacity = min(map(self._capacity, self._samplers), default=tokens)
        except UserError as error:
            return str(error)
        return f"the cache may hold only {capacity:,} tokens" if tokens > capacity else None

    def longest(self) -> int:
        """Returns the most tokens in a sequence that fits, or 0 if none does."""
        lengths = range(1, self.context_length + 1)
        return bisect.bisect(lengths, False, key=lambda tokens: bool(self.problem(tokens)))

    def is_hopeless(self) -> bool:
        """Returns whether the work surely cannot run, even with the whole device and any swap."""
        weights = sum(map(self._sure_weights, self._shares))
        left = self.device.total + self.device.swap - weights
        activations = self._least_activations(self.workload.shortest) - self._least_activations(0)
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

    def parts(self) -> list[MemoryPart]:
        """Returns the lines of the estimate for the workload's longest sequence, and their total."""
        tokens = self.workload.longest
        packed = self._packed_copy()
        parts = [MemoryPart("weights", self._weights, self._weights + packed, self._on_weights())]
        if self._optimizer:
            parts.append(
                MemoryPart("optimizer", self._optimizer, self._optimizer, self._on_optimizer())
            )
        cache = self._planned_cache()
        if self._samplers:
            parts.append(MemoryPart("cache", self._least_cache(tokens), cache, self._on_cache()))
        activations = 0.0
        remark = ""
        if self.counts_activations:
            pack_tokens, checkpointing = self._planned_pass()
            activations = self._memory.needed(pack_tokens, checkpointing)
            on_pass = self._on_pass(pack_tokens, checkpointing)
            parts.append(
                MemoryPart("activations", self._least_activations(tokens), activations, on_pass)
            )
            if self._samplers:
                remark = "the cache lends its memory to training"
        takes = packed + self._total(cache, activations + self._kept_cache(cache, activations))
        needs = self.needs(tokens)
        takes = min(max(takes, needs), self.device.free)
        return [*parts, MemoryPart("total", needs, takes, remark)]

    def _total(self, cache: float, activations: float) -> float:
        """Returns the peak of sampling with this cache, and of training with these activations."""
        sampling = cache
        # A cache that is never used only has to fit at start-up, since it bounds a row's length.
        if self.workload.samples:
            sampling += sum(self._states) + self._copies
        return self._weights + max(sampling, self._optimizer + activations)

    def _sampled_bytes(self, spec: ModelSpec) -> int:
        """Returns what the sampler holds of one published version of a model."""
        itemsize = self.model.dtype.itemsize
        if self.device.on_cpu:  # The published arrays are in this memory too, and serve in fp32.
            entry_bytes = FLOAT32_BYTES + (0 if itemsize == FLOAT32_BYTES else itemsize)
        else:  # A running adapter is held once more, stacked.
            entry_bytes = 2 * itemsize if spec.is_lora else itemsize
        return entry_bytes * self.model.layout(spec).size

    def _sure_weights(self, share: ModelShare) -> float:
        may_stay_in_files = self.device.on_cpu and share.model.is_stored_as_used
        return share.weights() * (_SURE_MAPPED_WEIGHTS if may_stay_in_files else 1)

    def _packed_copy(self) -> float:
        """Returns the bytes of the second copy of the weights, which a CPU samples with."""
        if not (self.device.on_cpu and self.workload.samples):
            return 0
        sizes = [share.weights() for share in self._samplers if not share.model.info.is_four_bit]
        return sum(size for size in sizes if size <= MAX_COPY_FRACTION * self._available)

    def _capacity(self, share: ModelShare) -> int:
        return cache_sizing.capacity(share.model, share.settings, self._available)

    def _cache_bytes(self, share: ModelShare, tokens: float) -> float:
        """Returns the bytes of a cache of this many tokens, with what a sampling step works in."""
        working = cache_sizing.working_bytes(share.model, share.settings, self._available)
        return working + tokens * cache_sizing.token_bytes(share.model)

    def _least_cache(self, tokens: int) -> float:
        """Returns the bytes at which each cache's equal share holds one sequence."""
        sizes = [self._cache_bytes(share, tokens) for share in self._samplers]
        return len(sizes) * max(sizes, default=0)

    @functools.cached_property
    def _capacities(self) -> list[int]:
        """The most tokens in each cache, or zeros if the work does not fit."""
        if self.problem(self.workload.longest):
            return [0] * len(self._samplers)
        return list(map(self._capacity, self._samplers))

    def _planned_cache(self) -> float:
        """Returns the bytes that the caches grow to, if every reply is as long as it may be."""
        workload = self.workload
        size = 0.0
        for share, capacity in zip(self._samplers, self._capacities, strict=True):
            tokens = workload.batch_tokens if workload.samples else 0
            if (
                share.model.is_packed and not self.device.on_cpu
            ):  # A CPU's pages are free until used.
                doublings = math.ceil(math.log2(max(tokens / INITIAL_SLOTS, 1)))
                tokens = INITIAL_SLOTS * 2**doublings
            size += min(tokens, capacity) * cache_sizing.token_bytes(share.model)
        least = self._least_cache(workload.longest)
        return max(min(size, self._available - sum(self._states) - self._copies), least)

    def _kept_cache(self, cache: float, activations: float) -> float:
        """Returns the bytes that the caches keep during a pass with these activations."""
        if not (self.counts_activations and self.model.is_packed):
            return 0
        if self.device.on_cpu and not self.workload.samples:
            return 0
        loan = self._memory.with_margin(activations)
        spare = self._available - self._optimizer - loan - self._least_cache(0)
        return min(cache, max(spare, 0))

    def _budget(self, available: float, floor: float = 0) -> DeviceMemory:
        pool = _AssumedPool(self.device.torch_device, available, floor)
        return DeviceMemory(pool, self.model.activation_sizes)

    @functools.cached_property
    def _memory(self) -> DeviceMemory:
        """The planner of micro-batches, as it would be on this device."""
        floor = 0.0
        if self.model.is_packed:
            cache_floor = cache_sizing.MIN_CACHE_FRACTION * self._available
            floor = self._least_cache(0) + cache_floor if self._samplers else 0
        return self._budget(self._available - self._copies, floor)

    @functools.cached_property
    def _choices(self) -> list[Checkpointing]:
        return self._memory.choices(self.share.settings.gradient_checkpointing)

    def _state_bytes(self, *, accumulates: bool) -> float:
        """Returns the bytes of the train states, while one of them runs a request."""
        requests = [
            self.share.request(spec, accumulates=accumulates) for spec in self.workload.trained
        ]
        return sum(self._states) + max(requests, default=0)

    @functools.cached_property
    def _pack_budget(self) -> int:
        """The usual limit of a micro-batch, in tokens."""
        configured: int | None = self.share.settings.micro_batch_tokens
        reserved = self._state_bytes(accumulates=True)
        return configured or self._memory.pack_sizes(self._choices, reserved).budget

    @functools.cached_property
    def _optimizer(self) -> float:
        """The bytes of all trained weights, with their gradients, moments and copies."""
        if not self.workload.trained:
            return self._copies
        accumulates = self.workload.batch_tokens > max(self._pack_budget, self.workload.longest)
        return self._state_bytes(accumulates=accumulates) + self._copies

    def _least_activations(self, tokens: int) -> float:
        return self._memory.needed(tokens, self._choices[-1]) if self.counts_activations else 0

    def _planned_pass(self) -> tuple[int, Checkpointing]:
        """Returns the tokens of the largest micro-batch, and the checkpointing that it would get."""
        tokens = max(self.workload.longest, min(self.workload.batch_tokens, self._pack_budget))
        spare = self._memory.spare(self._state_bytes(accumulates=True))
        return tokens, self._choices[self._memory.fastest_within(tokens, self._choices, spare)]

    def _on_weights(self) -> str:
        counts = []
        for share in self._shares:
            precision = " in 4 bits" if share.model.info.is_four_bit else ""
            counts.append(f"{_count(share.model.num_parameters)} parameters{precision}")
        return ", and ".join(counts)

    def _on_optimizer(self) -> str:
        spec, *others = self.workload.trained or self.workload.sampled
        kind = f"LoRA of rank {spec.rank}" if spec.is_lora else "full fine-tuning"
        critic = ", and as many for the critic" if any(other.value_head for other in others) else ""
        return f"{kind}: {_count(self.model.layout(spec).size)} parameters{critic}"

    def _on_cache(self) -> str:
        if not self.workload.samples:
            return "unused, but a row that it could not hold is dropped"
        return f"room for {min(self._capacities):,} tokens" if min(self._capacities) else ""

    def _on_pass(self, tokens: int, checkpointing: Checkpointing) -> str:
        if checkpointing.offload:
            sizes = self.model.activation_sizes
            host_bytes = tokens * sizes.num_layers * sizes.input_bytes
            return f"every layer is recomputed, from {gigabytes(host_bytes)} of host memory"
        if not checkpointing.fraction:
            return "no layer is recomputed"
        return f"{checkpointing.fraction:.0%} of the layers are recomputed"


def _count(number: int) -> str:
    """Returns a number of parameters in words, such as "8.2 billion"."""
    if number >= 10**9:
        return f"{number / 1e9:,.1f} billion"
    return f"{number / 1e6:.0f} million" if number >= 10**7 else f"{number:,}"
