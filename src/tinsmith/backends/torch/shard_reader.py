"""Reads a `transformers` model's tensors from its files one at a time, whole or as a rank's shards.

The files may name and arrange tensors differently from the model, with one tensor for each expert
for example. This module applies the conversions of `from_pretrained`, but to slices. It is the one
place that uses the internals of `transformers`' loader.
"""

import copy
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from tinsmith.backends.common.stored_tensors import (
    StoredTensor,
    check_shape,
    missing_tensor_error,
)
from tinsmith.backends.torch.quantization.stored import StackedExperts, list_weights


@dataclass(frozen=True)
class TensorSlice:
    """A rectangular part of a tensor of `full_shape`. `index` has a slice for every axis."""

    full_shape: tuple[int, ...]
    index: tuple[slice, ...]

    @classmethod
    def full(cls, shape: tuple[int, ...]) -> "TensorSlice":
        """Returns the slice that covers the whole of a tensor."""
        return cls(tuple(shape), tuple(slice(0, size) for size in shape))

    def narrow(self, axis: int, part: slice) -> "TensorSlice":
        """Returns a part of this slice along one axis. `part` counts from this slice's start."""
        start = self.index[axis].start
        narrowed = slice(start + part.start, start + part.stop)
        return TensorSlice(self.full_shape, (*self.index[:axis], narrowed, *self.index[axis + 1 :]))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(part.stop - part.start for part in self.index)


class _Source(NamedTuple):
    """A stored tensor that goes into one of the model's tensors."""

    tensor: StoredTensor
    pattern: str | None  # of the converter that takes it, if one does

    def read(self, index: tuple[slice, ...] | None = None) -> Tensor:
        values: Tensor = self.tensor.read("pt", index)
        return values


class ShardReader:
    """Reads slices of a model's tensors by their names in its `state_dict`.

    It raises `ValueError` or `OSError` for files that do not fit the model.
    """

    def __init__(self, name: str, model: Any) -> None:
        self._model = model
        transforms = get_model_conversion_mapping(model)
        renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        converters = [each for each in transforms if isinstance(each, WeightConverter)]
        self._converters = {
            pattern: converter for converter in converters for pattern in converter.source_patterns
        }
        self._sources: defaultdict[str, list[_Source]] = defaultdict(list)  # by the model's name
        state_dict = model.state_dict()
        prefix = model.base_model_prefix
        stored_tensors = list_weights(name, model.config, model.dtype)
        for key in sorted(stored_tensors, key=dot_natural_key):  # so that experts are in order
            target, pattern = rename_source_key(key, renamings, converters, prefix, state_dict)
            if target in state_dict:
                self._sources[target].append(_Source(stored_tensors[key], pattern))
            elif key in state_dict:
                self._sources[key].append(_Source(stored_tensors[key], None))
        # `from_pretrained` sets this too. It records what the files call each tensor.
        model._weight_conversions = [each for each in transforms if each.was_used()]

    def fill(self, destinations: Mapping[str, Tensor], slices: Mapping[str, TensorSlice]) -> None:
        """Copies each tensor's slice into its destination.

        `slices` has every name in the model's `state_dict`. Tied tensors have one destination,
        under their first name.
        """
        first_name_of_tensor: dict[Tensor, str] = {}
        first_names = {
            name: first_name_of_tensor.setdefault(tensor, name)
            for name, tensor in self._model.state_dict(keep_vars=True).items()
        }
        filled: set[str] = set()
        for name, shard in self.read(slices):
            first_name = first_names[name]
            destination = destinations[first_name]
            if first_name in filled and not destination.equal(shard.to(destination)):
                raise ValueError(
                    f"its config ties {name!r} to another tensor, "
                    "but its files give them different values"
                )
            destination.copy_(shard)
            filled.add(first_name)
        missing = set(first_names.values()) - filled
        if missing:
            raise missing_tensor_error(min(missing))

    def stored_matrices(self, target: str, wanted: TensorSlice) -> list[list[StoredTensor]]:
        """Returns the stored tensors whose rows, in order, make up a tensor or each of its experts.

        The result is empty if the files lack the tensor, or arrange it in any other way.
        """
        sources = self._sources.get(target)
        if not sources:
            return []
        if isinstance(sources[0].tensor, StackedExperts):
            return [[expert] for expert in sources[0].tensor.parts.values()]
        if sources[0].pattern is None:
            return [[sources[0].tensor]]
        _, *concatenations = self._converter_of(sources).operations
        expert_lists = self._expert_lists(sources, wanted)
        if not expert_lists or any(operation.dim != 1 for operation in concatenations):
            return []
        return [[source.tensor for source in parts] for parts in zip(*expert_lists, strict=True)]

    def read(self, slices: Mapping[str, TensorSlice]) -> Iterator[tuple[str, Tensor]]:
        """Yields the name and the slice of each of these tensors that the files have."""
        for target, sources in self._sources.items():
            if target not in slices:
                continue
            wanted = slices[target]
            if sources[0].pattern is None:
                check_shape(target, sources[0].tensor.shape, wanted.full_shape)
                if all(wanted.shape):
                    yield target, sources[0].read(wanted.index)
                else:
                    yield target, torch.empty(wanted.shape)
                continue
            expert_lists = self._expert_lists(sources, wanted)
            if expert_lists:
                yield target, self._read_experts(target, expert_lists, wanted)
                continue
            # Any other conversion may move any entry anywhere, so this one tensor is read whole.
            for name, tensor in self._convert(target, sources).items():
                check_shape(name, tuple(tensor.shape), slices[name].full_shape)
                yield name, tensor[slices[name].index]

    def _expert_lists(self, sources: list[_Source], wanted: TensorSlice) -> list[list[_Source]]:
        """Returns each pattern's tensors in the order of the experts.

        The result is empty unless the files have a tensor for each expert, and the conversion
        stacks those without mixing them.
        """
        converter = self._converter_of(sources)
        first_operation, *later_operations = converter.operations
        stacks_experts = (
            isinstance(first_operation, MergeModulelist)
            and first_operation.dim == 0
            and len(converter.target_patterns) == 1
        )
        keeps_experts_apart = all(
            isinstance(operation, Concatenate) and operation.dim > 0
            for operation in later_operations
        )
        if not (stacks_experts and keeps_experts_apart):
            return []
        by_pattern: defaultdict[str | None, list[_Source]] = defaultdict(list)
        for source in sources:
            by_pattern[source.pattern].append(source)
        # Patterns that are concatenated must all be there. Otherwise they are alternatives.
        required_patterns = converter.source_patterns if later_operations else list(by_pattern)
        num_experts = wanted.full_shape[0]
        for pattern in required_patterns:
            if len(by_pattern[pattern]) != num_experts:
                raise ValueError(
                    f"its files have {len(by_pattern[pattern])} tensors like {pattern!r} "
                    f"beside {sources[0].tensor.key!r}, but its config has {num_experts} experts"
                )
        return [by_pattern[pattern] for pattern in required_patterns]

    def _read_experts(
        self, target: str, expert_lists: list[list[_Source]], wanted: TensorSlice
    ) -> Tensor:
        """Reads and stacks only the experts in `wanted`, and then slices the other axes."""
        num_experts, *expert_shape = wanted.full_shape
        experts, *other_axes = wanted.index
        sources = [source for expert_list in expert_lists for source in expert_list[experts]]
        if sources:
            stacked = self._convert(target, sources)[target]
        else:
            stacked = torch.empty(0, *expert_shape)
        check_shape(target, (num_experts, *stacked.shape[1:]), wanted.full_shape)
        return stacked[:, *other_axes]

    def _convert(self, target: str, sources: list[_Source]) -> dict[str, Tensor]:
        """Runs a `transformers` converter on whole stored tensors, and returns what it makes."""
        converter = copy.deepcopy(self._converter_of(sources))
        for source in sources:
            converter.add_tensor(target, source.tensor.key, source.pattern, source.read)
        converted = converter.convert(target, model=self._model, config=self._model.config)
        return {
            name: tensor[0] if isinstance(tensor, list) else tensor
            for name, tensor in converted.items()
        }

    def _converter_of(self, sources: list[_Source]) -> Any:
        return self._converters[sources[0].pattern or ""]
