"""Peak memory, in bytes."""

import resource
import sys


def peak_resident(who: int) -> int:
    return resource.getrusage(who).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def own_peak() -> int:
    """Of the GPU if this process has used one."""
    import torch

    return torch.cuda.max_memory_allocated() or peak_resident(resource.RUSAGE_SELF)
