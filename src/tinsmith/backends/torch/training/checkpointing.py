"""Gradient checkpointing: which layers are computed again in the backward pass, and where their inputs wait."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils.checkpoint import checkpoint


class Checkpointing(NamedTuple):
    """No choice here changes a bit of the gradient. Of two choices, the greater takes less memory and more time."""

    share: float = 0.0  # of the layers, from the first on, that keep only their input
    offload: bool = False  # whether those inputs move to host memory

    def run(self, depth: float, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Runs a layer that has the share `depth` of the layers before it."""
        if depth >= self.share or not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        with (
            torch.autograd.graph.save_on_cpu(pin_memory=True)
            if self.offload
            else contextlib.nullcontext()
        ):
            # Nothing that runs here is random, so the generators' states need no saving.
            layer = functools.partial(forward, **kwargs)
            return checkpoint(layer, *args, use_reentrant=False, preserve_rng_state=False)


NO_CHECKPOINTING = Checkpointing()
