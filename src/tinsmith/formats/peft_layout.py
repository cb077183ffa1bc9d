"""Converts LoRA factors to and from the names and shapes that PEFT has on disk."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from tinsmith.core.errors import UserError
from tinsmith.core.training import Array
from tinsmith.core.weights import LANGUAGE_MODEL, ModelSpec
from tinsmith.formats.tensor_files import LazyTensor, read_metadata, write_tensors

CONFIG = "adapter_config.json"
ADAPTER = "adapter_model.safetensors"
PREFIX = "base_model.model."  # PEFT puts this before the name of every tensor.
# The name of a factor is its module's name, followed by one of these.
LORA_A = ".lora_A.weight"
LORA_B = ".lora_B.weight"

# This key is in the tensors' metadata, because PEFT warns of an unknown key in its config.
_BASE_FINGERPRINT = "tinsmith_base_fingerprint"
_BASE_QUANTIZATION = "tinsmith_base_quantization"
_VISION_PREFIX = f"{LANGUAGE_MODEL}."
_TEXT_PREFIX = "model."


def text_name(name: str) -> str:
    """Returns the name that a layer of a vision model has in the text-only model."""
    return _replace_prefix(name, _VISION_PREFIX, _TEXT_PREFIX)


def vision_name(name: str) -> str:
    """Returns the name that a layer of a text-only model has in the vision model."""
    return _replace_prefix(name, _TEXT_PREFIX, _VISION_PREFIX)


def has_vision_names(names: Collection[str]) -> bool:
    """Returns whether `text_name` changes any of the names, in a way that `vision_name` undoes."""
    changes_any = any(text_name(name) != name for name in names)
    return changes_any and all(vision_name(text_name(name)) == name for name in names)


def write_adapter(
    folder: Path,
    base_model: str,
    spec: ModelSpec,
    tensors: Mapping[str, LazyTensor],
    *,
    text_names: bool = False,
    fingerprint: str | None = None,
    quantization: str | None = None,
) -> None:
    """Writes an adapter that PEFT loads, from factors with the names and shapes of `Weights`.

    With `text_names`, the adapter of a vision model is written for its text-only model.
    """
    # If a vision model's adapter were loaded into the text-only model, or the reverse, PEFT would
    # adapt the head alone, and at most warn. To make that an error, the targets include a module
    # that only the wrong model has, and that PEFT refuses to adapt.
    guard_modules = []
    if has_vision_names(tensors):
        guard_modules.append(LANGUAGE_MODEL if text_names else "model.layers")
    if text_names:
        tensors = {text_name(name): tensor for name, tensor in tensors.items()}
    config = _adapter_config(base_model, spec, tensors, guard_modules)
    (folder / CONFIG).write_text(json.dumps(config, indent=2) + "\n")
    provenance = {_BASE_FINGERPRINT: fingerprint, _BASE_QUANTIZATION: quantization}
    metadata = {key: value for key, value in provenance.items() if value}
    write_tensors(folder / ADAPTER, _to_peft(tensors), metadata)


def base_fingerprint(folder: Path) -> str | None:
    """Returns the fingerprint of an adapter's base model, if Tinsmith wrote the adapter."""
    return _metadata(folder).get(_BASE_FINGERPRINT)


def base_quantization(folder: Path) -> str | None:
    """Returns the quantization that an adapter was trained with, if Tinsmith wrote the adapter."""
    return _metadata(folder).get(_BASE_QUANTIZATION)


def _metadata(folder: Path) -> Mapping[str, str]:
    return read_metadata(folder / ADAPTER) if (folder / ADAPTER).exists() else {}


def expert_stacks(tensors: Mapping[str, LazyTensor]) -> list[str]:
    """Returns the modules whose factors have a leading axis of experts."""
    return sorted(
        name.removesuffix(LORA_A)
        for name, tensor in tensors.items()
        if name.endswith(LORA_A) and len(tensor.shape) == 3
    )


def from_peft(
    stored: Mapping[str, LazyTensor], stack_ranks: Mapping[str, int], *, text_names: bool = False
) -> dict[str, LazyTensor]:
    """Converts the tensors of PEFT's file to the names and shapes that `Weights` has.

    `stack_ranks` has the rank of each stack of experts, which the stored shapes do not reveal.
    """
    tensors = {name.removeprefix(PREFIX): tensor for name, tensor in stored.items()}
    if text_names:
        tensors = {vision_name(name): tensor for name, tensor in tensors.items()}
    for stack, wrapper in _wrapper_names(stack_ranks).items():
        rank = stack_ranks[stack]
        a = tensors.pop(wrapper + LORA_A, None)
        b = tensors.pop(wrapper + LORA_B, None)
        if a is None or b is None or not _are_flattened_experts(a, b, rank):
            raise UserError(
                f"{ADAPTER} has no pair of factors of rank {rank} for the experts {stack!r}"
            )
        tensors[stack + LORA_A], tensors[stack + LORA_B] = _unflatten_experts(a, b, rank)
    return tensors


def _to_peft(tensors: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
    stored = dict(tensors)
    for stack, wrapper in _wrapper_names(expert_stacks(tensors)).items():
        a = stored.pop(stack + LORA_A)
        b = stored.pop(stack + LORA_B)
        stored[wrapper + LORA_A], stored[wrapper + LORA_B] = _flatten_experts(a, b)
    return {PREFIX + name: tensor for name, tensor in stored.items()}


def _wrapper_names(stacks: Collection[str]) -> dict[str, str]:
    """Returns the module under which PEFT stores the factors of each stack of experts.

    PEFT wraps the experts' module once for each adapted stack. The wrapper for `down_proj` is the
    outermost, and has the other one as its `base_layer`.
    """
    names = {}
    for stack in stacks:
        experts, _, parameter = stack.rpartition(".")
        is_inner = parameter != "down_proj" and f"{experts}.down_proj" in stacks
        names[stack] = f"{experts}.base_layer" if is_inner else experts
    return names


def _replace_prefix(name: str, old: str, new: str) -> str:
    return new + name.removeprefix(old) if name.startswith(old) else name


def _adapter_config(
    base_model: str, spec: ModelSpec, tensors: Mapping[str, LazyTensor], guard_modules: list[str]
) -> dict[str, Any]:
    stacks = expert_stacks(tensors)
    modules = {name.removesuffix(LORA_A) for name in tensors if name.endswith(LORA_A)}
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_model,
        "r": spec.rank,
        # Some readers take only an integer, which is what PEFT declares.
        "lora_alpha": int(spec.alpha) if spec.alpha % 1 == 0 else spec.alpha,
        "use_rslora": spec.use_rslora,
        "lora_dropout": 0.0,
        "bias": "none",
        # The names are in full. A short one could also match a vision tower or experts, and for
        # MoE models PEFT shortens a regular expression.
        "target_modules": sorted(modules.difference(stacks)) + guard_modules,
    }
    if stacks:
        config["target_parameters"] = stacks
    return config


def _flatten_experts(a: LazyTensor, b: LazyTensor) -> tuple[LazyTensor, LazyTensor]:
    """Converts a stack's factors to PEFT's matrices.

    A goes from [experts, rank, in] to [experts * rank, in], with its rows grouped by expert.
    B goes from [experts, out, rank] to [out, rank * experts], with its columns grouped by rank.
    """
    num_experts, rank, in_features = a.shape
    out_features = b.shape[1]
    a_shape = (num_experts * rank, in_features)
    b_shape = (out_features, rank * num_experts)
    flat_a = LazyTensor(a_shape, lambda: a.load().reshape(a_shape))
    flat_b = LazyTensor(b_shape, lambda: b.load().transpose(1, 2, 0).reshape(b_shape))
    return flat_a, flat_b


def _are_flattened_experts(a: LazyTensor, b: LazyTensor, rank: int) -> bool:
    if len(a.shape) != 2 or len(b.shape) != 2:
        return False
    return a.shape[0] == b.shape[1] and a.shape[0] % rank == 0


def _unflatten_experts(a: LazyTensor, b: LazyTensor, rank: int) -> tuple[LazyTensor, LazyTensor]:
    """Does the reverse of `_flatten_experts`."""
    num_experts = a.shape[0] // rank
    in_features = a.shape[1]
    out_features = b.shape[0]

    def load_b() -> Array:
        by_rank = b.load().reshape(out_features, rank, num_experts)
        return by_rank.transpose(2, 0, 1).copy()

    a_shape = (num_experts, rank, in_features)
    stacked_a = LazyTensor(a_shape, lambda: a.load().reshape(a_shape))
    stacked_b = LazyTensor((num_experts, out_features, rank), load_b)
    return stacked_a, stacked_b
