"""Decides whether weights reach vLLM as an adapter or as a whole model, and keeps them there while they live."""

import asyncio
import logging
import weakref
from collections import deque
from collections.abc import Mapping, Sequence

import numpy as np

from tinsmith.backends.vllm.connection import Rejected
from tinsmith.backends.vllm.fleet import Fleet, Route
from tinsmith.backends.vllm.lease import Lease
from tinsmith.backends.vllm.probes import PROBE_PARAMS, PROBE_PROMPT, kind_of, noise, probe_tensors
from tinsmith.backends.vllm.storage import Parcel, WeightStorage
from tinsmith.core.errors import UserError
from tinsmith.core.model_metadata import ModelMetadata, Target
from tinsmith.core.training import Array
from tinsmith.core.weights import BaseModelInfo, Weights, canonical_name
from tinsmith.formats.parameter_layout import VALUE_NAMES, Layout

logger = logging.getLogger(__name__)

_LARGEST = float(np.finfo(np.float16).max)
_ABSORBED = "kv_b_proj"  # latent attention decodes from a copy of this layer's base weights


class Parcels:
    def __init__(self, fleet: Fleet, storage: WeightStorage, info: BaseModelInfo, metadata: ModelMetadata) -> None:
        self._fleet, self._storage, self._info, self._metadata = fleet, storage, info, metadata
        self._made: weakref.WeakKeyDictionary[Weights, asyncio.Task[Parcel]] = weakref.WeakKeyDictionary()
        self._live: set[Parcel] = set()
        self._dead: deque[Parcel] = deque()  # filled by whichever thread drops the last reference
        self._unloaded: list[Parcel] = []
        self._obstacles: dict[str, str | None] = {}  # for each kind of layer that has been probed
        self._probing = asyncio.Lock()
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
        layout = Layout(spec, self._metadata)
        tensors = {name: array for name, array in layout.checked(weights.tensors) if name not in VALUE_NAMES}
        await asyncio.to_thread(_refuse_diverged, tensors)
        if spec.is_lora:
            if facts.enable_lora and spec.rank > facts.max_lora_rank:
                raise UserError(
                    f"the adapter's rank is {spec.rank}, but vLLM was started with --max-lora-rank "
                    f"{facts.max_lora_rank}. Raise that, or lower the rank"
                )
            heads = [target for target in layout.targets if target.group == "train_unembed"]
            if (obstacle := await self._obstacle(layout.targets)) is None:
                return await asyncio.to_thread(self._storage.adapter, what, spec.rank, tensors, adapts_head=bool(heads))
            if any(f"{head.name}.weight" not in self._metadata.parameters for head in heads):
                raise UserError(
                    f"vLLM cannot apply this adapter: {obstacle}. Nor can it be merged, because it trains an output "
                    "head that this model ties to its embeddings. Train with train_unembed set to false"
                )
            self._check_reloads(f"vLLM cannot apply this adapter: {obstacle}. Nor can it take merged weights")
            if obstacle not in self._warned:
                self._warned.add(obstacle)
                logger.warning("Adapters are merged into whole weights for vLLM, which is slow, because %s.", obstacle)
        else:
            self._check_reloads("vLLM cannot take whole weights")
        return await asyncio.to_thread(self._storage.whole, what, spec, tensors, facts.dtype)

    def _check_reloads(self, refusal: str) -> None:
        facts = self._fleet.facts
        if facts.quantization and canonical_name(facts.root) != self._info.name:
            raise UserError(
                f"{refusal}, as its own files are quantised with {facts.quantization}. Serve the base model"
            )
        # It packs them for its kernel only the first time, and would give wrong answers until it was restarted.
        if facts.device == "cpu" and self._metadata.has_experts:
            raise UserError(f"{refusal}, as it cannot reload experts on a CPU. Use the built-in sampler, or a GPU")

    async def _obstacle(self, targets: Sequence[Target]) -> str | None:
        """Why vLLM would not apply all of an adapter on these layers, or None if it would."""
        if not self._fleet.facts.enable_lora:
            return "it was started without --enable-lora"
        async with self._probing:
            for kind in dict.fromkeys(map(kind_of, targets)):
                if kind not in self._obstacles:
                    self._obstacles[kind] = await self._probe(kind)
                if self._obstacles[kind]:
                    return self._obstacles[kind]
        return None

    async def _probe(self, kind: str) -> str | None:
        """vLLM skips some layers without a word, so each kind must be seen to change the output."""
        if kind.endswith(_ABSORBED):
            return f"it skips adapters on {kind} when it decodes"

        async def measure(lease: Lease) -> Array:
            tokens, _ = await lease.ask(PROBE_PROMPT.tolist(), PROBE_PARAMS)
            return np.array([token.logprob for token in tokens])

        # vLLM takes the stacks of a layer's experts only together.
        owner = kind.rpartition(".")[0]
        targets = [
            target
            for target in self._metadata.targets
            if kind_of(target) == kind or (target.stack and kind_of(target).rpartition(".")[0] == owner)
        ]
        heads = targets[0].group == "train_unembed"
        probe = await asyncio.to_thread(
            lambda: self._storage.adapter("probe", 1, probe_tensors(targets, kind), adapts_head=heads)
        )
        self._live.add(probe)
        route = Route("", PROBE_PROMPT)
        try:
            change = await self._fleet.run(route, probe, measure) - await self._fleet.run(route, None, measure)
        except Rejected as error:
            if "target modules" not in error.reason and "MoE" not in error.reason:
                raise
            if targets[0].stack and not self._fleet.facts.enable_mixed_moe_lora_format:
                return "it was started without --enable-mixed-moe-lora-format"
            return f"it takes no adapter on {kind} in this kind of model"
        finally:
            self._dead.append(probe)
        return None if np.abs(change).max() > noise(self._fleet.facts.dtype) else f"it ignores adapters on {kind}"


def _refuse_diverged(tensors: Mapping[str, Array]) -> None:
    """They must not reach a server: NaNs stay in the blocks of its cache, and spoil the next request to use those."""
    for name, array in tensors.items():
        if not -_LARGEST <= array.min() <= array.max() <= _LARGEST:
            raise UserError(f"{name} holds a NaN, or a value beyond {_LARGEST:g}: training has diverged")
