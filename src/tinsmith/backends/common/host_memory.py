"""Looks after the machine's own memory, which is the device's when that is the CPU."""

import ctypes
import gc
import platform
import resource
import sys
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")


def keep_freed_memory() -> None:
    """Stops glibc from handing each pass's activations back to the system, only to fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, top_pad, mmap_threshold = -1, -2, -3  # from malloc.h
        for option, value in ((trim_threshold, 2**30), (top_pad, 2**26), (mmap_threshold, 2**25)):
            ctypes.CDLL(None).mallopt(option, value)


def return_freed_memory() -> None:
    """For when a model is closed. Cycles hold its weights, and the next model's thread would not reuse what is kept."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def peak_host_memory() -> int:
    """Returns the most bytes that this process has had resident."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


def free_host_memory() -> int:
    free: int = psutil.virtual_memory().available
    try:  # a container's limit does not show in the machine's figures
        limit = int((_CGROUP / "memory.max").read_text())
        usage = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        return min(free, limit - int(usage["anon"]))
    except (OSError, ValueError, KeyError):
        return free
