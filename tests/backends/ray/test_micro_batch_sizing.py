"""The checkpointing that workers choose on GPUs that are too small for anything else."""

from types import SimpleNamespace

import pytest
import torch

from tinsmith.backends.ray.micro_batch_sizing import MicroBatchSizing
from tinsmith.backends.torch import device
from tinsmith.backends.torch.settings import TorchSettings
from tinsmith.backends.torch.training.checkpointing import Checkpointing
from tinsmith.backends.torch.training.memory import ActivationSizes, DeviceMemory


@pytest.mark.parametrize("shrink", [0, 1])
@pytest.mark.parametrize(("workers_on_host", "offloads"), [(2, True), (8, False)])
def test_workers_offload_only_what_their_host_can_hold_for_them_all(
    monkeypatch, shrink, workers_on_host, offloads
):
    """Each worker's inputs take 10 GB, and the host has 40 GB free."""
    monkeypatch.setattr(device, "free_host_memory", lambda: 40 * 10**9)
    pool = SimpleNamespace(device=torch.device("cuda"), total=lambda: 10**9, sampler_demand=int)
    sizes = ActivationSizes(10, 1e5, 1e4, 1e5, 1e5, 1e5)
    memory = DeviceMemory(pool, sizes, host_sharers=workers_on_host)
    alone = SimpleNamespace(all_reduce_max=lambda choice: choice)
    sizing = MicroBatchSizing(memory, alone, TorchSettings(micro_batch_tokens=64), 0, shrink)
    assert sizing.checkpointing(100_000) == Checkpointing(1.0, offloads)
