"""One tenant's training state: its weights, its pending gradient and its AdamW moments."""

import math
from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor
from torch.optim.adamw import adamw

from tinsmith.backends.torch.device import recycle, zeros_like
from tinsmith.backends.torch.lora.adapter_builder import split_flat
from tinsmith.core.training import AdamParams, Array, OptimStepResult
from tinsmith.core.weights import ModelState, OptimizerState, Weights
from tinsmith.formats.parameter_layout import ParameterLayout


class TorchTrainState:
    """Everything is one flat fp32 tensor in the order of `layout`, whatever the base model's dtype.

    It starts from a state, or else from the base model's parameters. Where workers each hold pieces
    of it, `total` sums a number over all of them.
    """

    def __init__(
        self,
        layout: ParameterLayout,
        device: torch.device,
        start: ModelState | Mapping[str, Tensor],
        total: Callable[[float], float] | None = None,
    ) -> None:
        def placed(arrays: Mapping[str, Array]) -> Tensor:
            return torch.from_numpy(layout.flatten(arrays)).to(device)

        self.layout = layout
        self._total = total
        self._gradient: Tensor | None = None
        self._moments: list[
            Tensor
        ] = []  # made at the first step, so that a model which only scores needs none
        self._steps = 0
        if not isinstance(start, ModelState):
            self.weights = torch.from_numpy(
                layout.initial(lambda name: start[name].cpu().float().numpy())
            ).to(device)
            return
        self.weights = placed(start.weights.tensors)
        if start.gradient is not None:
            self._gradient = placed(start.gradient)
        if (saved := start.optimizer) and saved.steps:
            self._moments, self._steps = (
                [placed(saved.exp_avg), placed(saved.exp_avg_sq)],
                saved.steps,
            )

    @property
    def allocated_bytes(self) -> int:
        return (1 + len(self._moments) + (self._gradient is not None)) * self.weights.nbytes

    def add_gradient(self, gradient: Tensor) -> None:
        self._gradient = gradient if self._gradient is None else self._gradient.add_(gradient)

    def step(self, params: AdamParams) -> OptimStepResult:
        if self._gradient is None:
            return OptimStepResult(grad_norm=0.0, had_gradient=False)
        # First, so that a lack of memory changes nothing.
        self._moments = self._moments or [zeros_like(self.weights), zeros_like(self.weights)]
        gradient, self._gradient = self._gradient, None
        norm = self._norm(gradient)
        if not math.isfinite(norm):
            return OptimStepResult(norm, had_gradient=True)
        if 0 < params.grad_clip_norm < norm:
            gradient *= params.grad_clip_norm / norm
        adamw(
            [self.weights],
            [gradient],
            self._moments[:1],
            self._moments[1:],
            max_exp_avg_sqs=[],
            state_steps=[torch.tensor(self._steps, dtype=torch.float32, device=gradient.device)],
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
        recycle(gradient)
        return OptimStepResult(norm, had_gradient=True)

    def export(self, *, optimizer: bool, gradient: bool = False, copy: bool = True) -> ModelState:
        """With `gradient`, the optimizer's state comes too if there is any."""

        def arrays(flat: Tensor) -> dict[str, Array]:
            return self.layout.arrays(flat.to("cpu", copy=copy).numpy())

        pending = arrays(self._gradient) if gradient and self._gradient is not None else None
        saved = None
        if optimizer or pending is not None or (gradient and self._moments):
            zeros = self.layout.arrays(np.broadcast_to(np.float32(0), self.layout.size))
            saved = OptimizerState(
                self._steps, *(map(arrays, self._moments) if self._moments else (zeros, zeros))
            )
        weights = Weights(self.layout.spec, arrays(self.weights), text_names=self.layout.text_names)
        return ModelState(weights, saved, pending)

    def _norm(self, gradient: Tensor) -> float:
        if self._total is None:
            return _norm_of([gradient])
        owned = [
            part
            for name, part in split_flat(self.layout, gradient).items()
            if self.layout.shards[name].owned
        ]
        return math.sqrt(self._total(_norm_of(owned) ** 2))


def _norm_of(tensors: list[Tensor]) -> float:
    """In parts, because one fp32 sum over millions of squares loses digits."""
    return torch.nn.utils.get_total_norm(
        [part for each in tensors for part in each.flatten().split(2**16)]
    ).item()
