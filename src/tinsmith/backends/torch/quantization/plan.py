"""Says which of a model's parameters are held in 4 bits, and what all of its weights then take.

It reads only names and shapes, so the model may be on the meta device. It needs no bitsandbytes.
"""

from typing import Any

from torch import Tensor, nn

from tinsmith.backends.common.pretrained import (
    BITSANDBYTES_4BIT,
    published_quantization,
    quantization_config,
)
from tinsmith.backends.torch.internals import is_skipped_by_quantizer
from tinsmith.backends.torch.lora.targets import expert_matrices, is_expert_stack, is_linear
from tinsmith.backends.torch.quantization.weight import QuantizedWeight


def is_four_bit(config: Any, quantization: str | None) -> bool:
    """Returns whether a model with this config has 4-bit weights, given `--quantization`."""
    if quantization is None:
        return published_quantization(config) == BITSANDBYTES_4BIT
    return quantization == "nf4"


def quantized_parameters(model: Any, quantization: str | None) -> list[str]:
    """Returns the names of the parameters that are held in 4 bits, given `--quantization`.

    They are those that `transformers` would quantise, and the stacks of experts too. Raises
    `ValueError` if they would not be most of the model's layers.
    """
    if not is_four_bit(model.config, quantization):
        return []
    is_published = published_quantization(model.config) == BITSANDBYTES_4BIT
    skip_list = None
    if is_published:
        skip_list = quantization_config(model.config).get("llm_int8_skip_modules")
    is_skipped = is_skipped_by_quantizer(model, skip_list)
    names = [name for name in matrix_parameters(model) if not is_skipped(name.rpartition(".")[0])]
    if not is_published:
        _check_covers_layers(model, names)
    return names


def matrix_parameters(model: Any) -> list[str]:
    """Returns the names of the parameters that we can run in 4 bits. The head's is not one."""
    head = model.get_output_embeddings()
    names = []
    for path, module in model.named_modules():
        if is_expert_stack(module):
            names += [f"{path}.{projection}" for projection in expert_matrices(module)]
        elif is_linear(module) and module is not head:
            names.append(f"{path}.weight")
    return names


def weight_bytes(model: Any, quantization: str | None) -> int:
    """Returns the memory that the model's parameters take once it is loaded."""
    quantized_names = set(quantized_parameters(model, quantization))
    total = 0
    for name, parameter in model.named_parameters():
        if name in quantized_names:
            total += QuantizedWeight.empty(parameter.shape, parameter.dtype, "meta").nbytes
        else:
            total += parameter.nbytes
    return total


def _check_covers_layers(model: Any, quantized_names: list[str]) -> None:
    """Raises `ValueError` if most weights are of a kind that we cannot quantise."""
    others: dict[str, Tensor] = dict(model.named_parameters())
    num_quantized = sum(others.pop(name).numel() for name in quantized_names if name in others)
    head = model.get_output_embeddings()
    for path, module in model.named_modules():
        if isinstance(module, nn.Embedding) or module is head:
            others.pop(f"{path}.weight", None)
    if sum(parameter.numel() for parameter in others.values()) > num_quantized:
        largest = max(others, key=lambda name: others[name].numel())
        raise ValueError(
            f"nf4 cannot hold most of its weights, such as {largest!r}, which are in neither "
            "linear layers nor the usual stacks of experts. Leave out the quantization"
        )
