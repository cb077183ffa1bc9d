"""Manages a CPU's second copy of the weights, in the layout that decodes fastest.

"Packed" here means oneDNN's blocked layout, and has nothing to do with packing sequences. While one
adapter has the sampler to itself, the copy includes that adapter.
"""

from collections.abc import Sequence

from tinsmith.backends.torch.device import free_memory
from tinsmith.backends.torch.lora.adapter import Adapter, WeightCopy
from tinsmith.backends.torch.lora.linear import LoRALinear
from tinsmith.backends.torch.matmul import SMALL_BATCH_ROWS
from tinsmith.backends.torch.model import TorchModel
from tinsmith.core.weights import BASE_VERSION
from tinsmith.inference.sampler import Chunks

MAX_COPY_FRACTION = 0.25  # The fraction of the free memory that the copy may take.
_PAYBACK_STEPS = 32  # Making the copy costs about as much as this many steps save.


class PackedWeights:
    """Decides which version of the weights the packed copy holds, and when to make it again."""

    def __init__(self, model: TorchModel, linears: Sequence[LoRALinear]) -> None:
        self._device = model.device
        self._layers = [layer for layer in [*linears, model.head] if layer.can_pack]
        self._nbytes = sum(layer.weight.nbytes for layer in self._layers)
        self._packed_version: int | None = None
        self._steps_since_packing = _PAYBACK_STEPS
        # The version that last had a step to itself, and for how many steps in a row.
        self._sole_version = BASE_VERSION
        self._sole_steps = 0

    def prepare(self, chunks: Chunks[Adapter]) -> WeightCopy:
        """Repacks if that is likely to pay off, and returns the copy that this step should use."""
        adapter = chunks[0].sequence.output.state.adapter
        if not self._layers or (adapter and adapter.parameters):
            return WeightCopy.ORIGINAL
        wanted = self._best_version(chunks)
        self._steps_since_packing += 1
        # A copy with an adapter is kept until it has paid off, but the base model's may be replaced
        # at once. Every cycle between the two still lasts at least `_PAYBACK_STEPS`.
        has_paid_off = self._steps_since_packing >= _PAYBACK_STEPS
        may_repack = has_paid_off or self._packed_version == BASE_VERSION
        if wanted != self._packed_version and may_repack:
            self._repack(wanted, None if wanted == BASE_VERSION else adapter)
        if self._packed_version == BASE_VERSION:
            is_small = sum(len(chunk.tokens) for chunk in chunks) <= SMALL_BATCH_ROWS
            return WeightCopy.PACKED if is_small else WeightCopy.ORIGINAL
        if self._packed_version == wanted:
            return WeightCopy.PACKED_WITH_ADAPTER
        return WeightCopy.ORIGINAL

    def _best_version(self, chunks: Chunks[Adapter]) -> int:
        """Returns the version that all chunks share if it is likely to last, or `BASE_VERSION`."""
        # The chunks are grouped by version, so the first and the last tell whether all agree.
        first_version = chunks[0].sequence.version
        version = first_version if first_version == chunks[-1].sequence.version else None
        self._sole_steps = self._sole_steps + 1 if version == self._sole_version else 1
        self._sole_version = version or BASE_VERSION
        steps_left = max(
            chunk.sequence.max_tokens - len(chunk.sequence.generated) for chunk in chunks
        )
        is_lasting = max(steps_left, self._sole_steps) >= _PAYBACK_STEPS
        is_already_packed = version == self._packed_version
        return self._sole_version if is_already_packed or is_lasting else BASE_VERSION

    def _repack(self, version: int, adapter: Adapter | None) -> None:
        """Makes the copy again. The first copy is made only if memory is plentiful."""
        self._steps_since_packing = 0
        has_copy = self._packed_version is not None
        if has_copy or self._nbytes <= MAX_COPY_FRACTION * free_memory(self._device):
            self._packed_version = None  # Packing may fail half way.
            for layer in self._layers:
                layer.pack(adapter)
            self._packed_version = version
