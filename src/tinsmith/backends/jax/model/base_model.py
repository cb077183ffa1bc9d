"""The base model on the devices, and the way through it.

Each layer is a call of the same program. So compiling takes as long for 60 layers as for one, and no layer's weights
are copied out of a stack, as they would be in a scan.
"""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np

from tinsmith.backends.common.pretrained import translate_load_errors
from tinsmith.backends.jax import devices
from tinsmith.backends.jax.model.attention import Attend
from tinsmith.backends.jax.model.decoder import Ends, Layer, value_slots
from tinsmith.backends.jax.model.loading import Files
from tinsmith.backends.jax.model.scope import Blueprint, Scope, Slot, Survey, held_shape
from tinsmith.backends.jax.settings import MESH_KEYS
from tinsmith.core.errors import UserError
from tinsmith.core.model_metadata import ModelMetadata
from tinsmith.core.training import Array

Tensors: TypeAlias = dict[str, jax.Array]
# A model's tensors or a tenant's: each layer's under their names within it, and last those of the ends.
Tree: TypeAlias = list[Tensors]
ENDS = -1

_LAYERS = "model.layers."


class Model:
    def __init__(self, name: str, plan: Blueprint) -> None:
        self.plan = plan
        survey = Survey(plan)
        for index, sparse in enumerate(plan.model.sparse):
            Layer(survey[f"{_LAYERS}{index}"], sparse=sparse)
        Ends(survey)
        self.slots = survey.slots | survey.tenant_slots | value_slots(plan.model.width)
        shapes = {name: slot.saved_shape for name, slot in survey.slots.items() if slot.trained}
        self.metadata = ModelMetadata(
            survey.targets, shapes, plan.model.width, plan.model.eos_tokens
        )
        self.base = self.empty()
        self._check_room(name, survey.slots)
        with translate_load_errors(name):
            files = Files(name, tied=plan.model.tied)
            for key, slot in survey.slots.items():
                self._fill(
                    self.base,
                    key,
                    slot.shape,
                    functools.partial(files.read, key, slot.shape),
                    self._dtype(slot),
                )

    def empty(self) -> Tree:
        """As a tenant, it changes nothing of the base model."""
        return [{} for _ in range(len(self.plan.model.sparse) + 1)]

    def trainable(self) -> Tree:
        """The base model's tensors that full fine-tuning has its own of."""
        tree = self.empty()
        for index, name in map(locate, self.metadata.parameters):
            tree[index][name] = self.base[index][name]
        return tree

    def place(self, tree: Tree, arrays: Mapping[str, Array], *, trained: bool) -> None:
        """Adds copies of a tenant's tensors to `tree`: in fp32 to be `trained`, or else as they are used."""
        for name, array in arrays.items():
            slot = self.slots[name]
            held = array.reshape(held_shape(slot, array.shape))
            self._fill(
                tree,
                name,
                held.shape,
                held.__getitem__,
                "float32" if trained else self._dtype(slot),
            )

    def named(self, tree: Tree) -> Iterator[tuple[str, jax.Array]]:
        for index, tensors in enumerate(tree):
            prefix = "" if tensors is tree[ENDS] else f"{_LAYERS}{index}."
            yield from ((prefix + name, tensor) for name, tensor in tensors.items())

    def entries_on_a_device(self, shapes: Mapping[str, tuple[int, ...]]) -> int:
        """Of a tenant's tensors, which are saved with these shapes."""
        held = (
            (held_shape(self.slots[name], saved), self.slots[name].axes)
            for name, saved in shapes.items()
        )
        return sum(
            math.prod(self.plan.grid.resting(shape, axes).shard_shape(shape))
            for shape, axes in held
        )

    def tensors(self, own: Tree, index: int) -> Tensors:
        """What a layer or the `ENDS` run on for this tenant. A program builds the part from a `Scope` of them."""
        return self.base[index] | own[index]

    def hidden(
        self,
        own: Tree,
        tokens: jax.Array,
        positions: jax.Array,
        attend: Attend,
        states: Sequence[Any],
    ) -> tuple[jax.Array, list[Any]]:
        """The last layer's output [tokens, width], and each layer's next state. The `states` given are used up."""
        x, turns = embed(self.plan, self.tensors(own, ENDS), tokens, positions)
        after = []
        for index, (sparse, state) in enumerate(zip(self.plan.model.sparse, states, strict=True)):
            x, state = run_layer(
                self.plan, sparse, self.tensors(own, index), x, turns, attend, state
            )
            after.append(state)
        return x, after

    def _check_room(self, name: str, slots: Mapping[str, Slot]) -> None:
        """Before the files are fetched, which can take an hour."""
        needed = sum(
            self.entries_on_a_device({key: slot.saved_shape}) * np.dtype(self._dtype(slot)).itemsize
            for key, slot in slots.items()
        )
        if needed > (free := devices.free_memory(self.plan.grid.mesh.local_devices)):
            raise UserError(
                f"{name} takes {needed / 1e9:.1f} GB of each device in {self.plan.dtype}, "
                f"but {free / 1e9:.1f} GB are "
                f"free. Cut it over more devices with {', '.join(MESH_KEYS)} in --backend-config; "
                "see docs/jax.md"
            )

    def _dtype(self, slot: Slot) -> str:
        return "float32" if slot.precise else self.plan.dtype

    def _fill(
        self,
        tree: Tree,
        name: str,
        shape: tuple[int, ...],
        read: Callable[[Any], Array],
        dtype: str,
    ) -> None:
        sharding = self.plan.grid.resting(shape, self.slots[name].axes)
        index, short = locate(name)
        # A copy, since a CPU device would otherwise share the memory of an array that its owner may change.
        tree[index][short] = jax.make_array_from_callback(
            shape, sharding, lambda part: np.array(read(part), dtype, order="C")
        )


def locate(name: str) -> tuple[int, str]:
    """Where in a `Tree` the tensor of this name is."""
    index, _, short = name.removeprefix(_LAYERS).partition(".")
    return (int(index), short) if name.startswith(_LAYERS) else (ENDS, name)


@functools.partial(jax.jit, static_argnums=0)
def embed(
    plan: Blueprint, tensors: Tensors, tokens: jax.Array, positions: jax.Array
) -> tuple[jax.Array, jax.Array]:
    return Ends(Scope(plan, tensors)).embed(tokens, positions)


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnames="state")
def run_layer(
    plan: Blueprint,
    sparse: bool,
    tensors: Tensors,
    x: jax.Array,
    turns: jax.Array,
    attend: Attend,
    state: Any,
) -> tuple[jax.Array, Any]:
    return Layer(Scope(plan, tensors), sparse=sparse)(x, turns, attend, state)
