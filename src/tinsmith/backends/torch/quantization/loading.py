"""Loads a model one tensor at a time, quantising or dequantising each on its way to the device.

`from_pretrained` keeps a whole file mapped while it reads, and leaves stacks of experts in 16 bits.
Here no more than one tensor is ever in memory in a form other than its final one.
"""

import dataclasses
import logging
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from tinsmith.backends.common.pretrained import BITSANDBYTES_4BIT, published_quantization
from tinsmith.backends.common.stored_tensors import check_shape, missing_tensor_error
from tinsmith.backends.torch.lora.targets import is_expert_stack
from tinsmith.backends.torch.meta_model import initialize_buffers
from tinsmith.backends.torch.quantization.modules import set_quantized
from tinsmith.backends.torch.quantization.plan import matrix_parameters, quantized_parameters
from tinsmith.backends.torch.quantization.stored import FourBitTensor
from tinsmith.backends.torch.quantization.weight import (
    BaseWeight,
    QuantizedWeight,
    can_concatenate,
    concatenate,
    dense,
    quantize,
)
from tinsmith.backends.torch.shard_reader import ShardReader, TensorSlice

logger = logging.getLogger(__name__)


@torch.no_grad()
def read_weights(
    model: PreTrainedModel, name: str, device: torch.device, quantization: str | None
) -> bool:
    """Fills a meta model from the files of the model `name`, given `--quantization`.

    Returns whether it quantised any weight, and so holds other values than the files do. Raises
    `ValueError` or `OSError` for files that do not fit the model.
    """
    to_quantize = _names_to_quantize(model, quantization)  # It may refuse, before any download.
    can_stay_quantized = set() if quantization == "none" else set(matrix_parameters(model))
    reader = ShardReader(name, model)
    initialize_buffers(model)
    placeholders: dict[str, Tensor] = model.state_dict(keep_vars=True)
    loaded: dict[Tensor, Tensor] = {}  # By placeholder, which tied names share.
    has_quantized = False
    for key, values in _read_tensors(model, reader):
        module, attribute = _owner(model, key)
        placeholder = placeholders[key]
        if placeholder.is_floating_point() and not values.dtype.is_floating_point:
            raise ValueError(
                f"its files have {key!r} as {values.dtype}, in an unknown quantisation"
            )
        if isinstance(values, Tensor) and key in to_quantize and quantization == "nf4":
            values = _quantize_parameter(module, values, placeholder.dtype, device)
            has_quantized = True
        if isinstance(values, QuantizedWeight) and key in can_stay_quantized:
            set_quantized(module, attribute, values.to(device))
            to_quantize.discard(key)
        else:
            tensor = _like_placeholder(dense(values), placeholder, device)
            tied = loaded.setdefault(placeholder, tensor)
            # As in `from_pretrained`, tensors that the files give different values are not tied.
            is_tied = tied is not tensor and tied.equal(tensor)
            setattr(module, attribute, tied if is_tied else tensor)
    _tie_unread_tensors(model, placeholders, loaded)
    if to_quantize:
        logger.warning(
            "%s is published in 4 bits, but not its experts, such as %s. "
            "With quantization nf4, they take a quarter of the memory.",
            name,
            min(to_quantize),
        )
    for config in (model.config, model.config.get_text_config()):
        vars(config).pop("quantization_config", None)
    model.to(device).eval()
    return has_quantized


def _names_to_quantize(model: PreTrainedModel, quantization: str | None) -> set[str]:
    """Returns the parameters that should be in 4 bits even if the files do not have them so."""
    names = quantized_parameters(model, quantization)
    if published_quantization(model.config) != BITSANDBYTES_4BIT:
        return set(names)
    # Its maker chose which linear layers to leave out, but `transformers` leaves out all experts.
    return {name for name in names if is_expert_stack(_owner(model, name)[0])}


def _quantize_parameter(
    module: nn.Module, values: Tensor, dtype: torch.dtype, device: torch.device
) -> QuantizedWeight:
    """Quantises a module's parameter in blocks along its inputs, whichever axis those are."""
    if _is_transposed(module):
        return quantize(values.mT, dtype, device).mT
    return quantize(values, dtype, device)


def _read_tensors(model: PreTrainedModel, reader: ShardReader) -> Iterator[tuple[str, BaseWeight]]:
    """Yields each of the model's tensors that the files have, in 4 bits if it is stored so."""
    slices = {key: TensorSlice.full(tensor.shape) for key, tensor in model.state_dict().items()}
    for key, wanted in list(slices.items()):
        weight = _read_four_bit(reader, key, wanted, _is_transposed(_owner(model, key)[0]))
        if weight is not None:
            check_shape(key, tuple(weight.shape), wanted.full_shape)
            del slices[key]
            yield key, weight
    yield from reader.read(slices)


def _read_four_bit(
    reader: ShardReader, key: str, wanted: TensorSlice, is_transposed: bool
) -> QuantizedWeight | None:
    """Returns a matrix or a stack of experts with the files' own codes, if it is all in 4 bits."""
    matrices: list[Any] = []
    for stored_parts in reader.stored_matrices(key, wanted):
        parts = [part.read_quantized() for part in stored_parts if isinstance(part, FourBitTensor)]
        if len(parts) < len(stored_parts) or (len(parts) > 1 and not can_concatenate(parts)):
            return None
        matrices.append(concatenate(parts) if len(parts) > 1 else parts[0])
    if not matrices:
        return None
    weight: QuantizedWeight = matrices[0]
    if len(weight.shape) == 3:  # The stack was quantised whole, as the model keeps it.
        return weight
    if len(wanted.shape) == 3:
        codes = torch.stack([matrix.codes for matrix in matrices])
        scales = torch.stack([matrix.scales for matrix in matrices])
        weight = dataclasses.replace(weight, codes=codes, scales=scales)
    return weight.mT if is_transposed else weight


def _like_placeholder(values: Tensor, placeholder: Tensor, device: torch.device) -> Tensor:
    """Returns the values on the device, as the kind of parameter or buffer that the model has."""
    tensor = values.to(device, placeholder.dtype).contiguous()
    if isinstance(placeholder, nn.Parameter):
        return nn.Parameter(tensor, requires_grad=False)
    return tensor


def _tie_unread_tensors(
    model: PreTrainedModel, placeholders: dict[str, Tensor], loaded: dict[Tensor, Tensor]
) -> None:
    """Gives each tensor that the files lack the one that it is tied to, or raises `ValueError`."""
    for key, tensor in model.state_dict(keep_vars=True).items():
        if tensor is placeholders[key]:
            if tensor not in loaded:
                raise missing_tensor_error(key)
            setattr(*_owner(model, key), loaded[tensor])


def _owner(model: PreTrainedModel, key: str) -> tuple[Any, str]:
    """Returns the module that has this tensor, and the tensor's name there."""
    path, _, attribute = key.rpartition(".")
    return model.get_submodule(path), attribute


def _is_transposed(module: Any) -> bool:
    """Returns whether a module keeps its matrices as [inputs, outputs]."""
    return isinstance(module, Conv1D) or (is_expert_stack(module) and module.is_transposed)
