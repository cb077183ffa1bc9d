"""Reads pieces of a model's tensors from its safetensors files, under the names that `transformers` gives them."""

import copy
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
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

from tinsmith.backends.common.pretrained import weight_files


@dataclass(frozen=True)
class TensorSlice:
    """A part of a tensor. It has a slice for every axis."""

    whole: tuple[int, ...]
    index: tuple[slice, ...]

    @classmethod
    def around(cls, shape: tuple[int, ...]) -> "TensorSlice":
        return cls(tuple(shape), tuple(slice(0, size) for size in shape))

    def within(self, axis: int, part: slice) -> "TensorSlice":
        """`part` counts from the start of this box."""
        start = self.index[axis].start
        narrowed = slice(start + part.start, start + part.stop)
        return TensorSlice(self.whole, (*self.index[:axis], narrowed, *self.index[axis + 1 :]))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(part.stop - part.start for part in self.index)


class _Stored(NamedTuple):
    file: str
    key: str
    shape: tuple[int, ...]
    pattern: str | None  # of the converter that takes it, if one does

    def read(self, box: TensorSlice | None = None) -> Tensor:
        # Opened each time and copied, because the pages that were read count as ours while the file stays mapped.
        with safe_open(self.file, "pt") as file:
            tensor: Tensor = file.get_slice(self.key)[... if box is None else box.index]
        return tensor.clone()


class ShardReader:
    """Raises `ValueError` or `OSError` for files that do not fit the model."""

    def __init__(self, name: str, model: Any) -> None:
        self._model = model
        transforms = get_model_conversion_mapping(model)
        renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        converters = [each for each in transforms if isinstance(each, WeightConverter)]
        self._converters = {
            pattern: each for each in converters for pattern in each.source_patterns
        }
        self._sources: defaultdict[str, list[_Stored]] = defaultdict(list)
        known, prefix = model.state_dict(), model.base_model_prefix
        for stored in sorted(
            _contents(name), key=lambda each: dot_natural_key(each.key)
        ):  # so experts are in order
            target, pattern = rename_source_key(stored.key, renamings, converters, prefix, known)
            if target not in known and stored.key in known:
                target, pattern = stored.key, None
            if target in known:
                self._sources[target].append(stored._replace(pattern=pattern))
        # As after `from_pretrained`. It tells what the files call each tensor.
        model._weight_conversions = [each for each in transforms if each.was_used()]

    def fill(self, places: Mapping[str, Tensor], boxes: Mapping[str, TensorSlice]) -> None:
        """Copies each box into its place. Tied tensors have one place, under their first name."""
        firsts, filled = dict[Tensor, str](), set[str]()
        tensors = self._model.state_dict(keep_vars=True)
        first_names = {name: firsts.setdefault(tensor, name) for name, tensor in tensors.items()}
        for name, piece in self.pieces(boxes):
            place = places[first := first_names[name]]
            if first in filled and not place.equal(piece.to(place)):
                raise ValueError(
                    f"its config ties {name!r} to another tensor, "
                    "but its files give them different values"
                )
            place.copy_(piece)
            filled.add(first)
        if missing := set(first_names.values()) - filled:
            raise ValueError(f"its files lack the tensor {min(missing)!r}")

    def pieces(self, boxes: Mapping[str, TensorSlice]) -> Iterator[tuple[str, Tensor]]:
        """Those that the files have, one at a time. `boxes` has every name in the model's `state_dict`."""
        for target, sources in self._sources.items():
            box = boxes[target]
            if sources[0].pattern is None:
                _check_shape(target, sources[0].shape, box)
                yield target, sources[0].read(box) if all(box.shape) else torch.empty(box.shape)
            elif stacks := self._stacks(sources, box):
                ours = [stored for stack in stacks for stored in stack[box.index[0]]]
                fused = (
                    self._converted(target, ours)[target]
                    if ours
                    else torch.empty(0, *box.whole[1:])
                )
                _check_shape(target, (box.whole[0], *fused.shape[1:]), box)
                yield target, fused[:, *box.index[1:]]
            else:  # a conversion that may move any entry anywhere, so this one tensor is read whole
                for name, tensor in self._converted(target, sources).items():
                    _check_shape(name, tuple(tensor.shape), boxes[name])
                    yield name, tensor[boxes[name].index]

    def _stacks(self, sources: list[_Stored], box: TensorSlice) -> list[list[_Stored]] | None:
        """Each pattern's tensors, if they are stored by expert and the conversion keeps the experts apart."""
        stacks: defaultdict[str | None, list[_Stored]] = defaultdict(list)
        for stored in sources:
            stacks[stored.pattern].append(stored)
        converter = self._converter(sources)
        first, *rest = converter.operations
        stacked = (
            isinstance(first, MergeModulelist)
            and first.dim == 0
            and len(converter.target_patterns) == 1
        )
        apart = all(isinstance(operation, Concatenate) and operation.dim > 0 for operation in rest)
        if not (stacked and apart):
            return None
        for pattern in (
            converter.source_patterns if rest else list(stacks)
        ):  # those that are joined must all be there
            if (count := len(stacks[pattern])) != box.whole[0]:
                raise ValueError(
                    f"its files have {count} tensors like {pattern!r} beside {sources[0].key!r}, "
                    f"but its config has {box.whole[0]} experts"
                )
        return list(stacks.values())

    def _converted(self, target: str, sources: list[_Stored]) -> dict[str, Tensor]:
        converter = copy.deepcopy(self._converter(sources))
        for stored in sources:
            converter.add_tensor(target, stored.key, stored.pattern, stored.read)
        made = converter.convert(target, model=self._model, config=self._model.config)
        return {
            name: tensor[0] if isinstance(tensor, list) else tensor for name, tensor in made.items()
        }

    def _converter(self, sources: list[_Stored]) -> Any:
        return self._converters[sources[0].pattern or ""]


def _check_shape(name: str, found: tuple[int, ...], box: TensorSlice) -> None:
    if found != box.whole:
        raise ValueError(
            f"its files give {name!r} the shape {found}, but its config makes that {box.whole}"
        )


def check_files(name: str) -> None:
    """Raises unless each is there and whole. A model on the Hub is downloaded, once for each node."""
    _contents(name)


def _contents(name: str) -> list[_Stored]:
    found: dict[
        str, _Stored
    ] = {}  # if two files have a tensor, the later one counts, as in `transformers`
    for path in weight_files(name):
        try:
            with safe_open(path, "pt") as file:
                keys = file.keys()
                found |= {
                    key: _Stored(path, key, tuple(file.get_slice(key).get_shape()), None)
                    for key in keys
                }
        except SafetensorError as error:
            raise ValueError(
                f"its file {Path(path).name} is damaged ({error}). Copy or download it again"
            ) from None
    return list(found.values())
