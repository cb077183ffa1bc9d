"""Measures the most that the device can do: its best rate of matrix products, and of reading
memory.
"""

import contextlib
import functools
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from benchmarks.models import Setup

# rows, inputs, outputs
_PRODUCTS = {
    "cpu": [(1024, 576, 1536), (2048, 2048, 2048)],
    "cuda": [(8192, 4096, 14336), (8192, 8192, 8192)],
}
_READ_BYTES = 2**30  # far more than a cache holds
_TRIES = 5


@dataclass(frozen=True)
class Machine:
    name: str
    is_gpu: bool
    dtype: str
    weight_bytes: int  # of one weight
    flops: float  # a second
    bandwidth: float  # bytes a second

    def __str__(self) -> str:
        rates = (
            f"{self.flops / 1e9:,.0f} GFLOP/s in {self.dtype}, "
            f"and read {self.bandwidth / 1e9:,.1f} GB/s"
        )
        return f"{self.name} multiplied matrices at {rates}"


def measure_machine(setup: Setup) -> Machine:
    import torch

    device, dtype = setup.place()
    normal = functools.partial(torch.randn, device=device, dtype=dtype)
    is_gpu = device.type == "cuda"
    flops = max(
        2 * rows * inputs * outputs / _best_seconds(routine)
        for rows, inputs, outputs in _PRODUCTS[device.type]
        for routine in _products(normal(rows, inputs), normal(outputs, inputs))
    )
    weights = torch.ones(_READ_BYTES // dtype.itemsize // 4096, 4096, device=device, dtype=dtype)
    reads = [
        weights.sum,
        functools.partial(weights.mv, normal(4096)),
        *_products(normal(1, 4096), weights),
    ]
    bandwidth = _READ_BYTES / min(map(_best_seconds, reads))
    name = (
        torch.cuda.get_device_name()
        if is_gpu
        else f"The CPU, on {torch.get_num_threads()} threads,"
    )
    return Machine(
        name, is_gpu, str(dtype).removeprefix("torch."), dtype.itemsize, flops, bandwidth
    )


def _products(x: Any, weight: Any) -> Iterator[Callable[[], object]]:
    """Each way that PyTorch has of computing `x @ weight.T`. Laying the weight out is not timed."""
    import torch

    out = x.new_empty(len(x), len(weight))
    yield functools.partial(torch.mm, x, weight.T, out=out)
    if len(x) > 1:
        yield functools.partial(torch.mm, x, weight.T.contiguous(), out=out)
    if x.is_cpu and torch.backends.mkldnn.is_available():
        with contextlib.suppress(RuntimeError):  # not every build can pack a weight
            packed = torch.ops.mkldnn._reorder_linear_weight(weight, len(x))
            yield functools.partial(
                torch.ops.mkldnn._linear_pointwise, x, packed, None, "none", [], ""
            )
    if x.is_cpu and torch.backends.mkl.is_available() and len(x) > 1:
        with contextlib.suppress(RuntimeError, AttributeError):
            packed = torch.ops.mkl._mkl_reorder_linear_weight(weight, len(x))
            yield functools.partial(torch.ops.mkl._mkl_linear, x, packed, weight, None, len(x))


def _best_seconds(routine: Callable[[], object]) -> float:
    calls = 10 if _on_gpu() else 1  # in a row, which hides the time that it takes to launch one
    return min(timed(lambda: [routine() for _ in range(calls)])[0] for _ in range(_TRIES)) / calls


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    """Returns the seconds that `work` takes, and its result.

    All that it leaves queued on a GPU counts, and nothing that was queued before.
    """
    wait_for_gpu()
    begun = time.perf_counter()
    result = work()
    wait_for_gpu()
    return time.perf_counter() - begun, result


def wait_for_gpu() -> None:
    if _on_gpu():
        sys.modules["torch"].cuda.synchronize()


def _on_gpu() -> bool:
    return "torch" in sys.modules and sys.modules["torch"].cuda.is_initialized()
