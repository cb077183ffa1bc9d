"""Gradient checkpointing: which layers the backward pass recomputes, and where inputs are kept."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

# PyTorch rounds pinned memory up to a power of two, and keeps it for later blocks of that size.
# Pieces of one size waste none of it, and serve sequences of any length.
_PIECE_BYTES = 2**25


class Checkpointing(NamedTuple):
    """A level of gradient checkpointing. No level changes any bit of the gradient.

    Levels compare as tuples, and the greater of two takes less memory and more time.
    """

    fraction: float = 0.0  # This fraction of the layers, from the first on, keep only their input.
    offload: bool = False  # Whether those inputs move to host memory.

    def recomputes(self, depth: float) -> bool:
        """Returns whether the layer at `depth`, the fraction of layers before it, is recomputed."""
        return depth < self.fraction

    def run(self, depth: float, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Runs the `forward` of the layer at `depth`."""
        if not (self.recomputes(depth) and torch.is_grad_enabled()):
            return forward(*args, **kwargs)
        layer = functools.partial(forward, **kwargs)
        offloading = saved_tensors_hooks(_Offloaded, _Offloaded.restore)
        with offloading if self.offload else contextlib.nullcontext():
            # No layer is random, so the state of the generators needs no saving.
            return checkpoint(layer, *args, use_reentrant=False, preserve_rng_state=False)


NO_CHECKPOINTING = Checkpointing()


class _Offloaded:
    """A tensor's copy in the host's pinned memory. Neither direction waits for the device."""

    def __init__(self, tensor: Tensor) -> None:
        self._shape = tensor.shape
        self._dtype = tensor.dtype
        self._device = tensor.device
        self._pieces = []
        for piece in _pieces(tensor):
            on_host = torch.empty(piece.shape, dtype=piece.dtype, pin_memory=piece.is_cuda)
            self._pieces.append(on_host.copy_(piece, non_blocking=True))

    def restore(self) -> Tensor:
        tensor = torch.empty(self._shape, dtype=self._dtype, device=self._device)
        for piece, on_host in zip(_pieces(tensor), self._pieces, strict=True):
            piece.copy_(on_host, non_blocking=True)
        return tensor


def _pieces(tensor: Tensor) -> Sequence[Tensor]:
    return torch.split(tensor.detach().reshape(-1), _PIECE_BYTES // tensor.itemsize)
