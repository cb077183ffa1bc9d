"""How PEFT names and shapes LoRA factors on disk, and the config that makes it load ours."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from tinsmith.core.errors import UserError
from tinsmith.core.weights import LANGUAGE_MODEL, LORA_ALPHA
from tinsmith.formats.tensor_files import LazyTensor, read_metadata, write_tensors

CONFIG = "adapter_config.json"
ADAPTER = "adapter_model.safetensors"
PREFIX = "base_model.model."
A, B = ".lora_A.weight", ".lora_B.weight"

_BASE_FINGERPRINT = (
    "tinsmith_base_fingerprint"  # in the tensors' metadata, since PEFT warns of a key in its config
)
_IN_VISION_MODEL, _IN_TEXT_MODEL = f"{LANGUAGE_MODEL}.", "model."


def text_name(name: str) -> str:
    return _moved(name, _IN_VISION_MODEL, _IN_TEXT_MODEL)


def vision_name(name: str) -> str:
    return _moved(name, _IN_TEXT_MODEL, _IN_VISION_MODEL)


def has_vision_names(names: Collection[str]) -> bool:
    """Whether `text_name` changes any of them, in a way that `vision_name` undoes."""
    changed = any(text_name(name) != name for name in names)
    return changed and all(vision_name(text_name(name)) == name for name in names)


def write_adapter(
    folder: Path,
    base_model: str,
    rank: int,
    tensors: Mapping[str, LazyTensor],
    *,
    text_names: bool = False,
    fingerprint: str | None = None,
) -> None:
    # Given the other kind of model, PEFT would adapt the head alone, and at most warn. So the targets include a module
    # that only the other kind has, and that PEFT refuses to adapt.
    guards = [LANGUAGE_MODEL if text_names else "model.layers"] if has_vision_names(tensors) else []
    if text_names:
        tensors = {text_name(name): tensor for name, tensor in tensors.items()}
    (folder / CONFIG).write_text(
        json.dumps(_config(base_model, rank, tensors, guards), indent=2) + "\n"
    )
    write_tensors(
        folder / ADAPTER, _to_peft(tensors), {_BASE_FINGERPRINT: fingerprint} if fingerprint else {}
    )


def base_fingerprint(folder: Path) -> str | None:
    """Returns the fingerprint of an adapter's base model, if we wrote the adapter."""
    return (
        read_metadata(folder / ADAPTER).get(_BASE_FINGERPRINT)
        if (folder / ADAPTER).exists()
        else None
    )


def stacks_of(tensors: Mapping[str, LazyTensor]) -> list[str]:
    """The modules that are stacks of experts."""
    return sorted(
        name.removesuffix(A)
        for name, tensor in tensors.items()
        if name.endswith(A) and len(tensor.shape) == 3
    )


def wrapper_names(stacks: Collection[str]) -> dict[str, str]:
    """PEFT wraps the experts' module once for each of its stacks, with `down_proj`, the last, outermost."""
    names = {}
    for stack in stacks:
        experts, _, leaf = stack.rpartition(".")
        inner = leaf != "down_proj" and f"{experts}.down_proj" in stacks
        names[stack] = f"{experts}.base_layer" if inner else experts
    return names


def _to_peft(tensors: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
    stored = dict(tensors)
    for stack, wrapper in wrapper_names(stacks_of(tensors)).items():
        stored[wrapper + A], stored[wrapper + B] = _flattened(
            stored.pop(stack + A), stored.pop(stack + B)
        )
    return {PREFIX + name: tensor for name, tensor in stored.items()}


def from_peft(
    stored: Mapping[str, LazyTensor], ranks: Mapping[str, int], *, text_names: bool = False
) -> dict[str, LazyTensor]:
    """`ranks` has the rank of each stack of experts, which its factors' shapes do not tell."""
    tensors = {name.removeprefix(PREFIX): tensor for name, tensor in stored.items()}
    if text_names:
        tensors = {vision_name(name): tensor for name, tensor in tensors.items()}
    for stack, wrapper in wrapper_names(ranks).items():
        a, b, rank = tensors.pop(wrapper + A, None), tensors.pop(wrapper + B, None), ranks[stack]
        if not (
            a
            and b
            and len(a.shape) == len(b.shape) == 2
            and a.shape[0] == b.shape[1]
            and a.shape[0] % rank == 0
        ):
            raise UserError(
                f"{ADAPTER} has no pair of factors of rank {rank} for the experts {stack!r}"
            )
        tensors[stack + A], tensors[stack + B] = _stacked(a, b, rank)
    return tensors


def _moved(name: str, old: str, new: str) -> str:
    return new + name.removeprefix(old) if name.startswith(old) else name


def _config(
    base_model: str, rank: int, tensors: Mapping[str, LazyTensor], guards: list[str]
) -> dict[str, Any]:
    # Full names: a short one can also match a vision tower or experts, and PEFT shortens a regex for MoE models.
    stacks = stacks_of(tensors)
    modules = {name.removesuffix(A) for name in tensors if name.endswith(A)}
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_model,
        "r": rank,
        "lora_alpha": LORA_ALPHA,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": sorted(modules.difference(stacks)) + guards,
        **({"target_parameters": stacks} if stacks else {}),
    }


def _flattened(a: LazyTensor, b: LazyTensor) -> tuple[LazyTensor, LazyTensor]:
    """A's rows run expert by expert, but B's columns run rank by rank."""
    (experts, rank, inputs), outputs = a.shape, b.shape[1]
    return (
        LazyTensor((experts * rank, inputs), lambda: a.load().reshape(-1, inputs)),
        LazyTensor(
            (outputs, rank * experts), lambda: b.load().transpose(1, 2, 0).reshape(outputs, -1)
        ),
    )


def _stacked(a: LazyTensor, b: LazyTensor, rank: int) -> tuple[LazyTensor, LazyTensor]:
    experts, inputs, outputs = a.shape[0] // rank, a.shape[1], b.shape[0]
    return (
        LazyTensor((experts, rank, inputs), lambda: a.load().reshape(experts, rank, inputs)),
        LazyTensor(
            (experts, outputs, rank),
            lambda: b.load().reshape(outputs, rank, experts).transpose(2, 0, 1).copy(),
        ),
    )
