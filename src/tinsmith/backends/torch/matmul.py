"""Matrix products with frozen weights, through the fastest library that the device has."""

import os

import torch
from torch import Tensor
from torch.nn import functional

# oneDNN keeps a kernel of up to a megabyte for each shape that it has seen, and packs come in every size.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "192")
os.environ.setdefault("LRU_CACHE_CAPACITY", "192")

_HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
_MIN_WEIGHTS = 2**16  # a smaller product takes less time than building its kernel


def uses_onednn(weight: Tensor) -> bool:
    return _HAS_ONEDNN and weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= _MIN_WEIGHTS


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`, outside autograd. On x86, oneDNN is up to twice as fast as PyTorch's default."""
    if uses_onednn(weight):
        product: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
        return product
    return functional.linear(x, weight, bias)


def accumulate(total: Tensor, left: Tensor, right: Tensor, scale: float = 1.0) -> None:
    """`total += scale * left @ right`, where `total` may have more precision than the factors."""
    if total.dtype == left.dtype:
        total.addmm_(left, right, alpha=scale)
    else:
        total.add_(left @ right, alpha=scale)
