"""A base model with no weights, set up as the start-up checks would be expected to set it up."""

import functools
from typing import Any

import torch
from torch import nn

from tinsmith.backends.common.pretrained import context_length, published_quantization
from tinsmith.backends.torch.attention.interface import AttentionOptions, AttentionShape
from tinsmith.backends.torch.fused.modules import fused_modules, why_not_fusible
from tinsmith.backends.torch.inference.cache_sizing import keys_and_values_bytes
from tinsmith.backends.torch.loading import construction_lock
from tinsmith.backends.torch.meta_model import build_meta_model, read_config
from tinsmith.backends.torch.model import TorchModel, is_vision_model
from tinsmith.backends.torch.quantization.modules import set_quantized
from tinsmith.backends.torch.quantization.plan import (
    is_four_bit,
    quantized_parameters,
    weight_bytes,
)
from tinsmith.backends.torch.quantization.weight import QuantizedWeight
from tinsmith.backends.torch.training.activations import activation_sizes
from tinsmith.core.weights import BaseModelInfo, ModelSpec, canonical_name
from tinsmith.formats.parameter_layout import ParameterLayout

_PLAIN_LAYERS = {"full_attention", "sliding_attention"}


class PlannedModel(TorchModel):
    """A `TorchModel` whose tensors are on the meta device. It has sizes, and cannot be run."""

    def __init__(
        self,
        base_model: str,
        device: torch.device,
        dtype: torch.dtype,
        quantization: str | None,
        with_vision: bool,
    ) -> None:
        """Raises `ValueError` or `OSError` if the config cannot be read, or not be run this way."""
        name = canonical_name(base_model)
        with construction_lock:
            stored = read_config(name)
            hf_model = build_meta_model(name, dtype, with_vision=with_vision)
        self.has_vision_tower = with_vision and is_vision_model(stored)
        self.has_tied_head = (
            hf_model.get_output_embeddings().weight is hf_model.get_input_embeddings().weight
        )
        self.num_parameters = sum(parameter.numel() for parameter in hf_model.parameters())
        self.weight_bytes = weight_bytes(hf_model, quantization)
        in_four_bits = is_four_bit(stored, quantization)
        # A config that names no dtype may have its files in any.
        has_same_dtype = stored.dtype in (None, dtype)
        is_quantized = in_four_bits or published_quantization(stored)
        self.is_stored_as_used = has_same_dtype and not is_quantized
        _quantize(hf_model, quantization)
        config = hf_model.config.get_text_config()
        vocab_size = hf_model.get_output_embeddings().out_features
        info = BaseModelInfo(
            name, config.model_type, vocab_size, context_length(config), is_four_bit=in_four_bits
        )
        super().__init__(hf_model, info)
        self.device = device
        self.layout = functools.cache(self._layout)
        self._predict_path()
        self.expected_activation_sizes = activation_sizes(self, with_margin=False)

    def _layout(self, spec: ModelSpec) -> ParameterLayout:
        return ParameterLayout(spec, self.metadata)

    def _predict_path(self) -> None:
        """Fills in what the start-up checks would measure, from the config and the modules."""
        config = self.config
        shapes = {
            module: _attention_shape(module, config)
            for module in self.modules.values()
            if _is_attention(module)
        }
        has_plain_layers = set(getattr(config, "layer_types", None) or ()) <= _PLAIN_LAYERS
        has_softcap = getattr(config, "attn_logit_softcapping", None)
        if has_plain_layers and not has_softcap and len(shapes) == config.num_hidden_layers:
            self.attention_shapes = shapes
            if not why_not_fusible(self):
                options = dict.fromkeys(shapes, AttentionOptions(scale=1.0))
                self.fused = list(fused_modules(self, options))
        else:
            self.cache_bytes_per_token = keys_and_values_bytes(shapes.values(), self.dtype)


def _quantize(hf_model: Any, quantization: str | None) -> None:
    """Puts empty 4-bit weights wherever loading would put real ones."""
    for name in quantized_parameters(hf_model, quantization):
        path, _, attribute = name.rpartition(".")
        module = hf_model.get_submodule(path)
        parameter = getattr(module, attribute)
        weight = QuantizedWeight.empty(parameter.shape, parameter.dtype, "meta")
        set_quantized(module, attribute, weight)


def _is_attention(module: nn.Module) -> bool:
    """Returns whether a module is softmax attention, as `transformers` writes that."""
    return hasattr(module, "is_causal") and hasattr(module, "layer_idx")


def _attention_shape(module: Any, config: Any) -> AttentionShape:
    """Returns a layer's sizes. Latent attention is cached with a key and a value for each head."""
    heads = config.num_attention_heads
    kv_heads = heads // getattr(module, "num_key_value_groups", 1)
    head_dim = getattr(module, "head_dim", None) or config.hidden_size // heads
    key_dim = getattr(module, "qk_head_dim", head_dim)
    value_dim = getattr(module, "v_head_dim", head_dim)
    return AttentionShape(heads, kv_heads, key_dim, value_dim)
