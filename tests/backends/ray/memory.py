"""Measures the most memory that a worker's tensors take."""

from pathlib import Path

import numpy as np
import torch


def profile(rank_info):
    """Returns a memory profiler, which records only on rank 0."""
    enabled = rank_info.rank == 0
    return torch.autograd.profiler.profile(enabled, profile_memory=True, use_kineto=True)


def peak(profiler, model_folder):
    """Returns the most bytes that were allocated at once while the profiler ran."""
    # The mapping of the weights' file is reported too, but takes no memory until it is read.
    file_size = Path(model_folder, "model.safetensors").stat().st_size
    events = sorted(profiler.kineto_results.events(), key=lambda event: event.start_ns())
    changes = [event.nbytes() for event in events if abs(event.nbytes()) not in (0, file_size)]
    return int(np.cumsum(changes).max())
