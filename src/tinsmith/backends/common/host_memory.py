"""Measures and tunes the host's memory, which is also the device's when the device is the CPU."""

import contextlib
import ctypes
import gc
import platform
import resource
import shutil
import sys
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")

# The options of `mallopt`, from malloc.h.
_M_TRIM_THRESHOLD = -1
_M_TOP_PAD = -2
_M_MMAP_THRESHOLD = -3


def keep_freed_memory() -> None:
    """Stops glibc from returning freed activations to the system, only to fault them in again.

    Call it once a model is loaded. What loading has freed is returned first, because the thread
    that runs the model would not reuse it.
    """
    if _has_glibc():
        libc = ctypes.CDLL(None)
        libc.malloc_trim(0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**30)
        libc.mallopt(_M_TOP_PAD, 2**26)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**25)


def return_freed_memory() -> None:
    """Returns a closed model's memory to the system.

    Reference cycles keep its weights alive, and the next model's thread would not reuse the memory
    that glibc keeps.
    """
    gc.collect()
    if _has_glibc():
        ctypes.CDLL(None).malloc_trim(0)


def peak_host_memory() -> int:
    """Returns the most bytes that this process has had resident."""
    unit_bytes = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit_bytes


def free_host_memory() -> int:
    """Returns the bytes that this process could still allocate, within its container's limit."""
    available: int = psutil.virtual_memory().available
    try:
        limit = int((_CGROUP / "memory.max").read_text())
        usage = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        return min(available, limit - int(usage["anon"]))
    except (OSError, ValueError, KeyError):  # there is no cgroup, or it has no limit
        return available


def host_memory_limits() -> tuple[int, int]:
    """Returns the most bytes of memory, and of swap, that this process could ever have."""
    swap = psutil.swap_memory().total
    if sys.platform == "darwin":  # There, swap grows into the free disk.
        swap += shutil.disk_usage("/").free
    memory = _within_cgroup(psutil.virtual_memory().total, "memory.max")
    return memory, _within_cgroup(swap, "memory.swap.max")


def _within_cgroup(size: int, limit_file: str) -> int:
    with contextlib.suppress(OSError, ValueError):  # there is no cgroup, or it has no limit
        return min(size, int((_CGROUP / limit_file).read_text()))
    return size


def _has_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"
