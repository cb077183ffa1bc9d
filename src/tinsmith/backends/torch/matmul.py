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
_FEW_ROWS = 128


class Frozen:
    """A linear layer's weight [outputs, inputs] and bias."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.weight, self.bias = weight, bias
        self._packed: Tensor | None = None

    def pack(self) -> None:
        """Keeps a second copy in oneDNN's own layout, which spares a decoding step from rearranging the first."""
        if self._packed is None and _suits_onednn(self.weight):
            self._packed = torch.ops.mkldnn._reorder_linear_weight(self.weight, 32)

    def __call__(self, x: Tensor) -> Tensor:
        # Only the sampler uses the copy, so that training's rounding does not depend on whether anyone has sampled.
        if self._packed is not None and len(x) <= _FEW_ROWS and torch.is_inference_mode_enabled():
            return _onednn(x, self._packed, self.bias)
        return linear(x, self.weight, self.bias)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`, outside autograd."""
    # PyTorch's default, MKL, wins on many rows with AVX2. It leaves AMD's AVX-512 unused, which halves its speed.
    if _suits_onednn(weight) and (_INSTRUCTIONS == "AVX512" or len(x) <= _FEW_ROWS):
        return _onednn(x, weight, bias)
    return functional.linear(x, weight, bias)


def accumulate(total: Tensor, left: Tensor, right: Tensor, scale: float = 1.0) -> None:
    """`total += scale * left @ right`, where `total` may have more precision than the factors."""
    if total.dtype == left.dtype:
        total.addmm_(left, right, alpha=scale)
    else:
        total.add_(left @ right, alpha=scale)


def _suits_onednn(weight: Tensor) -> bool:
    on_x86 = weight.is_cpu and _INSTRUCTIONS in ("AVX2", "AVX512")
    return on_x86 and weight.dtype == torch.float32 and weight.numel() >= _MIN_WEIGHTS


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    product: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return product
