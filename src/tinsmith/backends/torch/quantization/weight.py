"""A frozen matrix, or a stack of them, in bitsandbytes' 4-bit format.

A matrix is flattened and cut into blocks. Each value is a 4-bit code for one of 16 levels between
-1 and 1, which its block's scale multiplies. Only bitsandbytes' functions are used, and not its
layers, which on some CPUs repack their weights into a layout that has no backward pass.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from tinsmith.backends.torch.device import device_guard
from tinsmith.backends.torch.matmul import linear
from tinsmith.backends.torch.quantization.library import bitsandbytes

BLOCK_SIZE = 64  # bitsandbytes' default.
# A CPU quantises through several fp32 temporaries, which at this size stay in its cache.
_QUANTIZE_CHUNK_BLOCKS = {"cpu": 2**11, "cuda": 2**20}
# A CPU dequantises this many values at a time to multiply by them. A larger buffer would leave its
# cache, and be faulted in anew at each call.
_CPU_CHUNK_VALUES = 2**21
# For more rows than this, bitsandbytes has no fused product for a large matrix on any card.
MAX_FUSED_ROWS = 512
_MAX_KERNEL_VALUES = 2**30  # Its usual CUDA kernel counts values in 32 bits.


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    """The 4-bit form of a [outputs, inputs] matrix, or of an [experts, outputs, inputs] stack.

    Each matrix is padded to whole blocks. A transpose or a part is a view, as a tensor's is.
    """

    codes: Tensor  # uint8, with two codes in a byte: [(experts,) blocks, block_size / 2]
    scales: Tensor  # fp32: [(experts,) blocks]
    matrix_shape: tuple[int, int]  # As it is stored, whether or not this is a transpose.
    dtype: torch.dtype  # What it is dequantised to.
    quant_type: str = "nf4"  # Or "fp4", which has other levels.
    is_transposed: bool = False

    @classmethod
    def empty(
        cls, shape: Sequence[int], dtype: torch.dtype, device: torch.device | str
    ) -> "QuantizedWeight":
        """Returns an nf4 weight whose values are not set."""
        *stack, outputs, inputs = shape
        num_blocks = math.ceil(outputs * inputs / BLOCK_SIZE)
        codes = torch.empty(*stack, num_blocks, BLOCK_SIZE // 2, dtype=torch.uint8, device=device)
        scales = torch.empty(*stack, num_blocks, dtype=torch.float32, device=device)
        return cls(codes, scales, (outputs, inputs), dtype)

    @property
    def shape(self) -> torch.Size:
        matrix_shape = self.matrix_shape[::-1] if self.is_transposed else self.matrix_shape
        return torch.Size([*self.scales.shape[:-1], *matrix_shape])

    @property
    def block_size(self) -> int:
        return 2 * self.codes.shape[-1]

    @property
    def has_whole_blocks(self) -> bool:
        """Whether each row is a whole number of blocks, as a kernel that reads the codes needs."""
        return not self.is_transposed and self.shape[-1] % self.block_size == 0

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.scales.nbytes

    @property
    def mT(self) -> "QuantizedWeight":
        """The transpose of each matrix."""
        return dataclasses.replace(self, is_transposed=not self.is_transposed)

    @property
    def levels(self) -> Tensor:
        """The value of each of the 16 codes, in fp32."""
        return _levels(self.quant_type, self.codes.device)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, expert: int) -> "QuantizedWeight":
        """Returns one matrix of a stack."""
        return dataclasses.replace(self, codes=self.codes[expert], scales=self.scales[expert])

    def to(self, device: torch.device) -> "QuantizedWeight":
        return dataclasses.replace(self, codes=self.codes.to(device), scales=self.scales.to(device))

    def split(self, output_sizes: Sequence[int]) -> list["QuantizedWeight"]:
        """Returns views of a matrix's rows. Each part but the last must end with a block."""
        _, inputs = self.matrix_shape
        num_blocks = [math.ceil(outputs * inputs / self.block_size) for outputs in output_sizes]
        parts = zip(
            output_sizes, self.codes.split(num_blocks), self.scales.split(num_blocks), strict=True
        )
        return [
            dataclasses.replace(self, codes=codes, scales=scales, matrix_shape=(outputs, inputs))
            for outputs, codes, scales in parts
        ]

    def dequantize(self) -> Tensor:
        """Returns the values as a new tensor of `shape` and `dtype`."""
        if self.scales.ndim == 2 and self.shape.numel() > _MAX_KERNEL_VALUES:
            stacked = self.scales.new_empty(self.shape, dtype=self.dtype)
            for expert in range(len(self)):
                stacked[expert] = self[expert].dequantize()
            return stacked
        codes = self.codes.view(-1, 1)
        blocks = bitsandbytes().functional.dequantize_4bit(codes, self._state_by_block)
        stack = self.scales.shape[:-1]
        num_values = math.prod(self.matrix_shape)
        values: Tensor = blocks.view(*stack, -1)[..., :num_values].unflatten(-1, self.matrix_shape)
        return values.mT if self.is_transposed else values

    def linear(self, x: Tensor, bias: Tensor | None, *, use_kernel: bool = False) -> Tensor:
        """Returns `x @ weight.T + bias` for a matrix that is not a transpose, outside autograd.

        With `use_kernel` and few rows, bitsandbytes picks by card and shape between a product that
        reads the codes directly, and dequantising first.
        """
        if use_kernel and 0 < len(x) <= MAX_FUSED_ROWS:
            y: Tensor = bitsandbytes().matmul_4bit(x, self.codes, self._state, bias=bias)
            return y
        if x.is_cuda or self.shape.numel() <= _CPU_CHUNK_VALUES:
            return linear(x, self.dequantize(), bias)
        sizes = [len(chunk) for chunk in self._chunks]
        biases = [None] * len(sizes) if bias is None else bias.split(sizes)
        pairs = zip(self._chunks, biases, strict=True)
        return torch.cat([linear(x, chunk.dequantize(), part) for chunk, part in pairs], 1)

    @functools.cached_property
    def _chunks(self) -> list["QuantizedWeight"]:
        """Views of about `_CPU_CHUNK_VALUES` values each, whose rows begin and end with a block."""
        outputs, inputs = self.matrix_shape
        chunk_outputs = self.block_size * max(_CPU_CHUNK_VALUES // inputs // self.block_size, 1)
        starts = range(0, outputs, chunk_outputs)
        return self.split([min(chunk_outputs, outputs - start) for start in starts])

    @functools.cached_property
    def _state(self) -> Any:
        return self._state_of_shape(self.matrix_shape)

    @functools.cached_property
    def _state_by_block(self) -> Any:
        """Describes the values as one row for each block, as the AVX-512 kernel needs them."""
        return self._state_of_shape((self.scales.numel(), self.block_size))

    def _state_of_shape(self, shape: tuple[int, int]) -> Any:
        return bitsandbytes().functional.QuantState(
            absmax=self.scales.view(-1),
            shape=torch.Size(shape),
            blocksize=self.block_size,
            quant_type=self.quant_type,
            dtype=self.dtype,
        )


@functools.cache
def _levels(quant_type: str, device: torch.device) -> Tensor:
    levels: Tensor = bitsandbytes().functional.get_4bit_type(quant_type, device)
    return levels


# A base model's matrix or stack of matrices, in either form.
BaseWeight: TypeAlias = Tensor | QuantizedWeight


def dense(weight: BaseWeight) -> Tensor:
    """Returns a tensor as it is, and a 4-bit weight dequantised."""
    return weight.dequantize() if isinstance(weight, QuantizedWeight) else weight


def quantize(values: Tensor, dtype: torch.dtype, device: torch.device) -> QuantizedWeight:
    """Rounds a matrix or a stack to `dtype` and then to nf4, as `transformers` does a matrix.

    The values go to `device` a chunk at a time, and are quantised there.
    """
    weight = QuantizedWeight.empty(values.shape, dtype, device)
    chunk_blocks = _QUANTIZE_CHUNK_BLOCKS[device.type]
    for expert in np.ndindex(*values.shape[:-2]):  # A single matrix has one index, which is empty.
        chunks = zip(
            values[expert].flatten().split(chunk_blocks * BLOCK_SIZE),
            weight.codes[expert].split(chunk_blocks),
            weight.scales[expert].split(chunk_blocks),
            strict=True,
        )
        for chunk, codes, scales in chunks:
            with device_guard(device):
                packed, state = bitsandbytes().functional.quantize_4bit(
                    chunk.to(device, dtype), blocksize=BLOCK_SIZE, quant_type="nf4"
                )
            codes.view(-1, 1)[: len(packed)] = packed
            scales.copy_(state.absmax)
    return weight


def can_concatenate(weights: Sequence[BaseWeight]) -> bool:
    """Returns whether all of the matrices are tensors, or all are in one 4-bit format.

    A 4-bit matrix that ends within a block cannot be followed by another.
    """
    quantized = [weight for weight in weights if isinstance(weight, QuantizedWeight)]
    if not quantized:
        return True
    formats = {(weight.quant_type, weight.block_size) for weight in quantized}
    is_padded = any(weight.shape.numel() % weight.block_size for weight in quantized)
    return len(quantized) == len(weights) and len(formats) == 1 and not is_padded


def concatenate(weights: Sequence[Any]) -> BaseWeight:
    """Joins matrices along their outputs, if `can_concatenate` allows it. No value changes."""
    first = weights[0]
    if not isinstance(first, QuantizedWeight):
        return torch.cat(list(weights))
    _, inputs = first.matrix_shape
    return dataclasses.replace(
        first,
        codes=torch.cat([weight.codes for weight in weights]),
        scales=torch.cat([weight.scales for weight in weights]),
        matrix_shape=(sum(len(weight) for weight in weights), inputs),
    )
