"""Plain attention to a part of the keys. It also gives the log of the softmax's sum, by which parts are merged.

Tensors are [batch, heads, tokens, head_dim], and masks are additive. On a CPU it is PyTorch's fused kernel, through
names that are private because the public function does not return that sum.
"""

import torch
from torch import Tensor

from tinsmith.backends.torch.matmul import bmm_fp32

_HIDDEN = (
    -1e30
)  # finite, so that a query which sees no key of a part gives that part no weight, and not NaN


def additive_mask(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.full(visible.shape, _HIDDEN, dtype=dtype, device=visible.device).masked_fill_(
        visible, 0
    )


def is_fused(k: Tensor, v: Tensor) -> bool:
    """Returns whether attention to these keeps no matrix of scores. Only then may it be `causal`."""
    return k.is_cpu and k.shape[-1] == v.shape[-1]


def attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, *, causal: bool = False
) -> tuple[Tensor, Tensor]:
    """Returns the output, and the log of each softmax's sum: [batch, heads, queries] in fp32."""
    if is_fused(k, v):
        fused = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
        return fused(q, k, v, 0.0, causal, attn_mask=mask, scale=scale)  # type: ignore[no-any-return]
    scores = _scores(q, k, mask, scale)
    log_sums = scores.logsumexp(3)
    probabilities = scores.sub_(log_sums[..., None]).exp_().to(v.dtype)
    return (_folded(probabilities, k) @ v.flatten(0, 1)).view(*q.shape[:3], -1), log_sums


def attend_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    merged: tuple[Tensor, Tensor],
    mask: Tensor | None,
    scale: float,
    *,
    causal: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns this part's terms of the gradients of q, k and v. `merged` is the result of attending to all parts."""
    output, log_sums = merged
    if is_fused(k, v):
        fused = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default
        return fused(grad, q, k, v, output, log_sums, 0.0, causal, attn_mask=mask, scale=scale)  # type: ignore[no-any-return]
    probabilities = _scores(q, k, mask, scale).sub_(log_sums[..., None]).exp_()
    deltas = (grad.float() * output).sum(3, keepdim=True)
    grad_probabilities = bmm_fp32(_folded(grad, k), v.flatten(0, 1).mT).view_as(probabilities)
    grad_scores = _folded(
        grad_probabilities.sub_(deltas).mul_(probabilities).mul_(scale).to(q.dtype), k
    )
    grad_q = grad_scores @ k.flatten(0, 1)
    grad_k = grad_scores.mT @ _folded(q, k)
    grad_v = _folded(probabilities.to(v.dtype), k).mT @ _folded(grad, k)
    return grad_q.view(q.shape), grad_k.view(k.shape), grad_v.view(v.shape)


def _scores(q: Tensor, k: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    scores = bmm_fp32(_folded(q, k), k.flatten(0, 1).mT).view(*q.shape[:3], -1).mul_(scale)
    return scores if mask is None else scores.add_(mask)


def _folded(x: Tensor, k: Tensor) -> Tensor:
    """Returns [batch * key heads, rows, size], so that one product serves all the heads that share keys."""
    return x.reshape(k.shape[0] * k.shape[1], -1, x.shape[3])
