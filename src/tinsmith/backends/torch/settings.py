"""The PyTorch backend's keys of `--backend-config`."""

from dataclasses import dataclass

import torch

from tinsmith.backends.settings import Settings
from tinsmith.core.errors import UserError


@dataclass(frozen=True)
class TorchSettings(Settings):
    fused_decoding: bool | None = None
    """The built-in sampler runs our own pass over the model's weights. Unset, it does so on a CPU if the model suits,
    and on a GPU only for `cuda_graphs`. It has not run on a GPU."""
    cuda_graphs: bool = False
    """The built-in sampler records a decoding step once for each shape, and replays it. It has not run on a GPU."""
    flex_attention: bool = False
    """A micro-batch's attention is one compiled kernel. For `--backend torch` alone. It has not run on a GPU."""
    run_ahead: bool = False
    """A pass reads nothing back until its last micro-batch is queued. For `--backend torch` alone. It has not run on a
    GPU."""

    _NOT_COUNTS = ("fused_decoding", "cuda_graphs", "flex_attention", "run_ahead")

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in self._NOT_COUNTS:
            value = getattr(self, name)
            if not (isinstance(value, bool) or (value is None and name == "fused_decoding")):
                raise UserError(f"{name} must be true or false, not {value!r}")
            if value and name in ("flex_attention", "run_ahead") and type(self) is not TorchSettings:
                raise UserError(f"{name} is offered only by --backend torch")
        if self.cuda_graphs and self.fused_decoding is False:
            raise UserError("cuda_graphs records fused layers, so fused_decoding cannot be false")
        if self.cuda_graphs and not torch.cuda.is_available():
            raise UserError("cuda_graphs needs a CUDA device, and PyTorch sees none")

    @property
    def fusing_key(self) -> str | None:
        """The key that insists on fused layers, if any does."""
        return "cuda_graphs" if self.cuda_graphs else "fused_decoding" if self.fused_decoding else None

    def fuses_on(self, device: torch.device) -> bool:
        return self.fusing_key is not None or (self.fused_decoding is None and device.type == "cpu")
