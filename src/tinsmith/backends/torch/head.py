"""The output head. Training takes the vocabulary a tile at a time, and keeps only the tiles that fit its budget."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from tinsmith.backends.torch.device import upload
from tinsmith.backends.torch.lora.adapter import Adapter, LoRAFactors, Routing, WeightCopy
from tinsmith.backends.torch.lora.linear import ANCHOR, LoRALinear, merged
from tinsmith.backends.torch.lora.parameters import ParameterSwapper
from tinsmith.backends.torch.matmul import (
    add_linear,
    add_outer,
    linear,
    linear_fp32,
    onednn_linear,
    pack,
)
from tinsmith.core.training import Array

_TILE_LOGITS = {"cpu": 2**21, "cuda": 2**27}


class VocabShard(NamedTuple):
    """For a head that has only some rows of the vocabulary. The gradients that it gives are then its rows' terms."""

    first: int  # the token of its first row
    gather: Callable[[Tensor], Tensor]  # from [n] on each worker that has rows, to [n, workers]


class LMHead(LoRALinear):
    """Logits are in fp32, whatever the dtype of the model."""

    def __init__(
        self,
        name: str,
        module: nn.Linear,
        parameters: ParameterSwapper,
        config: Any,
        shard: VocabShard | None = None,
    ) -> None:
        super().__init__(
            [name], module.weight.data, None if module.bias is None else module.bias.data
        )
        self._shard = shard
        self.weight_name = parameters.name_of(module.weight)
        self.bias_name = "" if module.bias is None else parameters.name_of(module.bias)
        self._cap: float | None = getattr(config, "final_logit_softcapping", None)
        self._scale: float = (getattr(config, "logit_scale", None) or 1) / (
            getattr(config, "logits_scaling", None) or 1
        )

    def logits(self, hidden: Tensor, routing: Routing) -> Tensor:
        """Returns the whole vocabulary's, for a few rows and with no gradient."""
        if routing.parameters:
            logits = linear_fp32(
                hidden, routing.parameters[self.weight_name], routing.parameters.get(self.bias_name)
            )
        elif self._packed is None or routing.copy is WeightCopy.ORIGINAL:
            logits = linear_fp32(hidden, self.weight, self.bias)
        else:
            logits = onednn_linear(
                hidden.float(), self._packed, None if self.bias is None else self.bias.float()
            )
        if self._packed is None or routing.copy is not WeightCopy.PACKED_WITH_ADAPTER:
            self.add_adapters(hidden, [logits], routing)
        return _shaped(logits, self._scale, self._cap)

    def pack(self, adapter: Adapter | None) -> None:
        """The copy is in fp32, since a CPU has no product of bf16 that gives fp32."""
        self._packed = None
        self._packed = pack(
            merged(self.weight.to(torch.float32, copy=True), self.widths, self.loras(adapter))
        )

    def logprobs(
        self,
        hidden: Tensor,
        adapter: Adapter,
        rows: Array,
        targets: Array,
        with_entropy: bool = False,
        reach: Array | None = None,
        kept_bytes: float = 0,
    ) -> tuple[Tensor, Tensor | None]:
        """The log-probability of each `targets[i]` at `hidden[rows[i]]`, and the entropy there, in fp32.

        `reach` says which targets may get a gradient, if that is known. Up to `kept_bytes` of logits are kept for the
        backward pass, which computes the rest again.
        """
        weight = adapter.parameters.get(self.weight_name, self.weight)
        bias = adapter.parameters.get(self.bias_name, self.bias)
        layer = _Layer(
            weight, bias, adapter.lora.get(self.names[0]), self._scale, self._cap, self._shard
        )
        request = _Request(
            rows,
            targets - self._shard.first if self._shard else targets,
            with_entropy,
            reach,
            kept_bytes,
        )
        anchor = ANCHOR if layer.lora else None
        logprobs, entropy = _Logprobs.apply(hidden, weight, bias, anchor, layer, request)
        return logprobs, entropy


class _Layer(NamedTuple):
    """One model's head."""

    weight: Tensor
    bias: Tensor | None
    lora: LoRAFactors | None
    scale: float
    cap: float | None
    shard: VocabShard | None


def _shaped(logits: Tensor, scale: float, cap: float | None) -> Tensor:
    logits = logits if scale == 1 else logits.mul_(scale)
    return logits.div_(cap).tanh_().mul_(cap) if cap else logits


class _Request(NamedTuple):
    """The arguments of `LMHead.logprobs` that stay on the host, where reading them does not wait for the device."""

    rows: Array
    targets: Array
    with_entropy: bool
    reach: Array | None
    kept_bytes: float


def _tiles(
    vocabulary: int, width: int, rows: Array, targets: Array, device: torch.device
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Each tile's columns; and of the targets that fall in it, their indices and their places in the flattened tile."""
    starts = range(0, vocabulary, width)
    order = np.argsort(targets, kind="stable")
    edges = np.searchsorted(
        targets[order], [*starts, vocabulary]
    ).tolist()  # the rest are another shard's
    places = rows * np.minimum(width, vocabulary - targets // width * width) + targets % width
    parts = upload(np.stack([order, places[order]]), device).tensor_split(edges, 1)[1:-1]
    for start, part in zip(starts, parts, strict=True):
        yield slice(start, start + width), part[0], part[1]


def _tile_logits(layer: _Layer, hidden: Tensor, low: Tensor | None, columns: slice) -> Tensor:
    """Returns them in fp32. `low` is the output of LoRA's A."""
    logits = linear_fp32(
        hidden, layer.weight[columns], None if layer.bias is None else layer.bias[columns]
    )
    if layer.lora and low is not None:
        add_linear(logits, low, layer.lora.b[columns], layer.lora.scale)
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
        _weight, _bias, _anchor, layer, request = inputs
        width = max(_TILE_LOGITS[hidden.device.type] // len(hidden) // 256, 1) * 256
        chosen = torch.zeros(len(request.targets), dtype=torch.float32, device=hidden.device)
        low = hidden @ layer.lora.a.T if layer.lora else None
        parts, entropies = [], []
        kept: list[Tensor] = []
        needs_logits = (
            request.with_entropy or layer.cap
        )  # for the gradient, which a kept tile cannot then give
        budget = 0 if needs_logits else request.kept_bytes
        for columns, inside, places in _tiles(
            len(layer.weight), width, request.rows, request.targets, hidden.device
        ):
            logits = _tile_logits(layer, hidden, low, columns)
            chosen.index_copy_(0, inside, logits.view(-1).index_select(0, places))
            top = logits.amax(1, keepdim=True)
            shares = logits.sub_(top).exp_()
            budget -= shares.nbytes
            if budget >= 0:
                kept += shares, top
            mass = shares.sum(1, keepdim=True)
            parts.append(mass.log().add_(top))
            if request.with_entropy:
                entropies.append(torch.special.entr(shares.div_(mass), out=shares).sum(1))
        normaliser, entropy = _joined(
            torch.cat(parts, 1), torch.stack(entropies, 1) if entropies else None
        )
        if shard := layer.shard:
            chosen = shard.gather(chosen).sum(1)
            normaliser, entropy = _joined(
                shard.gather(normaliser), None if entropy is None else shard.gather(entropy)
            )
        ctx.layer, ctx.request, ctx.width = layer, request, width
        ctx.save_for_backward(hidden, low, normaliser, entropy, *kept)
        rows = upload(request.rows, hidden.device)
        return chosen - normaliser[rows], None if entropy is None else entropy[rows]

    @staticmethod
    def backward(ctx: Any, grad: Tensor, entropy_grad: Tensor | None) -> tuple[Tensor | None, ...]:
        layer, lora, request = ctx.layer, ctx.layer.lora, ctx.request
        all_hidden, low, normaliser, entropy, *kept = ctx.saved_tensors
        # Prompt positions have no gradient, so they are left out.
        if (reach := request.reach) is None:
            reach = (grad if entropy_grad is None else grad.logical_or(entropy_grad)).cpu().numpy()
        picks = np.flatnonzero(
            reach if reach.any() else [True]
        )  # a worker with no gradient must still give its zeros
        used, own_rows = np.unique(request.rows[picks], return_inverse=True)
        picked, active, rows = (upload(each, grad.device) for each in (picks, used, own_rows))
        hidden, normaliser, low = (
            all_hidden[active],
            normaliser[active, None],
            None if low is None else low[active],
        )
        grad = grad[picked] * layer.scale
        softmax_weight = grad.new_zeros(len(active)).index_add_(0, rows, -grad)[:, None]
        entropy_weight = None
        if (
            entropy_grad is not None
        ):  # the entropy H has the gradient -softmax * (log_softmax + H) in the logits
            entropy_terms = -entropy_grad[picked] * layer.scale
            entropy_weight = grad.new_zeros(len(active)).index_add_(0, rows, entropy_terms)[:, None]
            softmax_weight += entropy_weight * entropy[active, None]
        grad_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        grad_weight = torch.empty_like(layer.weight) if ctx.needs_input_grad[1] else None
        grad_bias = torch.empty_like(layer.bias) if ctx.needs_input_grad[2] else None
        grad_low = hidden.new_zeros(len(hidden), len(lora.a) if lora else 0, dtype=torch.float32)
        for columns, inside, places in _tiles(
            len(layer.weight), ctx.width, own_rows, request.targets[picks], grad.device
        ):
            cap_gradient = None
            if kept:
                shares, top, *kept = kept
                row_weights = top[active].sub_(normaliser).exp_().mul_(softmax_weight)
                active_shares = (
                    shares if len(active) == len(shares) else shares.index_select(0, active)
                )
                grad_logits = active_shares.mul_(row_weights)  # a kept tile serves only once
            else:
                logits = _tile_logits(layer, hidden, low, columns)
                cap_gradient = 1 - (logits / layer.cap) ** 2 if layer.cap else None
                logits.sub_(normaliser)
                factor = (
                    softmax_weight
                    if entropy_weight is None
                    else torch.addcmul(softmax_weight, entropy_weight, logits)
                )
                grad_logits = logits.exp_().mul_(factor)
            grad_logits.view(-1).index_add_(0, places, grad[inside])
            grad_logits = (
                grad_logits if cap_gradient is None else grad_logits.mul_(cap_gradient)
            ).to(hidden.dtype)
            if ctx.needs_input_grad[0]:
                grad_hidden += linear(grad_logits, layer.weight[columns].T)
            if grad_weight is not None:
                torch.mm(grad_logits.T, hidden, out=grad_weight[columns])
            if grad_bias is not None:
                grad_bias[columns] = grad_logits.sum(0)
            if low is not None:
                add_outer(lora.b_gradient[columns], grad_logits, low, lora.scale)
                grad_low += linear(grad_logits, lora.b[columns].T)
        if lora:
            add_outer(lora.a_gradient, grad_low.to(hidden.dtype), hidden, lora.scale)
            add_linear(grad_hidden, grad_low, lora.a.T.float(), lora.scale)
        return (
            torch.zeros_like(all_hidden).index_copy_(0, active, grad_hidden.to(hidden.dtype)),
            grad_weight,
            grad_bias,
            *[None] * 3,
        )
