"""Describes the base model's layers, so that an uploaded adapter can be checked against them."""

from torch import Tensor

from tinsmith.backends.torch.model import TorchModel
from tinsmith.core.training import Array
from tinsmith.formats.rounding import equal_up_to_rounding


class TorchLayers:
    """What the check of an upload needs to know about a loaded PyTorch model."""

    def __init__(self, model: TorchModel) -> None:
        self.groups = {target.name: target.group for target in model.targets}
        self.text_names = model.text_names
        self._head = {"weight": model.head.weight, "bias": model.head.bias}

    def head_matches(self, parameter: str, values: Array) -> bool:
        """Returns whether the head's `weight` or `bias` equals `values`, up to rounding."""
        tensor = self._head[parameter]
        if tensor is None or tensor.shape != values.shape:
            return False
        return same_but_for_rounding(tensor, values)


def same_but_for_rounding(tensor: Tensor, saved: Array) -> bool:
    """Returns whether a tensor equals a saved array, up to the rounding of its dtype."""
    dtype_name = str(tensor.dtype).removeprefix("torch.")
    return equal_up_to_rounding(lambda rows: tensor[rows].cpu().float().numpy(), dtype_name, saved)
