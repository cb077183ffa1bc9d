"""Measures the most memory that a worker's tensors take."""

from pathlib import Path

import numpy as np
import torch


def profile(rank_info):
    """Only the first worker's records anything."""
    return torch.autograd.profiler.profile(
        rank_info.rank == 0, profile_memory=True, use_kineto=True
    )


def peak(profiled, folder):
    # the map is reported, but takes no memory unread
    mapped = Path(folder, "model.safetensors").stat().st_size
    events = [
        each for each in profiled.kineto_results.events() if abs(each.nbytes()) not in (0, mapped)
    ]
    return int(
        np.cumsum(
            [each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())]
        ).max()
    )
