"""Presents the tensors of a quantised model's files as if they were stored in full precision.

In the files, a quantised weight is a tensor of codes and one or more of scales. Here it is one
`StoredTensor` with the weight's true shape, which is dequantised when it is read. Every error is a
`ValueError` whose message follows "cannot load base model X: ".
"""

import json
import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tinsmith.backends.common.pretrained import (
    BITSANDBYTES_4BIT,
    published_quantization,
    quantization_config,
)
from tinsmith.backends.common.stored_tensors import StoredTensor, list_tensors, missing_tensor_error
from tinsmith.backends.torch.internals import dequantize_mxfp4
from tinsmith.backends.torch.quantization.library import check_installed
from tinsmith.backends.torch.quantization.weight import QuantizedWeight

_FOUR_BIT_STATE = ".quant_state.bitsandbytes__"  # The quant type follows it.
_FOUR_BIT_BLOCK_SIZES = (32, 64, 128, 256, 512, 1024, 2048, 4096)
_FP8_SCALE_SUFFIXES = ("_scale_inv", "_scale")  # Despite its name, the first multiplies too.
# Unsloth's gpt-oss has a linear layer for each expert, and one inside each router.
_UNSLOTH_EXPERT = re.compile(r"(.+\.experts\.(?:gate_up|down)_proj)s\.(\d+)\.(weight|bias)")
_UNSLOTH_ROUTER = ".router.linear."
_INT8_MAX = 127
_EXPONENT_BIAS = 127


@dataclass(frozen=True)
class QuantizedTensor(StoredTensor):
    """A weight that is stored quantised. `key` is its name, and `shape` its true shape."""

    parts: Mapping[str, StoredTensor]  # The tensors in the files, by their roles.
    output_dtype: torch.dtype

    def read(self, framework: str, index: tuple[slice, ...] | None = None) -> Tensor:
        values = self._dequantize()
        return values if index is None else values[index]

    def _dequantize(self) -> Tensor:
        raise NotImplementedError

    def _read_part(self, role: str) -> Tensor:
        if role not in self.parts:
            raise missing_tensor_error(f"{self.key}.{role}")
        part: Tensor = self.parts[role].read("pt")
        return part


@dataclass(frozen=True)
class FourBitTensor(QuantizedTensor):
    """A matrix or a stack as bitsandbytes saves it in 4 bits. Its scales may be quantised too."""

    state: Mapping[str, Any]

    def read_quantized(self) -> QuantizedWeight:
        """Returns the weight with its codes as they are, and its scales in fp32."""
        block_size = self.state["blocksize"]
        quant_type = self.state["quant_type"]
        if block_size not in _FOUR_BIT_BLOCK_SIZES or quant_type not in ("nf4", "fp4"):
            raise ValueError(f"{self.key!r} is in {quant_type} with blocks of {block_size}")
        *stack, outputs, inputs = self.shape
        if stack and outputs * inputs % block_size:
            raise ValueError(f"the experts of {self.key!r} share blocks of {block_size}")
        num_values = math.prod(self.shape)
        num_blocks = math.ceil(num_values / block_size)
        codes = self._read_part("codes").flatten().view(torch.uint8)
        scales = self._read_scales()
        # bitsandbytes' kernels would read past the end.
        if len(codes) < math.ceil(num_values / 2) or scales.shape != (num_blocks,):
            raise ValueError(f"the codes and scales of {self.key!r} do not fit its {self.shape}")
        padding = num_blocks * block_size // 2 - len(codes)
        if padding:
            codes = torch.nn.functional.pad(codes, (0, padding))
        codes = codes.view(*stack, -1, block_size // 2)
        scales = scales.view(*stack, -1)
        return QuantizedWeight(codes, scales, (outputs, inputs), self.output_dtype, quant_type)

    def _read_scales(self) -> Tensor:
        scales = self._read_part("absmax")
        if "nested_blocksize" not in self.state:
            return scales.float()
        levels = self._read_part("nested_quant_map")[scales.int()]
        outer = self._read_part("nested_absmax").repeat_interleave(self.state["nested_blocksize"])
        offset: float = self.state["nested_offset"]
        return levels.float() * outer[: len(levels)] + offset

    def _dequantize(self) -> Tensor:
        return self.read_quantized().dequantize()


@dataclass(frozen=True)
class StackedExperts(QuantizedTensor):
    """gpt-oss's stack of biases or of [inputs, outputs] matrices. `parts` has each expert's."""

    def _dequantize(self) -> Tensor:
        stacked = torch.stack([self._read_part(role).to(self.output_dtype) for role in self.parts])
        return stacked.transpose(1, -1)


@dataclass(frozen=True)
class _Fp8Tensor(QuantizedTensor):
    """FP8 values with one scale for the tensor, for each row, or for each rectangular block."""

    block_shape: Sequence[int]  # From the config. The blocks at the far edges may be cut short.

    def _dequantize(self) -> Tensor:
        if "scales" not in self.parts:
            raise missing_tensor_error(self.key + _FP8_SCALE_SUFFIXES[0])
        codes = self._read_part("codes")
        scales = self._read_part("scales")
        if scales.dtype == torch.uint8:  # They are powers of two, as their exponents' bits.
            scales = (scales.float() - _EXPONENT_BIAS).exp2()
        missing_axes = (1,) * (codes.ndim - scales.ndim)
        scales = scales.float().reshape(*scales.shape, *missing_axes)
        if codes.ndim != 3:
            return self._scale(codes, scales)
        values = torch.empty(self.shape, dtype=self.output_dtype)
        for expert, expert_scales in enumerate(scales.expand(len(codes), -1, -1)):
            values[expert] = self._scale(codes[expert], expert_scales)
        return values

    def _scale(self, codes: Tensor, scales: Tensor) -> Tensor:
        for axis, size in enumerate(codes.shape):
            num_blocks = scales.shape[axis]
            if num_blocks in (1, size):
                continue
            block_size = self.block_shape[axis] if self.block_shape else size // num_blocks
            if math.ceil(size / block_size) != num_blocks:
                raise ValueError(f"the scales of {self.key!r} do not fit its shape {self.shape}")
            scales = scales.repeat_interleave(block_size, axis).narrow(axis, 0, size)
        return codes.float().mul_(scales).to(self.output_dtype)


class _Int8Tensor(QuantizedTensor):
    """A matrix as bitsandbytes saves it in 8 bits, with each row's largest magnitude."""

    def _dequantize(self) -> Tensor:
        scales = self._read_part("scales").float() / _INT8_MAX
        return self._read_part("codes").float().mul_(scales[:, None]).to(self.output_dtype)


class _Mxfp4Tensor(QuantizedTensor):
    """A stack of gpt-oss's experts in MXFP4."""

    def _dequantize(self) -> Tensor:
        return dequantize_mxfp4(
            self._read_part("codes"), self._read_part("scales"), self.output_dtype
        )


def list_weights(name: str, config: Any, dtype: torch.dtype) -> dict[str, StoredTensor]:
    """Returns a model's tensors by key, as `list_tensors` does, but with no codes or scales.

    A quantised weight is read as `dtype`.
    """
    method = published_quantization(config)
    if method == BITSANDBYTES_4BIT:
        check_installed()
    tensors = list_tensors(name)
    for key in list(tensors):
        if key not in tensors:  # It was a part of an earlier weight.
            continue
        weight: QuantizedTensor | None = None
        if method == BITSANDBYTES_4BIT and _FOUR_BIT_STATE in key:
            weight = _take_four_bit(tensors, key, dtype)
        elif method == "mxfp4" and key.endswith("_blocks"):
            weight = _take_mxfp4(tensors, key, dtype)
        elif key.endswith(".SCB"):
            weight = _take_int8(tensors, key, dtype)
        elif tensors[key].dtype in ("F8_E4M3", "F8_E5M2"):
            weight = _take_fp8(tensors, key, dtype, _fp8_block_shape(config))
        if weight:
            tensors[weight.key] = weight
    if method == BITSANDBYTES_4BIT and config.model_type == "gpt_oss":
        return _from_unsloth_layout(tensors, dtype)
    return tensors


def _from_unsloth_layout(
    tensors: Mapping[str, StoredTensor], dtype: torch.dtype
) -> dict[str, StoredTensor]:
    """Returns gpt-oss's tensors with the names and the stacks that `transformers` gives them."""
    renamed = {}
    stacks: defaultdict[str, dict[int, StoredTensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        match = _UNSLOTH_EXPERT.fullmatch(key)
        if match:
            projection, expert, kind = match.groups()
            stacks[projection if kind == "weight" else f"{projection}_bias"][int(expert)] = tensor
        else:
            renamed[key.replace(_UNSLOTH_ROUTER, ".router.")] = tensor
    for key, experts in stacks.items():
        parts = {str(expert): experts[expert] for expert in sorted(experts)}
        first = experts[min(experts)]
        shape = (len(parts), *reversed(first.shape))
        renamed[key] = StackedExperts(first.file, key, shape, first.dtype, parts, dtype)
    return renamed


def _take(tensors: dict[str, StoredTensor], key: str) -> StoredTensor:
    if key not in tensors:
        raise missing_tensor_error(key)
    return tensors.pop(key)


def _take_four_bit(
    tensors: dict[str, StoredTensor], state_key: str, dtype: torch.dtype
) -> FourBitTensor:
    key = state_key.partition(_FOUR_BIT_STATE)[0]
    state = json.loads(tensors.pop(state_key).read("pt").numpy().tobytes())
    codes = _take(tensors, key)
    parts = {"codes": codes}
    for role in ("absmax", "quant_map", "nested_absmax", "nested_quant_map"):
        if f"{key}.{role}" in tensors:
            parts[role] = tensors.pop(f"{key}.{role}")
    return FourBitTensor(codes.file, key, tuple(state["shape"]), codes.dtype, parts, dtype, state)


def _take_mxfp4(
    tensors: dict[str, StoredTensor], codes_key: str, dtype: torch.dtype
) -> _Mxfp4Tensor:
    key = codes_key.removesuffix("_blocks")
    codes = tensors.pop(codes_key)
    parts = {"codes": codes, "scales": _take(tensors, f"{key}_scales")}
    num_experts, outputs, num_blocks, block_bytes = codes.shape
    shape = (num_experts, 2 * num_blocks * block_bytes, outputs)
    return _Mxfp4Tensor(codes.file, key, shape, codes.dtype, parts, dtype)


def _take_int8(
    tensors: dict[str, StoredTensor], scales_key: str, dtype: torch.dtype
) -> _Int8Tensor:
    codes = _take(tensors, scales_key.removesuffix("SCB") + "weight")
    parts = {"codes": codes, "scales": tensors.pop(scales_key)}
    return _Int8Tensor(codes.file, codes.key, codes.shape, codes.dtype, parts, dtype)


def _take_fp8(
    tensors: dict[str, StoredTensor], key: str, dtype: torch.dtype, block_shape: Sequence[int]
) -> _Fp8Tensor:
    codes = tensors.pop(key)
    parts = {"codes": codes}
    for suffix in _FP8_SCALE_SUFFIXES:
        if key + suffix in tensors:
            parts["scales"] = tensors.pop(key + suffix)
    return _Fp8Tensor(codes.file, key, codes.shape, codes.dtype, parts, dtype, block_shape)


def _fp8_block_shape(config: Any) -> Sequence[int]:
    """Returns the shape of the blocks that share a scale, or nothing if the config has none."""
    settings = quantization_config(config)
    block_shape: Sequence[int] = settings.get("weight_block_size") or ()
    for group in (settings.get("config_groups") or {}).values():
        block_shape = group["weights"].get("block_structure") or block_shape
    return block_shape
