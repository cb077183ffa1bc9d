"""Looks after a second copy of the weights, in the layout that decodes fastest, with a lone adapter merged in."""

from tinsmith.backends.sampling.job import Draft
from tinsmith.backends.sampling.sampler import Chunks
from tinsmith.backends.torch.adapter import Adapter
from tinsmith.backends.torch.device import free_memory
from tinsmith.backends.torch.frozen import Frozen, Source
from tinsmith.backends.torch.fused_decoder import FusedDecoder, Projection
from tinsmith.backends.torch.matmul import FEW_ROWS
from tinsmith.backends.torch.model import BaseModel
from tinsmith.core.weights import BASE_VERSION
from tinsmith.planning.scheduler import Lane

_MEMORY_SHARE = 0.25  # of what is free
_PAYBACK_STEPS = 32  # making the copy costs about as much as this many steps save


class DecodingCopy:
    def __init__(self, model: BaseModel, fused: FusedDecoder | None) -> None:
        self._device = model.device
        layers = fused.projections if fused and fused.can_pack else model.linears
        self._layers: list[Frozen | Projection] = [*layers, model.head]
        self._bytes = sum(layer.weight.nbytes for layer in [*model.linears, model.head] if layer.can_pack)
        self._version: int | None = None  # of the weights that it holds
        self._age = _PAYBACK_STEPS

    def prepare(self, chunks: Chunks[Adapter]) -> Source:
        """Remakes the copy if that looks like paying, and says whether this step can use it."""
        if (first := chunks[0].lane.owner.job.adapter) and first.parameters:
            return Source.ORIGINAL
        wanted, adapter = self._best_for([chunk.lane for chunk in chunks])
        self._age += 1
        # Only a merged copy is kept until it has paid, which still bounds how often the two can alternate.
        if wanted != self._version and (self._age >= _PAYBACK_STEPS or self._version == BASE_VERSION):
            self._remake(wanted, adapter)
        if self._version == BASE_VERSION:
            return Source.COPY if sum(len(chunk.tokens) for chunk in chunks) <= FEW_ROWS else Source.ORIGINAL
        return Source.MERGED_COPY if self._version == wanted else Source.ORIGINAL

    def _best_for(self, lanes: list[Lane[Draft[Adapter]]]) -> tuple[int, Adapter | None]:
        version = lanes[0].version
        if all(lane.version == version for lane in lanes):
            steps_left = max(lane.max_tokens - len(lane.generated) for lane in lanes)
            if version == self._version or steps_left >= _PAYBACK_STEPS:
                return version, lanes[0].owner.job.adapter
        return BASE_VERSION, None

    def _remake(self, version: int, adapter: Adapter | None) -> None:
        self._age = 0
        if self._version is not None or 0 < self._bytes <= _MEMORY_SHARE * free_memory(self._device):
            self._version = None  # in case this fails half way
            for layer in self._layers:
                layer.pack(adapter)
            self._version = version
