"""Reads a PEFT LoRA folder that was made elsewhere, as an adapter of ours that computes the same."""

import contextlib
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, TypeVar

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, FiniteFloat

from tinsmith.core.errors import UserError
from tinsmith.core.limits import MAX_RANK
from tinsmith.core.training import Array
from tinsmith.core.weights import LAYER_GROUPS, LORA_ALPHA, BaseLayers, ModelSpec
from tinsmith.formats import checksums
from tinsmith.formats.json_files import read_json
from tinsmith.formats.peft_layout import (
    ADAPTER,
    CONFIG,
    PREFIX,
    A,
    B,
    from_peft,
    text_name,
    vision_name,
)
from tinsmith.formats.tensor_files import LazyTensor, open_tensors

T = TypeVar("T")

_STACKS = ("gate_up_proj", "up_proj", "down_proj")
# The other ways to start change the base model's weights too.
_PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal")
# These only steer training, or choose layers, which the tensors show. Any other setting that is on is refused.
_HARMLESS = {
    *(
        "auto_mapping",
        "base_model_name_or_path",
        "inference_mode",
        "peft_version",
        "revision",
        "task_type",
    ),
    *(
        "target_modules",
        "exclude_modules",
        "layers_to_transform",
        "layers_pattern",
        "ensure_weight_tying",
    ),
    *(
        "eva_config",
        "fan_in_fan_out",
        "lora_dropout",
        "megatron_core",
        "qalora_group_size",
        "runtime_config",
    ),
}


class _Kind(BaseModel):
    peft_type: str


class _Base(BaseModel):
    base_model_name_or_path: str | None = None


class _Config(_Kind):
    model_config = ConfigDict(extra="allow")

    r: int = Field(ge=1)
    lora_alpha: FiniteFloat
    use_rslora: bool | None = None
    rank_pattern: dict[str, Annotated[int, Field(ge=1)]] | None = None
    alpha_pattern: dict[str, FiniteFloat] | None = None
    target_parameters: list[str] | None = None
    bias: str | None = None
    init_lora_weights: bool | str | None = None

    def rank(self, module: str) -> int:
        return _first_match(self.rank_pattern, module, self.r)

    def scale(self, module: str) -> float:
        rank = self.rank(module)
        return _first_match(self.alpha_pattern, module, self.lora_alpha) / (
            math.sqrt(rank) if self.use_rslora else rank
        )


@contextlib.contextmanager
def open_adapter(
    folder: Path, base: BaseLayers
) -> Iterator[tuple[ModelSpec, dict[str, LazyTensor]]]:
    """The tensors are laid out as in `Weights`. Their values are checked as they load, within the context."""
    config = _read_config(folder / CONFIG)
    if not (folder / ADAPTER).exists() and (folder / "adapter_model.bin").exists():
        raise UserError(
            f"adapter_model.bin is a pickle, which is never opened. Save the adapter as {ADAPTER}"
        )
    with open_tensors(folder / ADAPTER) as stored:
        checksums.verify(folder / ADAPTER)
        factors = _factors(stored, base)
        ranks = {stack: config.rank(stack) for stack in _stacks(config, factors)}
        factors = from_peft(factors, ranks)
        modules = _acting_modules(factors, base)
        rank = max(map(config.rank, modules.values()))
        if rank > MAX_RANK:
            raise UserError(f"{CONFIG}: rank {rank} is above the limit of {MAX_RANK}")
        tensors: dict[str, LazyTensor] = {}
        for name, module in modules.items():
            _check_pair(module, factors, config.rank(module), axes=3 if module in ranks else 2)
            scale = config.scale(module) * rank / LORA_ALPHA
            tensors[name + A] = _converted(module + A, factors[module + A], -2, rank, 1)
            tensors[name + B] = _converted(module + B, factors[module + B], -1, rank, scale)
        groups = {base.groups[name] for name in modules}
        yield (
            ModelSpec(
                rank, modules=tuple(modules), **{group: group in groups for group in LAYER_GROUPS}
            ),
            tensors,
        )


def stated_rank(folder: Path) -> int:
    """The config's `r`, which some layers may depart from."""
    return _read_config(folder / CONFIG).r


def stated_ranks(folder: Path) -> set[int]:
    """Returns each rank that the config gives to any layer."""
    config = _read_config(folder / CONFIG)
    return {config.r, *(config.rank_pattern or {}).values()}


def stated_base(folder: Path) -> str | None:
    return read_json(folder / CONFIG, _Base).base_model_name_or_path


def _read_config(file: Path) -> _Config:
    if (kind := read_json(file, _Kind).peft_type) != "LORA":
        raise UserError(f"{CONFIG}: peft_type is {kind!r}, and only 'LORA' is offered")
    config = read_json(file, _Config)
    refused = {
        name: value
        for name, value in (config.model_extra or {}).items()
        if value and name not in _HARMLESS
    }
    if config.bias not in (None, "none"):
        refused["bias"] = config.bias
    if config.init_lora_weights not in _PLAIN_STARTS:
        refused["init_lora_weights"] = config.init_lora_weights
    for name, value in refused.items():
        raise UserError(
            f"{CONFIG}: {name[:80]}={value!r:.80} is not offered. "
            "Only plain LoRA on an unchanged base is"
        )
    return config


def _first_match(patterns: Mapping[str, T] | None, module: str, default: T) -> T:
    for pattern, value in (patterns or {}).items():
        try:
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return value
        except re.error as error:
            raise UserError(
                f"{CONFIG}: {pattern!r:.80} is not a regular expression: {error.msg}"
            ) from error
    return default


def _own_name(module: str, base: BaseLayers) -> str | None:
    """The base model's name for the layer, if LoRA reaches it."""
    if module.rpartition(".")[2] == "unembed_tokens":  # hosted Tinker's name
        return next(name for name, group in base.groups.items() if group == "train_unembed")
    return next(
        (name for name in (module, vision_name(module), text_name(module)) if name in base.groups),
        None,
    )


def _acting_modules(factors: Mapping[str, LazyTensor], base: BaseLayers) -> dict[str, str]:
    """From the base model's name to the file's. A layer out of reach is left out if its B is zero: it does nothing."""
    modules: dict[str, str] = {}
    for module in sorted({name.rpartition(".lora_")[0] for name in factors}):
        if module.endswith((".experts", ".base_layer")):
            raise UserError(
                f"{ADAPTER} adapts {module!r}, "
                f"but target_parameters in {CONFIG} does not say which part"
            )
        for factor in (module + A, module + B):
            if factor not in factors:
                raise UserError(f"{ADAPTER} lacks {factor!r}")
        name = _own_name(module, base)
        if name is None:
            if factors[module + B].load().any():
                raise UserError(
                    f"{ADAPTER} changes {module!r:.200}, "
                    "which is no layer that LoRA reaches in this model"
                )
        elif modules.setdefault(name, module) != module:
            raise UserError(
                f"{ADAPTER} adapts {name!r} twice, as {modules[name]!r} and {module!r:.200}"
            )
    if not modules:
        raise UserError(f"{ADAPTER} adapts no layer that LoRA reaches in this model")
    return modules


def _factors(stored: Mapping[str, LazyTensor], base: BaseLayers) -> dict[str, LazyTensor]:
    factors = {}
    for key, tensor in stored.items():
        name = key.removeprefix(PREFIX)
        module, _, parameter = name.rpartition(".base_layer.")
        if parameter in ("weight", "bias") and base.groups.get(module) == "train_unembed":
            # PEFT saves a copy of the base model's head whenever it is adapted.
            if not base.head_matches(parameter, tensor.load()):
                raise UserError(
                    f"{ADAPTER}: {key!r} differs from this base model's. "
                    "The output head was changed, or the adapter was made for another model"
                )
            continue
        if not name.endswith((A, B)) or name in factors:
            raise UserError(
                f"{ADAPTER}: {key!r:.200} is not a LoRA factor of a linear layer, "
                "which is all that is offered"
            )
        if re.search(r"\.experts\.(\d+\.|w[123]\.)", name):
            raise UserError(
                f"{ADAPTER}: {key!r:.200} is not offered. "
                "Adapt experts through PEFT's target_parameters"
            )
        factors[name] = tensor
    if not factors:
        raise UserError(f"{ADAPTER} holds no LoRA factors")
    return factors


def _stacks(config: _Config, factors: Mapping[str, LazyTensor]) -> set[str]:
    """The file names only the experts' module. Which of its parameters were adapted is in the config."""
    targets = tuple(f".{target}" for target in config.target_parameters or [])
    for target in targets:
        if target.rpartition(".")[2] not in (*_STACKS, "weight"):
            raise UserError(
                f"{CONFIG}: target_parameters has {target[1:]!r:.80}. Offered: {', '.join(_STACKS)}"
            )
    modules = {name.rpartition(".lora_")[0] for name in factors}
    candidates = (
        f"{module}.{leaf}" for module in modules if module.endswith(".experts") for leaf in _STACKS
    )
    return {stack for stack in candidates if f".{stack}".endswith(targets)}


def _check_pair(module: str, factors: Mapping[str, LazyTensor], rank: int, axes: int) -> None:
    for name, axis in ((module + A, -2), (module + B, -1)):
        shape = factors[name].shape
        if len(shape) != axes or shape[axis] != rank or 0 in shape:
            raise UserError(
                f"{ADAPTER}: {name!r} has shape {shape}, "
                f"but {CONFIG} makes it a factor of rank {rank}"
            )


def _converted(name: str, factor: LazyTensor, axis: int, rank: int, scale: float) -> LazyTensor:
    """Scaled, and padded with zeros along `axis` to `rank`."""
    shape = list(factor.shape)
    shape[axis] = rank

    def load() -> Array:
        with np.errstate(over="ignore", invalid="ignore"):
            array = factor.load() * np.float32(scale)
        if not np.isfinite(array).all():
            raise UserError(f"{ADAPTER}: {name!r} holds a NaN or an infinity")
        return np.pad(
            array, [(0, wanted - size) for wanted, size in zip(shape, array.shape, strict=True)]
        )

    return LazyTensor(tuple(shape), load)
