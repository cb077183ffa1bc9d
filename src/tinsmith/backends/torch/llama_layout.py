"""Finds the parts of a model with Llama's layout, for the passes that run them without `transformers`."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from tinsmith.backends.torch.attention import Attention, Options
from tinsmith.backends.torch.frozen import Frozen
from tinsmith.backends.torch.model import BaseModel
from tinsmith.backends.torch.probes import DecoderProbe
from tinsmith.core.errors import UserError

# Others may pass the check and yet differ, as one does that clips only large activations.
_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")


class Layer(NamedTuple):
    attention: nn.Module
    options: Options
    attention_gain: Tensor  # of the norm before attention
    qkv: list[Frozen]
    head_gains: list[Tensor]  # of the norms of the query heads and the key heads, if it has them
    out: Frozen
    mlp_gain: Tensor
    gate_up: list[Frozen]
    activation: Callable[[Tensor], Tensor]
    down: Frozen


class LlamaLayout:
    def __init__(self, model: BaseModel) -> None:
        """For a model on the fast path. Raises `UserError` if it is laid out otherwise."""
        if (family := model.config.model_type) not in _FAMILIES:
            raise UserError(f"it is a {family} model, and not one of {', '.join(_FAMILIES)}")
        self._decoder, self._probe = model.decoder, DecoderProbe(model)
        frozen = {model.modules[each.name]: each for each in model.linears}
        with _refusing():
            self.eps: float = model.config.rms_norm_eps
            self.layers = [_layer(module, frozen, self._probe.options) for module in model.decoder.layers]
            self.final_gain: Tensor = model.decoder.norm.weight

    def embed(self, tokens: Tensor, positions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The residual stream, and RoPE's cosines and sines: [tokens, 1, a head's width]."""
        x: Tensor = self._decoder.embed_tokens(tokens)
        cos, sin = self._decoder.rotary_emb(x, positions[None])
        return x, cos[0, :, None], sin[0, :, None]

    def check(self, run: Callable[[Tensor, Tensor, Attention], Tensor]) -> None:
        """Raises `UserError` unless `run`, given tokens and positions, gives the model's own results."""
        with _refusing():
            self._probe.check(run)


def _layer(module: Any, frozen: Mapping[nn.Module, Frozen], options: Mapping[nn.Module, Options]) -> Layer:
    attention, mlp = module.self_attn, module.mlp
    return Layer(
        attention,
        options[attention],
        module.input_layernorm.weight,
        [frozen[each] for each in (attention.q_proj, attention.k_proj, attention.v_proj)],
        [attention.q_norm.weight, attention.k_norm.weight] if hasattr(attention, "q_norm") else [],
        frozen[attention.o_proj],
        module.post_attention_layernorm.weight,
        [frozen[mlp.gate_proj], frozen[mlp.up_proj]],
        mlp.act_fn,
        frozen[mlp.down_proj],
    )


@contextlib.contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except (AttributeError, KeyError, TypeError, RuntimeError) as error:
        raise UserError(f"its layers are not laid out as Llama's ({error})") from error
