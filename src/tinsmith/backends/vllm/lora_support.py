"""Finds the layers on which the servers would not apply an adapter, and the remedy for each."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from tinsmith.backends.vllm import extensions
from tinsmith.backends.vllm.client import VllmRejectedError
from tinsmith.backends.vllm.lease import ReplicaLease
from tinsmith.backends.vllm.replica_pool import ReplicaPool, RequestAffinity
from tinsmith.backends.vllm.self_check import (
    CHECK_PARAMS,
    CHECK_PROMPT,
    layer_pattern,
    logprob_tolerance,
)
from tinsmith.backends.vllm.storage import StoredWeights
from tinsmith.core.model_metadata import LoRATarget, ModelMetadata
from tinsmith.core.training import Array

# Latent attention decodes from a copy of this layer's base weights.
_ABSORBED_LAYER = "kv_b_proj"

# Stores an adapter on the targets for the length of a block. It changes only the layers that match
# the pattern.
StoreSelfCheckAdapter: TypeAlias = Callable[
    [Sequence[LoRATarget], str], AbstractAsyncContextManager[StoredWeights]
]


@dataclass(frozen=True)
class LoraLimitation:
    """A reason why vLLM would not apply part of an adapter, and what the user can do about it."""

    reason: str
    remedy: str


class LoraSupportChecker:
    """Tries each kind of layer once with a small adapter, since vLLM skips some in silence."""

    def __init__(
        self,
        pool: ReplicaPool,
        metadata: ModelMetadata,
        store_self_check_adapter: StoreSelfCheckAdapter,
        *,
        managed: bool,
    ) -> None:
        self._pool = pool
        self._metadata = metadata
        self._store_self_check_adapter = store_self_check_adapter
        self._managed = managed
        self._results: dict[str, LoraLimitation | None] = {}  # by layer pattern
        self._lock = asyncio.Lock()

    async def find_limitations(self, targets: Sequence[LoRATarget]) -> list[LoraLimitation]:
        """Returns each layer group's first limitation, so that one error has every remedy."""
        if not self._pool.server_info.enable_lora:
            return [_missing_flag("--enable-lora")]
        group_by_pattern = {layer_pattern(target): target.group for target in targets}
        limitation_by_group: dict[str, LoraLimitation] = {}
        async with self._lock:
            for pattern, group in group_by_pattern.items():
                if group in limitation_by_group:
                    continue
                if pattern not in self._results:
                    self._results[pattern] = await self._check_layers(pattern, group)
                limitation = self._results[pattern]
                if limitation:
                    limitation_by_group[group] = limitation
        return list(limitation_by_group.values())

    async def _check_layers(self, pattern: str, group: str) -> LoraLimitation | None:
        """Returns why vLLM would not apply an adapter on these layers, or None if it does.

        `group` is the setting that turns their LoRA on, such as `train_mlp`.
        """
        server_info = self._pool.server_info
        remedy = f"train with {group} set to false"
        if pattern.endswith(_ABSORBED_LAYER):
            return LoraLimitation(f"it skips adapters on {pattern} when it decodes", remedy)
        targets = self._targets_to_load(pattern)
        try:
            change = await self._max_logprob_change(targets, pattern)
        except VllmRejectedError as error:
            if "target modules" not in error.reason and "MoE" not in error.reason:
                raise
            if targets[0].stack and not server_info.enable_mixed_moe_lora_format:
                return _missing_flag("--enable-mixed-moe-lora-format")
            if group == "train_unembed" and not self._managed:
                remedy += (
                    f" (or start vLLM with PYTHONPATH={extensions.FOLDER} "
                    f"and --worker-extension-cls {extensions.WORKER_EXTENSION})"
                )
            return LoraLimitation(f"it takes no adapter on {pattern} in this kind of model", remedy)
        if change > logprob_tolerance(server_info.dtype):
            return None
        if server_info.lora_target_modules:
            remedy += " (or start vLLM without --lora-target-modules)"
        return LoraLimitation(f"it ignores adapters on {pattern}", remedy)

    def _targets_to_load(self, pattern: str) -> list[LoRATarget]:
        """Returns the matching targets. vLLM takes a layer's expert stacks only together."""
        parent = pattern.rpartition(".")[0]
        targets = []
        for target in self._metadata.targets:
            own_pattern = layer_pattern(target)
            is_sibling_stack = target.stack and own_pattern.rpartition(".")[0] == parent
            if own_pattern == pattern or is_sibling_stack:
                targets.append(target)
        return targets

    async def _max_logprob_change(self, targets: Sequence[LoRATarget], pattern: str) -> float:
        """Returns how far an adapter on these layers moves a log-probability."""
        affinity = RequestAffinity("", CHECK_PROMPT)
        async with self._store_self_check_adapter(targets, pattern) as adapter:
            adapted = await self._pool.run(affinity, adapter, _self_check_logprobs)
        base = await self._pool.run(affinity, None, _self_check_logprobs)
        return float(np.abs(adapted - base).max())


async def _self_check_logprobs(lease: ReplicaLease) -> Array:
    """Returns the log-probabilities that the leased weights give after `CHECK_PROMPT`."""
    tokens, _ = await lease.generate(CHECK_PROMPT.tolist(), CHECK_PARAMS)
    return np.array([token.logprob for token in tokens])


def _missing_flag(flag: str) -> LoraLimitation:
    return LoraLimitation(f"it was started without {flag}", f"start vLLM with {flag}")
