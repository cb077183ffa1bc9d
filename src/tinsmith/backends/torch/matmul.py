"""Matrix products outside autograd, through the fastest library that the device has."""

import os

import torch
from torch import Tensor
from torch.nn import functional

from tinsmith.backends.torch.internals import onednn_linear, onednn_pack, onednn_supports_bfloat16

# oneDNN caches a kernel of up to a megabyte for each shape, and micro-batches come in every size.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "192")
os.environ.setdefault("LRU_CACHE_CAPACITY", "192")

_INSTRUCTION_SET = (
    torch.backends.cpu.get_cpu_capability() if torch.backends.mkldnn.is_available() else None
)
_HAS_ONEDNN = _INSTRUCTION_SET in ("AVX2", "AVX512")
_ONEDNN_DTYPES = {torch.float32} if _HAS_ONEDNN else set()
if _HAS_ONEDNN and onednn_supports_bfloat16():
    _ONEDNN_DTYPES.add(torch.bfloat16)
_CPU_CAPABILITIES = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
_IS_INTEL = "Intel" in _CPU_CAPABILITIES.get("cpu_name", "")

# A product below both of these sizes takes less time than building its oneDNN kernel.
_MIN_WEIGHTS = 2**16
_MIN_MULTIPLIES = 2**21
_UPCAST_CHUNK_WEIGHTS = 2**19  # How many bf16 weights a CPU converts to fp32 at a time.
_MIN_UPCAST_ROWS = 4
SMALL_BATCH_ROWS = 128
_TINY_BATCH_ROWS = 32


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Returns `x @ weight.T + bias`."""
    if _prefers_fp32(x, weight):
        return linear_fp32(x, weight, bias).to(x.dtype)
    if _prefers_onednn(x, weight):
        return onednn_linear(x, weight, bias)
    if (
        x.shape[0] <= _TINY_BATCH_ROWS
        and weight.dtype == torch.float32
        and can_pack(weight)
        and weight.is_contiguous()
    ):
        # With the operands this way round, MKL reads the weight in place and does not copy it.
        y = weight.mm(x.T).T.contiguous()
        return y if bias is None else y.add_(bias)
    return functional.linear(x, weight, bias)


def add_linear(total: Tensor, x: Tensor, weight: Tensor, scale: float = 1.0) -> Tensor:
    """Does `total += scale * x @ weight.T` in the dtype of `total`, and returns `total`."""
    if total.dtype != x.dtype:
        x = x.to(total.dtype)
        weight = weight.to(total.dtype)
    if _prefers_fp32(x, weight):
        return total.add_(linear_fp32(x, weight), alpha=scale)
    # With a short inner dimension, the separate addition would cost more than oneDNN saves.
    if x.shape[1] > SMALL_BATCH_ROWS and _prefers_onednn(x, weight):
        return total.add_(onednn_linear(x, weight, None), alpha=scale)
    return total.addmm_(x, weight.T, alpha=scale)


def linear_fp32(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Returns `x @ weight.T + bias` in fp32, never rounded to the dtype of the operands."""
    if x.dtype == torch.float32:
        return linear(x, weight, bias)
    if x.is_cuda:
        y = torch.mm(x, weight.T, out_dtype=torch.float32)
    else:
        # A CPU has no such product, so the weight is converted in chunks that stay in its cache.
        x_fp32 = x.float()
        min_chunk_rows = max(_UPCAST_CHUNK_WEIGHTS // weight.shape[1], 2 * len(x))
        num_chunks = max(len(weight) // min_chunk_rows, 1)
        outputs = [linear(x_fp32, chunk.float()) for chunk in weight.chunk(num_chunks)]
        y = torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0]
    return y if bias is None else y.add_(bias)


def bmm_fp32(left: Tensor, right: Tensor) -> Tensor:
    """Returns the batched product `left @ right` in fp32."""
    if left.is_cuda and left.dtype != torch.float32:
        return torch.bmm(left, right, out_dtype=torch.float32)
    return torch.bmm(left.float(), right.float())


def add_outer(total: Tensor, left: Tensor, right: Tensor, scale: float = 1.0) -> None:
    """Does `total += scale * left.T @ right` in fp32, to sum a weight's gradient over tokens."""
    if not total.is_cuda:
        left = left.float()
        right = right.float()
    is_left_narrower = left.shape[1] <= right.shape[1]
    narrow = left if is_left_narrower else right
    wide = right if is_left_narrower else left
    if left.dtype != torch.float32 or (
        len(left) > _TINY_BATCH_ROWS and _prefers_onednn(narrow.T, wide.T)
    ):
        target = total if is_left_narrower else total.T
        target.add_(linear_fp32(narrow.T, wide.T), alpha=scale)
    else:
        total.addmm_(left.T, right, alpha=scale)


def can_pack(weight: Tensor) -> bool:
    """Returns whether `pack` works on this weight and is worth it."""
    return weight.is_cpu and weight.dtype in _ONEDNN_DTYPES and weight.numel() >= _MIN_WEIGHTS


def pack(weight: Tensor) -> Tensor:
    """Returns a copy of a weight on which `onednn_linear` is up to twice as fast for a few rows."""
    return onednn_pack(weight, _TINY_BATCH_ROWS)


def _prefers_fp32(x: Tensor, weight: Tensor) -> bool:
    """Returns whether a bf16 product is faster through fp32, as on a CPU with no bf16 instructions.

    There PyTorch's own is tens of times slower for a transposed weight, and wins only on few rows.
    """
    if not (_HAS_ONEDNN and weight.is_cpu) or weight.dtype in _ONEDNN_DTYPES:
        return False
    is_slow = x.shape[0] >= _MIN_UPCAST_ROWS or not weight.is_contiguous()
    return is_slow and weight.numel() >= _MIN_WEIGHTS


def _prefers_onednn(x: Tensor, weight: Tensor) -> bool:
    """Returns whether oneDNN would beat MKL, which is PyTorch's default in fp32.

    MKL wins on Intel's CPUs, and on many rows with AVX2. It loses with AMD's AVX-512.
    """
    if _IS_INTEL or not (_HAS_ONEDNN and weight.is_cpu and weight.dtype == torch.float32):
        return False
    num_rows = x.shape[0]
    num_weights = weight.numel()
    if _INSTRUCTION_SET == "AVX2":
        return num_weights >= _MIN_WEIGHTS and num_rows <= SMALL_BATCH_ROWS
    return num_weights >= _MIN_WEIGHTS or num_rows * num_weights >= _MIN_MULTIPLIES
