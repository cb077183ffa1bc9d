"""Matrix products outside autograd, through the fastest library that the device has."""

import os

import torch
from torch import Tensor
from torch.nn import functional

# oneDNN keeps a kernel of up to a megabyte for each shape that it has seen, and packs come in every size.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "192")
os.environ.setdefault("LRU_CACHE_CAPACITY", "192")

_INSTRUCTIONS = (
    torch.backends.cpu.get_cpu_capability() if torch.backends.mkldnn.is_available() else None
)
_HAS_ONEDNN = _INSTRUCTIONS in ("AVX2", "AVX512")
_ONEDNN_DTYPES = {torch.float32} if _HAS_ONEDNN else set()
if _HAS_ONEDNN and torch.ops.mkldnn._is_mkldnn_bf16_supported():
    _ONEDNN_DTYPES.add(torch.bfloat16)
_IS_INTEL = hasattr(torch.cpu, "get_capabilities") and "Intel" in torch.cpu.get_capabilities().get(
    "cpu_name", ""
)
_MIN_WEIGHTS = 2**16  # a smaller product takes less time than building its kernel,
_MIN_MULTIPLIES = 2**21  # unless it has many rows
_CONVERTED = 2**19  # weights at a time
FEW_ROWS = 128
_FEWEST_ROWS = 32


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Returns `x @ weight.T + bias`."""
    if _prefers_onednn(x, weight):
        return onednn_linear(x, weight, bias)
    if (
        x.shape[0] <= _FEWEST_ROWS
        and weight.dtype == torch.float32
        and can_pack(weight)
        and weight.is_contiguous()
    ):
        y = (
            weight.mm(x.T).T.contiguous()
        )  # this way round, MKL reads the weight as it lies, and does not copy it first
        return y if bias is None else y.add_(bias)
    return functional.linear(x, weight, bias)


def add_linear(total: Tensor, x: Tensor, weight: Tensor, scale: float = 1.0) -> Tensor:
    """Does `total += scale * x @ weight.T`, in the dtype of `total`."""
    if total.dtype != x.dtype:
        x, weight = x.to(total.dtype), weight.to(total.dtype)
    if x.shape[1] > FEW_ROWS and _prefers_onednn(
        x, weight
    ):  # with a short sum, the separate addition costs too much
        return total.add_(onednn_linear(x, weight, None), alpha=scale)
    return total.addmm_(x, weight.T, alpha=scale)


def linear_fp32(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `linear`, but the sums come out in fp32, and are never rounded to the dtype of the factors."""
    if x.dtype == torch.float32:
        return linear(x, weight, bias)
    if x.is_cuda:
        y = torch.mm(x, weight.T, out_dtype=torch.float32)
    else:  # a CPU has no such product, so the weight is converted, in parts that stay in its cache
        wide_x = x.float()
        least_rows = max(_CONVERTED // weight.shape[1], 2 * len(x))
        parts = [
            linear(wide_x, part.float()) for part in weight.chunk(max(len(weight) // least_rows, 1))
        ]
        y = torch.cat(parts, 1) if len(parts) > 1 else parts[0]
    return y if bias is None else y.add_(bias)


def bmm_fp32(left: Tensor, right: Tensor) -> Tensor:
    if left.is_cuda and left.dtype != torch.float32:
        return torch.bmm(left, right, out_dtype=torch.float32)
    return torch.bmm(left.float(), right.float())


def add_outer(total: Tensor, left: Tensor, right: Tensor, scale: float = 1.0) -> None:
    """Does `total += scale * left.T @ right` in fp32, which is how a weight's gradient is summed over tokens."""
    if not total.is_cuda:
        left, right = left.float(), right.float()
    narrow, wide, target = (
        (left, right, total) if left.shape[1] <= right.shape[1] else (right, left, total.T)
    )
    if left.dtype != torch.float32 or (
        len(left) > _FEWEST_ROWS and _prefers_onednn(narrow.T, wide.T)
    ):
        target.add_(linear_fp32(narrow.T, wide.T), alpha=scale)
    else:
        total.addmm_(left.T, right, alpha=scale)


def can_pack(weight: Tensor) -> bool:
    return weight.is_cpu and weight.dtype in _ONEDNN_DTYPES and weight.numel() >= _MIN_WEIGHTS


def pack(weight: Tensor) -> Tensor:
    """Returns a copy in oneDNN's own layout, with which `onednn_linear` is up to twice as fast on a few rows."""
    packed: Tensor = torch.ops.mkldnn._reorder_linear_weight.default(weight, _FEWEST_ROWS)
    return packed


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    product: Tensor = torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
    return product


def _prefers_onednn(x: Tensor, weight: Tensor) -> bool:
    """In fp32 PyTorch takes MKL, which wins on Intel's CPUs and on many rows with AVX2, but not with AMD's AVX-512."""
    if _IS_INTEL or not (_HAS_ONEDNN and weight.is_cpu and weight.dtype == torch.float32):
        return False
    rows, weights = x.shape[0], weight.numel()
    if _INSTRUCTIONS == "AVX2":
        return weights >= _MIN_WEIGHTS and rows <= FEW_ROWS
    return weights >= _MIN_WEIGHTS or rows * weights >= _MIN_MULTIPLIES
