"""One tenant's training state: its weights, its pending gradient and its AdamW moments."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.optim.adamw import adamw

from tinsmith.backends.torch.device import zeros_like
from tinsmith.backends.torch.layout import Layout
from tinsmith.core.training import AdamParams, Array, StepResult
from tinsmith.core.weights import ModelState, OptimizerState, Weights


def bytes_in_training(layout: Layout) -> int:
    """The weights, two moments, the pending gradient and the running request's."""
    return 5 * 4 * layout.size


class Tenant:
    """Everything is one flat fp32 tensor in the order of `layout`, whatever the base model's dtype."""

    def __init__(self, layout: Layout, device: torch.device, state: ModelState | None = None) -> None:
        self.layout = layout
        self.weights = (layout.flatten(state.weights.tensors) if state else layout.initial()).to(device)
        self._gradient = layout.flatten(state.gradient).to(device) if state and state.gradient else None
        self._moments: list[Tensor] = []  # made at the first step, so that a model which only scores needs none
        self._steps = 0
        if state and (saved := state.optimizer) and saved.steps:
            self._moments = [layout.flatten(moment).to(device) for moment in (saved.exp_avg, saved.exp_avg_sq)]
            self._steps = saved.steps

    @property
    def bytes_held(self) -> int:
        return (1 + len(self._moments) + (self._gradient is not None)) * self.weights.nbytes

    def add_gradient(self, gradient: Tensor) -> None:
        self._gradient = gradient if self._gradient is None else self._gradient.add_(gradient)

    def step(self, params: AdamParams) -> StepResult:
        if self._gradient is None:
            return StepResult(grad_norm=0.0, had_gradient=False)
        # First, so that a lack of memory changes nothing.
        self._moments = self._moments or [zeros_like(self.weights), zeros_like(self.weights)]
        gradient, self._gradient = self._gradient, None
        # In pieces, because one fp32 sum over millions of squares loses digits.
        norm = torch.nn.utils.get_total_norm(gradient.split(2**16)).item()
        if not math.isfinite(norm):
            return StepResult(norm, had_gradient=True)
        if 0 < params.grad_clip_norm < norm:
            gradient *= params.grad_clip_norm / norm
        adamw(
            [self.weights],
            [gradient],
            self._moments[:1],
            self._moments[1:],
            max_exp_avg_sqs=[],
            state_steps=[torch.tensor(float(self._steps), device=gradient.device)],
            fused=True,
            amsgrad=False,
            beta1=params.beta1,
            beta2=params.beta2,
            lr=params.learning_rate,
            weight_decay=params.weight_decay,
            eps=params.eps,
            maximize=False,
        )
        self._steps += 1
        return StepResult(norm, had_gradient=True)

    def export(self, *, optimizer: bool, gradient: bool = False, copy: bool = True) -> ModelState:
        """With `gradient`, the optimizer's state comes too if there is any."""

        def arrays(flat: Tensor) -> dict[str, Array]:
            return self.layout.arrays(flat.to("cpu", copy=copy).numpy())

        pending = arrays(self._gradient) if gradient and self._gradient is not None else None
        saved = None
        if optimizer or pending or (gradient and self._moments):
            zeros = self.layout.arrays(np.broadcast_to(np.float32(0), self.layout.size))
            saved = OptimizerState(self._steps, *(map(arrays, self._moments) if self._moments else (zeros, zeros)))
        weights = Weights(self.layout.spec, arrays(self.weights), text_names=self.layout.text_names)
        return ModelState(weights, saved, pending)
