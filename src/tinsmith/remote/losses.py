"""The ways to compute one of our losses for a model on a server.

In order of preference: as one of Tinker's own losses, under our name for it, or in the client.
"""

import asyncio
import dataclasses
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeAlias

import numpy as np

from tinsmith.core.errors import UserError, reject_unknown
from tinsmith.core.training import Array, Datum, ForwardBackwardResult, LossSpec
from tinsmith.losses.formulas import NUMPY_OPS
from tinsmith.losses.registry import Loss
from tinsmith.remote.loss_gradient import loss_and_grads

CROSS_ENTROPY = LossSpec("cross_entropy")

# In these losses, each token's term is proportional to its advantage. Tinker's versions take no
# weights, but a weight that is not negative can be folded into the advantage.
_PROPORTIONAL_LOSSES = ("importance_sampling", "ppo", "cispo", "gspo")

Inputs: TypeAlias = Mapping[str, Array]  # One datum's inputs to a loss, by name.


class SendBatch(Protocol):
    """Makes one `forward` or `forward_backward` request, with the data and the loss as given."""

    def __call__(
        self, data: Sequence[Datum], loss: LossSpec, *, backward: bool
    ) -> Awaitable[ForwardBackwardResult]: ...


@dataclass(frozen=True)
class ServerLoss:
    """A loss that a server may offer, and how the inputs of ours become its inputs."""

    spec: LossSpec
    convert_inputs: Callable[[Inputs], Inputs] = dict
    accepts_negative_weights: bool = True

    def accepts(self, data: Sequence[Datum]) -> bool:
        """Returns whether this loss can stand for ours on these data."""
        if self.accepts_negative_weights:
            return True
        return not any((_weights_or_ones(datum.inputs) < 0).any() for datum in data)

    async def run(
        self, send: SendBatch, data: Sequence[Datum], *, backward: bool
    ) -> ForwardBackwardResult:
        converted = [Datum(datum.tokens, self.convert_inputs(datum.inputs)) for datum in data]
        return await send(converted, self.spec, backward=backward)


def candidate_server_losses(spec: LossSpec, loss: Loss) -> list[ServerLoss]:
    """Returns the server's losses that are worth trying for ours, with Tinker's own first.

    Each spells out every setting, since a server's defaults may not be ours.
    """
    if spec.formula is not None:
        return []
    under_our_name = ServerLoss(LossSpec(spec.name, {**spec.config, **loss.config}))
    if loss.kl_loss_coef or loss.reads_entropy:
        return [under_our_name]
    if spec.name == "reinforce":
        return [ServerLoss(CROSS_ENTROPY, _advantages_as_weights)]
    if spec.name in _PROPORTIONAL_LOSSES:
        fold = _fold_weights_and_mask if spec.name == "gspo" else _fold_weights
        tinkers = ServerLoss(LossSpec(spec.name, loss.config), fold, accepts_negative_weights=False)
        return [tinkers, under_our_name]
    return [under_our_name]


async def run_in_client(
    send: SendBatch, data: Sequence[Datum], loss: Loss, *, backward: bool
) -> ForwardBackwardResult:
    """Computes the loss here, from the log-probabilities of a forward pass on the server.

    The backward pass is `cross_entropy` with minus the loss's gradient as its weights, which gives
    the model the same gradient. The SDK's `forward_backward_custom` sends the same requests. But it
    fails on a server that reports no `loss:sum`, and after an error in the loss it refuses every
    later call.
    """
    outputs = await read_outputs(send, data)
    inputs = [datum.inputs for datum in data]
    total, grads = await asyncio.to_thread(loss_and_grads, loss, outputs.logprobs, inputs)
    if backward:
        linearised = [_with_weights(datum, -grad) for datum, grad in zip(data, grads, strict=True)]
        await send(linearised, CROSS_ENTROPY, backward=True)
    return dataclasses.replace(outputs, metrics={"loss:sum": total, **loss.metrics})


async def read_outputs(send: SendBatch, data: Sequence[Datum]) -> ForwardBackwardResult:
    """Returns the model's outputs at every position of the data, from a forward pass."""
    # The weights are ones, because a server may skip a position whose weight is zero.
    weighted = [
        _with_weights(datum, np.ones(datum.inputs["target_tokens"].shape)) for datum in data
    ]
    return await send(weighted, CROSS_ENTROPY, backward=False)


def loss_values(loss: Loss, outputs: Sequence[Array], data: Sequence[Datum]) -> list[float]:
    """Returns each datum's loss, given the model's outputs on it. Any entropy bonus is left out."""
    values = []
    for output, datum in zip(outputs, data, strict=True):
        no_entropy = np.zeros(len(output))
        values.append(float(loss(NUMPY_OPS, output.astype(np.float64), datum.inputs, no_entropy)))
    return values


def check_inputs(data: Sequence[Datum], loss: Loss) -> None:
    """Raises the `UserError` that a server would, if it saw the inputs before their conversion."""
    if not data:
        raise UserError("data is empty")
    for index, datum in enumerate(data):
        if datum.images:
            raise UserError(f"datum {index}: the trainer sends no images to a server")
        for name in loss.required:
            if name not in datum.inputs:
                raise UserError(f"datum {index}: loss_fn_inputs lacks {name}")
        reject_unknown("loss_fn_inputs key", datum.inputs, loss.required + loss.optional)


def _with_weights(datum: Datum, weights: Array) -> Datum:
    """Returns the datum with the inputs that `cross_entropy` takes."""
    return Datum(datum.tokens, {"target_tokens": datum.inputs["target_tokens"], "weights": weights})


def _weights_or_ones(inputs: Inputs) -> Array:
    return inputs["weights"] if "weights" in inputs else np.ones_like(inputs["advantages"])


def _fold_weights(inputs: Inputs) -> Inputs:
    """Returns the inputs with the weights multiplied into the advantages."""
    others = {name: array for name, array in inputs.items() if name != "weights"}
    return {**others, "advantages": inputs["advantages"] * _weights_or_ones(inputs)}


def _fold_weights_and_mask(inputs: Inputs) -> Inputs:
    """Folds the weights, and gives GSPO a mask of the tokens with an advantage if it has none."""
    folded = _fold_weights(inputs)
    return {"sequence_ratio_mask": folded["advantages"] != 0, **folded}


def _advantages_as_weights(inputs: Inputs) -> Inputs:
    """Returns the inputs with which `cross_entropy` is REINFORCE."""
    weights = _fold_weights(inputs)["advantages"]
    return {"target_tokens": inputs["target_tokens"], "weights": weights}
