"""Differentiates a loss in NumPy with the `autograd` library, for the JAX backend.

`jax.grad` would compile a program for each sequence length, which takes hundreds of times as long
as the loss itself. Padding to a few lengths is no way out, because a user's formula may take a mean
over the sequence. The PyTorch backends use `torch.autograd`, and the tests compare the two.
"""

import warnings
from collections.abc import Mapping

import autograd
import autograd.numpy as anp
import numpy as np
from autograd.tracer import getval, isbox

from tinsmith.core.training import Array
from tinsmith.losses.formulas import Ops, Tensor
from tinsmith.losses.registry import Loss

# A user's formula may be constant, and then a gradient of zero is right.
warnings.filterwarnings("ignore", "Output seems independent of input", module="autograd")


def loss_and_grads(
    loss: Loss, outputs: Mapping[str, Array], inputs: Mapping[str, Array]
) -> tuple[float, dict[str, Array]]:
    """Returns one sequence's loss, and its gradient for each of the model's `outputs` it reads."""
    # A user's formula gets copies, because it may change them in place.
    inputs = {name: array.copy() for name, array in inputs.items()}

    def total_loss(leaves: Mapping[str, Tensor]) -> Tensor:
        return loss(_OPS, leaves[loss.reads], inputs, leaves.get("entropy"))

    leaves = {name: outputs[name] for name in (loss.reads, "entropy") if name in outputs}
    with np.errstate(all="ignore"):  # An overflow is reported through the gradient's norm.
        total, grads = autograd.value_and_grad(total_loss)(leaves)
        return float(total), {name: grad.astype(np.float32) for name, grad in grads.items()}


def _where(condition: Tensor, if_true: Tensor, if_false: Tensor) -> Tensor:
    """Computes `np.where`, whose gradient in `autograd` cannot undo broadcasting by itself."""
    zeros = np.zeros(np.broadcast(getval(condition), getval(if_true), getval(if_false)).shape, bool)
    if isbox(if_true):
        if_true = if_true + zeros
    if isbox(if_false):
        if_false = if_false + zeros
    return anp.where(condition, if_true, if_false)


def _clip(x: Tensor, low: float | None, high: float | None) -> Tensor:
    """Clips `x`. A value on a bound keeps its gradient, as in PyTorch but not in `anp.clip`."""
    if low is not None:
        x = _where(x < low, low, x)
    if high is not None:
        x = _where(x > high, high, x)
    return x


_OPS = Ops(exp=anp.exp, where=_where, clip=_clip, stop_gradient=getval)
