"""A checkpoint on disk: a PEFT adapter folder, with our manifest and perhaps the optimizer's state beside it."""

import json
import os
import shutil
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel, Field, ValidationError
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from tinsmith.core.errors import UserError
from tinsmith.core.training import Array
from tinsmith.core.weights import LORA_ALPHA, ModelSpec, ModelState, OptimizerState, Weights

FORMAT_VERSION = 1
PARTIAL_SUFFIX = ".partial"

_MANIFEST = "tinsmith.json"
_CONFIG = "adapter_config.json"
_ADAPTER = "adapter_model.safetensors"
_OPTIMIZER = "optimizer.safetensors"
_PEFT_PREFIX = "base_model.model."


class _Version(BaseModel):
    format_version: int = Field(ge=1)


class _Manifest(_Version):
    base_model: str
    spec: ModelSpec
    optimizer_steps: int | None = Field(ge=0)
    path: str | None  # lets a folder be told from the others without the database


def check_destination(folder: Path) -> None:
    """Raises now, before there is work to lose, if a checkpoint could not be written to `folder`."""
    try:
        if folder.is_symlink() or (folder.exists() and (not folder.is_dir() or any(folder.iterdir()))):
            raise UserError(f"{folder} already exists. Choose a new folder, or an empty one")
        _make_partial(folder).rmdir()
    except OSError as error:
        raise UserError(f"cannot write to {folder}: {error.strerror}") from error


def write_checkpoint(folder: Path, base_model: str, state: ModelState, path: str | None = None) -> None:
    """The folder appears whole and flushed to disk, or not at all."""
    weights, optimizer = state.weights, state.optimizer
    manifest = _Manifest(
        format_version=FORMAT_VERSION,
        base_model=base_model,
        spec=weights.spec,
        optimizer_steps=optimizer.steps if optimizer else None,
        path=path,
    )
    partial = _make_partial(folder)
    try:
        (partial / _MANIFEST).write_text(manifest.model_dump_json(indent=2) + "\n", encoding="utf-8")
        (partial / _CONFIG).write_text(json.dumps(_peft_config(base_model, weights), indent=2) + "\n")
        _save(partial / _ADAPTER, _prefixed(_PEFT_PREFIX, weights.tensors))
        if optimizer:
            moments = _prefixed("exp_avg.", optimizer.exp_avg) | _prefixed("exp_avg_sq.", optimizer.exp_avg_sq)
            _save(partial / _OPTIMIZER, moments | _prefixed("gradient.", state.gradient or {}))
        for entry in [*partial.iterdir(), partial]:
            _flush(entry)
        partial.rename(folder)
    except BaseException:
        shutil.rmtree(partial, ignore_errors=True)
        raise
    _flush(folder.parent)


def read_checkpoint(folder: Path, *, optimizer: bool | None) -> ModelState:
    """`optimizer=None` reads it if it is there."""
    manifest = _read_manifest(folder / _MANIFEST)
    weights = Weights(manifest.spec, _unprefixed(_PEFT_PREFIX, _load(folder / _ADAPTER)))
    if optimizer is False or (optimizer is None and manifest.optimizer_steps is None):
        return ModelState(weights)
    if manifest.optimizer_steps is None:
        raise UserError("it holds no optimizer state. Load its weights alone, or use a checkpoint from save_state")
    moments = _load(folder / _OPTIMIZER)
    exp_avg, exp_avg_sq = _unprefixed("exp_avg.", moments), _unprefixed("exp_avg_sq.", moments)
    saved = OptimizerState(manifest.optimizer_steps, exp_avg, exp_avg_sq)
    return ModelState(weights, saved, _unprefixed("gradient.", moments) or None)


def _make_partial(folder: Path) -> Path:
    partial = folder.absolute().parent / f"{uuid.uuid4().hex}{PARTIAL_SUFFIX}"
    partial.mkdir(parents=True)
    return partial


def _read_manifest(file: Path) -> _Manifest:
    try:
        text = file.read_text(encoding="utf-8-sig")
        version = _Version.model_validate_json(text).format_version
        if version > FORMAT_VERSION:
            raise UserError(f"it has format version {version}, and this release reads up to {FORMAT_VERSION}")
        return _Manifest.model_validate_json(text)
    except ValidationError as error:
        first = error.errors()[0]
        raise UserError(f"{file.name} is damaged: {'.'.join(map(str, first['loc']))} {first['msg']}") from error
    except (OSError, UnicodeError) as error:
        raise UserError(f"{file.name} cannot be read: {getattr(error, 'strerror', error)}") from error


def _peft_config(base_model: str, weights: Weights) -> dict[str, Any]:
    spec = weights.spec
    # Some models use one layer name in both attention and MLP, so name the parent too when only one is trained.
    depth = 1 if spec.train_attn == spec.train_mlp else 2
    modules = {".".join(name.split(".")[-depth:]) for name in weights.modules}
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_model,
        "r": spec.rank,
        "lora_alpha": LORA_ALPHA,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": sorted(modules),
    }


def _save(file: Path, tensors: dict[str, Array]) -> None:
    try:
        save_file(tensors, file, metadata={"format": "pt"})
    except SafetensorError as error:
        raise OSError(str(error)) from error
    shutil.copymode(file.with_name(_MANIFEST), file)  # safetensors ignores the umask


def _load(file: Path) -> dict[str, Array]:
    try:
        return {name: array.astype(np.float32, copy=False) for name, array in load_file(file).items()}
    except (OSError, TypeError, SafetensorError) as error:
        raise UserError(f"{file.name} cannot be read: {error}") from error


def _prefixed(prefix: str, tensors: Mapping[str, Array]) -> dict[str, Array]:
    return {prefix + name: array for name, array in tensors.items()}


def _unprefixed(prefix: str, tensors: Mapping[str, Array]) -> dict[str, Array]:
    return {name.removeprefix(prefix): array for name, array in tensors.items() if name.startswith(prefix)}


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
