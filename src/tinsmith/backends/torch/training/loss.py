"""From a pack's hidden states to its loss: what the loss reads, what each datum gets back, and the slopes."""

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

_OPS = Ops(exp=torch.exp, where=torch.where, clip=torch.clamp, stop_gradient=torch.detach)


class PackReport(NamedTuple):
    """What a pack gives back. Reading it waits for the device."""

    flats: dict[str, Tensor]  # with the data end to end
    shapes: dict[str, list[tuple[int, ...]]]  # of each datum's part of them
    sums: dict[str, Tensor]

    def read(self) -> tuple[list[dict[str, Array]], dict[str, float]]:
        """Each datum's outputs, and the metrics that add up over packs."""
        parts = [_cut(flat.cpu(), self.shapes[name]) for name, flat in self.flats.items()]
        outputs = [
            dict(zip(self.flats, map(Tensor.numpy, own), strict=True))
            for own in zip(*parts, strict=True)
        ]
        return outputs, {name: total.item() for name, total in self.sums.items()}


class PackLoss(NamedTuple):
    report: PackReport
    roots: list[Tensor]  # where the backward pass starts
    grads: list[Tensor]  # the loss's gradient at each root, where the loss was computed

    def backward(self) -> None:
        grads = [grad.to(root.device) for root, grad in zip(self.roots, self.grads, strict=True)]
        torch.autograd.backward(self.roots, grads)


def value_head_outputs(
    hidden: Tensor, paths: Sequence[Array], adapter: Adapter
) -> dict[str, Tensor]:
    """The value head's output, if there is one, with the data end to end."""
    if not adapter.value_head:
        return {}
    values = functional.linear(hidden.float(), *adapter.value_head)
    return {"values": values[:, 0].index_select(0, upload(np.concatenate(paths), hidden.device))}


def pack_loss(
    flats: Mapping[str, Tensor], data: Sequence[Datum], loss: Loss, *, on_cpu: bool = True
) -> PackLoss:
    """`flats` has `logprobs`, and perhaps `entropy` and `values`, each with the data end to end."""
    device = torch.device("cpu") if on_cpu else flats["logprobs"].device
    leaves = {name: flat.detach().to(device) for name, flat in flats.items()}
    read = _read(flats, loss)
    for name in read:
        leaves[name].requires_grad_()
    shapes = {
        "logprobs": [datum.inputs["target_tokens"].shape for datum in data],
        "values": [datum.tokens.shape for datum in data],
        "entropy": [datum.tokens.shape for datum in data],
    }
    parts = {name: _cut(each, shapes[name]) for name, each in leaves.items()}
    inputs = [
        {name: upload(array, device) for name, array in datum.inputs.items()} for datum in data
    ]
    entropies = parts.pop("entropy", [None] * len(data))
    losses = [loss(_OPS, *each) for each in zip(parts[loss.reads], inputs, entropies, strict=True)]
    total = torch.stack(losses).double().sum()
    wanted = [leaves[name] for name in read]
    if total.requires_grad:
        grads = list(torch.autograd.grad(total, wanted, materialize_grads=True))
    else:
        grads = list(map(torch.zeros_like, wanted))
    sums = {"loss:sum": total.detach()}
    if loss.reads_entropy:
        weights = torch.cat([arrays["weights"] for arrays in inputs])
        sums["entropy:sum"] = (leaves["entropy"].detach().double() * weights).sum()
    report = PackReport({name: leaves[name].detach() for name in parts}, shapes, sums)
    return PackLoss(report, [flats[name] for name in read], grads)


def zero_loss(flats: Mapping[str, Tensor], loss: Loss) -> PackLoss:
    """For a pack that is run only to keep step with other workers: the same roots as theirs, with no slope."""
    roots = [flats[name] for name in _read(flats, loss)]
    return PackLoss(
        PackReport({}, {}, {}), roots, [torch.zeros_like(root, device="cpu") for root in roots]
    )


def _read(flats: Mapping[str, Tensor], loss: Loss) -> list[str]:
    return [name for name in flats if name in (loss.reads, "entropy") and flats[name].requires_grad]


def _cut(flat: Tensor, shapes: list[tuple[int, ...]]) -> list[Tensor]:
    return [
        part.view(shape)
        for part, shape in zip(flat.split(list(map(math.prod, shapes))), shapes, strict=True)
    ]
