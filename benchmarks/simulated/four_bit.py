"""What bitsandbytes' 4-bit operations launch and allocate on CUDA.

Quantising and dequantising are one kernel each, which allocates only its outputs and never waits,
so the device counts them as it does any operation. Only the product needs more.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from tinsmith.backends.torch.quantization.library import bitsandbytes

bitsandbytes()  # Imported during a simulation, it would look for CUDA's libraries.
PRODUCT = torch.ops.bitsandbytes.gemm_4bit.default

# Every card has a fused kernel for this many rows. For more, it depends on the card and the shape,
# and the simulated one always takes the way that needs more memory.
_MAX_FUSED_ROWS = 4
_NESTED_BLOCK_SIZE = 256


def is_fused(x: Tensor) -> bool:
    """Returns whether `PRODUCT` of this input is one kernel, which reads the 4 bits directly."""
    return x.shape[:-1].numel() <= _MAX_FUSED_ROWS


def unfused_product(
    x: Tensor,
    packed: Tensor,
    shape: Sequence[int],
    scales: Tensor,
    block_size: int,
    quant_type: str,
    bias: Tensor | None = None,
    nested_scales: Tensor | None = None,
    nested_code: Tensor | None = None,
    nested_offset: Tensor | None = None,
) -> Tensor:
    """Runs `PRODUCT` as CUDA does for many rows, through a dequantised copy of the whole weight."""
    ops = torch.ops.bitsandbytes
    if nested_scales is not None:
        scales = ops.dequantize_blockwise.default(
            nested_scales, scales, nested_code, _NESTED_BLOCK_SIZE, torch.float32
        )
        scales = scales + nested_offset
    weight = ops.dequantize_4bit.default(packed, scales, block_size, quant_type, shape, x.dtype)
    return functional.linear(x, weight, bias)
