"""Captures a decoding step as a CUDA graph once for each batch size, and replays it."""

import contextlib
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from tinsmith.backends.torch.device import CAPTURE_LOCK, ArrayBundle, is_out_of_memory
from tinsmith.backends.torch.internals import end_graph_allocation
from tinsmith.backends.torch.self_check.kernels import first_line
from tinsmith.core.training import Array


class StepOutput(NamedTuple):
    """The results of a sampling step on the device, with a row for each sampled token."""

    hidden: Tensor
    tokens: Tensor
    logprobs: Tensor


Forward: TypeAlias = Callable[[Sequence[Tensor]], StepOutput]


def graph_size(rows: int) -> int:
    """Returns the captured batch size that serves `rows`: 1, 2, 4, 8, 16, 24, 32, 48, 64, 96..."""
    power_of_two = 1 << (rows - 1).bit_length()
    three_quarters = 3 * power_of_two // 4
    return three_quarters if power_of_two > 16 and rows <= three_quarters else power_of_two


class _CapturedStep(NamedTuple):
    """A graph, with the tensors at whose addresses it reads its inputs and writes its output."""

    inputs: Tensor
    graph: torch.cuda.CUDAGraph
    output: StepOutput


@dataclass
class _GraphSet:
    """The graphs that read one set of weights. Only one runs at a time, so they share a pool."""

    weights_owner: weakref.ref[object]
    pool: Any = field(default_factory=lambda: torch.cuda.graph_pool_handle())
    by_size: dict[int, _CapturedStep] = field(default_factory=dict)


class CaptureError(Exception):
    """CUDA could not capture a step that runs well eagerly."""


class DecodeGraphs:
    """A sampler's CUDA graphs.

    They are always destroyed together, because destroying one frees the cuBLAS workspace that the
    others have captured.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._graph_sets: dict[int, _GraphSet] = {}  # By the `id` of their weights' owner.

    def clear(self) -> None:
        """Destroys all graphs. They hold addresses, so call this when the KV cache has moved."""
        with CAPTURE_LOCK:
            self._graph_sets.clear()

    def run(
        self,
        weights_owner: object,
        arrays: Sequence[Array],
        forward: Forward,
        fill_inputs: Callable[[Sequence[Tensor]], None],
    ) -> StepOutput:
        """Uploads the arrays, lets `fill_inputs` change them, and replays `forward` on them.

        The next call overwrites the result. `weights_owner` holds the tensors that `forward` reads
        besides the base model's. `forward` must launch the same kernels whenever the first array
        has the same length, and must be safe to run twice. Raises `CaptureError` if capture fails.
        """
        # Graphs of weights that have been freed must go, and all graphs go together.
        if any(graph_set.weights_owner() is None for graph_set in self._graph_sets.values()):
            self.clear()
        if id(weights_owner) not in self._graph_sets:
            self._graph_sets[id(weights_owner)] = _GraphSet(weakref.ref(weights_owner))
        graph_set = self._graph_sets[id(weights_owner)]
        size = len(arrays[0])
        step = graph_set.by_size.get(size)
        bundle = ArrayBundle(arrays)
        inputs = bundle.upload(self._device, into=step.inputs if step else None)
        tensors = bundle.split(inputs)
        fill_inputs(tensors)
        if step is None:
            graph, output = self._capture(forward, tensors, graph_set.pool)
            step = _CapturedStep(inputs, graph, output)
            graph_set.by_size[size] = step
        step.graph.replay()
        return step.output

    def _capture(
        self, forward: Forward, inputs: Sequence[Tensor], pool: Any
    ) -> tuple[torch.cuda.CUDAGraph, StepOutput]:
        self._stream.wait_stream(torch.cuda.current_stream())
        # The stream is entered here too, because a capture that fails does not leave it.
        with CAPTURE_LOCK, torch.cuda.stream(self._stream):
            try:
                forward(inputs)  # This warm-up lets libraries initialise and kernels compile.
            finally:
                self._stream.synchronize()
            graph = torch.cuda.CUDAGraph()
            try:
                with torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"):
                    return graph, forward(inputs)
            except Exception as error:
                # Unless it is told that the capture is over, the allocator never frees memory.
                with contextlib.suppress(Exception):
                    end_graph_allocation(self._device, pool)
                del graph
                self.clear()
                if is_out_of_memory(error):
                    raise
                reason = first_line(error)
        raise CaptureError(reason)
