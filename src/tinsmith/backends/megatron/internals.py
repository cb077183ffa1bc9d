"""Neutralises what megatron-core asks of CUDA whatever the device. Only a worker that has no GPU calls this."""

import contextlib
import os
from typing import Any

import torch
from megatron.core.pipeline_parallel import schedules
from megatron.core.tensor_parallel.random import CudaRNGStatesTracker
from megatron.core.transformer.moe.token_dispatcher import MoEAlltoAllTokenDispatcher


def neutralise_cuda() -> None:
    """It lasts for the life of the process, and changes no arithmetic."""
    cuda: Any = torch.cuda
    cuda.current_device, cuda.synchronize = torch.cpu.current_device, torch.cpu.synchronize
    CudaRNGStatesTracker.fork = lambda *_: contextlib.nullcontext()  # nothing here is random
    schedules.torch = _TorchWithZerosOnCpu()
    MoEAlltoAllTokenDispatcher.cuda_dtoh_stream = torch.cpu.Stream()
    MoEAlltoAllTokenDispatcher._maybe_dtoh_and_synchronize = _read_counts
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"  # or it advises so
    torch.compiler.set_stance("force_eager")


class _TorchWithZerosOnCpu:
    """The schedules count tokens on the device named "cuda"."""

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)

    def zeros(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        kwargs["device"] = "cpu"
        return torch.zeros(*args, **kwargs)


def _read_counts(dispatcher: Any, _point: str, counts: torch.Tensor) -> torch.Tensor:
    """In place of their copy to the host, on a stream of its own."""
    for name in ("input_splits", "output_splits"):
        if torch.is_tensor(splits := getattr(dispatcher, name)):
            setattr(dispatcher, name, splits.tolist())
    return counts
