"""The PyTorch backend's keys of `--backend-config`."""

from typing import Self

import torch
from pydantic import model_validator

from tinsmith.backends.common.settings import BackendSettings
from tinsmith.backends.torch.self_check.kernels import KernelChecks
from tinsmith.core.errors import UserError


class TorchSettings(BackendSettings):
    """The switches of the fast paths. True requires one, false forbids it, and None tries it."""

    fused_decoding: bool | None = None
    """The built-in sampler runs fused norms, MLPs and attention projections. Unset, it does if the
    model has them. True refuses a model that does not, and false runs the model's own modules."""
    cuda_graphs: bool | None = None
    """The built-in sampler replays a recorded graph for each decoding step. Unset, it does on CUDA
    if the start-up check passes. True refuses to start otherwise."""
    flex_attention: bool | None = None
    """A micro-batch's attention is one kernel in each layer, which skips the tiles that no query
    sees. Unset, it is on CUDA if the start-up check passes. True refuses to start otherwise."""
    run_ahead: bool | None = None
    """The host does not wait for the device: it queues the next micro-batch, and the sampler's next
    decoding step, while the last one runs. Unset, it does so on CUDA. True is for `--backend torch`
    alone."""

    @model_validator(mode="after")
    def _check_fast_paths(self) -> Self:
        if self.run_ahead and type(self) is not TorchSettings:
            raise ValueError("run_ahead is offered only by --backend torch")
        if self.cuda_graphs and not torch.cuda.is_available():
            raise ValueError("cuda_graphs needs a CUDA device, and PyTorch sees none")
        return self

    def uses(self, key: str, model_name: str, why_not: str | None) -> bool:
        """Returns whether to use the fast path that `key` names.

        `why_not` is the reason why the model cannot use it, if there is one. If the setting
        requires the fast path nonetheless, that reason is raised as a `UserError`.
        """
        setting = getattr(self, key)
        if setting and why_not:
            raise UserError(f"{key} does not apply to {model_name}, because {why_not}")
        return setting is not False and not why_not

    def uses_attention_kernel(self, model_name: str, kernels: KernelChecks) -> bool:
        """Returns whether training uses the tree attention kernel."""
        if self.flex_attention is False:  # The kernel's check need not run.
            return False
        return self.uses("flex_attention", model_name, kernels.why_not("tree_attention"))

    def runs_ahead_on(self, device: torch.device) -> bool:
        """Returns whether the host queues work on this device without waiting for it."""
        return device.type == "cuda" if self.run_ahead is None else self.run_ahead
