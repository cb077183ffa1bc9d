"""A model's trainable tensors: their names, shapes, initial values and order in a flat array."""

import hashlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tinsmith.core.errors import UserError
from tinsmith.core.model_metadata import LoRATarget, ModelMetadata
from tinsmith.core.training import Array
from tinsmith.core.weights import VALUE_HEAD, ModelSpec
from tinsmith.formats.lora_targets import select_targets

VALUE_HEAD_NAMES = (f"{VALUE_HEAD}.weight", f"{VALUE_HEAD}.bias")

FLOAT32_BYTES = 4
# The weights, Adam's two moments, the accumulated gradient and the running request's gradient.
COPIES_IN_TRAINING = 5
TRAINING_BYTES_PER_ENTRY = COPIES_IN_TRAINING * FLOAT32_BYTES


@dataclass(frozen=True, eq=False)
class Shard:
    """The part of a tensor that one rank holds. The default is the full tensor."""

    # The index into the full tensor's leading axes. At most one of its parts is an array.
    index: tuple[slice | Array, ...] = ()
    # Several ranks may hold the same values, but exactly one of them owns them. Only the owner
    # counts them in the gradient's norm, and sends them when the state is saved.
    owned: bool = True

    def shape(self, full_shape: tuple[int, ...]) -> tuple[int, ...]:
        """Returns the shape of this shard of a tensor of `full_shape`."""
        leading = [
            len(np.arange(size)[part]) for size, part in zip(full_shape, self.index, strict=False)
        ]
        return (*leading, *full_shape[len(leading) :])


def shard_slice(size: int, index: int, count: int) -> slice:
    """Returns shard `index` of `count` along an axis, cut as FSDP and Megatron cut it.

    The last shards may be short or empty.
    """
    shard_size = -(-size // count)  # This division rounds up.
    return slice(min(index * shard_size, size), min((index + 1) * shard_size, size))


class ParameterLayout:
    """Lays a model's trainable tensors end to end in one flat fp32 array.

    An optimizer step or a copy is then a single operation. With `shards`, the layout is that of
    one rank: it has only the tensors that are named there, and only those shards of them.
    `full_shapes` has the shapes before sharding, and `shapes` those after it.
    """

    def __init__(
        self, spec: ModelSpec, metadata: ModelMetadata, shards: Mapping[str, Shard] | None = None
    ) -> None:
        self.spec = spec
        self.text_names = metadata.text_names  # See `Weights`.
        self.targets = select_targets(spec, metadata) if spec.is_lora else []
        self.full_shapes = _full_shapes(spec, metadata, self.targets)
        self.shards = dict.fromkeys(self.full_shapes, Shard()) if shards is None else shards
        self.shapes = {
            name: self.shards[name].shape(full_shape)
            for name, full_shape in self.full_shapes.items()
            if name in self.shards
        }
        self.sizes = [math.prod(shape) for shape in self.shapes.values()]
        self.size = sum(self.sizes)

    def initial(self, base_parameter: Callable[[str], Array]) -> Array:
        """Returns the flat array with which training starts.

        LoRA starts as in PEFT, with A uniform within ±1/sqrt(in_features) and B zero. A value head
        starts at zero. Full fine-tuning starts from `base_parameter(name)`, which returns this
        rank's shard of one of the base model's parameters.
        """
        flat = np.zeros(self.size, np.float32)
        for name, array in self.arrays(flat).items():
            if name.endswith("lora_A.weight"):
                array[...] = self._initial_lora_a(name)[self.shards[name].index]
            elif not self.spec.is_lora and name not in VALUE_HEAD_NAMES:
                array[...] = base_parameter(name)
        return flat

    def _initial_lora_a(self, name: str) -> Array:
        """Returns a full A factor. It depends only on the seed and the name, not on sharding."""
        full_shape = self.full_shapes[name]
        entropy = hashlib.sha256(f"{self.spec.seed}/{name}".encode()).digest()
        bound = 1 / math.sqrt(full_shape[-1])
        return np.random.default_rng(int.from_bytes(entropy)).uniform(-bound, bound, full_shape)

    def arrays(self, flat: Array) -> dict[str, Array]:
        """Returns a view of each tensor in a flat array, by name."""
        views = {}
        start = 0
        for (name, shape), size in zip(self.shapes.items(), self.sizes, strict=True):
            views[name] = flat[start : start + size].reshape(shape)
            start += size
        return views

    def flatten(self, arrays: Mapping[str, Array]) -> Array:
        """Copies the tensors into a new flat array, or raises `UserError` if they do not fit."""
        flat = np.empty(self.size, np.float32)
        views = self.arrays(flat)
        for name, array in self.validated(arrays):
            views[name][...] = array
        return flat

    def check(self, arrays: Mapping[str, Array]) -> None:
        """Raises `UserError` unless the tensors have this layout's names and shapes."""
        for _ in self.validated(arrays):
            pass

    def validated(self, arrays: Mapping[str, Array]) -> Iterator[tuple[str, Array]]:
        """Yields each name and tensor in the layout's order, or raises `UserError` if one differs.

        Each tensor is read from `arrays` only once, since that may load it from disk. If the
        layout has a value head and `arrays` has none, a new one of zeros is yielded.
        """
        names = set(arrays)
        for name in sorted(names - self.shapes.keys()):
            # An adapter on a layer that text never reaches, such as a vision tower's, keeps its B
            # at zero. It has no effect, so it can be left out.
            module = name.rpartition(".lora_")[0]
            lora_b = arrays.get(f"{module}.lora_B.weight")
            if lora_b is None or lora_b.any():
                raise UserError(
                    f"the checkpoint has a tensor {name!r} that this model has no place for"
                )
        for name, shape in self.shapes.items():
            if name in VALUE_HEAD_NAMES and names.isdisjoint(VALUE_HEAD_NAMES):
                yield name, np.zeros(shape, np.float32)
                continue
            if name not in names:
                raise UserError(f"the checkpoint lacks the tensor {name!r}")
            array = arrays[name]
            if array.shape != shape:
                raise UserError(
                    f"the checkpoint's {name!r} has shape {array.shape}, "
                    f"but this model's is {shape}"
                )
            yield name, array


def bytes_in_training(layout: ParameterLayout) -> int:
    """Returns the device memory that a model's train state needs during a request."""
    return TRAINING_BYTES_PER_ENTRY * layout.size


def _full_shapes(
    spec: ModelSpec, metadata: ModelMetadata, targets: Sequence[LoRATarget]
) -> dict[str, tuple[int, ...]]:
    shapes = {} if spec.is_lora else dict(metadata.parameters)
    for target in targets:
        shapes[f"{target.name}.lora_A.weight"] = (*target.stack, spec.rank, target.in_features)
        shapes[f"{target.name}.lora_B.weight"] = (*target.stack, target.out_features, spec.rank)
    if spec.value_head:
        weight_name, bias_name = VALUE_HEAD_NAMES
        shapes[weight_name] = (1, metadata.hidden_size)
        shapes[bias_name] = (1,)
    return shapes
