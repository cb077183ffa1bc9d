"""The output head. Training goes through the vocabulary a tile at a time, so a pack's logits never exist at once."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tinsmith.backends.torch.adapter import Adapter, Lora
from tinsmith.backends.torch.frozen import Frozen, Routing
from tinsmith.backends.torch.lora import ANCHOR
from tinsmith.backends.torch.matmul import accumulate, linear
from tinsmith.backends.torch.parameters import Parameters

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
        self, hidden: Tensor, adapter: Adapter, rows: Tensor, targets: Tensor, with_entropy: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        """The log-probability of each `targets[i]` at `hidden[rows[i]]`, and the entropy there, in fp32."""
        weight = adapter.parameters.get(self.names[0], self.weight)
        bias = adapter.parameters.get(self.names[1], self.bias)
        layer = _Layer(weight, bias, adapter.lora.get(self.name), self._scale, self._cap, self._shard)
        targets = targets - self._shard.first if self._shard else targets
        anchor = ANCHOR if layer.lora else None
        logprobs, entropy = _Logprobs.apply(hidden, weight, bias, anchor, layer, rows, targets, with_entropy)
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


def _tiles(
    layer: _Layer, hidden: Tensor, low: Tensor | None, targets: Tensor
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Each tile's columns, its fp32 logits, and the indices of the targets that fall in it. `low` is LoRA's middle."""
    vocabulary = len(layer.weight)
    width = max(_TILE_LOGITS[hidden.device.type] // len(hidden) // 256, 1) * 256
    starts = range(0, vocabulary, width)
    ordered, order = targets.sort()
    edges = torch.searchsorted(ordered, targets.new_tensor([*starts, vocabulary])).tolist()
    for start, inside in zip(starts, order.tensor_split(edges)[1:-1], strict=True):  # the rest are another shard's
        columns = slice(start, start + width)
        logits = linear(hidden, layer.weight[columns], None if layer.bias is None else layer.bias[columns])
        if layer.lora and low is not None:
            logits.addmm_(low, layer.lora.b[columns].T, alpha=layer.lora.scale)
        yield columns, _shaped(logits, layer.scale, layer.cap), inside


def _joined(normalisers: Tensor, entropies: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """From [rows, parts of the vocabulary]. The entropy is that of the choice of a part, plus that within it."""
    if entropies is not None:
        shares = normalisers.softmax(1)
        entropies = (torch.special.entr(shares) + shares * entropies).sum(1)
    return normalisers.logsumexp(1), entropies


class _Logprobs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, *inputs: Any) -> tuple[Tensor, Tensor | None]:
        _weight, _bias, _anchor, layer, rows, targets, with_entropy = inputs
        chosen = torch.zeros(len(targets), dtype=torch.float32, device=hidden.device)
        low = hidden @ layer.lora.a.T if layer.lora else None
        parts, tile_entropies = [], []
        for columns, logits, inside in _tiles(layer, hidden, low, targets):
            chosen[inside] = logits[rows[inside], targets[inside] - columns.start]
            top = logits.amax(1, keepdim=True)
            mass = logits.sub_(top).exp_().sum(1, keepdim=True)
            parts.append(mass.log().add_(top))
            if with_entropy:
                tile_entropies.append(torch.special.entr(logits.div_(mass), out=logits).sum(1))
        normaliser, entropy = _joined(torch.cat(parts, 1), torch.stack(tile_entropies, 1) if with_entropy else None)
        if shard := layer.shard:
            chosen = shard.gather(chosen).sum(1)
            normaliser, entropy = _joined(shard.gather(normaliser), None if entropy is None else shard.gather(entropy))
        ctx.layer = layer
        ctx.save_for_backward(hidden, normaliser, rows, targets, entropy)
        return chosen - normaliser[rows], None if entropy is None else entropy[rows]

    @staticmethod
    def backward(ctx: Any, grad: Tensor, entropy_grad: Tensor | None) -> tuple[Tensor | None, ...]:
        layer, lora = ctx.layer, ctx.layer.lora
        all_hidden, normaliser, rows, targets, entropy = ctx.saved_tensors
        # Prompt positions have no gradient, so their logits are not computed again.
        kept = (grad if entropy_grad is None else grad.logical_or(entropy_grad)).nonzero()[:, 0]
        kept = kept if len(kept) else rows.new_zeros(1)  # a worker with no gradient must still give its zeros
        active, rows = rows[kept].unique(return_inverse=True)
        hidden, normaliser, targets = all_hidden[active], normaliser[active, None], targets[kept]
        grad = grad[kept] * layer.scale
        pull = grad.new_zeros(len(active)).index_add_(0, rows, -grad)[:, None]
        spread = None
        if entropy_grad is not None:  # the entropy H has the slope -softmax * (log_softmax + H) in the logits
            spread = grad.new_zeros(len(active)).index_add_(0, rows, -entropy_grad[kept] * layer.scale)[:, None]
            pull += spread * entropy[active, None]
        dhidden = torch.zeros_like(hidden, dtype=torch.float32)
        dweight = torch.empty_like(layer.weight) if ctx.needs_input_grad[1] else None
        dbias = torch.empty_like(layer.bias) if ctx.needs_input_grad[2] else None
        low = hidden @ lora.a.T if lora else None
        dlow = hidden.new_zeros(len(hidden), len(lora.a) if lora else 0, dtype=torch.float32)
        for columns, logits, inside in _tiles(layer, hidden, low, targets):
            slope = 1 - (logits / layer.cap) ** 2 if layer.cap else None
            logits.sub_(normaliser)
            factor = pull if spread is None else torch.addcmul(pull, spread, logits)
            dlogits = logits.exp_().mul_(factor)
            dlogits.index_put_((rows[inside], targets[inside] - columns.start), grad[inside], accumulate=True)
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
            *[None] * 5,
        )
