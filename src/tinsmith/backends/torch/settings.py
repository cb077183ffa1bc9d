"""The PyTorch backend's keys of `--backend-config`."""

from dataclasses import dataclass

import torch

from tinsmith.backends.settings import Settings
from tinsmith.core.errors import UserError


@dataclass(frozen=True)
class TorchSettings(Settings):
    cuda_graphs: bool = False
    """The built-in sampler records a decoding step once for each shape, and replays it. It has not run on a GPU."""
    flex_attention: bool = False
    """A micro-batch's attention is one compiled kernel. For `--backend torch` alone. It has not run on a GPU."""
    run_ahead: bool = False
    """A pass reads nothing back until its last micro-batch is queued. For `--backend torch` alone. It has not run on a
    GPU."""

    _NOT_COUNTS = ("cuda_graphs", "flex_attention", "run_ahead")

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in self._NOT_COUNTS:
            if not isinstance(value := getattr(self, name), bool):
                raise UserError(f"{name} must be true or false, not {value!r}")
            if value and name != "cuda_graphs" and type(self) is not TorchSettings:
                raise UserError(f"{name} is offered only by --backend torch")
        if self.cuda_graphs and not torch.cuda.is_available():
            raise UserError("cuda_graphs needs a CUDA device, and PyTorch sees none")
