"""Peak memory, in bytes."""

import re
import resource
import sys
from pathlib import Path


def peak_resident(who: int) -> int:
    return resource.getrusage(who).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def peak_of(pid: int) -> int:
    """Of a process that is still running. It needs Linux."""
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0])


def own_peak() -> int:
    """Of the GPU if this process has used one."""
    import torch

    return torch.cuda.max_memory_allocated() or peak_resident(resource.RUSAGE_SELF)
