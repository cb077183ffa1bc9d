"""Matrix products with frozen weights, through the fastest library that the device has."""

import os

import torch
from torch import Tensor
from torch.nn import functional

# oneDNN keeps a kernel of up to a megabyte for each shape that it has seen, and packs come in every size.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "192")
os.environ.setdefault("LRU_CACHE_CAPACITY", "192")

_INSTRUCTIONS = torch.backends.cpu.get_cpu_capability() if torch.backends.mkldnn.is_available() else None
_MIN_WEIGHTS = 2**16  # a smaller product takes less time than building its kernel
FEW_ROWS = 128


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`, outside autograd."""
    # PyTorch's default, MKL, wins on many rows with AVX2. It leaves AMD's AVX-512 unused, which halves its speed.
    if suits_onednn(weight) and (_INSTRUCTIONS == "AVX512" or len(x) <= FEW_ROWS):
        return onednn_linear(x, weight, bias)
    return functional.linear(x, weight, bias)


def accumulate(total: Tensor, left: Tensor, right: Tensor, scale: float = 1.0) -> None:
    """`total += scale * left @ right`, where `total` may have more precision than the factors."""
    if total.dtype == left.dtype:
        total.addmm_(left, right, alpha=scale)
    else:
        total.add_(left @ right, alpha=scale)


def suits_onednn(weight: Tensor) -> bool:
    on_x86 = weight.is_cpu and _INSTRUCTIONS in ("AVX2", "AVX512")
    return on_x86 and weight.dtype == torch.float32 and weight.numel() >= _MIN_WEIGHTS


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    product: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return product
