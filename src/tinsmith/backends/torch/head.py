"""The output head. Training takes the vocabulary a tile at a time, and keeps only the tiles that it has room for."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from tinsmith.backends.torch.adapter import Adapter, Lora
from tinsmith.backends.torch.device import upload
from tinsmith.backends.torch.frozen import Frozen, Routing
from tinsmith.backends.torch.lora import ANCHOR
from tinsmith.backends.torch.matmul import accumulate, linear
from tinsmith.backends.torch.parameters import Parameters
from tinsmith.core.training import Array

_TILE_LOGITS = {"cpu": 2**21, "cuda": 2**27}


class Shard(NamedTuple):
    """For a head that has only some rows of the vocabulary. The gradients that it gives are then its rows' terms."""

    first: int  # the token of its first row
    gather: Callable[[Tensor], Tensor]  # from [n] on each worker that has rows, to [n, workers]


class Head(Frozen):
    def __init__(
        self, name: str, module: nn.Linear, parameters: Parameters, config: Any, shard: Shard | None = None
    ) -> None:
        super().__init__(name, module.weight.data, None if module.bias is None else module.bias.data)
        self._shard = shard
        self.names = parameters.name_of(module.weight), "" if module.bias is None else parameters.name_of(module.bias)
        self._cap: float | None = getattr(config, "final_logit_softcapping", None)
        self._scale: float = (getattr(config, "logit_scale", None) or 1) / (
            getattr(config, "logits_scaling", None) or 1
        )

    def logits(self, hidden: Tensor, routing: Routing) -> Tensor:
        """The whole vocabulary in fp32, for a few rows and with no gradient."""
        if parameters := routing.parameters:
            logits = linear(hidden, parameters[self.names[0]], parameters.get(self.names[1]))
        else:
            logits = self(hidden, routing)
        return _shaped(logits, self._scale, self._cap)

    def logprobs(
        self,
        hidden: Tensor,
        adapter: Adapter,
        rows: Array,
        targets: Array,
        with_entropy: bool = False,
        reach: Array | None = None,
        room: float = 0,
    ) -> tuple[Tensor, Tensor | None]:
        """The log-probability of each `targets[i]` at `hidden[rows[i]]`, and the entropy there, in fp32.

        `reach` says which targets may get a gradient, if that is known. Up to `room` bytes of logits are kept for the
        backward pass, which computes the rest again.
        """
        weight = adapter.parameters.get(self.names[0], self.weight)
        bias = adapter.parameters.get(self.names[1], self.bias)
        layer = _Layer(weight, bias, adapter.lora.get(self.name), self._scale, self._cap, self._shard)
        job = _Job(rows, targets - self._shard.first if self._shard else targets, with_entropy, reach, room)
        anchor = ANCHOR if layer.lora else None
        logprobs, entropy = _Logprobs.apply(hidden, weight, bias, anchor, layer, job)
        return logprobs, entropy


class _Layer(NamedTuple):
    """One tenant's head."""

    weight: Tensor
    bias: Tensor | None
    lora: Lora | None
    scale: float
    cap: float | None
    shard: Shard | None


def _shaped(logits: Tensor, scale: float, cap: float | None) -> Tensor:
    logits = logits.float() if scale == 1 else logits.float().mul_(scale)
    return logits.div_(cap).tanh_().mul_(cap) if cap else logits


class _Job(NamedTuple):
    """The arguments of `Head.logprobs` that stay on the host, where reading them does not wait for the device."""

    rows: Array
    targets: Array
    with_entropy: bool
    reach: Array | None
    room: float


def _tiles(
    vocabulary: int, width: int, rows: Array, targets: Array, device: torch.device
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Each tile's columns; and of the targets that fall in it, their indices and their places in the flattened tile."""
    starts = range(0, vocabulary, width)
    order = np.argsort(targets, kind="stable")
    edges = np.searchsorted(targets[order], [*starts, vocabulary]).tolist()  # the rest are another shard's
    places = rows * np.minimum(width, vocabulary - targets // width * width) + targets % width
    parts = upload(np.stack([order, places[order]]), device).tensor_split(edges, 1)[1:-1]
    for start, part in zip(starts, parts, strict=True):
        yield slice(start, start + width), part[0], part[1]


def _tile_logits(layer: _Layer, hidden: Tensor, low: Tensor | None, columns: slice) -> Tensor:
    """In fp32. `low` is LoRA's middle."""
    logits = linear(hidden, layer.weight[columns], None if layer.bias is None else layer.bias[columns])
    if layer.lora and low is not None:
        logits.addmm_(low, layer.lora.b[columns].T, alpha=layer.lora.scale)
    return _shaped(logits, layer.scale, layer.cap)


def _joined(normalisers: Tensor, entropies: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """From [rows, parts of the vocabulary]. The entropy is that of the choice of a part, plus that within it."""
    if entropies is not None:
        shares = normalisers.softmax(1)
        entropies = (torch.special.entr(shares) + shares * entropies).sum(1)
    return normalisers.logsumexp(1), entropies


class _Logprobs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, *inputs: Any) -> tuple[Tensor, Tensor | None]:
        _weight, _bias, _anchor, layer, job = inputs
        width = max(_TILE_LOGITS[hidden.device.type] // len(hidden) // 256, 1) * 256
        chosen = torch.zeros(len(job.targets), dtype=torch.float32, device=hidden.device)
        low = hidden @ layer.lora.a.T if layer.lora else None
        parts, entropies = [], []
        kept: list[Tensor] = []
        room = 0 if job.with_entropy or layer.cap else job.room  # their slopes need the logits themselves
        for columns, inside, places in _tiles(len(layer.weight), width, job.rows, job.targets, hidden.device):
            logits = _tile_logits(layer, hidden, low, columns)
            chosen.index_copy_(0, inside, logits.view(-1).index_select(0, places))
            top = logits.amax(1, keepdim=True)
            shares = logits.sub_(top).exp_()
            if (room := room - shares.nbytes) >= 0:
                kept += shares, top
            mass = shares.sum(1, keepdim=True)
            parts.append(mass.log().add_(top))
            if job.with_entropy:
                entropies.append(torch.special.entr(shares.div_(mass), out=shares).sum(1))
        normaliser, entropy = _joined(torch.cat(parts, 1), torch.stack(entropies, 1) if entropies else None)
        if shard := layer.shard:
            chosen = shard.gather(chosen).sum(1)
            normaliser, entropy = _joined(shard.gather(normaliser), None if entropy is None else shard.gather(entropy))
        ctx.layer, ctx.job, ctx.width = layer, job, width
        ctx.save_for_backward(hidden, low, normaliser, entropy, *kept)
        rows = upload(job.rows, hidden.device)
        return chosen - normaliser[rows], None if entropy is None else entropy[rows]

    @staticmethod
    def backward(ctx: Any, grad: Tensor, entropy_grad: Tensor | None) -> tuple[Tensor | None, ...]:
        layer, lora, job = ctx.layer, ctx.layer.lora, ctx.job
        all_hidden, low, normaliser, entropy, *kept = ctx.saved_tensors
        # Prompt positions have no gradient, so they are left out.
        if (reach := job.reach) is None:
            reach = (grad if entropy_grad is None else grad.logical_or(entropy_grad)).cpu().numpy()
        picks = np.flatnonzero(reach if reach.any() else [True])  # a worker with no gradient must still give its zeros
        used, own_rows = np.unique(job.rows[picks], return_inverse=True)
        picked, active, rows = (upload(each, grad.device) for each in (picks, used, own_rows))
        hidden, normaliser, low = all_hidden[active], normaliser[active, None], None if low is None else low[active]
        grad = grad[picked] * layer.scale
        pull = grad.new_zeros(len(active)).index_add_(0, rows, -grad)[:, None]
        spread = None
        if entropy_grad is not None:  # the entropy H has the slope -softmax * (log_softmax + H) in the logits
            spread = grad.new_zeros(len(active)).index_add_(0, rows, -entropy_grad[picked] * layer.scale)[:, None]
            pull += spread * entropy[active, None]
        dhidden = torch.zeros_like(hidden, dtype=torch.float32)
        dweight = torch.empty_like(layer.weight) if ctx.needs_input_grad[1] else None
        dbias = torch.empty_like(layer.bias) if ctx.needs_input_grad[2] else None
        dlow = hidden.new_zeros(len(hidden), len(lora.a) if lora else 0, dtype=torch.float32)
        for columns, inside, places in _tiles(len(layer.weight), ctx.width, own_rows, job.targets[picks], grad.device):
            slope = None
            if kept:
                shares, top, *kept = kept
                dlogits = shares.index_select(0, active).mul_(top[active].sub_(normaliser).exp_().mul_(pull))
            else:
                logits = _tile_logits(layer, hidden, low, columns)
                slope = 1 - (logits / layer.cap) ** 2 if layer.cap else None
                logits.sub_(normaliser)
                factor = pull if spread is None else torch.addcmul(pull, spread, logits)
                dlogits = logits.exp_().mul_(factor)
            dlogits.view(-1).index_add_(0, places, grad[inside])
            dlogits = (dlogits if slope is None else dlogits.mul_(slope)).to(hidden.dtype)
            if ctx.needs_input_grad[0]:
                dhidden += linear(dlogits, layer.weight[columns].T)
            if dweight is not None:
                torch.mm(dlogits.T, hidden, out=dweight[columns])
            if dbias is not None:
                dbias[columns] = dlogits.sum(0)
            if low is not None:
                accumulate(lora.b_gradient[columns], dlogits.T, low, lora.scale)
                accumulate(dlow, dlogits, lora.b[columns])
        if lora:
            accumulate(lora.a_gradient, dlow.to(hidden.dtype).T, hidden, lora.scale)
            accumulate(dhidden, dlow.to(hidden.dtype), lora.a, lora.scale)
        return (
            torch.zeros_like(all_hidden).index_copy_(0, active, dhidden.to(hidden.dtype)),
            dweight,
            dbias,
            *[None] * 3,
        )
