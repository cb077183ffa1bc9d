"""Records a decoding step's kernels once for each batch size, and replays them on new inputs."""

import contextlib
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from tinsmith.backends.torch.device import CAPTURE_LOCK, ArrayBundle, is_out_of_memory
from tinsmith.backends.torch.self_check.kernels import first_line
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

    weights: weakref.ref[object]
    pool: Any = field(default_factory=lambda: torch.cuda.graph_pool_handle())
    by_size: dict[int, _Graph] = field(default_factory=dict)


class RecordingError(Exception):
    """CUDA would not record a step that runs well otherwise."""


class DecodeGraphs:
    """Its graphs all end together, since ending one frees the workspace of cuBLAS that the others have recorded."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._families: dict[int, _Family] = {}  # by the id of their weights

    def clear(self) -> None:
        """A graph holds addresses, so call this when the KV cache or its table has moved."""
        with CAPTURE_LOCK:
            self._families.clear()

    def run(
        self,
        weights: object,
        arrays: Sequence[Array],
        forward: Forward,
        amend: Callable[[Sequence[Tensor]], None],
    ) -> tuple[Tensor, ...]:
        """Returns `forward` of the arrays, once `amend` has had them on the device. The next call overwrites that.

        `weights` owns the tensors that `forward` reads besides the base model's. `forward` must do the same for all
        arrays whose first has the same length, and running it twice must do no harm.
        """
        if any(family.weights() is None for family in self._families.values()):
            self.clear()
        if id(weights) not in self._families:
            self._families[id(weights)] = _Family(weakref.ref(weights))
        family, bundle, size = self._families[id(weights)], ArrayBundle(arrays), len(arrays[0])
        recorded = family.by_size.get(size)
        inputs = bundle.upload(self._device, into=recorded.inputs if recorded else None)
        tensors = bundle.split(inputs)
        amend(tensors)
        if recorded is None:
            recorded = family.by_size[size] = _Graph(
                inputs, *self._record(forward, tensors, family.pool)
            )
        recorded.graph.replay()
        return recorded.outputs

    def _record(
        self, forward: Forward, inputs: Sequence[Tensor], pool: Any
    ) -> tuple[torch.cuda.CUDAGraph, tuple[Tensor, ...]]:
        self._stream.wait_stream(torch.cuda.current_stream())
        with (
            CAPTURE_LOCK,
            torch.cuda.stream(self._stream),
        ):  # a capture that fails does not leave its stream by itself
            try:
                forward(
                    inputs
                )  # libraries set themselves up and kernels compile at their first call
            finally:
                self._stream.synchronize()
            graph = torch.cuda.CUDAGraph()
            try:
                with torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"):
                    return graph, forward(inputs)
            except Exception as error:
                # Nor does it tell the allocator, which would then never give memory back. No public name does that.
                with contextlib.suppress(Exception):
                    torch._C._cuda_endAllocateToPool(self._device.index, pool)
                del graph
                self.clear()
                if is_out_of_memory(error):
                    raise
                reason = first_line(error)
        raise RecordingError(reason)
