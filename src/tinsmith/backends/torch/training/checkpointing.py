"""Gradient checkpointing: which layers the backward pass recomputes, and where inputs are kept."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import save_on_cpu
from torch.utils.checkpoint import checkpoint


class Checkpointing(NamedTuple):
    """A level of gradient checkpointing. No level changes any bit of the gradient.

    Levels compare as tuples, and the greater of two takes less memory and more time.
    """

    fraction: float = 0.0  # This fraction of the layers, from the first on, keep only their input.
    offload: bool = False  # Whether those inputs move to host memory.

    def run(self, depth: float, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Runs a layer's `forward`. `depth` is the fraction of the layers that come before it."""
        if depth >= self.fraction or not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        layer = functools.partial(forward, **kwargs)
        with save_on_cpu(pin_memory=True) if self.offload else contextlib.nullcontext():
            # No layer is random, so the state of the generators needs no saving.
            return checkpoint(layer, *args, use_reentrant=False, preserve_rng_state=False)


NO_CHECKPOINTING = Checkpointing()
