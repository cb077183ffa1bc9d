"""Chooses the device and the dtype, and looks after the memory there."""

import ctypes
import gc
import platform
from pathlib import Path

import numpy as np
import psutil
import torch

from tinsmith.core.errors import UserError, refuse_unknown

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}
_CGROUP = Path("/sys/fs/cgroup")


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


def keep_freed_memory() -> None:
    """Stops glibc from handing each pass's activations back to the system, only to fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, top_pad, mmap_threshold = -1, -2, -3  # from malloc.h
        for option, value in ((trim_threshold, 2**30), (top_pad, 2**26), (mmap_threshold, 2**25)):
            ctypes.CDLL(None).mallopt(option, value)


def release_memory() -> None:
    """Empties PyTorch's cache of freed blocks, which only CUDA has."""
    if torch.cuda.is_initialized():
        gc.collect()  # a cycle may hold a pass's tensors
        torch.cuda.empty_cache()


def zeros_like(flat: torch.Tensor) -> torch.Tensor:
    """On the CPU, numpy asks for huge pages, which a large buffer faults in several times faster."""
    return torch.from_numpy(np.zeros(len(flat), np.float32)) if flat.is_cpu else torch.zeros_like(flat)


def is_out_of_memory(error: BaseException) -> bool:
    failed_on_cpu = isinstance(error, RuntimeError) and "can't allocate memory" in str(error)
    return failed_on_cpu or isinstance(error, torch.OutOfMemoryError | MemoryError)


def free_memory(device: torch.device) -> int:
    """Bytes that could be allocated now."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    free: int = psutil.virtual_memory().available
    try:  # a container's limit does not show in the machine's figures
        limit = int((_CGROUP / "memory.max").read_text())
        usage = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        return min(free, limit - int(usage["anon"]))
    except (OSError, ValueError, KeyError):
        return free
