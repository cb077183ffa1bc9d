"""Measures the most memory that a worker's tensors take."""

from pathlib import Path

import torch


def profile(rank_info):
    """Returns a memory profiler, which records only on rank 0."""
    enabled = rank_info.rank == 0
    return torch.autograd.profiler.profile(enabled, profile_memory=True, use_kineto=True)


def peak(profiler, model_folder):
    """Returns the most bytes that were allocated at once while the profiler ran."""
    # The mapping of the weights' file is reported too, but takes no memory until it is read.
    file_size = Path(model_folder, "model.safetensors").stat().st_size
    live_sizes = {}  # by address
    peak_bytes = 0
    for address, change in _allocator_events(profiler):
        if change < 0:
            live_sizes.pop(address, None)
        elif change != file_size:
            # The profiler misses a block that one of gloo's threads frees, as they often do on a
            # busy machine. Such a block is known to be free once its addresses are used again.
            live_sizes = {
                start: size
                for start, size in live_sizes.items()
                if start + size <= address or address + change <= start
            }
            live_sizes[address] = change
            peak_bytes = max(peak_bytes, sum(live_sizes.values()))
    return peak_bytes


def _allocator_events(profiler):
    """Returns the address and size of each allocation, in order. A free has a negative size."""
    events = []
    pending = list(profiler.kineto_results.experimental_event_tree())
    while pending:
        event = pending.pop()
        pending += event.children
        if event.name == "[memory]":
            events.append(event)
    events.sort(key=lambda event: event.start_time_ns)
    return [(event.extra_fields.ptr, event.extra_fields.alloc_size) for event in events]
