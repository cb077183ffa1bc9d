"""The PyTorch backend's keys of `--backend-config`."""

from dataclasses import dataclass

import torch

from tinsmith.backends.common.settings import BackendSettings
from tinsmith.backends.torch.self_check.kernels import KernelChecks
from tinsmith.core.errors import UserError


@dataclass(frozen=True)
class TorchSettings(BackendSettings):
    fused_decoding: bool | None = None
    """The built-in sampler runs fused norms, MLPs and attention projections. Unset, it does if the model has them.
    True refuses a model that does not, and false runs the model's own modules."""
    cuda_graphs: bool | None = None
    """The built-in sampler replays a recorded graph for each decoding step. Unset, it does on CUDA if the start-up
    check passes. True refuses to start otherwise."""
    flex_attention: bool | None = None
    """A micro-batch's attention is one kernel in each layer, which skips the tiles that no query sees. Unset, it is on
    CUDA if the start-up check passes. True refuses to start otherwise."""
    run_ahead: bool | None = None
    """The host does not wait for the device: it queues a pass's next micro-batch, and the sampler's next decoding step,
    while the last one runs. Unset, it does so on CUDA. True is for `--backend torch` alone."""

    _NOT_COUNTS = ("fused_decoding", "cuda_graphs", "flex_attention", "run_ahead")

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in self._NOT_COUNTS:
            value = getattr(self, name)
            if not isinstance(value, bool | None):
                raise UserError(f"{name} must be true or false, not {value!r}")
        if self.run_ahead and type(self) is not TorchSettings:
            raise UserError("run_ahead is offered only by --backend torch")
        if self.cuda_graphs and not torch.cuda.is_available():
            raise UserError("cuda_graphs needs a CUDA device, and PyTorch sees none")

    def uses(self, key: str, model_name: str, why_not: str | None) -> bool:
        """Returns whether the part that `key` names is used. Raises `UserError` if it is insisted on and cannot be."""
        setting = getattr(self, key)
        if setting and why_not:
            raise UserError(f"{key} does not apply to {model_name}, because {why_not}")
        return setting is not False and not why_not

    def uses_attention_kernel(self, model_name: str, kernels: KernelChecks) -> bool:
        if self.flex_attention is False:
            return False
        return self.uses("flex_attention", model_name, kernels.why_not("tree_attention"))

    def runs_ahead_on(self, device: torch.device) -> bool:
        return device.type == "cuda" if self.run_ahead is None else self.run_ahead
