"""Shows the base model's layers to an upload, which must fit them."""

import torch
from torch import Tensor

from tinsmith.backends.torch.model import BaseModel
from tinsmith.core.training import Array

_ROWS = 1024  # at a time, because a head can take gigabytes


class TorchLayers:
    def __init__(self, model: BaseModel) -> None:
        self.groups = {target.name: target.group for target in model.targets}
        self.text_names = model.text_names
        self._head = {"weight": model.head.weight, "bias": model.head.bias}

    def head_has(self, parameter: str, values: Array) -> bool:
        own = self._head[parameter]
        return own is not None and own.shape == values.shape and same_but_for_rounding(own, values)


def same_but_for_rounding(own: Tensor, saved: Array) -> bool:
    return all(map(_same_rows, own.split(_ROWS), torch.from_numpy(saved).split(_ROWS)))


def _same_rows(own: Tensor, saved: Tensor) -> bool:
    """`saved` is fp32 by now, but its values show any smaller type that it has been through."""
    dtypes = [own.dtype, *(each for each in (torch.bfloat16, torch.float16) if saved.equal(saved.to(each).float()))]
    kinds = [torch.finfo(dtype) for dtype in dtypes]
    relative, near_zero = max(kind.eps for kind in kinds), max(kind.eps * kind.smallest_normal for kind in kinds)
    return saved.allclose(own.cpu().float(), rtol=relative, atol=near_zero)
