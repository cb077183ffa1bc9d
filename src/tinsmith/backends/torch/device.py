"""Chooses the device and the dtype, and looks after the memory there."""

import collections
import contextlib
import gc

import numpy as np
import torch

from tinsmith.backends.host_memory import free_host_memory
from tinsmith.core.errors import UserError, refuse_unknown
from tinsmith.core.training import Array

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}
_MOST_SPARE_BYTES = 2**27
_spare: collections.deque[torch.Tensor] = collections.deque(maxlen=1)


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, colon, index = name.partition(":")
    if name == "cpu":
        return torch.device("cpu")
    if kind != "cuda" or (colon and not index.isdecimal()):
        raise UserError(f"device must be auto, cpu, cuda or cuda:N, not {name!r}")
    if int(index or 0) >= torch.cuda.device_count():
        raise UserError(f"device {name!r} is not available: PyTorch sees {torch.cuda.device_count()} CUDA devices")
    return torch.device("cuda", int(index or 0))


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    refuse_unknown("dtype", [name], ["auto", *_DTYPES])
    if name != "auto":
        return _DTYPES[name]
    has_bfloat16 = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    return torch.bfloat16 if has_bfloat16 else torch.float32


def release_memory() -> None:
    """Empties PyTorch's cache of freed blocks, which only CUDA has."""
    if torch.cuda.is_initialized():
        gc.collect()  # a cycle may hold a pass's tensors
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


def is_out_of_memory(error: BaseException) -> bool:
    failed_on_cpu = isinstance(error, RuntimeError) and "can't allocate memory" in str(error)
    return failed_on_cpu or isinstance(error, torch.OutOfMemoryError | MemoryError)


def free_memory(device: torch.device) -> int:
    """Bytes that could be allocated now."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return free_host_memory()
