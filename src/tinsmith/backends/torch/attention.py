"""Our entry in the `transformers` attention interface, which hands each layer's attention to the plan of the batch."""

from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from tinsmith.core.errors import UserError
from tinsmith.core.training import Array

IMPLEMENTATION = "tinsmith"


class Attention(Protocol):
    def __call__(self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
        """All tensors are [tokens, heads, width]. A key is out of sight once it is `window` positions back."""


def additive_mask(visible: Array, like: Tensor) -> Tensor:
    hidden = torch.from_numpy(~visible).to(like.device)
    return like.new_zeros(visible.shape).masked_fill_(hidden, -torch.inf)


def _attend(
    layer: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    *,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if "planned_attention" not in options:
        raise UserError("its layers do not pass arguments on to their attention")
    if attention_mask is not None:
        raise UserError("it makes its own attention mask")
    for option, feature in (("softcap", "soft-capped attention"), ("s_aux", "attention sinks")):
        if options.get(option) is not None:
            raise UserError(f"it uses {feature}")
    q, k, v = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
    scale = q.shape[-1] ** -0.5 if scaling is None else scaling
    return options["planned_attention"](layer, q, k, v, scale, sliding_window).unsqueeze(0), None


AttentionInterface.register(IMPLEMENTATION, _attend)
