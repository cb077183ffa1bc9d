"""Finds the device that an estimate is for: one of this machine's, or one of a given size."""

from typing import NamedTuple

import torch

from tinsmith.backends.common.host_memory import host_memory_limits
from tinsmith.backends.torch.device import choose_device, choose_dtype, free_memory
from tinsmith.core.memory import gigabytes


class TargetDevice(NamedTuple):
    """A device's memory, in bytes. Workers on a CPU each have a share of the host's."""

    name: str
    torch_device: torch.device
    default_dtype: torch.dtype
    free: int
    total: int
    swap: int = 0
    is_assumed: bool = False  # Whether it is a GPU elsewhere, whose host is not known.

    @property
    def on_cpu(self) -> bool:
        return self.torch_device.type == "cpu"


def find_device(name: str, *, size: int | None, workers: int | None) -> TargetDevice:
    """Returns the device for `--device`. With `size`, it is a GPU of that size unless it is `cpu`.

    `workers` is the number of processes that train, or None if this one does.
    """
    if size is None:
        device = choose_device(name)
    else:
        device = torch.device("cpu" if name == "cpu" else "cuda")
    if device.type == "cpu":
        return _host(size, workers or 1)
    if size is not None:
        description = f"a GPU of {gigabytes(size)}"
        return TargetDevice(description, device, torch.bfloat16, size, size, is_assumed=True)
    dtype = choose_dtype("auto", device)
    if workers:  # Asking what is free would put a CUDA context of this process's on a worker's GPU.
        indices = range(torch.cuda.device_count())
        total = max(torch.cuda.get_device_properties(index).total_memory for index in indices)
        return TargetDevice(f"a GPU of {gigabytes(total)}", device, dtype, total, total)
    free = free_memory(device)
    _, total = torch.cuda.mem_get_info(device)
    return TargetDevice(f"{device} with {gigabytes(free)} free", device, dtype, free, total)


def _host(size: int | None, sharers: int) -> TargetDevice:
    device = torch.device("cpu")
    free = size or free_memory(device)
    total, swap = (size, 0) if size else host_memory_limits()
    name = f"the CPU with {gigabytes(free / sharers)} free"
    dtype = choose_dtype("auto", device)
    return TargetDevice(name, device, dtype, free // sharers, total // sharers, swap // sharers)
