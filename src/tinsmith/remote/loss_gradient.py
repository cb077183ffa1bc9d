"""Differentiates a loss in the client, for a server that does not offer it.

This is the only module outside the backends that uses PyTorch. It imports torch when it is called,
so a run whose losses all run on the server does not pay for the import.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from tinsmith.core.training import Array
from tinsmith.losses.formulas import Ops
from tinsmith.losses.registry import Loss


def loss_and_grads(
    loss: Loss, logprobs: Sequence[Array], inputs: Sequence[Mapping[str, Array]]
) -> tuple[float, list[Array]]:
    """Returns the sum of the sequences' losses, and its gradient for each one's `logprobs`."""
    import torch

    ops = Ops(exp=torch.exp, where=torch.where, clip=torch.clamp, stop_gradient=torch.detach)
    total = 0.0
    grads = []
    for sequence_logprobs, arrays in zip(logprobs, inputs, strict=True):
        leaf = torch.tensor(sequence_logprobs, dtype=torch.float32, requires_grad=True)
        tensors = {}
        for name, array in arrays.items():
            dtype = np.int64 if name == "target_tokens" else np.float32
            tensors[name] = torch.from_numpy(array.astype(dtype))
        value = loss(ops, leaf, tensors)
        if value.requires_grad:
            value.backward()
        total += value.item()
        grads.append(np.zeros_like(sequence_logprobs) if leaf.grad is None else leaf.grad.numpy())
    return total, grads
