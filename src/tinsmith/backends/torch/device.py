"""Chooses the device and the dtype, copies arrays to and from it, and measures its memory."""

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
_MAX_RECYCLED_BYTES = 2**27
# Only PyTorch's CUDA allocator raises `OutOfMemoryError`. The other allocators raise a
# `RuntimeError` that contains one of these messages.
_OUT_OF_MEMORY_MESSAGES = (
    "can't allocate memory",
    "CUDA error: out of memory",
    "CUBLAS_STATUS_ALLOC_FAILED",
    "Triton Error [CUDA]: out of memory",
)
_recycled: collections.deque[torch.Tensor] = collections.deque(maxlen=1)

# While one thread captures a CUDA graph, no other may capture, wait for the whole device or free
# cached memory.
CAPTURE_LOCK = threading.RLock()


def choose_device(name: str) -> torch.device:
    """Returns the device for `--device`. Raises `UserError` if there is no such device."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device("cpu")
    device_type, colon, index = name.partition(":")
    if device_type != "cuda" or (colon and not index.isdecimal()):
        raise UserError(f"device must be auto, cpu, cuda or cuda:N, not {name!r}")
    if int(index or 0) >= torch.cuda.device_count():
        raise UserError(
            f"device {name!r} is not available: "
            f"PyTorch sees {torch.cuda.device_count()} CUDA devices"
        )
    return torch.device("cuda", int(index or 0))


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    """Returns the dtype for `--dtype`. `auto` is bf16 on a GPU that has it, and otherwise fp32."""
    reject_unknown("dtype", [name], ["auto", *_DTYPES])
    if name != "auto":
        return _DTYPES[name]
    has_bfloat16 = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    return torch.bfloat16 if has_bfloat16 else torch.float32


def device_guard(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Makes a GPU the thread's current one, where Triton launches and graphs are captured."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def release_threads() -> None:
    """Ends the calling thread's OpenMP workers, because another thread is to run the model.

    While two threads have workers, there are more workers than cores, so OpenMP puts each to sleep
    after every operation. That makes a decoding step or a short pass take half as long again.
    """
    pause_workers = getattr(ctypes.CDLL(None), "omp_pause_resource_all", None)
    if pause_workers:
        pause_workers(_OMP_PAUSE_SOFT)


def release_memory() -> None:
    """Frees all of a GPU's unused memory, including tensors that only a reference cycle holds."""
    if torch.cuda.is_initialized():
        with CAPTURE_LOCK:
            gc.collect()
            empty_cache(torch.device("cuda"))


def empty_cache(device: torch.device) -> None:
    """Empties PyTorch's cache of freed blocks, which only CUDA has."""
    if device.type == "cuda":
        with CAPTURE_LOCK:
            torch.cuda.empty_cache()


def zeros_like(flat: torch.Tensor) -> torch.Tensor:
    """Returns zeros like a flat fp32 tensor, in the buffer that `recycle` last got if it fits."""
    if not flat.is_cpu:
        return torch.zeros_like(flat)
    with contextlib.suppress(IndexError):
        buffer = _recycled.pop()
        if len(buffer) == len(flat):
            return buffer.zero_()
    # NumPy asks for huge pages, which makes a large buffer fault in several times faster.
    return torch.from_numpy(np.zeros(len(flat), np.float32))


def recycle(flat: torch.Tensor) -> None:
    """Hands an fp32 buffer that is no longer needed to the next `zeros_like`.

    On a CPU, faulting in a new gradient buffer takes a tenth of a short pass.
    """
    if flat.is_cpu and flat.nbytes <= _MAX_RECYCLED_BYTES:
        _recycled.append(flat)


def upload(array: Array, device: torch.device) -> torch.Tensor:
    """Copies an array to the device, through pinned memory so as not to wait for a GPU's queue."""
    tensor = torch.tensor(array)
    if device.type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


class ArrayBundle:
    """Arrays of 64-bit numbers, laid out in one buffer so that a single upload carries them all."""

    def __init__(self, arrays: Sequence[Array]) -> None:
        self._arrays = arrays
        # Each array starts on 16 bytes, or Triton would compile a kernel for each alignment.
        padded_sizes = (array.size + array.size % 2 for array in arrays)
        self._starts = list(itertools.accumulate(padded_sizes, initial=0))

    def upload(self, device: torch.device, into: torch.Tensor | None = None) -> torch.Tensor:
        """Returns the buffer on the device: a new tensor, or `into` after overwriting it."""
        staging = torch.zeros(self._starts[-1], dtype=torch.int64, pin_memory=device.type == "cuda")
        flat = staging.numpy()
        for array, start in zip(self._arrays, self._starts, strict=False):
            flat[start : start + array.size] = array.ravel().view(np.int64)
        if into is None:
            return staging.to(device, non_blocking=True)
        return into.copy_(staging, non_blocking=True)

    def split(self, flat: torch.Tensor) -> list[torch.Tensor]:
        """Returns views of what `upload` returned, in the shapes and dtypes of the arrays."""
        tensors = []
        for array, start in zip(self._arrays, self._starts, strict=False):
            tensor = flat[start : start + array.size].view(array.shape)
            tensors.append(tensor.view(torch.float64) if array.dtype == np.float64 else tensor)
        return tensors


def upload_all(arrays: Sequence[Array], device: torch.device) -> list[torch.Tensor]:
    """Copies arrays of 64-bit numbers to the device in a single transfer."""
    bundle = ArrayBundle(arrays)
    return bundle.split(bundle.upload(device))


def download(tensors: Sequence[torch.Tensor]) -> Callable[[], list[Array]]:
    """Starts copying tensors to the host, and returns a function that gives the arrays.

    That function waits for these copies, but not for work that is queued after them.
    """
    copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
    copies_done = torch.cuda.Event() if tensors[0].is_cuda else None
    if copies_done:
        copies_done.record()

    def read() -> list[Array]:
        if copies_done:
            copies_done.synchronize()
        return [copy.numpy() for copy in copies]

    return read


def synchronize(device: torch.device) -> None:
    """Waits for the work that is queued on a GPU's current stream.

    Unlike `torch.cuda.synchronize`, this is safe while another thread captures a graph.
    """
    if device.type == "cuda":
        with device_guard(device):
            done = torch.cuda.Event()
            done.record()
            done.synchronize()


def is_out_of_memory(error: BaseException) -> bool:
    """Returns whether an error means that an allocation failed, on the host or on a GPU."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and any(
        message in str(error) for message in _OUT_OF_MEMORY_MESSAGES
    )


def free_memory(device: torch.device) -> int:
    """Returns the bytes that could be allocated now, not counting gaps in partly used blocks."""
    if device.type != "cuda":
        return free_host_memory()
    stats = torch.cuda.memory_stats(device)
    reserved = stats.get("reserved_bytes.all.current", 0)
    active = stats.get("active_bytes.all.current", 0)
    fragments = stats.get("inactive_split_bytes.all.current", 0)
    unreserved, _ = torch.cuda.mem_get_info(device)
    return int(unreserved + reserved - active - fragments)


def free_pinnable_memory(sharers: int) -> int:
    """Returns one process's part of the host's free bytes, with the pinned ones that it keeps."""
    pinned: int = torch.cuda.host_memory_stats().get("allocated_bytes.current", 0)
    return free_host_memory() // sharers + pinned


def peak_memory(device: torch.device) -> int:
    """Returns the most bytes that this process has had allocated on the device."""
    return torch.cuda.max_memory_allocated(device) if device.type == "cuda" else peak_host_memory()
