"""Plain PyTorch attention to a part of the keys, with the log-sum-exp that merges the parts.

Tensors are [batch, heads, tokens, head_dim], and masks are additive.
"""

import torch
from torch import Tensor

from tinsmith.backends.torch.internals import cpu_flash_attention, cpu_flash_attention_backward
from tinsmith.backends.torch.matmul import bmm_fp32

# This is finite, so that a query which sees no key of a part gives it no weight, rather than NaN.
_MASKED_SCORE = -1e30


def additive_mask(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """Turns a boolean mask into one that is added to the scores."""
    mask = torch.full(visible.shape, _MASKED_SCORE, dtype=dtype, device=visible.device)
    return mask.masked_fill_(visible, 0)


def has_flash_kernel(k: Tensor, v: Tensor) -> bool:
    """Returns whether PyTorch's CPU flash kernel applies. Only that one supports `causal`."""
    return k.is_cpu and k.shape[-1] == v.shape[-1]


def attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, *, causal: bool = False
) -> tuple[Tensor, Tensor]:
    """Returns the attention output, and its log-sum-exp as [batch, heads, queries] in fp32."""
    if has_flash_kernel(k, v):
        output, lse = cpu_flash_attention(q, k, v, 0.0, causal, attn_mask=mask, scale=scale)
        return output, lse
    scores = _scores(q, k, mask, scale)
    lse = scores.logsumexp(3)
    probabilities = scores.sub_(lse[..., None]).exp_().to(v.dtype)
    output = _by_kv_head(probabilities, k) @ v.flatten(0, 1)
    return output.view(*q.shape[:3], -1), lse


def attend_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    output: Tensor,
    lse: Tensor,
    mask: Tensor | None,
    scale: float,
    *,
    causal: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns this part's terms of the gradients of q, k and v.

    `output` and `lse` are the merged results over all parts of the keys.
    """
    if has_flash_kernel(k, v):
        grad_q, grad_k, grad_v = cpu_flash_attention_backward(
            grad, q, k, v, output, lse, 0.0, causal, attn_mask=mask, scale=scale
        )
        return grad_q, grad_k, grad_v
    probabilities = _scores(q, k, mask, scale).sub_(lse[..., None]).exp_()
    deltas = (grad.float() * output).sum(3, keepdim=True)
    grad_probabilities = bmm_fp32(_by_kv_head(grad, k), v.flatten(0, 1).mT).view_as(probabilities)
    grad_scores = grad_probabilities.sub_(deltas).mul_(probabilities).mul_(scale)
    grad_scores = _by_kv_head(grad_scores.to(q.dtype), k)
    grad_q = grad_scores @ k.flatten(0, 1)
    grad_k = grad_scores.mT @ _by_kv_head(q, k)
    grad_v = _by_kv_head(probabilities.to(v.dtype), k).mT @ _by_kv_head(grad, k)
    return grad_q.view(q.shape), grad_k.view(k.shape), grad_v.view(v.shape)


def _scores(q: Tensor, k: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """Returns [batch, heads, queries, keys] in fp32."""
    scores = bmm_fp32(_by_kv_head(q, k), k.flatten(0, 1).mT)
    scores = scores.view(*q.shape[:3], -1).mul_(scale)
    return scores if mask is None else scores.add_(mask)


def _by_kv_head(x: Tensor, k: Tensor) -> Tensor:
    """Reshapes to [batch * kv_heads, rows, size], so one product serves a KV head's query heads."""
    return x.reshape(k.shape[0] * k.shape[1], -1, x.shape[3])
