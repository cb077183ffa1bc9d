"""Chooses the layers that an adapter trains, by their groups and by PEFT's `target_modules`."""

import difflib
import functools
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from tinsmith.core.errors import UserError, error_prefix
from tinsmith.core.model_metadata import LoRATarget, ModelMetadata
from tinsmith.core.weights import (
    ALL_LINEAR,
    LAYER_GROUPS,
    LM_HEAD,
    ModelSpec,
    TargetModules,
    with_layers,
)
from tinsmith.formats.regex_matching import full_matches

# `transformers` joins the matrices of a layer's experts into stacks. A stack also answers to the
# names that its parts have in the model's files, in Qwen's style or in Mixtral's.
STACK_PARTS = {
    "gate_up_proj": (("gate_proj", "up_proj"), ("w1", "w3")),
    "down_proj": (("down_proj",), ("w2",)),
}


def select_targets(spec: ModelSpec, metadata: ModelMetadata) -> list[LoRATarget]:
    """Returns the layers that an adapter of this spec trains, in the model's order.

    Raises `UserError` if the spec asks for a layer that the model lacks, or that LoRA cannot reach.
    """
    targets = metadata.targets
    if spec.modules is not None:
        modules = set(spec.modules)
        unknown = modules - {target.name for target in targets}
        if unknown:
            raise UserError(
                f"the adapter has a layer {min(unknown)!r} that LoRA does not reach in this model"
            )
        return [target for target in targets if target.name in modules]
    if spec.target_modules is not None:
        with error_prefix("target_modules"):
            return _match_targets(spec, spec.target_modules, metadata)
    for group in LAYER_GROUPS:
        if getattr(spec, group) and not any(target.group == group for target in targets):
            raise UserError(
                f"{group} is not offered for this model, where LoRA reaches no layer of that kind"
            )
    return [target for target in targets if getattr(spec, target.group)]


def resolve_targets(spec: ModelSpec, metadata: ModelMetadata) -> ModelSpec:
    """Returns the spec with the layers that its `target_modules` match listed in `modules`.

    A model keeps that list, so its `target_modules` are matched only once.
    """
    if spec.target_modules is None:
        return spec
    return with_layers(spec, {each.name: each.group for each in select_targets(spec, metadata)})


def _match_targets(
    spec: ModelSpec, target_modules: TargetModules, metadata: ModelMetadata
) -> list[LoRATarget]:
    """Returns the layers that `target_modules` match, in the groups that the spec leaves on."""
    targets = metadata.targets
    unreachable = _unreachable_matrices(metadata)
    names = [*unreachable, *(name for target in targets for name in _names_of(target))]
    is_regex = isinstance(target_modules, str) and target_modules.lower() != ALL_LINEAR
    if isinstance(target_modules, tuple):
        matches = _match_suffixes(target_modules, names)
    else:
        matches = {
            target_modules: _match_regex(target_modules, tuple(names)) if is_regex else set()
        }
    for pattern in matches:
        if pattern.lower() == ALL_LINEAR:
            linears = {target.name for target in targets if target.group != "train_unembed"}
            matches[pattern] = linears | {name for name in unreachable if ".experts." in name}

    matched_names = set().union(*matches.values())
    matched = [target for target in targets if _is_matched(target, matched_names)]
    selected = [target for target in matched if getattr(spec, target.group)]
    selected_names = {name for target in selected for name in _names_of(target)}
    for pattern, found in matches.items():
        if not found.isdisjoint(unreachable):
            raise UserError(
                f"{pattern!r:.80} matches {min(found & unreachable)}, which LoRA does not reach. "
                f"It reaches {_describe_layers(targets)}"
            )
        if not found:
            raise UserError(_describe_miss(pattern, targets, is_regex=is_regex))
        if found.isdisjoint(selected_names):
            group = next(each.group for each in matched if not found.isdisjoint(_names_of(each)))
            raise UserError(f"{pattern!r:.80} matches only layers that {group} = false leaves out")
    return selected


def _unreachable_matrices(metadata: ModelMetadata) -> set[str]:
    """Returns the layers with a weight matrix that LoRA cannot adapt, such as the embeddings."""
    matrices = {
        name.removesuffix(".weight")
        for name, shape in metadata.parameters.items()
        if len(shape) >= 2 and (name.endswith(".weight") or len(shape) == 3)
    }
    return matrices - {target.name for target in metadata.targets}


def _name_sets(target: LoRATarget) -> list[list[str]]:
    """Returns each way to ask for a layer, as the names that must all be matched."""
    name_sets = [[target.name]]
    if target.group == "train_unembed":
        name_sets.append([LM_HEAD])
    if target.stack:
        experts, _, projection = target.name.rpartition(".")
        for parts in STACK_PARTS.get(projection, ()):
            name_sets.append([f"{experts}.{part}" for part in parts])
    return name_sets


def _names_of(target: LoRATarget) -> list[str]:
    return [name for name_set in _name_sets(target) for name in name_set]


def _is_matched(target: LoRATarget, matched_names: set[str]) -> bool:
    """Returns whether a layer is asked for, or raises `UserError` if only a part of it is."""
    name_sets = _name_sets(target)
    if any(matched_names.issuperset(name_set) for name_set in name_sets):
        return True
    for name_set in name_sets:
        if not matched_names.isdisjoint(name_set):
            parts = " and ".join(_last_part(name) for name in name_set)
            raise UserError(
                f"the experts' {parts} are one matrix, {target.name}. Name both, or neither"
            )
    return False


def _match_suffixes(suffixes: Iterable[str], names: Iterable[str]) -> dict[str, set[str]]:
    """Returns the names that each suffix matches. As in PEFT, it must begin after a dot."""
    names_by_suffix = defaultdict[str, set[str]](set)
    for name in names:
        parts = name.split(".")
        for start in range(len(parts)):
            names_by_suffix[".".join(parts[start:])].add(name)
    return {suffix: names_by_suffix[suffix] for suffix in suffixes}


# A run's checks and its memory estimate ask the same, and each answer starts a process.
@functools.lru_cache(maxsize=8)
def _match_regex(pattern: str, names: tuple[str, ...]) -> set[str]:
    (matches,) = full_matches([pattern], names)
    return matches


def _describe_miss(pattern: str, targets: Sequence[LoRATarget], *, is_regex: bool) -> str:
    """Returns the message for a suffix or a regular expression that matches no layer."""
    message = f"{pattern!r:.80} matches no layer."
    if is_regex:
        message += (
            f" A string is a regular expression that must match a whole name, such as "
            f"{targets[0].name if targets else LM_HEAD}. To match the ends of names, give a list."
        )
    else:
        near_misses = difflib.get_close_matches(_last_part(pattern), _last_parts(targets))
        if near_misses:
            message += f" Did you mean {' or '.join(map(repr, near_misses))}?"
    return f"{message} LoRA reaches {_describe_layers(targets)}"


def _describe_layers(targets: Sequence[LoRATarget]) -> str:
    return ", ".join(_last_parts(targets))


def _last_parts(targets: Sequence[LoRATarget]) -> Collection[str]:
    return dict.fromkeys(_last_part(target.name) for target in targets)


def _last_part(name: str) -> str:
    return name.rpartition(".")[2]
