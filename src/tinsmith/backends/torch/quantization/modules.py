"""Puts a 4-bit weight in the place of a `transformers` module's parameter.

The parameter's name becomes a property that dequantises. So the model's own code still runs,
whatever it does with the weight, and the start-up checks can compare our code with it. Our layers
take the `QuantizedWeight` itself, and keep no dequantised copy for the backward pass.
"""

import functools
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from tinsmith.backends.torch.quantization.weight import BaseWeight, QuantizedWeight


def quantized_weights(module: nn.Module) -> Mapping[str, QuantizedWeight]:
    """Returns a module's own 4-bit weights, by the names of the parameters that they replace."""
    weights: Mapping[str, QuantizedWeight] = vars(module).get("quantized_weights", {})
    return weights


def get_weight(module: Any, attribute: str) -> BaseWeight:
    """Returns a module's parameter, or the 4-bit weight in its place. It dequantises nothing."""
    weights = quantized_weights(module)
    if attribute in weights:
        return weights[attribute]
    parameter: Tensor = getattr(module, attribute)
    return parameter


def set_quantized(module: Any, attribute: str, weight: QuantizedWeight) -> None:
    """Replaces a module's parameter, or its earlier 4-bit weight, by one of the same shape."""
    weights = quantized_weights(module)
    if attribute not in weights:
        delattr(module, attribute)
        module.__class__ = _with_dequantizing_property(module.__class__, attribute)
    module.quantized_weights = {**weights, attribute: weight}


def dequantize_model(model: nn.Module) -> None:
    """Turns each of a model's 4-bit weights back into a plain parameter, with the same values."""
    for module in model.modules():
        weights = vars(module).pop("quantized_weights", {})
        for _ in weights:  # Each one added a subclass.
            [module.__class__] = type(module).__bases__
        for attribute, weight in weights.items():
            values = weight.dequantize().contiguous()
            setattr(module, attribute, nn.Parameter(values, requires_grad=False))


@functools.cache
def _with_dequantizing_property(module_class: Any, attribute: str) -> type:
    def dequantize(module: nn.Module) -> Tensor:
        return quantized_weights(module)[attribute].dequantize()

    return type(module_class.__name__, (module_class,), {attribute: property(dequantize)})
