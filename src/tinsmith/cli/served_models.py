"""Decides what `tinsmith serve` loads, and under which names, from the models that a user lists."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tinsmith.core.errors import UserError, error_prefix
from tinsmith.core.options import ModelOptions
from tinsmith.core.weights import canonical_name
from tinsmith.formats import model_files
from tinsmith.formats.fingerprint import fingerprint_of
from tinsmith.launch.server import CheckpointToServe, ServedModels
from tinsmith.store.checkpoints import files, hub
from tinsmith.store.checkpoints.pointer import server_path
from tinsmith.store.checkpoints.user_folder import (
    check_folder_base,
    is_peft_adapter,
    named_base_model,
    trained_quantization,
)
from tinsmith.store.run_folder.layout import (
    fetch_checkpoint,
    find_intact_policy,
    find_policy,
    sibling_checkpoints,
    step_of,
)

_VALID_NAME = re.compile(r"\w[\w.:@+-]*(/\w[\w.:@+-]*)*")
_MAX_NAME_LENGTH = 200


@dataclass(frozen=True)
class _TrainedModel:
    """An argument that stands for weights which were trained on a base model."""

    source: str  # A run's folder, or the folder of the weights.
    weights: Path
    base_model: str | None  # A PEFT adapter may not name one.
    base_quantization: str | None


def choose_models(
    arguments: Sequence[str],
    base_models: Sequence[str],
    served_names: Sequence[str],
    options: ModelOptions,
) -> ServedModels:
    """Returns what to serve, or raises `UserError`. It loads no base model.

    Each of `arguments` is a run, a checkpoint, an adapter or a whole model. `served_names` names
    them in order, or if there are none, names `base_models`. Every base model is run with
    `options`, whose own `base_model` is not used.
    """
    _check_names(served_names, arguments or base_models)
    bases = [replace(options, base_model=name) for name in base_models]
    names = {}
    if served_names and not arguments:
        names = dict(zip(map(canonical_name, base_models), served_names, strict=True))

    trained_models = []
    for index, argument in enumerate(arguments):
        trained = _find_trained_model(argument)
        name = served_names[index] if served_names else _short_name(argument)
        if trained:
            trained_models.append((name, trained))
            continue
        bases.append(replace(options, base_model=argument))
        if served_names or os.path.isdir(canonical_name(argument)):
            names[canonical_name(argument)] = name

    checkpoints = []
    for name, trained in trained_models:
        with error_prefix(trained.source):
            base_model = _choose_base(trained, base_models)
        if all(canonical_name(base.base_model) != base_model for base in bases):
            bases.append(replace(options, base_model=base_model))
        checkpoints.append(CheckpointToServe(name, trained.source, base_model))

    if options.quantization is None:
        quantizations = [trained.base_quantization for _, trained in trained_models]
        bases = [_as_trained(base, checkpoints, quantizations) for base in bases]
    served = ServedModels(bases, names, checkpoints)
    _check_names_differ(served)
    return served


def _check_names(served_names: Sequence[str], models: Sequence[str]) -> None:
    if not models:
        raise UserError(
            "say what to serve: a run's folder or an adapter, as in `tinsmith serve runs/grpo`, "
            "or a base model, as in `tinsmith serve --base-model Qwen/Qwen3-8B`"
        )
    if served_names and len(served_names) != len(models):
        raise UserError(
            f"give one --served-model-name for each of {' and '.join(models)}, in that order. "
            f"There are {len(served_names)}"
        )
    for name in served_names:
        if len(name) > _MAX_NAME_LENGTH or not _VALID_NAME.fullmatch(name):
            raise UserError(
                f"--served-model-name {name[:_MAX_NAME_LENGTH]!r} should be like my-model or "
                "OWNER/NAME, with letters, digits and any of . _ - : @ +"
            )


def _check_names_differ(served: ServedModels) -> None:
    """Raises `UserError` if one name would stand for two models."""
    names = list({canonical_name(base.base_model) for base in served.bases})
    names += [name for base_model, name in served.names.items() if name != base_model]
    names += [checkpoint.name for checkpoint in served.checkpoints]
    for name in names:
        if names.count(name) > 1:
            raise UserError(
                f"two models would be served as {name!r}. Name each with --served-model-name"
            )


def _short_name(argument: str) -> str:
    """Returns the last part of a path. Step 10 of the run in `runs/grpo` is `grpo-step-10`."""
    if hub.is_hub_name(argument):
        return argument.partition("@")[0].rpartition("/")[2]
    folder = Path(os.path.abspath(os.path.expanduser(argument)))
    weights = Path(find_policy(str(folder)) or folder)
    if not sibling_checkpoints(weights) or folder not in (weights, weights.parent):
        return folder.name
    run = weights.parents[2]
    return f"{run.name}-step-{step_of(weights.parent.name)}"


def _find_trained_model(argument: str) -> _TrainedModel | None:
    """Returns the trained weights that the argument stands for, or None if it is a whole model."""
    source = os.path.expanduser(argument)
    if _is_whole_model(source):
        return None
    try:
        source = fetch_checkpoint(source)
    except hub.NotAnAdapterError:
        return None
    weights = Path(find_intact_policy(source))
    with error_prefix(argument):
        path_on_server = server_path(source) or server_path(str(weights))
        if path_on_server:
            raise UserError(
                f"its weights are on a server, which serves them as {path_on_server}. "
                "To serve them here, fetch them with `tinsmith export`, and name that folder"
            )
        if not (is_peft_adapter(weights) or (weights / files.MANIFEST).exists()):
            raise UserError("this folder is not a run, a checkpoint, a PEFT adapter or a model")
        base_model = named_base_model(weights)
        return _TrainedModel(source, weights, base_model, trained_quantization(weights))


def _is_whole_model(source: str) -> bool:
    """Returns whether the path is a model's folder, with a config and no adapter."""
    folder = Path(source)
    return (folder / model_files.CONFIG).exists() and not is_peft_adapter(folder)


def _choose_base(trained: _TrainedModel, base_models: Sequence[str]) -> str:
    """Returns the one of `base_models` that the weights are for, or if none is given, their own."""
    if not base_models:
        if not trained.base_model:
            raise UserError("it does not name its base model. Give that with --base-model")
        if os.path.isabs(trained.base_model) and not os.path.isdir(trained.base_model):
            raise UserError(
                f"its base model was in {trained.base_model}, which is not here. "
                "Say where it is with --base-model"
            )
        base_models = [trained.base_model]
    candidates = [canonical_name(name) for name in base_models]
    # A model whose name differs may only be taken to be the same, so an equal name is tried first.
    candidates.sort(key=lambda name: name != canonical_name(trained.base_model or ""))
    errors = []
    for candidate in candidates:
        try:
            check_folder_base(trained.weights, candidate, fingerprint_of(candidate))
        except UserError as error:
            errors.append(error)
        else:
            return candidate
    raise errors[0]


def _as_trained(
    base: ModelOptions,
    checkpoints: Sequence[CheckpointToServe],
    quantizations: Sequence[str | None],
) -> ModelOptions:
    """Returns a base model's options with the quantization that its checkpoints were trained on."""
    names_by_quantization = {}
    for checkpoint, quantization in zip(checkpoints, quantizations, strict=True):
        if checkpoint.base_model == canonical_name(base.base_model):
            names_by_quantization[quantization] = checkpoint.name
    if len(names_by_quantization) > 1:
        raise UserError(
            f"only one of {' and '.join(names_by_quantization.values())} was trained on "
            f"{base.base_model} in 4 bits. Serve them apart, or choose with --quantization"
        )
    return replace(base, quantization=next(iter(names_by_quantization), None))
