"""Our entry in the attention interface of `transformers`, which hands each layer's attention to the batch's plan."""

from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn
from transformers import AttentionInterface

from tinsmith.core.errors import UserError

IMPLEMENTATION = "tinsmith"


class AttentionOptions(NamedTuple):
    scale: float
    window: int | None = None  # a key is out of sight once it is this many positions back
    sinks: Tensor | None = (
        None  # [heads]: the score of one more key that every query sees, whose value is zero
    )


class AttentionShape(NamedTuple):
    heads: int
    kv_heads: int
    key_dim: int
    value_dim: int
    window: int | None = None
    has_sinks: bool = False


class Attention(Protocol):
    def __call__(
        self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions
    ) -> Tensor:
        """All tensors are [tokens, heads, head_dim]."""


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
    options = AttentionOptions(
        q.shape[-1] ** -0.5 if scaling is None else scaling, sliding_window, s_aux
    )
    return others["planned_attention"](layer, q, k, v, options).unsqueeze(0), None


AttentionInterface.register(IMPLEMENTATION, _enter)
