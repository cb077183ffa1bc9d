"""Chooses the device and the dtype, and looks after the memory there."""

import collections
import contextlib
import ctypes
import gc
import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from tinsmith.backends.common.host_memory import free_host_memory, peak_host_memory
from tinsmith.core.errors import UserError, reject_unknown
from tinsmith.core.training import Array

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}
_OMP_PAUSE_SOFT = 1
_MOST_SPARE_BYTES = 2**27
# Only PyTorch's CUDA allocator raises `OutOfMemoryError`. The others raise a `RuntimeError` with one of these.
_OUT_OF_MEMORY_MESSAGES = (
    "can't allocate memory",
    "CUDA error: out of memory",
    "CUBLAS_STATUS_ALLOC_FAILED",
    "Triton Error [CUDA]: out of memory",
)
_spare: collections.deque[torch.Tensor] = collections.deque(maxlen=1)

# While one thread records a CUDA graph, no other may record, wait for the whole device or give memory back.
CAPTURE_LOCK = threading.RLock()


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, colon, index = name.partition(":")
    if name == "cpu":
        return torch.device("cpu")
    if kind != "cuda" or (colon and not index.isdecimal()):
        raise UserError(f"device must be auto, cpu, cuda or cuda:N, not {name!r}")
    if int(index or 0) >= torch.cuda.device_count():
        raise UserError(
            f"device {name!r} is not available: "
            f"PyTorch sees {torch.cuda.device_count()} CUDA devices"
        )
    return torch.device("cuda", int(index or 0))


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    reject_unknown("dtype", [name], ["auto", *_DTYPES])
    if name != "auto":
        return _DTYPES[name]
    has_bfloat16 = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    return torch.bfloat16 if has_bfloat16 else torch.float32


def device_guard(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Makes a GPU the thread's current one, which is where Triton launches and graphs are recorded."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def release_threads() -> None:
    """Ends the calling thread's OpenMP workers, since another thread is to run the model.

    While two threads have workers there are more than cores, so OpenMP puts each to sleep after every operation. That
    makes a decoding step or a short pass take half as long again.
    """
    pause = getattr(ctypes.CDLL(None), "omp_pause_resource_all", None)
    if pause:
        pause(_OMP_PAUSE_SOFT)


def release_memory() -> None:
    """Gives back all of a GPU's memory that is no longer in use, even what a reference cycle holds."""
    if torch.cuda.is_initialized():
        with CAPTURE_LOCK:
            gc.collect()
            return_cached_memory(torch.device("cuda"))


def return_cached_memory(device: torch.device) -> None:
    """Empties PyTorch's cache of freed blocks, which only CUDA has."""
    if device.type == "cuda":
        with CAPTURE_LOCK:
            torch.cuda.empty_cache()


def zeros_like(flat: torch.Tensor) -> torch.Tensor:
    """On the CPU, numpy asks for huge pages, which a large buffer faults in several times faster."""
    if not flat.is_cpu:
        return torch.zeros_like(flat)
    with contextlib.suppress(IndexError):
        if len(spare := _spare.pop()) == len(flat):
            return spare.zero_()
    return torch.from_numpy(np.zeros(len(flat), np.float32))


def recycle(flat: torch.Tensor) -> None:
    """Gives up an fp32 buffer to the next `zeros_like`. Faulting in a new gradient is a tenth of a short pass."""
    if flat.is_cpu and flat.nbytes <= _MOST_SPARE_BYTES:
        _spare.append(flat)


def upload(array: Array, device: torch.device) -> torch.Tensor:
    """A copy on the device. From pinned memory, it need not wait for the work that a GPU has queued."""
    tensor = torch.tensor(array)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


class ArrayBundle:
    """Arrays of 64-bit numbers, end to end, so that they take one upload."""

    def __init__(self, arrays: Sequence[Array]) -> None:
        self._arrays = arrays
        # Each starts on 16 bytes, or Triton would compile a kernel for each way that its arguments are aligned.
        self._starts = list(
            itertools.accumulate((array.size + array.size % 2 for array in arrays), initial=0)
        )

    def upload(self, device: torch.device, into: torch.Tensor | None = None) -> torch.Tensor:
        staged = torch.zeros(self._starts[-1], dtype=torch.int64, pin_memory=device.type == "cuda")
        flat = staged.numpy()
        for array, start in zip(self._arrays, self._starts, strict=False):
            flat[start : start + array.size] = array.ravel().view(np.int64)
        return (
            staged.to(device, non_blocking=True)
            if into is None
            else into.copy_(staged, non_blocking=True)
        )

    def split(self, flat: torch.Tensor) -> list[torch.Tensor]:
        """Returns views of what `upload` returned, in the shapes and dtypes of the arrays."""
        tensors = []
        for array, start in zip(self._arrays, self._starts, strict=False):
            tensor = flat[start : start + array.size].view(array.shape)
            tensors.append(tensor.view(torch.float64) if array.dtype == np.float64 else tensor)
        return tensors


def upload_all(arrays: Sequence[Array], device: torch.device) -> list[torch.Tensor]:
    bundle = ArrayBundle(arrays)
    return bundle.split(bundle.upload(device))


def download(tensors: Sequence[torch.Tensor]) -> Callable[[], list[Array]]:
    """Starts copying tensors to the host. The returned function waits once, and for no work queued later."""
    copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
    copied = torch.cuda.Event() if tensors[0].is_cuda else None
    if copied:
        copied.record()

    def read() -> list[Array]:
        if copied:
            copied.synchronize()
        return [copy.numpy() for copy in copies]

    return read


def synchronize(device: torch.device) -> None:
    """Waits for the work that is queued on a GPU's current stream. Another thread may be recording a graph."""
    if device.type == "cuda":
        with device_guard(device):
            done = torch.cuda.Event()
            done.record()
            done.synchronize()


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and any(
        message in str(error) for message in _OUT_OF_MEMORY_MESSAGES
    )


def free_memory(device: torch.device) -> int:
    """Returns the bytes that could be allocated now. The free parts of blocks that are partly in use do not count."""
    if device.type != "cuda":
        return free_host_memory()
    stats = torch.cuda.memory_stats(device)
    reserved, active, fragments = (
        stats.get(f"{kind}_bytes.all.current", 0)
        for kind in ("reserved", "active", "inactive_split")
    )
    return int(torch.cuda.mem_get_info(device)[0] + reserved - active - fragments)


def peak_memory(device: torch.device) -> int:
    """Returns the most bytes that this process has had allocated on the device."""
    return torch.cuda.max_memory_allocated(device) if device.type == "cuda" else peak_host_memory()
