"""Reconciles the model that a user asks for with the checkpoint that it is to start from."""

import dataclasses
from collections.abc import Iterator, Mapping

import numpy as np

from tinsmith.core.errors import UserError
from tinsmith.core.lora_options import changed_options
from tinsmith.core.model_metadata import ModelMetadata
from tinsmith.core.training import Array
from tinsmith.core.weights import LAYER_GROUPS, ModelSpec, ModelState, Weights, stated_fields
from tinsmith.formats.lora_targets import select_targets
from tinsmith.formats.peft_layout import LORA_B


def continued_spec(
    wanted: ModelSpec, saved: ModelSpec, metadata: ModelMetadata | None, *, optimizer: bool
) -> ModelSpec:
    """Returns the spec of a model that starts from a checkpoint, or raises `UserError`.

    What `wanted` leaves unset is the checkpoint's. Another scale is honoured by `with_spec`, and
    any other contradiction is refused. `target_modules` are compared only given `metadata`.
    """
    stated = stated_fields(wanted)
    for name in ("rank", *LAYER_GROUPS) if wanted.is_lora else ("rank",):
        # Beside `target_modules`, a group that is on only allows them to match its layers.
        only_allows = name != "rank" and wanted.target_modules and getattr(wanted, name)
        if name in stated and not only_allows and stated[name] != getattr(saved, name):
            raise _contradiction(name, saved, wanted)
    if saved.value_head and not wanted.value_head:
        raise UserError("it is a critic's, with a value head")
    if optimizer and wanted.value_head and not saved.value_head:
        raise UserError(
            "it has no value head, so a critic can take its weights but not its optimizer"
        )
    spec = dataclasses.replace(saved, value_head=wanted.value_head)
    if not saved.is_lora:
        for name in changed_options(wanted):
            raise UserError(f"it is a full fine-tune, which has no {name}")
        return spec

    scaling = {name: stated[name] for name in ("alpha", "use_rslora") if name in stated}
    spec = dataclasses.replace(spec, **scaling)
    if optimizer and spec.scale != saved.scale:  # Adam's moments belong to the old scale.
        raise _contradiction("alpha" if spec.alpha != saved.alpha else "use_rslora", saved, spec)
    if metadata and wanted.target_modules not in (None, saved.target_modules):
        _check_same_targets(wanted, saved, metadata)
    return spec


def with_spec(state: ModelState, spec: ModelSpec) -> ModelState:
    """Returns a state of the `continued_spec` that computes the same as this one.

    If the spec adds a value head, the backend initializes one.
    """
    weights = state.weights
    tensors = weights.tensors
    if spec.scale != weights.spec.scale:
        tensors = _Rescaled(tensors, weights.spec.scale / spec.scale)
    return ModelState(Weights(spec, tensors, chat=weights.chat), state.optimizer)


def _contradiction(name: str, saved: ModelSpec, wanted: ModelSpec) -> UserError:
    has = str(getattr(saved, name)).lower()  # A config spells booleans in lower case.
    asked = str(getattr(wanted, name)).lower()
    return UserError(
        f"it has {name} = {has}, but {name} = {asked} was asked for. "
        f"Leave {name} out to take the checkpoint's"
    )


def _check_same_targets(wanted: ModelSpec, saved: ModelSpec, metadata: ModelMetadata) -> None:
    asked = {target.name for target in select_targets(wanted, metadata)}
    adapted = {target.name: target.group for target in select_targets(saved, metadata)}
    # The head may have been added for an end of turn, and `train_unembed` is what refuses that.
    left_out = [name for name in adapted.keys() - asked if adapted[name] != "train_unembed"]
    remedy = "Leave target_modules out to take the checkpoint's layers"
    if asked - adapted.keys():
        raise UserError(
            f"it does not adapt {min(asked - adapted.keys())}, which target_modules matches. "
            f"{remedy}"
        )
    if left_out:
        raise UserError(f"it adapts {min(left_out)}, which target_modules does not match. {remedy}")


class _Rescaled(Mapping[str, Array]):
    """An adapter's tensors with each B multiplied by a ratio, as it is read."""

    def __init__(self, tensors: Mapping[str, Array], ratio: float) -> None:
        self._tensors = tensors
        self._ratio = np.float32(ratio)

    def __getitem__(self, name: str) -> Array:
        array = self._tensors[name]
        return array * self._ratio if name.endswith(LORA_B) else array

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)
