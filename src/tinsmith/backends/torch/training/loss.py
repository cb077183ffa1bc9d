"""Computes a micro-batch's loss from the model's outputs, and its gradient for those outputs.

Here `outputs` maps `logprobs`, and perhaps `entropy` and `values`, to flat tensors in which the
micro-batch's data are concatenated.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tinsmith.backends.torch.device import upload
from tinsmith.backends.torch.lora.adapter import Adapter
from tinsmith.core.training import Array, Datum
from tinsmith.losses.formulas import Ops
from tinsmith.losses.registry import Loss

_TORCH_OPS = Ops(exp=torch.exp, where=torch.where, clip=torch.clamp, stop_gradient=torch.detach)


class PackReport(NamedTuple):
    """What a micro-batch returns to the client. It may still be on the device."""

    outputs: dict[str, Tensor]
    shapes: dict[str, list[tuple[int, ...]]]  # For each output, the shape of each datum's part.
    sums: dict[str, Tensor]  # The metrics that add up over micro-batches.

    def read(self) -> tuple[list[dict[str, Array]], dict[str, float]]:
        """Waits for the device, and returns each datum's outputs and the summed metrics."""
        by_output = [_split(flat.cpu(), self.shapes[name]) for name, flat in self.outputs.items()]
        by_datum = []
        for tensors in zip(*by_output, strict=True):
            arrays = [tensor.numpy() for tensor in tensors]
            by_datum.append(dict(zip(self.outputs, arrays, strict=True)))
        return by_datum, {name: total.item() for name, total in self.sums.items()}


class PackLoss(NamedTuple):
    """A micro-batch's loss, differentiated as far as the model's outputs."""

    report: PackReport
    roots: list[Tensor]  # The outputs from which the model's backward pass starts.
    grads: list[Tensor]  # The loss's gradient for each root, on the device that computed the loss.

    def backward(self) -> None:
        """Runs the model's backward pass."""
        grads = [grad.to(root.device) for root, grad in zip(self.roots, self.grads, strict=True)]
        torch.autograd.backward(self.roots, grads)


def value_head_outputs(
    hidden: Tensor, paths: Sequence[Array], adapter: Adapter
) -> dict[str, Tensor]:
    """Returns the `values` output at each datum's rows of `hidden`, if there is a value head."""
    if not adapter.value_head:
        return {}
    values = functional.linear(hidden.float(), *adapter.value_head)[:, 0]
    rows = upload(np.concatenate(paths), hidden.device)
    return {"values": values.index_select(0, rows)}


def pack_loss(
    outputs: Mapping[str, Tensor], data: Sequence[Datum], loss: Loss, *, on_cpu: bool = True
) -> PackLoss:
    """Sums the data's losses, and differentiates the sum with respect to `outputs`.

    The loss is computed on detached copies of the outputs, on the CPU or else on their own device.
    So the caller decides whether and when the model's backward pass runs.
    """
    device = torch.device("cpu") if on_cpu else outputs["logprobs"].device
    leaves = {name: flat.detach().to(device) for name, flat in outputs.items()}
    root_names = _root_names(outputs, loss)
    for name in root_names:
        leaves[name].requires_grad_()
    shapes = {
        "logprobs": [datum.inputs["target_tokens"].shape for datum in data],
        "values": [datum.tokens.shape for datum in data],
        "entropy": [datum.tokens.shape for datum in data],
    }
    # The entropy is an input of the loss, but is not among the outputs that the client gets.
    by_datum = {name: _split(leaf, shapes[name]) for name, leaf in leaves.items()}
    entropies = by_datum.pop("entropy", [None] * len(data))

    all_inputs = [_upload_inputs(datum, device) for datum in data]
    losses = [
        loss(_TORCH_OPS, output, inputs, entropy)
        for output, inputs, entropy in zip(by_datum[loss.reads], all_inputs, entropies, strict=True)
    ]
    total = torch.stack(losses).double().sum()
    root_leaves = [leaves[name] for name in root_names]
    if total.requires_grad:
        grads = list(torch.autograd.grad(total, root_leaves, materialize_grads=True))
    else:
        grads = [torch.zeros_like(leaf) for leaf in root_leaves]

    sums = {"loss:sum": total.detach()}
    if loss.reads_entropy:
        weights = torch.cat([inputs["weights"] for inputs in all_inputs])
        sums["entropy:sum"] = (leaves["entropy"].detach().double() * weights).sum()
    report = PackReport({name: leaves[name].detach() for name in by_datum}, shapes, sums)
    return PackLoss(report, [outputs[name] for name in root_names], grads)


def zero_loss(outputs: Mapping[str, Tensor], loss: Loss) -> PackLoss:
    """Returns a loss with the usual roots and zero gradients.

    It is for a filler micro-batch, which a worker runs only to join the others' collective calls.
    """
    roots = [outputs[name] for name in _root_names(outputs, loss)]
    grads = [torch.zeros_like(root, device="cpu") for root in roots]
    return PackLoss(PackReport({}, {}, {}), roots, grads)


def _root_names(outputs: Mapping[str, Tensor], loss: Loss) -> list[str]:
    """Returns the outputs that the loss reads and that autograd tracks."""
    return [
        name
        for name, flat in outputs.items()
        if name in (loss.reads, "entropy") and flat.requires_grad
    ]


def _upload_inputs(datum: Datum, device: torch.device) -> dict[str, Tensor]:
    return {name: upload(array, device) for name, array in datum.inputs.items()}


def _split(flat: Tensor, shapes: list[tuple[int, ...]]) -> list[Tensor]:
    """Returns a view of `flat` for each datum, in the given shape."""
    parts = flat.split([math.prod(shape) for shape in shapes])
    return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]
