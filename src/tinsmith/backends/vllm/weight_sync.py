"""Decides whether weights reach vLLM as an adapter or as a whole model, and keeps them there while they live."""

import asyncio
import contextlib
import logging
import weakref
from collections import deque
from collections.abc import AsyncIterator, Mapping, Sequence

import numpy as np

from tinsmith.backends.vllm.lora_support import Obstacle, ObstacleFinder
from tinsmith.backends.vllm.probes import probe_tensors
from tinsmith.backends.vllm.replica_pool import Fleet
from tinsmith.backends.vllm.storage import Parcel, WeightStorage
from tinsmith.core.errors import UserError
from tinsmith.core.model_metadata import LoRATarget, ModelMetadata
from tinsmith.core.training import Array
from tinsmith.core.weights import BaseModelInfo, Weights, canonical_name
from tinsmith.formats.parameter_layout import VALUE_NAMES, ParameterLayout

logger = logging.getLogger(__name__)

_LARGEST = float(np.finfo(np.float16).max)


class Parcels:
    def __init__(
        self,
        fleet: Fleet,
        storage: WeightStorage,
        info: BaseModelInfo,
        metadata: ModelMetadata,
        *,
        managed: bool,
    ) -> None:
        self._fleet, self._storage, self._info, self._metadata = fleet, storage, info, metadata
        self._made: weakref.WeakKeyDictionary[Weights, asyncio.Task[Parcel]] = (
            weakref.WeakKeyDictionary()
        )
        self._live: set[Parcel] = set()
        self._dead: deque[Parcel] = deque()  # filled by whichever thread drops the last reference
        self._unloaded: list[Parcel] = []
        self._obstacles = ObstacleFinder(fleet, metadata, self._probe_adapter, managed=managed)
        self._warned: set[str] = set()

    async def of(self, weights: Weights | None) -> Parcel | None:
        if weights is None:
            return None
        if weights not in self._made:
            self._made[weights] = asyncio.create_task(self._make(weights))
            self._made[weights].add_done_callback(lambda task: task.cancelled() or task.exception())
        return await asyncio.shield(self._made[weights])

    async def sweep(self, *, everything: bool = False) -> None:
        """Files go one sweep after their name, because vLLM dies if a request that it has yet to abort needs them."""
        while self._unloaded:
            await asyncio.to_thread(self._storage.delete, self._unloaded.pop())
        if everything:
            self._dead.extend(self._live)
        while self._dead:
            if (parcel := self._dead.popleft()) in self._live:
                for replica in self._fleet.replicas:
                    await replica.release(parcel)
                self._live.remove(parcel)
                self._unloaded.append(parcel)

    async def _make(self, weights: Weights) -> Parcel:
        try:
            parcel = await self._write(weights)
        except BaseException:
            del self._made[weights]  # a full disk may have room next time
            raise
        self._live.add(parcel)
        weakref.finalize(weights, self._dead.append, parcel)
        return parcel

    async def _write(self, weights: Weights) -> Parcel:
        spec, facts, what = weights.spec, self._fleet.facts, f"v{weights.version}"
        layout = ParameterLayout(spec, self._metadata)
        tensors = {
            name: array
            for name, array in layout.validated(weights.tensors)
            if name not in VALUE_NAMES
        }
        await asyncio.to_thread(_refuse_diverged, tensors)
        if spec.is_lora:
            if facts.enable_lora and spec.rank > facts.max_lora_rank:
                raise UserError(
                    f"the adapter's rank is {spec.rank}, but vLLM was started with --max-lora-rank "
                    f"{facts.max_lora_rank}. Raise that, or lower the rank"
                )
            heads = [target for target in layout.targets if target.group == "train_unembed"]
            obstacles = await self._obstacles.find(layout.targets)
            if not obstacles:
                return await asyncio.to_thread(
                    self._storage.adapter, what, spec.rank, tensors, adapts_head=bool(heads)
                )
            self._check_merges(obstacles, heads)
        else:
            self._check_reloads("vLLM cannot take whole weights")
        return await asyncio.to_thread(self._storage.whole, what, spec, tensors, facts.dtype)

    def _check_merges(self, obstacles: Sequence[Obstacle], heads: Sequence[LoRATarget]) -> None:
        """Refuses an adapter unless merging it into whole weights keeps all of it."""
        facts = self._fleet.facts
        reasons = "; ".join(obstacle.reason for obstacle in obstacles)
        refusal = f"vLLM cannot apply this adapter: {reasons}"
        # The trainer adds an adapter's output to the base layer's. In a sum of their weights, any change below
        # about 0.2% of a weight rounds away in bfloat16, and early in a run that is nearly all of them.
        if facts.dtype != "float32" or facts.quantization:
            remedies = " and ".join(obstacle.remedy for obstacle in obstacles)
            raise UserError(
                f"{refusal}. Nor can it be merged, "
                f"because weights in {facts.quantization or facts.dtype} would "
                f"round away a small update. Either {remedies}, or use the built-in sampler"
            )
        if any(f"{head.name}.weight" not in self._metadata.parameters for head in heads):
            raise UserError(
                f"{refusal}. Nor can it be merged, "
                "because it trains an output head that this model ties to its "
                "embeddings. Train with train_unembed set to false"
            )
        self._check_reloads(f"{refusal}. Nor can it take merged weights")
        if reasons not in self._warned:
            self._warned.add(reasons)
            logger.warning(
                "Adapters are merged into whole weights for vLLM, which is slow, because %s.",
                reasons,
            )

    def _check_reloads(self, refusal: str) -> None:
        facts = self._fleet.facts
        if facts.quantization and canonical_name(facts.root) != self._info.name:
            raise UserError(
                f"{refusal}, as its own files are quantised with {facts.quantization}. "
                "Serve the base model"
            )
        # It packs them for its kernel only the first time, and would give wrong answers until it was restarted.
        if facts.device == "cpu" and self._metadata.has_experts:
            raise UserError(
                f"{refusal}, as it cannot reload experts on a CPU. Use the built-in sampler, "
                "or a GPU"
            )

    @contextlib.asynccontextmanager
    async def _probe_adapter(
        self, targets: Sequence[LoRATarget], kind: str
    ) -> AsyncIterator[Parcel]:
        adapts_head = targets[0].group == "train_unembed"
        probe = await asyncio.to_thread(
            lambda: self._storage.adapter(
                "probe", 1, probe_tensors(targets, kind), adapts_head=adapts_head
            )
        )
        self._live.add(probe)
        try:
            yield probe
        finally:
            self._dead.append(probe)


def _refuse_diverged(tensors: Mapping[str, Array]) -> None:
    """They must not reach a server: NaNs stay in the blocks of its cache, and spoil the next request to use those."""
    for name, array in tensors.items():
        if not -_LARGEST <= array.min() <= array.max() <= _LARGEST:
            raise UserError(
                f"{name} holds a NaN, or a value beyond {_LARGEST:g}: training has diverged"
            )
