"""Records a step's kernels once for each shape, and replays them on new inputs. It has not been run on a GPU."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tinsmith.backends.torch.device import upload
from tinsmith.core.training import Array

_MOST_GRAPHS = 256


class Graphs:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._replays: dict[tuple[tuple[int, ...], ...], tuple[list[Tensor], Callable[[], Tensor]]] = {}
        self._recorder: Recorder | None = None

    def clear(self) -> None:
        """Call it when any tensor that a step reads has moved."""
        self._replays.clear()
        self._recorder = None  # a pool of memory ends with its last graph

    def run(self, forward: Callable[..., Tensor], arrays: Sequence[Array]) -> Tensor:
        """`forward` must do the same for all inputs of the same shapes, and running it twice must do no harm."""
        if (shapes := tuple(array.shape for array in arrays)) not in self._replays:
            if len(self._replays) in (0, _MOST_GRAPHS):  # with none, a failed recording may have ended the pool
                self.clear()
            self._recorder = self._recorder or Recorder(self._device)
            inputs = [upload(array, self._device) for array in arrays]
            self._replays[shapes] = inputs, self._recorder.record(functools.partial(forward, *inputs))
        inputs, replay = self._replays[shapes]
        for tensor, array in zip(inputs, arrays, strict=True):
            tensor.copy_(upload(array, self._device))
        return replay()


class Recorder:
    """Its graphs share their working memory, as only one runs at a time."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()

    def record(self, run: Callable[[], Tensor]) -> Callable[[], Tensor]:
        with torch.cuda.device(self._device):
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                run()  # libraries set themselves up at their first call, which cannot be recorded
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                output = run()

        def replay() -> Tensor:
            graph.replay()
            return output.clone()

        return replay
