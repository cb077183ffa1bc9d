"""One tenant's trained tensors: which exist, how they start, and how they lie in one flat array."""

import hashlib
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tinsmith.core.errors import UserError
from tinsmith.core.model_metadata import LoRATarget, ModelMetadata
from tinsmith.core.training import Array
from tinsmith.core.weights import LAYER_GROUPS, VALUE_HEAD, ModelSpec

VALUE_NAMES = (f"{VALUE_HEAD}.weight", f"{VALUE_HEAD}.bias")


@dataclass(frozen=True, eq=False)
class Piece:
    """The part of a tensor that one worker holds. Of the workers that hold an entry, exactly one owns it."""

    index: tuple[slice | Array, ...] = ()  # for the leading axes; at most one is an array
    owned: bool = True

    def shape(self, whole: tuple[int, ...]) -> tuple[int, ...]:
        cut = [len(np.arange(size)[part]) for size, part in zip(whole, self.index, strict=False)]
        return (*cut, *whole[len(cut) :])


def span(size: int, index: int, count: int) -> slice:
    """Part `index` of `count`, as FSDP and Megatron cut an axis: the last parts may be short or empty."""
    step = -(-size // count)
    return slice(min(index * step, size), min((index + 1) * step, size))


class Layout:
    """The tensors of a spec, end to end, so that an optimizer step or a copy is a single operation.

    Given `pieces`, it is one worker's: it has only the tensors that are named there, and only those parts of them.
    """

    def __init__(
        self, spec: ModelSpec, metadata: ModelMetadata, pieces: Mapping[str, Piece] | None = None
    ) -> None:
        self.spec = spec
        self.text_names = metadata.text_names
        self.targets = _chosen_targets(spec, metadata.targets) if spec.is_lora else []
        self.whole_shapes = {} if spec.is_lora else dict(metadata.parameters)
        for target in self.targets:
            self.whole_shapes[f"{target.name}.lora_A.weight"] = (
                *target.stack,
                spec.rank,
                target.in_features,
            )
            self.whole_shapes[f"{target.name}.lora_B.weight"] = (
                *target.stack,
                target.out_features,
                spec.rank,
            )
        if spec.value_head:
            self.whole_shapes.update(
                zip(VALUE_NAMES, [(1, metadata.hidden_size), (1,)], strict=True)
            )
        self.pieces = dict.fromkeys(self.whole_shapes, Piece()) if pieces is None else pieces
        self.shapes = {
            name: self.pieces[name].shape(whole)
            for name, whole in self.whole_shapes.items()
            if name in self.pieces
        }
        self.sizes = list(map(math.prod, self.shapes.values()))
        self.size = sum(self.sizes)

    def initial(self, base: Callable[[str], Array]) -> Array:
        """LoRA starts as PEFT's does: A uniform within 1/sqrt(inputs), and B zero. A value head starts at zero.

        `base` gives our piece of one of the base model's parameters.
        """
        flat = np.zeros(self.size, np.float32)
        for name, array in self.arrays(flat).items():
            if name.endswith("lora_A.weight"):
                whole, entropy = (
                    self.whole_shapes[name],
                    hashlib.sha256(f"{self.spec.seed}/{name}".encode()).digest(),
                )
                bound = 1 / math.sqrt(whole[-1])
                drawn = np.random.default_rng(int.from_bytes(entropy)).uniform(-bound, bound, whole)
                array[...] = drawn[self.pieces[name].index]
            elif not self.spec.is_lora and name not in VALUE_NAMES:
                array[...] = base(name)
        return flat

    def arrays(self, flat: Array) -> dict[str, Array]:
        spans = itertools.pairwise(itertools.accumulate(self.sizes, initial=0))
        return {
            name: flat[a:b].reshape(shape)
            for (name, shape), (a, b) in zip(self.shapes.items(), spans, strict=True)
        }

    def flatten(self, arrays: Mapping[str, Array]) -> Array:
        flat = np.empty(self.size, np.float32)
        for place, (_, array) in zip(self.arrays(flat).values(), self.checked(arrays), strict=True):
            place[...] = array
        return flat

    def check(self, arrays: Mapping[str, Array]) -> None:
        for _ in self.checked(arrays):
            pass

    def checked(self, arrays: Mapping[str, Array]) -> Iterator[tuple[str, Array]]:
        """In our order, each read once. Weights that have no value head get a new one."""
        given = set(arrays)
        for name in sorted(given - self.shapes.keys()):
            # An adapter on a layer that text never reaches, such as a vision tower's, keeps B at zero and does nothing.
            b = arrays.get(f"{name.rpartition('.lora_')[0]}.lora_B.weight")
            if b is None or b.any():
                raise UserError(
                    f"the checkpoint has a tensor {name!r} that this model has no place for"
                )
        for name, shape in self.shapes.items():
            if name in VALUE_NAMES and given.isdisjoint(VALUE_NAMES):
                yield name, np.zeros(shape, np.float32)
            elif name not in given:
                raise UserError(f"the checkpoint lacks the tensor {name!r}")
            elif (array := arrays[name]).shape != shape:
                raise UserError(
                    f"the checkpoint's {name!r} has shape {array.shape}, "
                    f"but this model's is {shape}"
                )
            else:
                yield name, array


def bytes_in_training(layout: Layout) -> int:
    """The weights, two moments, the pending gradient and the running request's."""
    return 5 * 4 * layout.size


def _chosen_targets(spec: ModelSpec, targets: Sequence[LoRATarget]) -> list[LoRATarget]:
    if spec.modules is not None:
        wanted = set(spec.modules)
        for name in sorted(wanted - {target.name for target in targets}):
            raise UserError(
                f"the adapter has a layer {name!r} that LoRA does not reach in this model"
            )
        return [target for target in targets if target.name in wanted]
    for group in LAYER_GROUPS:
        if getattr(spec, group) and not any(target.group == group for target in targets):
            raise UserError(
                f"{group} is not offered for this model, where LoRA reaches no layer of that kind"
            )
    return [target for target in targets if getattr(spec, target.group)]
