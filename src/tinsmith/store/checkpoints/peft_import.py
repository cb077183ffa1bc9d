"""Reads a PEFT LoRA adapter from another trainer, as a Tinsmith adapter that computes the same.

Tinsmith's adapters have one rank and one scale. Factors of lower rank are therefore padded with
zeros, which get no gradient. The adapter keeps the scale that most of its layers have, so that it
trains on as it would in PEFT, and any other layer's is folded into its B. An adapter that cannot be
converted exactly is rejected.
"""

import contextlib
import dataclasses
import math
import re
import statistics
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, TypeVar

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, FiniteFloat

from tinsmith.core.errors import UserError, error_prefix
from tinsmith.core.limits import MAX_ALPHA, MAX_RANK, MIN_ALPHA
from tinsmith.core.lora_options import NO_DORA
from tinsmith.core.training import Array
from tinsmith.core.weights import BaseLayers, ModelSpec, lora_modules, with_layers
from tinsmith.formats import checksums
from tinsmith.formats.json_files import read_json
from tinsmith.formats.peft_layout import (
    ADAPTER,
    CONFIG,
    LORA_A,
    LORA_B,
    PREFIX,
    from_peft,
    text_name,
    vision_name,
)
from tinsmith.formats.regex_matching import full_matches
from tinsmith.formats.tensor_files import LazyTensor, open_tensors, read_metadata
from tinsmith.store.checkpoints.expert_factors import (
    ExpertModules,
    find_expert_modules,
    stack_factors,
)
from tinsmith.store.checkpoints.vocabulary import is_embedding, is_resized_copy

T = TypeVar("T")

# The axis of the rank in A, [..., rank, in_features], and in B, [..., out_features, rank].
_RANK_AXIS_A = -2
_RANK_AXIS_B = -1
_EXPERT_PARAMETERS = ("gate_up_proj", "up_proj", "down_proj")
# The other values of `init_lora_weights` change the base model's weights too.
_PLAIN_INITS = (True, False, None, "gaussian", "eva", "orthogonal")
# These keys of the config are ignored. Any other key that is switched on is rejected.
_IGNORED_KEYS = {
    # These only describe the adapter.
    "auto_mapping",
    "base_model_name_or_path",
    "inference_mode",
    "peft_version",
    "revision",
    "task_type",
    # These choose the layers, which the tensors show too.
    "target_modules",
    "exclude_modules",
    "layers_to_transform",
    "layers_pattern",
    "ensure_weight_tying",
    # These only affected training.
    "eva_config",
    "fan_in_fan_out",
    "megatron_core",
    "qalora_group_size",
    "runtime_config",
}


class _PeftType(BaseModel):
    """The key of PEFT's config that is read first, since other kinds of adapter lack the rest."""

    peft_type: str


class _BaseModelName(BaseModel):
    base_model_name_or_path: str | None = None


class _PeftLoraConfig(_PeftType):
    """PEFT's `adapter_config.json`. The keys that are not named here are in `model_extra`."""

    model_config = ConfigDict(extra="allow")

    r: int = Field(ge=1)
    lora_alpha: FiniteFloat
    use_rslora: bool | None = None
    lora_dropout: float | None = None  # It acts only in training.
    use_dora: bool | None = None
    rank_pattern: dict[str, Annotated[int, Field(ge=1)]] | None = None
    alpha_pattern: dict[str, FiniteFloat] | None = None
    target_parameters: list[str] | None = None
    bias: str | None = None
    init_lora_weights: bool | str | None = None

    def layer_specs(self, modules: Collection[str]) -> dict[str, ModelSpec]:
        """Returns the rank and the scale that PEFT gives each module."""
        ranks = _first_matches(self.rank_pattern or {}, modules, self.r)
        alphas = _first_matches(self.alpha_pattern or {}, modules, self.lora_alpha)
        return {
            module: ModelSpec(ranks[module], alpha=alphas[module], use_rslora=bool(self.use_rslora))
            for module in modules
        }


@contextlib.contextmanager
def open_adapter(
    folder: Path, base_model: str, base: BaseLayers
) -> Iterator[tuple[ModelSpec, dict[str, LazyTensor]]]:
    """Yields the adapter's spec and its converted tensors, named and shaped as in `Weights`.

    The tensors can be loaded only within the block. Loading one that is not finite raises
    `UserError`, as does opening an adapter that cannot be converted.
    """
    config = _read_config(folder / CONFIG)
    check_has_weights(folder)
    with open_tensors(folder / ADAPTER) as stored:
        checksums.verify(folder / ADAPTER)
        yield _convert_adapter(config, _drop_embeddings(stored, base_model, base), base)


def check_has_weights(folder: Path) -> None:
    """Raises `UserError` unless the folder has a file of weights whose header can be read."""
    if not (folder / ADAPTER).exists() and (folder / "adapter_model.bin").exists():
        raise UserError(
            f"adapter_model.bin is a pickle, which is never opened. Save the adapter as {ADAPTER}"
        )
    read_metadata(folder / ADAPTER)


def check_config(folder: Path) -> None:
    """Raises `UserError` if the config asks for more than plain LoRA."""
    _read_config(folder / CONFIG)


def read_config_spec(folder: Path) -> ModelSpec:
    """Returns the rank and the scale in the config, which some layers may depart from."""
    config = _read_config(folder / CONFIG)
    return ModelSpec(config.r, alpha=config.lora_alpha, use_rslora=bool(config.use_rslora))


def read_ranks(folder: Path) -> set[int]:
    """Returns each rank that the config gives to any layer."""
    config = _read_config(folder / CONFIG)
    rank_pattern = config.rank_pattern or {}
    return {config.r, *rank_pattern.values()}


def read_dropout(folder: Path) -> float:
    """Returns the dropout that the adapter was trained with."""
    return _read_config(folder / CONFIG).lora_dropout or 0.0


def read_base_model(folder: Path) -> str | None:
    """Returns the base model that the config names, if it names one."""
    return read_json(folder / CONFIG, _BaseModelName).base_model_name_or_path


def _read_config(file: Path) -> _PeftLoraConfig:
    """Reads the config, or raises `UserError` if it asks for more than plain LoRA."""
    peft_type = read_json(file, _PeftType).peft_type
    if peft_type != "LORA":
        raise UserError(f"{CONFIG}: peft_type is {peft_type!r}, and only 'LORA' is offered")
    config = read_json(file, _PeftLoraConfig)
    if config.use_dora:
        raise UserError(f"{CONFIG}: use_dora=True is not offered: {NO_DORA}")
    extra = config.model_extra or {}
    unsupported = {key: value for key, value in extra.items() if value and key not in _IGNORED_KEYS}
    if config.bias not in (None, "none"):
        unsupported["bias"] = config.bias
    if config.init_lora_weights not in _PLAIN_INITS:
        unsupported["init_lora_weights"] = config.init_lora_weights
    if unsupported:
        key, value = next(iter(unsupported.items()))
        raise UserError(
            f"{CONFIG}: {key[:80]}={value!r:.80} is not offered. "
            "Only plain LoRA on an unchanged base is"
        )
    return config


def _first_matches(patterns: Mapping[str, T], modules: Collection[str], default: T) -> dict[str, T]:
    """Gives each module the value of the first pattern that matches its name's end, as in PEFT."""
    with error_prefix(CONFIG):
        matches = full_matches([rf"(.*\.)?({pattern})" for pattern in patterns], modules)
    values: dict[str, T] = {}
    for matched, value in zip(matches, patterns.values(), strict=True):
        for module in matched:
            values.setdefault(module, value)
    return dict.fromkeys(modules, default) | values


def _convert_adapter(
    config: _PeftLoraConfig, stored: Mapping[str, LazyTensor], base: BaseLayers
) -> tuple[ModelSpec, dict[str, LazyTensor]]:
    """Returns the adapter's spec, and its factors at one rank under the base model's names.

    Here a *module* is a name in the adapter, and a *layer* is the base model's name for the same.
    """
    factors = _extract_factors(stored, base)
    stacks = _find_expert_stacks(config, factors)
    own_specs = config.layer_specs(lora_modules(factors) | stacks)
    factors = from_peft(factors, {stack: own_specs[stack].rank for stack in stacks})
    for stack, modules in find_expert_modules(factors).items():
        _join_experts(stack, modules, factors, own_specs)
        stacks.add(stack)
    modules_by_layer = _match_layers(factors, base)
    spec = _common_spec([own_specs[module] for module in modules_by_layer.values()])
    tensors: dict[str, LazyTensor] = {}
    for layer, module in modules_by_layer.items():
        ndim = 3 if module in stacks else 2  # A stack has the expert as a first axis.
        _check_shapes(module, factors, own_specs[module].rank, ndim)
        ratio = own_specs[module].scale / spec.scale
        a = _scale_and_pad(factors, module + LORA_A, _RANK_AXIS_A, spec.rank, 1)
        b = _scale_and_pad(factors, module + LORA_B, _RANK_AXIS_B, spec.rank, ratio)
        tensors |= {layer + LORA_A: a, layer + LORA_B: b}
    return with_layers(spec, {layer: base.groups[layer] for layer in modules_by_layer}), tensors


def _common_spec(layer_specs: Sequence[ModelSpec]) -> ModelSpec:
    """Returns a spec with the layers' largest rank, and the scale that most of them have."""
    rank = max(spec.rank for spec in layer_specs)
    if rank > MAX_RANK:
        raise UserError(f"{CONFIG}: rank {rank} is above the limit of {MAX_RANK}")
    spec = _at_rank(statistics.mode(layer_specs), rank)
    return spec if MIN_ALPHA <= spec.alpha <= MAX_ALPHA else ModelSpec(rank)


def _at_rank(spec: ModelSpec, rank: int) -> ModelSpec:
    """Returns a spec of another rank, whose alpha keeps the scale as it is."""
    growth = rank / spec.rank
    alpha = spec.alpha * (math.sqrt(growth) if spec.use_rslora else growth)
    return dataclasses.replace(spec, rank=rank, alpha=alpha)


def _join_experts(
    stack: str, modules: ExpertModules, factors: dict[str, LazyTensor], specs: dict[str, ModelSpec]
) -> None:
    """Puts a stack's factors and its spec in the place of those of its experts' modules."""
    names = [module for parts in modules for module in parts]
    spec = specs[names[0]]
    if stack + LORA_A in factors:
        raise UserError(f"{ADAPTER} adapts {stack!r:.200} twice")
    if any(specs[name] != spec for name in names):
        raise UserError(f"{CONFIG} gives the parts of {stack!r:.200} different ranks or alphas")
    _check_shapes(names[0], factors, spec.rank, ndim=2)
    own = {name + end: factors.pop(name + end) for name in names for end in (LORA_A, LORA_B)}
    factors[stack + LORA_A], factors[stack + LORA_B] = stack_factors(modules, own)
    specs[stack] = _at_rank(spec, len(modules[0]) * spec.rank)


def _drop_embeddings(
    stored: Mapping[str, LazyTensor], base_model: str, base: BaseLayers
) -> dict[str, LazyTensor]:
    """Returns the tensors without the embeddings and the head that PEFT saves after a resize."""
    kept = {}
    for key, tensor in stored.items():
        name = key.removeprefix(PREFIX)
        module = name.rpartition(".")[0]
        is_head = base.groups.get(module.removeprefix("language_model.")) == "train_unembed"
        if not ((is_head or is_embedding(module)) and name.endswith((".weight", ".bias"))):
            kept[key] = tensor
        elif not is_resized_copy(name, tensor.load(), base_model):
            raise UserError(
                f"{ADAPTER}: {key!r:.200} differs from this base model's. "
                "It was trained too, or the adapter was made for another model"
            )
    return kept


def _extract_factors(stored: Mapping[str, LazyTensor], base: BaseLayers) -> dict[str, LazyTensor]:
    """Returns the LoRA factors without PEFT's prefix, and rejects any other trained tensor."""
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
        if not name.endswith((LORA_A, LORA_B)) or name in factors:
            raise UserError(
                f"{ADAPTER}: {key!r:.200} is not a LoRA factor of a linear layer, "
                "which is all that is offered"
            )
        if re.search(r"\.experts\.w[123]\.", name):
            raise UserError(
                f"{ADAPTER}: {key!r:.200} is not offered. "
                "Adapt experts through PEFT's target_parameters"
            )
        factors[name] = tensor
    if not factors:
        raise UserError(f"{ADAPTER} holds no LoRA factors")
    return factors


def _find_expert_stacks(config: _PeftLoraConfig, factors: Mapping[str, LazyTensor]) -> set[str]:
    """Returns the adapted stacks of experts, such as `...mlp.experts.down_proj`.

    The tensors name only the experts' module. The config says which of its parameters they adapt.
    """
    targets = config.target_parameters or []
    for target in targets:
        if target.rpartition(".")[2] not in (*_EXPERT_PARAMETERS, "weight"):
            offered = ", ".join(_EXPERT_PARAMETERS)
            raise UserError(f"{CONFIG}: target_parameters has {target!r:.80}. Offered: {offered}")
    suffixes = tuple(f".{target}" for target in targets)
    stacks: set[str] = set()
    for module in lora_modules(factors):
        if module.endswith(".experts"):
            candidates = (f"{module}.{parameter}" for parameter in _EXPERT_PARAMETERS)
            stacks.update(stack for stack in candidates if f".{stack}".endswith(suffixes))
    return stacks


def _match_layers(factors: Mapping[str, LazyTensor], base: BaseLayers) -> dict[str, str]:
    """Returns the adapter's name for each layer that it adapts, keyed by the base model's name.

    A module that LoRA does not reach in this model is left out if its B is zero, since it then has
    no effect.
    """
    modules_by_layer: dict[str, str] = {}
    for module in sorted(lora_modules(factors)):
        if module.endswith((".experts", ".base_layer")):
            raise UserError(
                f"{ADAPTER} adapts {module!r}, "
                f"but target_parameters in {CONFIG} does not say which part"
            )
        for factor in (module + LORA_A, module + LORA_B):
            if factor not in factors:
                raise UserError(f"{ADAPTER} lacks {factor!r}")
        layer = _find_layer(module, base)
        if layer is None:
            if factors[module + LORA_B].load().any():
                raise UserError(
                    f"{ADAPTER} changes {module!r:.200}, "
                    "which is no layer that LoRA reaches in this model"
                )
        elif layer in modules_by_layer:
            raise UserError(
                f"{ADAPTER} adapts {layer!r} twice, "
                f"as {modules_by_layer[layer]!r} and {module!r:.200}"
            )
        else:
            modules_by_layer[layer] = module
    if not modules_by_layer:
        raise UserError(f"{ADAPTER} adapts no layer that LoRA reaches in this model")
    return modules_by_layer


def _find_layer(module: str, base: BaseLayers) -> str | None:
    """Returns the base model's name for an adapter's module, or None if LoRA does not reach it."""
    if module.rpartition(".")[2] == "unembed_tokens":  # This is hosted Tinker's name for the head.
        return next(name for name, group in base.groups.items() if group == "train_unembed")
    module = module.removeprefix("language_model.")  # As in a vision model of `transformers` 4.
    for name in (module, vision_name(module), text_name(module)):
        if name in base.groups:
            return name
    return None


def _check_shapes(module: str, factors: Mapping[str, LazyTensor], rank: int, ndim: int) -> None:
    for name, rank_axis in ((module + LORA_A, _RANK_AXIS_A), (module + LORA_B, _RANK_AXIS_B)):
        shape = factors[name].shape
        if len(shape) != ndim or shape[rank_axis] != rank or 0 in shape:
            raise UserError(
                f"{ADAPTER}: {name!r} has shape {shape}, "
                f"but {CONFIG} makes it a factor of rank {rank}"
            )


def _scale_and_pad(
    factors: Mapping[str, LazyTensor], name: str, rank_axis: int, rank: int, scale: float
) -> LazyTensor:
    """Returns the named factor times `scale`, padded with zeros along `rank_axis` to `rank`."""
    factor = factors[name]
    padded_shape = list(factor.shape)
    padded_shape[rank_axis] = rank

    def load() -> Array:
        with np.errstate(over="ignore", invalid="ignore"):
            array = factor.load() * np.float32(scale)
        if not np.isfinite(array).all():
            raise UserError(f"{ADAPTER}: {name!r} holds a NaN or an infinity")
        padding = [(0, 0)] * array.ndim
        padding[rank_axis] = (0, rank - array.shape[rank_axis])
        return np.pad(array, padding)

    return LazyTensor(tuple(padded_shape), load)
