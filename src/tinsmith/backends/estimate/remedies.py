"""Searches for the fewest changes of settings with which a workload fits."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from tinsmith.backends.estimate.footprint import Footprint
from tinsmith.core.errors import UserError
from tinsmith.core.memory import Remedy, Workload, rounded_down
from tinsmith.core.options import ModelOptions
from tinsmith.core.weights import ModelSpec

_MAX_REMEDIES = 5
_ENOUGH_REMEDIES = 2  # With this many, none is looked for that takes more changes.
_MAX_CHANGES = 4
_LOWER_RANKS = (64, 32, 16, 8)
_WORKER_COUNTS = (2, 4, 8, 16, 32, 64)

# Returns the footprint of base models and their workload. It raises `UserError` if they conflict,
# and `ValueError` if a model cannot be held as they ask.
Measure = Callable[[Sequence[ModelOptions], Workload], Footprint]


class _Change(NamedTuple):
    """A change of settings, as a run's keys and as a server's flags spell it."""

    keys: str
    flags: str = ""
    options: Mapping[str, Any] = {}  # The fields of `ModelOptions` that it sets.
    backend_config: Mapping[str, Any] = {}
    spec: Mapping[str, Any] = {}  # The fields of each `ModelSpec` that it sets.
    remark: str = ""


def find_remedies(
    models: Sequence[ModelOptions], footprint: Footprint, measure: Measure
) -> list[Remedy]:
    """Returns ways to make the work fit, of which none has a change that it can do without."""
    kinds: list[list[_Change] | None] = [*_kinds_of_change(models[0], footprint)]
    if not footprint.workload.is_server:
        kinds.append(None)  # This stands for shorter sequences, whose length depends on the rest.
    found: dict[frozenset[int], Remedy] = {}
    for count in range(1, _MAX_CHANGES + 1):
        for indices in map(frozenset, itertools.combinations(range(len(kinds)), count)):
            if any(indices > fewer for fewer in found):
                continue
            chosen = [kinds[index] for index in sorted(indices)]
            shorten = None in chosen
            for changes in itertools.product(*filter(None, chosen)):
                with contextlib.suppress(UserError, ValueError):  # The settings may conflict.
                    remedy = _try(models, footprint.workload, changes, measure, shorten=shorten)
                    if remedy:
                        found[indices] = remedy
                        break
        if len(found) >= _ENOUGH_REMEDIES:
            break
    return list(found.values())[:_MAX_REMEDIES]


def _kinds_of_change(options: ModelOptions, footprint: Footprint) -> Iterator[list[_Change]]:
    """Yields each kind of change that applies, as its degrees from the mildest on."""
    model = footprint.model
    settings = footprint.share.settings
    if model.dtype == torch.float32:
        yield [_Change("dtype=bfloat16", "--dtype bfloat16", {"dtype": "bfloat16"})]
    if not model.info.is_four_bit:
        yield [_Change("quantization=nf4", "--quantization nf4", {"quantization": "nf4"})]
    if model.has_vision_tower and footprint.workload.is_server:
        yield [_Change("", "--language-model-only", {"language_model_only": True})]
    if settings.gradient_checkpointing is False:
        keys = "backend_config.gradient_checkpointing=auto"
        yield [_Change(keys, backend_config={"gradient_checkpointing": "auto"})]
    if settings.kv_cache_tokens:
        words = "no kv_cache_tokens"
        yield [_Change(words, words, backend_config={"kv_cache_tokens": None})]
    if footprint.workload.trained and not footprint.workload.has_fixed_specs:
        yield from _lora_changes(footprint.workload.trained[0])
    trains = footprint.workload.trained or footprint.workload.is_server
    if trains and options.backend != "megatron" and not footprint.device.on_cpu:
        yield _more_gpus(options, footprint)


def _lora_changes(spec: ModelSpec) -> Iterator[list[_Change]]:
    ranks = [rank for rank in _LOWER_RANKS if rank < spec.rank]
    if not spec.is_lora:
        ranks = [rank for rank in _LOWER_RANKS if rank <= ModelSpec.rank]
    remark = "" if spec.is_lora else "LoRA"
    if ranks:
        yield [_Change(f"lora.rank={rank}", spec={"rank": rank}, remark=remark) for rank in ranks]
    if spec.is_lora and spec.train_attn and spec.train_mlp:
        yield [_Change("lora.train_mlp=false", spec={"train_mlp": False})]


def _more_gpus(options: ModelOptions, footprint: Footprint) -> list[_Change]:
    """Returns FSDP on more and more workers, and then the same with vLLM if it may be needed."""
    workload = footprint.workload
    workers = getattr(footprint.share.settings, "world_size", 1)
    plain = []
    with_vllm = []
    for count in _WORKER_COUNTS:
        if count <= workers:
            continue
        remark = f"on each of {count} such GPUs"
        change = _Change(
            f"backend=fsdp backend_config.workers={count}",
            f"--backend fsdp --backend-config '{{\"workers\": {count}}}'",
            {"backend": "fsdp"},
            {"workers": count},
            remark=f"{remark}, with more to sample on" if workload.samples else remark,
        )
        plain.append(change)
        if workload.samples and not (workload.is_server or options.inference_config):
            with_vllm.append(
                change._replace(
                    keys=f"{change.keys} inference_config.replicas=1",
                    options={"backend": "fsdp", "inference_config": {"replicas": 1}},
                    remark=f"{remark}; vLLM needs others",
                )
            )
    return plain + with_vllm


def _try(
    models: Sequence[ModelOptions],
    workload: Workload,
    changes: Sequence[_Change],
    measure: Measure,
    *,
    shorten: bool,
) -> Remedy | None:
    """Returns the remedy that makes these changes, or None if the work would still not fit."""
    for change in changes:
        models = _changed_models(models, change)
        workload = _changed_workload(workload, change)
    footprint = measure(models, workload)
    settings = [change.flags if workload.is_server else change.keys for change in changes]
    remarks = [change.remark for change in changes]
    tokens = workload.longest
    if shorten:
        assert workload.limit_length
        tokens = rounded_down(min(footprint.longest(), tokens))
        limit = workload.limit_length(tokens)
        if not limit:
            return None
        settings.append(limit.setting)
        remarks.append(limit.remark)
    if not footprint.fits(tokens):
        return None
    return Remedy(
        " ".join(settings), footprint.smallest_device(tokens), "; ".join(filter(None, remarks))
    )


def _changed_models(models: Sequence[ModelOptions], change: _Change) -> list[ModelOptions]:
    changed = []
    for options in models:
        fields = dict(change.options)
        if options.quantization != models[0].quantization:  # A teacher may have a key of its own.
            fields.pop("quantization", None)
        backend_config = {**options.backend_config, **change.backend_config}
        changed.append(dataclasses.replace(options, backend_config=backend_config, **fields))
    return changed


def _changed_workload(workload: Workload, change: _Change) -> Workload:
    def changed(specs: Sequence[ModelSpec]) -> tuple[ModelSpec, ...]:
        return tuple(dataclasses.replace(spec, **change.spec) for spec in specs)

    return dataclasses.replace(
        workload, trained=changed(workload.trained), sampled=changed(workload.sampled)
    )
