"""Finds the layers on which the servers would not apply an adapter, and says what the user can do about each."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass

import numpy as np

from tinsmith.backends.vllm import extensions
from tinsmith.backends.vllm.client import Rejected
from tinsmith.backends.vllm.lease import Lease
from tinsmith.backends.vllm.probes import PROBE_PARAMS, PROBE_PROMPT, kind_of, noise
from tinsmith.backends.vllm.replica_pool import Fleet, Route
from tinsmith.backends.vllm.storage import Parcel
from tinsmith.core.model_metadata import LoRATarget, ModelMetadata
from tinsmith.core.training import Array

_ABSORBED = "kv_b_proj"  # latent attention decodes from a copy of this layer's base weights

ProbeAdapter = Callable[[Sequence[LoRATarget], str], AbstractAsyncContextManager[Parcel]]


@dataclass(frozen=True)
class Obstacle:
    reason: str
    remedy: str


class ObstacleFinder:
    """`probe_adapter` stores an adapter on the given targets, which changes only the layers of the given kind."""

    def __init__(
        self, fleet: Fleet, metadata: ModelMetadata, probe_adapter: ProbeAdapter, *, managed: bool
    ) -> None:
        self._fleet = fleet
        self._metadata = metadata
        self._probe_adapter = probe_adapter
        self._managed = managed
        self._by_kind: dict[str, Obstacle | None] = {}
        self._probing = asyncio.Lock()

    async def find(self, targets: Sequence[LoRATarget]) -> list[Obstacle]:
        """Returns the first obstacle in each group of these layers, so that one refusal gives every remedy."""
        if not self._fleet.facts.enable_lora:
            return [
                Obstacle("it was started without --enable-lora", "start vLLM with --enable-lora")
            ]
        groups = {kind_of(target): target.group for target in targets}
        by_group: dict[str, Obstacle] = {}
        async with self._probing:
            for kind, group in groups.items():
                if group in by_group:
                    continue
                if kind not in self._by_kind:
                    self._by_kind[kind] = await self._probe(kind, group)
                obstacle = self._by_kind[kind]
                if obstacle:
                    by_group[group] = obstacle
        return list(by_group.values())

    async def _probe(self, kind: str, group: str) -> Obstacle | None:
        """vLLM skips some layers without a word, so each kind must be seen to change the output."""
        facts = self._fleet.facts
        remedy = f"train with {group} set to false"
        if kind.endswith(_ABSORBED):
            return Obstacle(f"it skips adapters on {kind} when it decodes", remedy)
        targets = self._targets_with(kind)
        try:
            change = await self._largest_change(targets, kind)
        except Rejected as error:
            if "target modules" not in error.reason and "MoE" not in error.reason:
                raise
            if targets[0].stack and not facts.enable_mixed_moe_lora_format:
                flag = "--enable-mixed-moe-lora-format"
                return Obstacle(f"it was started without {flag}", f"start vLLM with {flag}")
            if group == "train_unembed" and not self._managed:
                remedy += (
                    f" (or start vLLM with PYTHONPATH={extensions.FOLDER} "
                    f"and --worker-extension-cls {extensions.WORKER_EXTENSION})"
                )
            return Obstacle(f"it takes no adapter on {kind} in this kind of model", remedy)
        if change > noise(facts.dtype):
            return None
        if facts.lora_target_modules:
            remedy += " (or start vLLM without --lora-target-modules)"
        return Obstacle(f"it ignores adapters on {kind}", remedy)

    def _targets_with(self, kind: str) -> list[LoRATarget]:
        """vLLM takes the stacks of a layer's experts only together."""
        owner = kind.rpartition(".")[0]
        return [
            target
            for target in self._metadata.targets
            if kind_of(target) == kind
            or (target.stack and kind_of(target).rpartition(".")[0] == owner)
        ]

    async def _largest_change(self, targets: Sequence[LoRATarget], kind: str) -> float:
        """Returns how far an adapter on this kind of layer moves a log-probability."""
        route = Route("", PROBE_PROMPT)
        async with self._probe_adapter(targets, kind) as probe:
            adapted = await self._fleet.run(route, probe, _probe_logprobs)
        base = await self._fleet.run(route, None, _probe_logprobs)
        return float(np.abs(adapted - base).max())


async def _probe_logprobs(lease: Lease) -> Array:
    tokens, _ = await lease.ask(PROBE_PROMPT.tolist(), PROBE_PARAMS)
    return np.array([token.logprob for token in tokens])
