"""Looks after a CPU's second copy of the weights, in the layout that decodes fastest, with a lone adapter in it."""

from collections.abc import Sequence

from tinsmith.backends.torch.device import free_memory
from tinsmith.backends.torch.lora.adapter import Adapter, WeightCopy
from tinsmith.backends.torch.lora.linear import LoRALinear
from tinsmith.backends.torch.matmul import FEW_ROWS
from tinsmith.backends.torch.model import TorchModel
from tinsmith.core.weights import BASE_VERSION
from tinsmith.inference.sampler import Chunks

_MEMORY_SHARE = 0.25  # of what is free
_PAYBACK_STEPS = 32  # making the copy costs about as much as this many steps save


class PackedWeights:
    def __init__(self, model: TorchModel, linears: Sequence[LoRALinear]) -> None:
        self._device = model.device
        self._layers = [layer for layer in [*linears, model.head] if layer.can_pack]
        self._bytes = sum(layer.weight.nbytes for layer in self._layers)
        self._version: int | None = None  # of the weights that it holds
        self._age = _PAYBACK_STEPS
        self._lone_steps = 0  # in a row, that the version `_lone` has had to itself
        self._lone = BASE_VERSION

    def prepare(self, chunks: Chunks[Adapter]) -> WeightCopy:
        """Remakes the copy if that looks like paying, and returns the copy that this step should use."""
        first = chunks[0].sequence.output.state.adapter
        if not self._layers or (first and first.parameters):
            return WeightCopy.ORIGINAL
        wanted = self._best_version(chunks)
        self._age += 1
        # Only a copy with an adapter is kept until it has paid, which still bounds how often the two can alternate.
        if wanted != self._version and (
            self._age >= _PAYBACK_STEPS or self._version == BASE_VERSION
        ):
            self._remake(wanted, None if wanted == BASE_VERSION else first)
        if self._version == BASE_VERSION:
            is_small = sum(len(chunk.tokens) for chunk in chunks) <= FEW_ROWS
            return WeightCopy.PACKED if is_small else WeightCopy.ORIGINAL
        return WeightCopy.PACKED_WITH_ADAPTER if self._version == wanted else WeightCopy.ORIGINAL

    def _best_version(self, chunks: Chunks[Adapter]) -> int:
        """Returns the version of all the chunks if it is likely to last, and otherwise the base model's."""
        version = (
            chunks[0].sequence.version
            if chunks[0].sequence.version == chunks[-1].sequence.version
            else None
        )
        self._lone_steps = self._lone_steps + 1 if version == self._lone else 1
        self._lone = version or BASE_VERSION
        steps_left = max(
            chunk.sequence.max_tokens - len(chunk.sequence.generated) for chunk in chunks
        )
        lasts = version == self._version or max(steps_left, self._lone_steps) >= _PAYBACK_STEPS
        return self._lone if lasts else BASE_VERSION

    def _remake(self, version: int, adapter: Adapter | None) -> None:
        self._age = 0
        if self._version is not None or self._bytes <= _MEMORY_SHARE * free_memory(self._device):
            self._version = None  # in case this fails half way
            for layer in self._layers:
                layer.pack(adapter)
            self._version = version
