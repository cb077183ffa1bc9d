"""The output head. Training goes through the vocabulary a tile at a time, so a pack's logits never exist at once."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tinsmith.backends.torch.adapter import Adapter
from tinsmith.backends.torch.frozen import Frozen, Routing
from tinsmith.backends.torch.lora import ANCHOR
from tinsmith.backends.torch.matmul import accumulate, linear

_TILE_LOGITS = {"cpu": 2**21, "cuda": 2**27}


class Head(Frozen):
    def logits(self, hidden: Tensor, routing: Routing) -> Tensor:
        """The whole vocabulary in fp32, for a few rows and with no gradient."""
        return self(hidden, routing).float()

    def logprobs(self, hidden: Tensor, adapter: Adapter, rows: Tensor, targets: Tensor) -> Tensor:
        """The log-probability of each `targets[i]` at `hidden[rows[i]]`, in fp32."""
        anchor = ANCHOR if self.name in adapter.factors else None
        logprobs: Tensor = _Logprobs.apply(hidden, anchor, self, adapter, rows, targets)
        return logprobs


def _tiles(head: Head, adapter: Adapter, hidden: Tensor, targets: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Each tile's columns, its fp32 logits, and the indices of the targets that fall in it."""
    vocabulary = len(head.weight)
    width = max(_TILE_LOGITS[hidden.device.type] // len(hidden) // 256, 1) * 256
    counts = torch.bincount(targets // width, minlength=-(-vocabulary // width))
    factors = adapter.factors.get(head.name)
    low = hidden @ factors.a.T if factors else None
    for start, inside in zip(range(0, vocabulary, width), targets.argsort().split(counts.tolist()), strict=True):
        columns = slice(start, start + width)
        logits = linear(hidden, head.weight[columns], None if head.bias is None else head.bias[columns])
        if factors and low is not None:
            logits.addmm_(low, factors.b[columns].T, alpha=adapter.scale)
        yield columns, logits.float(), inside


class _Logprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, anchor: Tensor | None, head: Head, adapter: Adapter, rows: Tensor, targets: Tensor
    ) -> Tensor:
        chosen = torch.empty(len(targets), device=hidden.device)
        parts = []
        for columns, logits, inside in _tiles(head, adapter, hidden, targets):
            chosen[inside] = logits[rows[inside], targets[inside] - columns.start]
            top = logits.amax(1, keepdim=True)
            parts.append(logits.sub_(top).exp_().sum(1, keepdim=True).log_().add_(top))
        normaliser = torch.cat(parts, 1).logsumexp(1)
        ctx.head, ctx.adapter = head, adapter
        ctx.save_for_backward(hidden, normaliser, rows, targets)
        return chosen - normaliser[rows]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        head, adapter = ctx.head, ctx.adapter
        all_hidden, normaliser, rows, targets = ctx.saved_tensors
        # Prompt positions have no gradient, so their logits are not computed again.
        kept = grad.nonzero()[:, 0]
        active, rows = rows[kept].unique(return_inverse=True)
        hidden, normaliser, targets, grad = all_hidden[active], normaliser[active, None], targets[kept], grad[kept]
        pull = grad.new_zeros(len(active)).index_add_(0, rows, -grad)[:, None]
        dhidden = torch.zeros_like(hidden, dtype=torch.float32)
        if factors := adapter.factors.get(head.name):
            gradient, low = adapter.gradients[head.name], hidden @ factors.a.T
            dlow = torch.zeros_like(low, dtype=torch.float32)
        for columns, logits, inside in _tiles(head, adapter, hidden, targets):
            dlogits = logits.sub_(normaliser).exp_().mul_(pull)
            dlogits.index_put_((rows[inside], targets[inside] - columns.start), grad[inside], accumulate=True)
            dlogits = dlogits.to(hidden.dtype)
            if ctx.needs_input_grad[0]:
                dhidden += linear(dlogits, head.weight[columns].T)
            if factors:
                accumulate(gradient.b[columns], dlogits.T, low, adapter.scale)
                accumulate(dlow, dlogits, factors.b[columns])
        if factors:
            accumulate(gradient.a, dlow.to(hidden.dtype).T, hidden, adapter.scale)
            accumulate(dhidden, dlow.to(hidden.dtype), factors.a, adapter.scale)
        return torch.zeros_like(all_hidden).index_copy_(0, active, dhidden.to(hidden.dtype)), *[None] * 5
