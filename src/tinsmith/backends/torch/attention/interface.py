"""Plugs our attention into the `AttentionInterface` of `transformers`.

A forward pass is given an `Attention` as the keyword `planned_attention`. The model passes that on
to each attention layer, where the function registered here calls it.
"""

from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn
from transformers import AttentionInterface

from tinsmith.core.errors import UserError

IMPLEMENTATION = "tinsmith"


class AttentionOptions(NamedTuple):
    """What an attention layer asks for, beyond causal attention."""

    scale: float
    window: int | None = None
    """A query does not see a key that is this many positions back, or more."""
    sinks: Tensor | None = None
    """[heads]: the score of one more key that every query sees, and whose value is zero."""


class AttentionShape(NamedTuple):
    """The sizes of an attention layer, as the start-up check saw them."""

    heads: int
    kv_heads: int
    key_dim: int
    value_dim: int
    window: int | None = None
    has_sinks: bool = False


class Attention(Protocol):
    """The attention of one batch, which knows which keys each query sees."""

    def __call__(
        self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions
    ) -> Tensor:
        """Returns the layer's attention output. All tensors are [tokens, heads, head_dim]."""


def _attention_forward(
    layer: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    *,
    scaling: float | None = None,
    sliding_window: int | None = None,
    s_aux: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Calls `planned_attention`, given [1, heads, tokens, head_dim] tensors.

    Raises `UserError` with the reason if the model needs something that we do not offer.
    """
    if "planned_attention" not in kwargs:
        raise UserError("its layers do not pass arguments on to their attention")
    if attention_mask is not None:
        raise UserError("it makes its own attention mask")
    if kwargs.get("softcap") is not None:
        raise UserError("it soft-caps its attention")
    q, k, v = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
    scale = q.shape[-1] ** -0.5 if scaling is None else scaling
    options = AttentionOptions(scale, sliding_window, s_aux)
    return kwargs["planned_attention"](layer, q, k, v, options).unsqueeze(0), None


AttentionInterface.register(IMPLEMENTATION, _attention_forward)
