"""A checkpoint on disk: a PEFT adapter or a whole model's weights, with our manifest and perhaps more beside it."""

import contextlib
import dataclasses
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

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
)
from tinsmith.formats import checksums, peft_layout
from tinsmith.formats.json_files import Versioned, read_versioned
from tinsmith.formats.tensor_files import LazyTensor, open_tensors, read_metadata, write_tensors
from tinsmith.store.checkpoints.chat_files import read_chat_format, write_chat_format
from tinsmith.store.checkpoints.peft_import import open_adapter
from tinsmith.system.files import atomic_folder

FORMAT_VERSION = 3

MANIFEST = "tinsmith.json"
MODEL = "model.safetensors"
VALUE = "value_head.safetensors"
OPTIMIZER = "optimizer.safetensors"

# What the two files' own checksums leave out. A user may say where the base model is now, and a damaged fingerprint
# or checksum shows when it is compared.
_EDITABLE_IN_MANIFEST = ("base_model", "path", "base_fingerprint", "checksums")
_EDITABLE_IN_PEFT_CONFIG = ("base_model_name_or_path", "revision", "inference_mode", "task_type")
# Tensors of Nemotron-H and LongCat. Releases that wrote no checksums had other layers of theirs under `train_mlp`.
_REGROUPED = re.compile(r"\.(mixer|self_attn\.0)\.")


class CheckpointManifest(Versioned):
    base_model: str
    spec: ModelSpec
    optimizer_steps: int | None = Field(ge=0)
    path: str | None  # lets a folder be told from the others without the database
    expert_stacks: list[str] = Field(
        default=[]
    )  # PEFT's names and shapes do not tell which modules these are
    text_names: bool = False  # see `Weights`
    # Checkpoints of earlier releases lack these two, and those releases ignore them.
    base_fingerprint: str | None = None
    checksums: dict[str, str] = Field(default={})  # by the file's name


def write_checkpoint(
    folder: Path, base_model: str, state: ModelState, path: str | None = None
) -> None:
    """The folder appears whole and flushed to disk, or not at all."""
    weights, optimizer = state.weights, state.optimizer
    with atomic_folder(folder) as partial:
        tensors = _lazy(weights.tensors)
        manifest = _write_weights(
            partial, base_model, weights.base_fingerprint, weights.spec, tensors, weights.text_names
        )
        write_chat_format(partial, weights.chat)
        if optimizer:
            moments = _lazy(optimizer.exp_avg, "exp_avg.") | _lazy(
                optimizer.exp_avg_sq, "exp_avg_sq."
            )
            write_tensors(partial / OPTIMIZER, moments | _lazy(state.gradient or {}, "gradient."))
        _complete_manifest(partial, manifest, path, optimizer.steps if optimizer else None)


def import_adapter(
    source: Path,
    folder: Path,
    base_model: str,
    layers: BaseLayers,
    path: str | None,
    fingerprint: str | None = None,
) -> ModelSpec:
    """Writes a checkpoint that computes what the PEFT LoRA folder `source` does, or raises `UserError`."""
    with open_adapter(source, layers) as (spec, tensors), atomic_folder(folder) as partial:
        manifest = _write_weights(
            partial, base_model, fingerprint, spec, tensors, layers.text_names
        )
        _complete_manifest(partial, manifest, path, None)
    return spec


def read_manifest(folder: Path) -> CheckpointManifest:
    manifest = read_versioned(folder / MANIFEST, CheckpointManifest, FORMAT_VERSION)
    checksums.verify_json(folder / MANIFEST, _EDITABLE_IN_MANIFEST)
    return manifest


def write_manifest(folder: Path, manifest: CheckpointManifest) -> None:
    (folder / MANIFEST).write_bytes(
        checksums.json_with_checksum(manifest.model_dump(mode="json"), _EDITABLE_IN_MANIFEST)
    )


def stored_spec(manifest: CheckpointManifest, tensor_names: Iterable[str]) -> ModelSpec:
    """Returns the manifest's spec, which lists the adapted layers if its groups no longer stand for those."""
    modules = sorted({name.rpartition(".lora_")[0] for name in tensor_names if ".lora_" in name})
    if manifest.checksums or manifest.spec.modules or not any(map(_REGROUPED.search, modules)):
        return manifest.spec
    return dataclasses.replace(manifest.spec, modules=tuple(modules))


def verify_checkpoint(folder: Path, *, optimizer: bool) -> None:
    """Raises `DamagedError` unless the files are as they were saved. `optimizer` includes the optimizer's."""
    manifest = read_manifest(folder)
    tensor_files = [_weights_file(manifest.spec)]
    if manifest.spec.value_head:
        tensor_files.append(VALUE)
    if optimizer and manifest.optimizer_steps is not None:
        tensor_files.append(OPTIMIZER)
    for name in tensor_files:
        read_metadata(
            folder / name
        )  # which notices a file that has been cut short, even one without a checksum
    for name in dict.fromkeys([*tensor_files, *sorted(manifest.checksums.keys() - {OPTIMIZER})]):
        verify_file(folder, manifest, name)


def verify_file(folder: Path, manifest: CheckpointManifest, name: str) -> None:
    if name == peft_layout.CONFIG:
        checksums.verify_json(folder / name, _EDITABLE_IN_PEFT_CONFIG, manifest.checksums.get(name))
    else:
        checksums.verify(folder / name, manifest.checksums.get(name))


@contextlib.contextmanager
def open_weights(
    folder: Path, manifest: CheckpointManifest, *, verify: bool = True
) -> Iterator[dict[str, LazyTensor]]:
    """What `Weights` would hold but for a value head, to be loaded a tensor at a time."""
    spec = manifest.spec
    with open_tensors(folder / _weights_file(spec)) as stored:
        if verify:
            verify_file(folder, manifest, _weights_file(spec))
        ranks = dict.fromkeys(manifest.expert_stacks, spec.rank)
        yield (
            peft_layout.from_peft(stored, ranks, text_names=manifest.text_names)
            if spec.is_lora
            else stored
        )


def read_checkpoint(folder: Path, *, optimizer: bool | None) -> ModelState:
    """`optimizer=None` reads it if it is there."""
    with open_checkpoint(folder, optimizer=optimizer, load=dict) as state:
        return state


@contextlib.contextmanager
def open_checkpoint(
    folder: Path,
    *,
    optimizer: bool | None,
    verify: bool = True,
    load: Callable[[Mapping[str, Array]], Mapping[str, Array]] = lambda on: on,
) -> Iterator[ModelState]:
    """The same, but a tensor is read each time that it is asked for, until the context ends."""
    manifest = read_manifest(folder)
    if optimizer and manifest.optimizer_steps is None:
        raise UserError(
            "it holds no optimizer state. Load its weights alone, "
            "or use a checkpoint from save_state"
        )
    if verify:
        verify_checkpoint(folder, optimizer=optimizer is not False)
    with contextlib.ExitStack() as stack:
        stored = stack.enter_context(open_weights(folder, manifest, verify=False))
        if manifest.spec.value_head:
            stored |= stack.enter_context(open_tensors(folder / VALUE))
        weights = Weights(
            stored_spec(manifest, stored),
            load(_OnDisk(stored)),
            text_names=manifest.text_names,
            base_fingerprint=manifest.base_fingerprint,
            chat=read_chat_format(folder),
        )
        if optimizer is False or manifest.optimizer_steps is None:
            yield ModelState(weights)
            return
        stored = stack.enter_context(open_tensors(folder / OPTIMIZER))
        first, second, gradient = (
            load(_OnDisk(stored, each)) for each in ("exp_avg.", "exp_avg_sq.", "gradient.")
        )
        yield ModelState(
            weights, OptimizerState(manifest.optimizer_steps, first, second), gradient or None
        )


class _OnDisk(Mapping[str, Array]):
    def __init__(self, tensors: Mapping[str, LazyTensor], prefix: str = "") -> None:
        self._tensors = {
            name.removeprefix(prefix): each
            for name, each in tensors.items()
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
    spec: ModelSpec,
    tensors: dict[str, LazyTensor],
    text_names: bool,
) -> CheckpointManifest:
    """Writes the weights' files, and returns the part of the manifest that describes them."""
    value = {name: tensor for name, tensor in tensors.items() if name.startswith(f"{VALUE_HEAD}.")}
    tensors = {name: tensor for name, tensor in tensors.items() if name not in value}
    stacks = peft_layout.stacks_of(tensors)
    text_names = text_names and spec.is_lora and peft_layout.has_vision_names(tensors)
    if spec.is_lora:
        peft_layout.write_adapter(
            folder, base_model, spec.rank, tensors, text_names=text_names, fingerprint=fingerprint
        )
    else:
        write_tensors(folder / MODEL, tensors)
    if spec.value_head:
        write_tensors(folder / VALUE, value)
    # The oldest version that describes it, so that an older release opens all that it can read rightly.
    plain = spec.is_lora and not spec.value_head and spec.modules is None and not stacks
    return CheckpointManifest(
        format_version=3 if text_names else 1 if plain else 2,
        base_model=base_model,
        spec=spec,
        optimizer_steps=None,
        path=None,
        expert_stacks=stacks,
        text_names=text_names,
        base_fingerprint=fingerprint,
    )


def _complete_manifest(
    folder: Path, manifest: CheckpointManifest, path: str | None, optimizer_steps: int | None
) -> None:
    """Completes the manifest with the checksums of the files in the folder, so it is written after them."""
    sums = {file.name: _checksum_of(file) for file in sorted(folder.iterdir())}
    whole = manifest.model_copy(
        update={"path": path, "optimizer_steps": optimizer_steps, "checksums": sums}
    )
    write_manifest(folder, whole)


def _checksum_of(file: Path) -> str:
    if file.name == peft_layout.CONFIG:
        return checksums.json_checksum(json.loads(file.read_bytes()), _EDITABLE_IN_PEFT_CONFIG)
    return checksums.checksum_of(file)


def _weights_file(spec: ModelSpec) -> str:
    return peft_layout.ADAPTER if spec.is_lora else MODEL


def _lazy(tensors: Mapping[str, Array], prefix: str = "") -> dict[str, LazyTensor]:
    return {prefix + name: LazyTensor.of(array) for name, array in tensors.items()}
