"""Our entry in the `transformers` attention interface, which hands each layer's attention to the plan of the batch."""

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface

from tinsmith.backends.torch.device import upload
from tinsmith.core.errors import UserError
from tinsmith.core.training import Array

IMPLEMENTATION = "tinsmith"

_SINK_WIDTH = 8  # one would do, but fused kernels want widths that are multiples of this


class Options(NamedTuple):
    scale: float
    window: int | None  # a key is out of sight once it is this many positions back
    sink: bool


class Attention(Protocol):
    def __call__(self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor:
        """All tensors are [tokens, heads, width]."""


def additive_mask(visible: Array, like: Tensor) -> Tensor:
    hidden = upload(~visible, like.device)
    return like.new_zeros(visible.shape).masked_fill_(hidden, -torch.inf)


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: Options) -> Tensor:
    """All tensors are [groups, tokens, heads, width]. With no mask it is causal."""
    if options.sink:
        # A sink is one more key that every query sees. Its value is zero, and its score is the query's last entry.
        k, v = (functional.pad(tensor, (0, 0, 0, 0, 1, 0)) for tensor in (k, v))
        k[:, 0, :, -1] = 1
        q, mask = (functional.pad(q, (0, 0, 0, 0, 1, 0)), None) if mask is None else (q, functional.pad(mask, (1, 0)))
    output = functional.scaled_dot_product_attention(
        q.transpose(1, 2),
        k.transpose(1, 2),
        v.transpose(1, 2),
        attn_mask=mask,
        is_causal=mask is None,
        scale=options.scale,
        enable_gqa=q.shape[2] != k.shape[2],
    ).transpose(1, 2)
    return output[:, 1:] if options.sink and mask is None else output


def _enter(
    layer: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    *,
    scaling: float | None = None,
    sliding_window: int | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    if "planned_attention" not in others:
        raise UserError("its layers do not pass arguments on to their attention")
    if attention_mask is not None:
        raise UserError("it makes its own attention mask")
    if others.get("softcap") is not None:
        raise UserError("it soft-caps its attention")
    q, k, v = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
    options = Options(q.shape[-1] ** -0.5 if scaling is None else scaling, sliding_window, s_aux is not None)
    if s_aux is None:
        return others["planned_attention"](layer, q, k, v, options).unsqueeze(0), None
    q, k, v = (functional.pad(tensor, (0, _SINK_WIDTH)) for tensor in (q, k, v))
    q[..., -1] = s_aux / options.scale
    return others["planned_attention"](layer, q, k, v, options)[None, ..., :-_SINK_WIDTH], None


AttentionInterface.register(IMPLEMENTATION, _enter)
