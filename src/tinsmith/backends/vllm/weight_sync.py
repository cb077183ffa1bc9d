"""Writes each version of the weights for vLLM, as an adapter or a full model, and frees it."""

import asyncio
import contextlib
import logging
import weakref
from collections import deque
from collections.abc import AsyncIterator, Mapping, Sequence

import numpy as np

from tinsmith.backends.vllm.lora_support import LoraLimitation, LoraSupportChecker
from tinsmith.backends.vllm.replica import start_detached
from tinsmith.backends.vllm.replica_pool import ReplicaPool
from tinsmith.backends.vllm.self_check import CHECK_SPEC, make_self_check_adapter
from tinsmith.backends.vllm.storage import StoredWeights, WeightStorage
from tinsmith.core.errors import UserError
from tinsmith.core.model_metadata import LoRATarget, ModelMetadata
from tinsmith.core.training import Array
from tinsmith.core.weights import BaseModelInfo, Weights, canonical_name
from tinsmith.formats.parameter_layout import VALUE_HEAD_NAMES, ParameterLayout
from tinsmith.formats.peft_layout import LORA_A, LORA_B

logger = logging.getLogger(__name__)

_MAX_WEIGHT = float(np.finfo(np.float16).max)


class WeightSync:
    """Keeps a stored copy of each `Weights` for the servers, for as long as that object lives."""

    def __init__(
        self,
        pool: ReplicaPool,
        storage: WeightStorage,
        base_model: BaseModelInfo,
        metadata: ModelMetadata,
        *,
        managed: bool,
    ) -> None:
        """`managed` says that Tinsmith started the servers, which changes the advice in errors."""
        self._pool = pool
        self._storage = storage
        self._base_model = base_model
        self._metadata = metadata
        self._writes: weakref.WeakKeyDictionary[Weights, asyncio.Task[StoredWeights]] = (
            weakref.WeakKeyDictionary()
        )
        self._in_use: set[StoredWeights] = set()
        # Whichever thread drops the last reference to a `Weights` appends to this.
        self._to_unload: deque[StoredWeights] = deque()
        self._to_delete: list[StoredWeights] = []
        self._lora_support = LoraSupportChecker(
            pool, metadata, self._store_self_check_adapter, managed=managed
        )
        self._logged_merge_reasons: set[str] = set()

    async def ensure_stored(self, weights: Weights | None) -> StoredWeights | None:
        """Returns the stored copy, which the first caller writes. The base model needs none.

        Raises `UserError` if the servers could not sample from these weights exactly.
        """
        if weights is None:
            return None
        if weights not in self._writes:
            self._writes[weights] = start_detached(self._write_and_track(weights))
        return await asyncio.shield(self._writes[weights])

    async def collect_garbage(self, *, everything: bool = False) -> None:
        """Unloads the weights that nothing refers to, or with `everything` all of them.

        Their files are deleted only by the next call, because vLLM dies if a request that it has
        yet to abort needs them.
        """
        while self._to_delete:
            await asyncio.to_thread(self._storage.delete, self._to_delete.pop())
        if everything:
            self._to_unload.extend(self._in_use)
        while self._to_unload:
            stored = self._to_unload.popleft()
            if stored in self._in_use:
                for replica in self._pool.replicas:
                    await replica.release(stored)
                self._in_use.remove(stored)
                self._to_delete.append(stored)

    async def _write_and_track(self, weights: Weights) -> StoredWeights:
        try:
            stored = await self._write(weights)
        except BaseException:
            del self._writes[weights]  # A disk that is full now may have space next time.
            raise
        self._in_use.add(stored)
        weakref.finalize(weights, self._to_unload.append, stored)
        return stored

    async def _write(self, weights: Weights) -> StoredWeights:
        """Writes an adapter if vLLM would apply all of it, and otherwise a full model."""
        spec = weights.spec
        suffix = f"v{weights.version}"
        layout = ParameterLayout(spec, self._metadata)
        tensors = {
            name: array
            for name, array in layout.validated(weights.tensors)
            if name not in VALUE_HEAD_NAMES
        }
        await asyncio.to_thread(_reject_diverged, tensors)
        if spec.is_lora:
            self._check_rank(spec.rank)
            heads = [target for target in layout.targets if target.group == "train_unembed"]
            limitations = await self._lora_support.find_limitations(layout.targets)
            if not limitations:
                tensors |= _zero_sibling_stacks(layout.targets, self._metadata, spec.rank)
                return await asyncio.to_thread(
                    self._storage.write_adapter, suffix, spec, tensors, adapts_head=bool(heads)
                )
            self._check_can_merge(limitations, heads)
        else:
            self._check_can_reload("vLLM cannot take whole weights")
        dtype = self._pool.server_info.dtype
        return await asyncio.to_thread(self._storage.write_full_model, suffix, spec, tensors, dtype)

    def _check_rank(self, rank: int) -> None:
        server_info = self._pool.server_info
        if server_info.enable_lora and rank > server_info.max_lora_rank:
            raise UserError(
                f"the adapter's rank is {rank}, but vLLM was started with --max-lora-rank "
                f"{server_info.max_lora_rank}. Raise that, or lower the rank"
            )

    def _check_can_merge(
        self, limitations: Sequence[LoraLimitation], heads: Sequence[LoRATarget]
    ) -> None:
        """Raises `UserError` unless merging the adapter into a full model keeps all of it."""
        server_info = self._pool.server_info
        reasons = "; ".join(limitation.reason for limitation in limitations)
        problem = f"vLLM cannot apply this adapter: {reasons}"
        # The trainer adds an adapter's output to the base layer's. In a sum of their weights, any
        # change below about 0.2% of a weight rounds away in bfloat16, and early in a run that is
        # nearly every change.
        if server_info.dtype != "float32" or server_info.quantization:
            precision = server_info.quantization or server_info.dtype
            remedies = " and ".join(limitation.remedy for limitation in limitations)
            raise UserError(
                f"{problem}. Nor can it be merged, because weights in {precision} would "
                f"round away a small update. Either {remedies}, or use the built-in sampler"
            )
        if any(f"{head.name}.weight" not in self._metadata.parameters for head in heads):
            raise UserError(
                f"{problem}. Nor can it be merged, because it trains an output head that this "
                "model ties to its embeddings. Train with train_unembed set to false"
            )
        self._check_can_reload(f"{problem}. Nor can it take merged weights")
        if reasons not in self._logged_merge_reasons:
            self._logged_merge_reasons.add(reasons)
            logger.warning(
                "Adapters are merged into whole weights for vLLM, which is slow, because %s.",
                reasons,
            )

    def _check_can_reload(self, problem: str) -> None:
        """Raises a `UserError` that begins with `problem` if vLLM cannot reload a full model."""
        server_info = self._pool.server_info
        serves_other_checkpoint = canonical_name(server_info.model_path) != self._base_model.name
        if server_info.quantization and serves_other_checkpoint:
            raise UserError(
                f"{problem}, as its own files are quantised with {server_info.quantization}. "
                "Serve the base model"
            )
        # vLLM packs the experts for its CPU kernel only the first time. After a reload it would
        # give wrong answers until it was restarted.
        if server_info.device == "cpu" and self._metadata.has_experts:
            raise UserError(
                f"{problem}, as it cannot reload experts on a CPU. "
                "Use the built-in sampler, or a GPU"
            )

    @contextlib.asynccontextmanager
    async def _store_self_check_adapter(
        self, targets: Sequence[LoRATarget], pattern: str
    ) -> AsyncIterator[StoredWeights]:
        """Stores a self-check adapter for the length of the block, for `LoraSupportChecker`."""

        def write() -> StoredWeights:
            tensors = make_self_check_adapter(targets, pattern)
            adapts_head = targets[0].group == "train_unembed"
            return self._storage.write_adapter(
                "probe", CHECK_SPEC, tensors, adapts_head=adapts_head
            )

        adapter = await asyncio.to_thread(write)
        self._in_use.add(adapter)
        try:
            yield adapter
        finally:
            self._to_unload.append(adapter)


def _zero_sibling_stacks(
    adapted: Sequence[LoRATarget], metadata: ModelMetadata, rank: int
) -> dict[str, Array]:
    """Returns factors of zeros for a layer's other stacks of experts, which vLLM needs too."""
    names = {target.name for target in adapted}
    experts = {target.name.rpartition(".")[0] for target in adapted if target.stack}
    zeros: dict[str, Array] = {}
    for name, _, in_features, out_features, stack in metadata.targets:
        if stack and name not in names and name.rpartition(".")[0] in experts:
            zeros[name + LORA_A] = np.zeros((*stack, rank, in_features), np.float32)
            zeros[name + LORA_B] = np.zeros((*stack, out_features, rank), np.float32)
    return zeros


def _reject_diverged(tensors: Mapping[str, Array]) -> None:
    """Raises `UserError` for weights that hold a NaN or a value beyond fp16's range.

    On a server, NaNs stay in the KV cache's blocks and spoil the next request that uses those.
    """
    for name, array in tensors.items():
        if not -_MAX_WEIGHT <= array.min() <= array.max() <= _MAX_WEIGHT:
            raise UserError(
                f"{name} holds a NaN, or a value beyond {_MAX_WEIGHT:g}: training has diverged"
            )
