"""Reads and writes a checkpoint's folder, one tensor at a time.

    tinsmith.json               the `CheckpointManifest`
    adapter_config.json         for LoRA, PEFT's config
    adapter_model.safetensors   for LoRA, the factors under PEFT's names
    model.safetensors           for full fine-tuning, the parameters
    value_head.safetensors      for a critic, the value head
    optimizer.safetensors       Adam's moments and any accumulated gradient, if they were saved

The files of `chat_files` are there too if the model has a chat format of its own.
"""

import contextlib
import dataclasses
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np
from pydantic import Field

from tinsmith.core.errors import UserError
from tinsmith.core.training import Array
from tinsmith.core.weights import (
    VALUE_HEAD,
    BaseLayers,
    ModelSpec,
    ModelState,
    OptimizerState,
    Weights,
    lora_modules,
    without_rslora,
)
from tinsmith.formats import checksums, peft_layout
from tinsmith.formats.json_files import Versioned, read_versioned
from tinsmith.formats.tensor_files import LazyTensor, open_tensors, read_metadata, write_tensors
from tinsmith.store.checkpoints.chat_files import read_chat_format, write_chat_format
from tinsmith.store.checkpoints.peft_import import open_adapter
from tinsmith.system.files import atomic_folder

# Version 1 had only plain LoRA. Version 2 added full fine-tuning, value heads, experts and
# `spec.modules`, and version 3 added `text_names`. Version 4 added `base_quantization`, and the
# spec's `alpha`, `use_rslora` and `target_modules`. One manifest class reads them all.
FORMAT_VERSION = 4

MANIFEST = "tinsmith.json"
MODEL = "model.safetensors"
VALUE = "value_head.safetensors"
OPTIMIZER = "optimizer.safetensors"

# The prefixes of the tensors' names in the optimizer's file.
_EXP_AVG = "exp_avg."
_EXP_AVG_SQ = "exp_avg_sq."
_GRADIENT = "gradient."

# The keys that the checksums of the two JSON files leave out. A user may edit the base model's
# location, and damage to a fingerprint or a checksum shows anyway when it is compared.
_EDITABLE_IN_MANIFEST = ("base_model", "path", "base_fingerprint", "checksums")
_EDITABLE_IN_PEFT_CONFIG = ("base_model_name_or_path", "revision", "inference_mode", "task_type")
# This matches layers of Nemotron-H and LongCat. The releases that wrote no checksums sorted those
# models' layers into `train_attn` and `train_mlp` differently; see `_effective_spec`.
_REGROUPED_LAYER = re.compile(r"\.(mixer|self_attn\.0)\.")


class CheckpointManifest(Versioned):
    """The content of `tinsmith.json`."""

    base_model: str
    spec: ModelSpec
    optimizer_steps: int | None = Field(ge=0)  # None if the checkpoint has no optimizer.
    path: str | None  # The `tinker://` path, which identifies the folder without the database.
    # The modules that are stacks of experts, which PEFT's names and shapes do not reveal.
    expert_stacks: list[str] = Field(default=[])
    text_names: bool = False  # Whether the adapter has a text-only model's names; see `Weights`.
    base_quantization: str | None = None  # See `Weights`.
    # The checkpoints of earlier releases lack the next two fields.
    base_fingerprint: str | None = None
    checksums: dict[str, str] = Field(default={})  # The checksum of each other file, by name.


def write_checkpoint(
    folder: Path, base_model: str, state: ModelState, path: str | None = None
) -> None:
    """Writes a state as a checkpoint. The folder appears complete and flushed, or not at all.

    `path` is the checkpoint's `tinker://` path, if it is a server's.
    """
    weights = state.weights
    optimizer = state.optimizer
    with atomic_folder(folder) as partial:
        manifest = _write_weights(
            partial,
            base_model,
            weights.base_fingerprint,
            weights.base_quantization,
            weights.spec,
            _as_lazy(weights.tensors),
            weights.text_names,
        )
        write_chat_format(partial, weights.chat)
        if optimizer:
            tensors = _as_lazy(optimizer.exp_avg, _EXP_AVG)
            tensors |= _as_lazy(optimizer.exp_avg_sq, _EXP_AVG_SQ)
            tensors |= _as_lazy(state.gradient or {}, _GRADIENT)
            write_tensors(partial / OPTIMIZER, tensors)
        _finish_manifest(partial, manifest, path, optimizer.steps if optimizer else None)


def import_adapter(
    source: Path,
    folder: Path,
    base_model: str,
    layers: BaseLayers,
    path: str | None,
    fingerprint: str | None = None,
) -> ModelSpec:
    """Converts the PEFT LoRA adapter in `source` into a checkpoint, and returns its spec.

    `path` is the checkpoint's `tinker://` path, and `fingerprint` is the base model's. Raises
    `UserError` if no checkpoint could compute exactly what the adapter does.
    """
    with (
        open_adapter(source, base_model, layers) as (spec, tensors),
        atomic_folder(folder) as partial,
    ):
        quantization = peft_layout.base_quantization(source)
        manifest = _write_weights(
            partial, base_model, fingerprint, quantization, spec, tensors, layers.text_names
        )
        _finish_manifest(partial, manifest, path, optimizer_steps=None)
    return spec


def read_manifest(folder: Path) -> CheckpointManifest:
    """Reads a checkpoint's manifest, or raises `UserError` if it is damaged or too new."""
    manifest = read_versioned(folder / MANIFEST, CheckpointManifest, FORMAT_VERSION)
    checksums.verify_json(folder / MANIFEST, _EDITABLE_IN_MANIFEST)
    return manifest


def write_manifest(folder: Path, manifest: CheckpointManifest) -> None:
    content = checksums.json_with_checksum(manifest.model_dump(mode="json"), _EDITABLE_IN_MANIFEST)
    (folder / MANIFEST).write_bytes(content)


def verify_checkpoint(folder: Path, *, optimizer: bool) -> None:
    """Raises `DamagedError` unless the files are as they were saved.

    The optimizer's file is verified only if `optimizer` is set.
    """
    manifest = read_manifest(folder)
    tensor_files = [weights_file(manifest.spec)]
    if manifest.spec.value_head:
        tensor_files.append(VALUE)
    if optimizer and manifest.optimizer_steps is not None:
        tensor_files.append(OPTIMIZER)
    # Reading the header detects a file that was cut short, even one that has no checksum.
    for name in tensor_files:
        read_metadata(folder / name)
    other_files = sorted(manifest.checksums.keys() - {OPTIMIZER, *tensor_files})
    for name in [*tensor_files, *other_files]:
        verify_file(folder, manifest, name)


def verify_file(folder: Path, manifest: CheckpointManifest, name: str) -> None:
    """Raises `DamagedError` unless one of the checkpoint's files is as it was saved."""
    expected = manifest.checksums.get(name)
    if name == peft_layout.CONFIG:
        checksums.verify_json(folder / name, _EDITABLE_IN_PEFT_CONFIG, expected)
    else:
        checksums.verify(folder / name, expected)


def weights_file(spec: ModelSpec) -> str:
    """Returns the name of the file that holds a checkpoint's trained weights."""
    return peft_layout.ADAPTER if spec.is_lora else MODEL


@contextlib.contextmanager
def open_weights(
    folder: Path, manifest: CheckpointManifest, *, verify: bool = True
) -> Iterator[dict[str, LazyTensor]]:
    """Yields the tensors of the weights file, named and shaped as in `Weights`.

    They do not include a value head.
    """
    spec = manifest.spec
    with open_tensors(folder / weights_file(spec)) as stored:
        if verify:
            verify_file(folder, manifest, weights_file(spec))
        if spec.is_lora:
            ranks = dict.fromkeys(manifest.expert_stacks, spec.rank)
            yield peft_layout.from_peft(stored, ranks, text_names=manifest.text_names)
        else:
            yield stored


def read_checkpoint(folder: Path, *, optimizer: bool | None) -> ModelState:
    """Verifies a checkpoint and reads it into memory.

    `optimizer` is true to require the optimizer's state, false to skip it, and None to read it if
    it is there.
    """
    with open_checkpoint(folder, optimizer=optimizer, load=dict) as state:
        return state


@contextlib.contextmanager
def open_checkpoint(
    folder: Path,
    *,
    optimizer: bool | None,
    verify: bool = True,
    load: Callable[[Mapping[str, Array]], Mapping[str, Array]] = lambda tensors: tensors,
) -> Iterator[ModelState]:
    """Yields a checkpoint's state, whose tensors are read from disk at each access in the block.

    `optimizer` is as in `read_checkpoint`. `load` is applied to each mapping of tensors: the
    weights, each moment and the gradient. `load=dict` reads them all into memory at once.
    """
    manifest = read_manifest(folder)
    if optimizer and manifest.optimizer_steps is None:
        raise UserError(
            "it holds no optimizer state. Load its weights alone, "
            "or use a checkpoint from save_state"
        )
    if verify:
        verify_checkpoint(folder, optimizer=optimizer is not False)
    with _open_trained_tensors(folder, manifest) as tensors:
        weights = Weights(
            _effective_spec(manifest, tensors),
            load(_TensorsOnDisk(tensors)),
            text_names=manifest.text_names,
            base_fingerprint=manifest.base_fingerprint,
            chat=read_chat_format(folder),
            base_quantization=manifest.base_quantization,
        )
        if optimizer is False or manifest.optimizer_steps is None:
            yield ModelState(weights)
            return
        with open_tensors(folder / OPTIMIZER) as optimizer_tensors:
            exp_avg = load(_TensorsOnDisk(optimizer_tensors, _EXP_AVG))
            exp_avg_sq = load(_TensorsOnDisk(optimizer_tensors, _EXP_AVG_SQ))
            gradient = load(_TensorsOnDisk(optimizer_tensors, _GRADIENT))
            optimizer_state = OptimizerState(manifest.optimizer_steps, exp_avg, exp_avg_sq)
            yield ModelState(weights, optimizer_state, gradient or None)


def read_placeholder_weights(folder: Path) -> Weights:
    """Returns stand-ins for a checkpoint's weights, to check that it suits a model before loading.

    They take no memory, and pass that check exactly when the real weights would. Each tensor is a
    constant, broadcast to the real tensor's shape. No checksum is verified.
    """

    def placeholder(name: str, tensor: LazyTensor) -> Array:
        # A LoRA factor B of zeros has no effect, so it fits even a model that lacks its layer.
        has_effect = name.endswith(peft_layout.LORA_B) and tensor.load().any()
        return np.broadcast_to(np.float32(has_effect), tensor.shape)

    manifest = read_manifest(folder)
    with _open_trained_tensors(folder, manifest) as tensors:
        placeholders = {name: placeholder(name, tensor) for name, tensor in tensors.items()}
        spec = _effective_spec(manifest, tensors)
        return Weights(
            spec,
            placeholders,
            base_fingerprint=manifest.base_fingerprint,
            base_quantization=manifest.base_quantization,
        )


@contextlib.contextmanager
def _open_trained_tensors(
    folder: Path, manifest: CheckpointManifest
) -> Iterator[dict[str, LazyTensor]]:
    """Yields the weights together with the value head, if there is one. It verifies nothing."""
    with contextlib.ExitStack() as stack:
        tensors = stack.enter_context(open_weights(folder, manifest, verify=False))
        if manifest.spec.value_head:
            tensors |= stack.enter_context(open_tensors(folder / VALUE))
        yield tensors


def _effective_spec(manifest: CheckpointManifest, tensor_names: Iterable[str]) -> ModelSpec:
    """Returns the manifest's spec, corrected for an old checkpoint that has a `_REGROUPED_LAYER`.

    Its `train_attn` and `train_mlp` would now select other layers than it has, so the corrected
    spec lists its layers by name.
    """
    if manifest.checksums or manifest.spec.modules:
        return manifest.spec
    modules = sorted(lora_modules(tensor_names))
    if not any(_REGROUPED_LAYER.search(module) for module in modules):
        return manifest.spec
    return dataclasses.replace(manifest.spec, modules=tuple(modules))


class _TensorsOnDisk(Mapping[str, Array]):
    """The tensors whose names begin with `prefix`, without it. Each access reads from disk."""

    def __init__(self, tensors: Mapping[str, LazyTensor], prefix: str = "") -> None:
        self._tensors = {
            name.removeprefix(prefix): tensor
            for name, tensor in tensors.items()
            if name.startswith(prefix)
        }

    def __getitem__(self, name: str) -> Array:
        return self._tensors[name].load()

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)


def _write_weights(
    folder: Path,
    base_model: str,
    fingerprint: str | None,
    quantization: str | None,
    spec: ModelSpec,
    tensors: dict[str, LazyTensor],
    text_names: bool,
) -> CheckpointManifest:
    """Writes the weights' files, and returns the part of the manifest that describes them."""
    prefix = f"{VALUE_HEAD}."
    value_head = {name: tensor for name, tensor in tensors.items() if name.startswith(prefix)}
    tensors = {name: tensor for name, tensor in tensors.items() if name not in value_head}
    text_names = text_names and spec.is_lora and peft_layout.has_vision_names(tensors)
    if spec.is_lora:
        peft_layout.write_adapter(
            folder,
            base_model,
            without_rslora(spec),  # tinker-cookbook's tools for weights ignore `use_rslora`.
            tensors,
            text_names=text_names,
            fingerprint=fingerprint,
            quantization=quantization,
        )
    else:
        write_tensors(folder / MODEL, tensors)
    if spec.value_head:
        write_tensors(folder / VALUE, value_head)
    return CheckpointManifest(
        format_version=FORMAT_VERSION,
        base_model=base_model,
        spec=spec,
        optimizer_steps=None,
        path=None,
        expert_stacks=peft_layout.expert_stacks(tensors),
        text_names=text_names,
        base_fingerprint=fingerprint,
        base_quantization=quantization,
    )


def _finish_manifest(
    folder: Path, manifest: CheckpointManifest, path: str | None, optimizer_steps: int | None
) -> None:
    """Writes the manifest with the checksums of all files in the folder, so it must come last."""
    file_checksums = {file.name: _checksum_of(file) for file in sorted(folder.iterdir())}
    fields = {"path": path, "optimizer_steps": optimizer_steps, "checksums": file_checksums}
    write_manifest(folder, manifest.model_copy(update=fields))


def _checksum_of(file: Path) -> str:
    if file.name == peft_layout.CONFIG:
        return checksums.json_checksum(json.loads(file.read_bytes()), _EDITABLE_IN_PEFT_CONFIG)
    return checksums.checksum_of(file)


def _as_lazy(tensors: Mapping[str, Array], prefix: str = "") -> dict[str, LazyTensor]:
    return {prefix + name: LazyTensor.of(array) for name, array in tensors.items()}
