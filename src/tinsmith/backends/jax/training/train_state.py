"""One tenant's training state. The tensors are the `ModelRunner`'s, and this has their keys."""

import itertools
import math
from collections.abc import Iterator, Mapping

import numpy as np

from tinsmith.backends.jax.model.base_model import ENDS, locate
from tinsmith.backends.jax.model_runner import ModelRunner
from tinsmith.core.training import AdamParams, Array, OptimStepResult
from tinsmith.core.weights import ModelState, OptimizerState, Weights
from tinsmith.formats.parameter_layout import VALUE_NAMES, ParameterLayout, Shard

_BATCH_BYTES = 2**26  # of a state that are read before they go to the devices
_serials = itertools.count()


class Tenant:
    """Everything is fp32, whatever the base model's dtype. `close` frees it."""

    def __init__(
        self, machine: ModelRunner, layout: ParameterLayout, state: ModelState | None
    ) -> None:
        self.layout, self._machine = layout, machine
        self.weights, self._gradient = self.new_key("weights"), self.new_key("pending")
        self._moments = (
            self.new_key("exp_avg"),
            self.new_key("exp_avg_sq"),
        )  # from the first step on
        self._steps, self._has_gradient = 0, False
        self.tree_bytes = tree_bytes(machine, layout)
        try:
            self._restore(state) if state else self._create()
        except BaseException:
            self.close()
            raise

    @staticmethod
    def new_key(what: str) -> str:
        return f"{what}/{next(_serials)}"

    @property
    def allocated_bytes(self) -> int:
        """On each device."""
        return (1 + 2 * bool(self._steps) + self._has_gradient) * self.tree_bytes

    @property
    def way_back(self) -> list[int]:
        """The layers that a gradient must cross: down to the lowest that is trained, or to the embedding."""
        count = len(self._machine.plan.model.sparse)
        lowest = min({locate(name)[0] for name in self.layout.shapes} - {ENDS}, default=count)
        return [*reversed(range(lowest, count)), *([] if self.layout.spec.is_lora else [ENDS])]

    def close(self) -> None:
        self._machine.drop(self.weights, self._gradient, *self._moments)

    def add_gradient(self, key: str) -> None:
        self._machine.merge(key, into=self._gradient)
        self._has_gradient = True

    def step(self, params: AdamParams) -> OptimStepResult:
        if not self._has_gradient:
            return OptimStepResult(grad_norm=0.0, had_gradient=False)
        if math.isfinite(norm := self._machine.norm(self._gradient)):
            for key in (
                () if self._steps else self._moments
            ):  # first, so that a lack of memory changes nothing
                self._machine.zeros(key, like=self.weights)
            scale = params.grad_clip_norm / norm if 0 < params.grad_clip_norm < norm else 1.0
            self._machine.adamw(
                (self.weights, *self._moments), self._gradient, params, self._steps, scale
            )
            self._steps += 1
        self._machine.drop(self._gradient)
        self._has_gradient = False
        return OptimStepResult(norm, had_gradient=True)

    def export(self, *, optimizer: bool, gradient: bool = False, copy: bool = True) -> ModelState:
        """With `gradient`, the optimizer's state comes too if there is any."""

        def arrays(key: str) -> dict[str, Array]:
            found = self._machine.fetch(key, copy=copy)
            return {name: found[name].reshape(shape) for name, shape in self.layout.shapes.items()}

        pending = arrays(self._gradient) if gradient and self._has_gradient else None
        saved = None
        if optimizer or pending is not None or (gradient and self._steps):
            zeros = {
                name: np.broadcast_to(np.float32(0), shape)
                for name, shape in self.layout.shapes.items()
            }
            saved = OptimizerState(
                self._steps, *(map(arrays, self._moments) if self._steps else (zeros, zeros))
            )
        return ModelState(Weights(self.layout.spec, arrays(self.weights)), saved, pending)

    def _create(self) -> None:
        fresh = self.layout
        if not fresh.spec.is_lora:
            self._machine.copy_base(self.weights)
            fresh = ParameterLayout(
                fresh.spec, self._machine.metadata, dict.fromkeys(VALUE_NAMES, Shard())
            )
        self._machine.place(
            self.weights, fresh.arrays(fresh.initial(dict[str, Array]().__getitem__)), trained=True
        )

    def _restore(self, state: ModelState) -> None:
        parts = {self.weights: state.weights.tensors}
        if state.gradient is not None:
            parts[self._gradient], self._has_gradient = state.gradient, True
        if (saved := state.optimizer) and saved.steps:
            parts.update(zip(self._moments, (saved.exp_avg, saved.exp_avg_sq), strict=True))
            self._steps = saved.steps
        for key, arrays in parts.items():
            for batch in self._batches(arrays):
                self._machine.place(key, batch, trained=True)

    def _batches(self, arrays: Mapping[str, Array]) -> Iterator[dict[str, Array]]:
        batch, size = {}, 0
        for name, array in self.layout.validated(arrays):
            batch[name], size = array, size + array.nbytes
            if size >= _BATCH_BYTES:
                yield batch
                batch, size = {}, 0
        yield batch


def tree_bytes(machine: ModelRunner, layout: ParameterLayout) -> int:
    """What each device holds of the weights, or of anything else that has their shapes."""
    return 4 * machine.entries_on_a_device(layout.shapes)
