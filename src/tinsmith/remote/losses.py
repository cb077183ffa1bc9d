"""The ways to run one of our losses on a server: under Tinker's names and inputs, under our own, or in the client."""

import asyncio
import dataclasses
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import numpy as np
import tinker

from tinsmith.core.errors import UserError, reject_unknown
from tinsmith.core.training import Array, Datum, ForwardBackwardResult, LossSpec
from tinsmith.losses.formulas import NUMPY_OPS, Ops, Tensor
from tinsmith.losses.registry import Loss

CROSS_ENTROPY = LossSpec("cross_entropy")

# Each token's term is in proportion to its advantage, so a weight that is not negative can go into that.
_PROPORTIONAL = ("importance_sampling", "ppo", "cispo", "gspo")

Inputs: TypeAlias = Mapping[str, Array]


class Send(Protocol):
    """One pass on the server, just as it is given."""

    def __call__(
        self, data: Sequence[Datum], loss: LossSpec, *, backward: bool
    ) -> Awaitable[ForwardBackwardResult]: ...


@dataclass(frozen=True)
class NativeForm:
    """A loss of the server's, and how our inputs become its own."""

    spec: LossSpec
    inputs: Callable[[Inputs], Inputs] = dict
    takes_negative_weights: bool = True

    def fits(self, data: Sequence[Datum]) -> bool:
        return self.takes_negative_weights or not any(
            (_weights(datum.inputs) < 0).any() for datum in data
        )

    async def run(
        self, send: Send, data: Sequence[Datum], *, backward: bool
    ) -> ForwardBackwardResult:
        return await send(
            [Datum(each.tokens, self.inputs(each.inputs)) for each in data],
            self.spec,
            backward=backward,
        )


def native_forms(spec: LossSpec, loss: Loss) -> list[NativeForm]:
    """Those worth trying, Tinker's first. Every setting is spelt out, as a server's defaults may not be ours."""
    if spec.formula is not None:
        return []
    forms = [NativeForm(LossSpec(spec.name, {**spec.config, **loss.config}))]
    if loss.kl_loss_coef or loss.reads_entropy:
        return forms
    if spec.name == "reinforce":
        return [NativeForm(CROSS_ENTROPY, _as_cross_entropy)]
    if spec.name in _PROPORTIONAL:
        fold = _folded_with_mask if spec.name == "gspo" else _folded
        return [
            NativeForm(LossSpec(spec.name, loss.config), fold, takes_negative_weights=False),
            *forms,
        ]
    return forms


async def run_in_client(
    send: Send, data: Sequence[Datum], loss: Loss, *, backward: bool
) -> ForwardBackwardResult:
    """A forward pass, and then `cross_entropy` with minus the loss's slope as its weights, which has the same gradient.

    The SDK's `forward_backward_custom` sends the same. But it fails on a server that reports no `loss:sum`, and after
    an error in the loss it refuses every later call.
    """
    read = await read_outputs(send, data)
    total, slopes = await asyncio.to_thread(
        _differentiate, loss, read.logprobs, [datum.inputs for datum in data]
    )
    if backward:
        linear = [_weighted(datum, -slope) for datum, slope in zip(data, slopes, strict=True)]
        await send(linear, CROSS_ENTROPY, backward=True)
    return dataclasses.replace(read, metrics={"loss:sum": total, **loss.metrics})


async def read_outputs(send: Send, data: Sequence[Datum]) -> ForwardBackwardResult:
    """Its weights are ones, as a server may skip a position whose weight is zero."""
    ones = [_weighted(datum, np.ones(datum.inputs["target_tokens"].shape)) for datum in data]
    return await send(ones, CROSS_ENTROPY, backward=False)


def values_of(loss: Loss, outputs: Sequence[Array], data: Sequence[Datum]) -> list[float]:
    """Each datum's loss, but for an entropy bonus."""
    pairs = zip(outputs, data, strict=True)
    return [
        float(loss(NUMPY_OPS, each.astype(np.float64), datum.inputs, np.zeros(len(each))))
        for each, datum in pairs
    ]


def _differentiate(
    loss: Loss, logprobs: Sequence[Array], inputs: Sequence[Inputs]
) -> tuple[float, list[Array]]:
    """The sum of the losses, and its slope along each log-probability."""
    total, slopes = 0.0, []
    for output, arrays in zip(logprobs, inputs, strict=True):
        leaf = tensor_data(output).to_torch().requires_grad_()
        value = loss(
            _OPS,
            leaf,
            {name: tensor_data(array, name).to_torch() for name, array in arrays.items()},
        )
        if value.requires_grad:
            value.backward()
        total += value.item()
        slopes.append(np.zeros_like(output) if leaf.grad is None else leaf.grad.numpy())
    return total, slopes


def tensor_data(array: Array, name: str = "") -> tinker.TensorData:
    return tinker.TensorData.from_numpy(
        array.astype(np.int64 if name == "target_tokens" else np.float32)
    )


def check_inputs(data: Sequence[Datum], loss: Loss) -> None:
    """What the server would say, if it saw the inputs as they are here."""
    if not data:
        raise UserError("data is empty")
    for index, datum in enumerate(data):
        if datum.images:
            raise UserError(f"datum {index}: the trainer sends no images to a server")
        if lacking := [name for name in loss.required if name not in datum.inputs]:
            raise UserError(f"datum {index}: loss_fn_inputs lacks {lacking[0]}")
        reject_unknown("loss_fn_inputs key", datum.inputs, loss.required + loss.optional)


def _weighted(datum: Datum, weights: Array) -> Datum:
    return Datum(datum.tokens, {"target_tokens": datum.inputs["target_tokens"], "weights": weights})


def _weights(inputs: Inputs) -> Array:
    return inputs["weights"] if "weights" in inputs else np.ones_like(inputs["advantages"])


def _folded(inputs: Inputs) -> Inputs:
    others = {name: array for name, array in inputs.items() if name != "weights"}
    return {**others, "advantages": inputs["advantages"] * _weights(inputs)}


def _folded_with_mask(inputs: Inputs) -> Inputs:
    folded = _folded(inputs)
    return {"sequence_ratio_mask": folded["advantages"] != 0, **folded}


def _as_cross_entropy(inputs: Inputs) -> Inputs:
    return {"target_tokens": inputs["target_tokens"], "weights": _folded(inputs)["advantages"]}


def _where(condition: Tensor, chosen: Any, other: Any) -> Tensor:
    tensor = chosen if hasattr(chosen, "where") else condition.float().new_tensor(chosen)
    return tensor.where(condition, other)


# The SDK makes the tensors, and their own methods do the rest.
_OPS = Ops(
    exp=lambda tensor: tensor.exp(),
    where=_where,
    clip=lambda tensor, low, high: tensor.clamp(low, high),
    stop_gradient=lambda tensor: tensor.detach(),
)
