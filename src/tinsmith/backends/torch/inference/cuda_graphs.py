"""Records a decoding step's kernels once for each batch size, and replays them on new inputs."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from tinsmith.backends.torch.device import Bundle
from tinsmith.core.training import Array

Forward: TypeAlias = Callable[[Sequence[Tensor]], tuple[Tensor, ...]]


def graph_size(rows: int) -> int:
    """Returns the recorded batch size that serves `rows`: 1, 2, 4, 8, 16, 24, 32, 48, 64, 96 and so on."""
    power = 1 << (rows - 1).bit_length()
    return 3 * power // 4 if power > 16 and 4 * rows <= 3 * power else power


class _Graph(NamedTuple):
    inputs: Tensor
    graph: torch.cuda.CUDAGraph
    outputs: tuple[Tensor, ...]


@dataclass
class _Family:
    """The graphs that read one set of weights. They share their working memory, as only one runs at a time."""

    pool: Any = field(default_factory=lambda: torch.cuda.graph_pool_handle())
    by_size: dict[int, _Graph] = field(default_factory=dict)


class DecodeGraphs:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._families: weakref.WeakKeyDictionary[object, _Family] = weakref.WeakKeyDictionary()

    def clear(self) -> None:
        """A graph holds addresses, so call this when the KV cache or its table has moved."""
        self._families.clear()

    def run(
        self, weights: object, arrays: Sequence[Array], forward: Forward, amend: Callable[[Sequence[Tensor]], None]
    ) -> tuple[Tensor, ...]:
        """Returns `forward` of the arrays, once `amend` has had them on the device. The next call overwrites that.

        `weights` owns the tensors that `forward` reads besides the base model's, and its graphs end with it. `forward`
        must do the same for all arrays whose first has the same length, and running it twice must do no harm.
        """
        bundle, size = Bundle(arrays), len(arrays[0])
        family = self._families.pop(weights, None) or _Family()  # a failed recording may end the pool, and so drops it
        recorded = family.by_size.get(size)
        inputs = bundle.upload(self._device, into=recorded.inputs if recorded else None)
        tensors = bundle.split(inputs)
        amend(tensors)
        if recorded is None:
            recorded = family.by_size[size] = _Graph(inputs, *self._record(forward, tensors, family.pool))
        self._families[weights] = family
        recorded.graph.replay()
        return recorded.outputs

    def _record(
        self, forward: Forward, inputs: Sequence[Tensor], pool: Any
    ) -> tuple[torch.cuda.CUDAGraph, tuple[Tensor, ...]]:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            forward(
                inputs
            )  # libraries set themselves up and kernels compile at their first call, which is not recorded
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"):
            outputs = forward(inputs)
        return graph, outputs
