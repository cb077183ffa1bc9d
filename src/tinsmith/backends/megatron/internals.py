"""Every patch to megatron-core's internals, each for something that it has no setting for.

`tests/backends/megatron/test_internals.py` fails if megatron-core drops any of these names.
"""

import contextlib
import os
from typing import Any

import torch
from megatron.core.pipeline_parallel import schedules
from megatron.core.tensor_parallel.random import CudaRNGStatesTracker
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.moe.token_dispatcher import MoEAlltoAllTokenDispatcher


def patch_for_cpu() -> None:
    """Replaces the CUDA calls that megatron-core makes whatever the device.

    Only a worker with no GPU calls this. It lasts as long as the process, and changes no
    arithmetic.
    """
    cuda: Any = torch.cuda
    cuda.current_device = torch.cpu.current_device
    cuda.synchronize = torch.cpu.synchronize
    CudaRNGStatesTracker.fork = lambda *_: contextlib.nullcontext()  # Nothing here is random.
    schedules.torch = _TorchWithZerosOnCpu()
    MoEAlltoAllTokenDispatcher.cuda_dtoh_stream = torch.cpu.Stream()
    MoEAlltoAllTokenDispatcher._maybe_dtoh_and_synchronize = _splits_to_lists
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"  # This silences a warning that advises it.
    torch.compiler.set_stance("force_eager")


def keep_router_off_transformer_engine() -> None:
    """Stops the MoE router from using Transformer Engine wherever that is installed."""
    moe_utils.te_general_gemm = None


def drop_cached_activations(gpt: Any) -> None:
    """Clears the tensors that a `GPTModel` keeps after it runs, and so frees their graph."""
    gpt.set_input_tensor(None)
    for layer in gpt.decoder.layers:
        if layer.is_moe_layer:
            layer.mlp.token_dispatcher.probs = None


class _TorchWithZerosOnCpu:
    """Stands in for `torch` in the pipeline schedules, which count tokens on the device "cuda"."""

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)

    def zeros(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        kwargs["device"] = "cpu"
        return torch.zeros(*args, **kwargs)


def _splits_to_lists(dispatcher: Any, _point: str, tokens_per_expert: torch.Tensor) -> torch.Tensor:
    """Replaces the dispatcher's copy of its split sizes to the host, which uses a CUDA stream."""
    for name in ("input_splits", "output_splits"):
        splits = getattr(dispatcher, name)
        if torch.is_tensor(splits):
            setattr(dispatcher, name, splits.tolist())
    return tokens_per_expert
