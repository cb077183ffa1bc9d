"""Shows the base model's layers to an upload, which must fit them."""

from torch import Tensor

from tinsmith.backends.common.rounding import equal_up_to_rounding
from tinsmith.backends.torch.model import TorchModel
from tinsmith.core.training import Array


class TorchLayers:
    def __init__(self, model: TorchModel) -> None:
        self.groups = {target.name: target.group for target in model.targets}
        self.text_names = model.text_names
        self._head = {"weight": model.head.weight, "bias": model.head.bias}

    def head_matches(self, parameter: str, values: Array) -> bool:
        own = self._head[parameter]
        return own is not None and own.shape == values.shape and same_but_for_rounding(own, values)


def same_but_for_rounding(own: Tensor, saved: Array) -> bool:
    return equal_up_to_rounding(
        lambda rows: own[rows].cpu().float().numpy(), str(own.dtype).removeprefix("torch."), saved
    )
