"""Matrix products with frozen weights, through the fastest library that the device has."""

import os

import torch
from torch import Tensor
from torch.nn import functional

# oneDNN keeps a kernel of up to a megabyte for each shape that it has seen, and packs come in every size.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "192")
os.environ.setdefault("LRU_CACHE_CAPACITY", "192")

_INSTRUCTIONS = torch.backends.cpu.get_cpu_capability() if torch.backends.mkldnn.is_available() else None
_IS_INTEL = hasattr(torch.cpu, "get_capabilities") and "Intel" in torch.cpu.get_capabilities().get("cpu_name", "")
_MIN_WEIGHTS = 2**16  # a smaller product takes less time than building its kernel
FEW_ROWS = 128
_FEWEST_ROWS = 32


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`, outside autograd."""
    if _prefers_onednn(x, weight):
        return onednn_linear(x, weight, bias)
    if len(x) <= _FEWEST_ROWS and suits_onednn(weight) and weight.is_contiguous():
        y = weight.mm(x.T).T.contiguous()  # this way round, MKL reads the weight as it lies, and does not copy it first
        return y if bias is None else y.add_(bias)
    return functional.linear(x, weight, bias)


def add_linear(total: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """`total += x @ weight.T`."""
    return total.add_(onednn_linear(x, weight, None)) if _prefers_onednn(x, weight) else total.addmm_(x, weight.T)


def _prefers_onednn(x: Tensor, weight: Tensor) -> bool:
    """PyTorch's default, MKL, wins on Intel's CPUs, and on many rows with AVX2. It leaves AMD's AVX-512 unused."""
    return not _IS_INTEL and suits_onednn(weight) and (_INSTRUCTIONS == "AVX512" or len(x) <= FEW_ROWS)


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
