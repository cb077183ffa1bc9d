"""The bookkeeping of training that needs no framework: a model's state, and admission by memory.

PyTorch and JAX each subclass `TrainState` to say how a buffer is stored and updated, and
`TrainStates` to say how a state is built.
"""

import abc
import math
from collections.abc import Mapping
from typing import Any, Generic, Literal, TypeAlias, TypeVar

import numpy as np

from tinsmith.backends.common.memory_budget import MemoryBudget
from tinsmith.core.errors import MemoryBudgetError
from tinsmith.core.training import AdamParams, Array, OptimStepResult
from tinsmith.core.weights import ModelSpec, ModelState, OptimizerState, Weights
from tinsmith.formats.parameter_layout import ParameterLayout

# A framework's handle on one fp32 value for each trained parameter.
Buffer = TypeVar("Buffer")
BufferName: TypeAlias = Literal["weights", "gradient", "exp_avg", "exp_avg_sq"]


class TrainState(abc.ABC, Generic[Buffer]):
    """One model's weights, pending gradient and AdamW moments, all in fp32.

    The moments are allocated at the first step, so a model that only scores never needs them.
    """

    def __init__(self, layout: ParameterLayout, weights: Buffer) -> None:
        self.layout = layout
        self.weights = weights
        self._gradient: Buffer | None = None
        self._moments: list[Buffer] = []  # empty, or exp_avg and exp_avg_sq
        self._steps = 0

    @property
    @abc.abstractmethod
    def buffer_bytes(self) -> int:
        """The bytes that one buffer takes on a device."""

    @property
    def allocated_bytes(self) -> int:
        """The bytes that this state takes on a device now."""
        num_buffers = 1 + len(self._moments) + (self._gradient is not None)
        return num_buffers * self.buffer_bytes

    @abc.abstractmethod
    def add_gradient(self, gradient: Buffer) -> None:
        """Adds a finished request's gradient to the pending one, and takes over its buffer."""

    def step(self, params: AdamParams) -> OptimStepResult:
        """Applies the pending gradient with AdamW. A gradient that is not finite is dropped.

        If the step raises, the gradient stays pending.
        """
        if self._gradient is None:
            return OptimStepResult(grad_norm=0.0, had_gradient=False)
        # The moments are allocated first, so that running out of memory changes nothing.
        if not self._moments:
            self._moments = [self._zeros("exp_avg"), self._zeros("exp_avg_sq")]
        grad_norm = self._norm(self._gradient)
        if math.isfinite(grad_norm):
            is_clipped = 0 < params.grad_clip_norm < grad_norm
            grad_scale = params.grad_clip_norm / grad_norm if is_clipped else 1.0
            self._adamw(self._gradient, params, grad_scale)
            self._steps += 1
        gradient = self._gradient
        self._gradient = None
        self._free(gradient)
        return OptimStepResult(grad_norm, had_gradient=True)

    def export(self, *, optimizer: bool, gradient: bool = False, copy: bool = True) -> ModelState:
        """Returns the state as arrays on the host.

        With `optimizer`, the result has the moments, which are zeros before the first step. With
        `gradient`, it has all that resuming needs: any pending gradient, and the moments if there
        is a gradient or has been a step. Without `copy`, the arrays may share memory with the
        buffers.
        """
        pending_gradient = None
        if gradient and self._gradient is not None:
            pending_gradient = self._download(self._gradient, copy=copy)
        optimizer_state = None
        if optimizer or pending_gradient is not None or (gradient and self._moments):
            optimizer_state = self._export_optimizer(copy=copy)
        tensors = self._download(self.weights, copy=copy)
        weights = Weights(self.layout.spec, tensors, text_names=self.layout.text_names)
        return ModelState(weights, optimizer_state, pending_gradient)

    def _export_optimizer(self, *, copy: bool) -> OptimizerState:
        if self._moments:
            exp_avg, exp_avg_sq = (self._download(moment, copy=copy) for moment in self._moments)
            return OptimizerState(self._steps, exp_avg, exp_avg_sq)
        zeros = {
            name: np.broadcast_to(np.float32(0), shape)
            for name, shape in self.layout.shapes.items()
        }
        return OptimizerState(self._steps, zeros, zeros)

    def _restore_optimizer(self, state: ModelState) -> None:
        """Loads all of a saved state but its weights: the pending gradient and the moments."""
        if state.gradient is not None:
            self._gradient = self._upload("gradient", state.gradient)
        if state.optimizer and state.optimizer.steps:
            self._moments = [
                self._upload("exp_avg", state.optimizer.exp_avg),
                self._upload("exp_avg_sq", state.optimizer.exp_avg_sq),
            ]
            self._steps = state.optimizer.steps

    @abc.abstractmethod
    def _upload(self, name: BufferName, arrays: Mapping[str, Array]) -> Buffer:
        """Checks host arrays against the layout, and copies them into a new buffer."""

    @abc.abstractmethod
    def _download(self, buffer: Buffer, *, copy: bool) -> dict[str, Array]:
        """Returns a buffer as host arrays, with the layout's names and shapes."""

    @abc.abstractmethod
    def _zeros(self, name: BufferName) -> Buffer:
        """Allocates a buffer of zeros."""

    @abc.abstractmethod
    def _free(self, buffer: Buffer) -> None:
        """Gives up a buffer that will not be read again."""

    @abc.abstractmethod
    def _norm(self, gradient: Buffer) -> float:
        """Returns the L2 norm of the whole model's gradient, over all of its shards."""

    @abc.abstractmethod
    def _adamw(self, gradient: Buffer, params: AdamParams, grad_scale: float) -> None:
        """Updates the weights and the moments in place, with `gradient` times `grad_scale`."""


State = TypeVar("State", bound=TrainState[Any])


class TrainStates(abc.ABC, Generic[State]):
    """The train states of one process, by model id: all of a `Backend` but `forward_backward`.

    A model is admitted only if its peak memory fits beside the peaks of the others, so that no
    later step can fail for lack of space for a gradient or the moments.
    """

    def __init__(self, memory: MemoryBudget, memory_owner: str) -> None:
        """`memory_owner` names whose memory it is in error messages, such as "the server"."""
        self._budget = memory
        self._memory_owner = memory_owner
        self._states: dict[str, State] = {}

    def check_memory(self, spec: ModelSpec) -> None:
        """Raises `MemoryBudgetError` if another model of this spec would not fit."""
        needed = self.footprint(spec)
        spare = self._spare_bytes()
        if needed <= spare:
            return
        kind = f"rank {spec.rank}" if spec.is_lora else "full fine-tuning"
        remedy = "Lower the rank" if spec.is_lora else "Use LoRA"
        raise MemoryBudgetError(
            f"{kind} needs {needed / 1e9:.1f} GB to train, "
            f"but {self._memory_owner} has {max(spare, 0) / 1e9:.1f} GB to spare. "
            f"{remedy}, or close clients that are done.",
            shortfall=needed - spare,
        )

    def create(self, model_id: str, spec: ModelSpec, *, admitted: bool = False) -> None:
        """Adds a new model. `admitted` says that the caller has already checked that it fits."""
        if not admitted:
            self._check_admission(model_id, spec)
        self._add(model_id, self._layout(spec), None)

    def restore(self, model_id: str, state: ModelState, *, admitted: bool = False) -> None:
        """Adds or replaces a model from a saved state. `admitted` is as for `create`."""
        spec = state.weights.spec
        if not admitted:
            self._check_admission(model_id, spec)
        self._add(model_id, self._layout(spec), state)

    def remove(self, model_id: str) -> None:
        self._states.pop(model_id, None)

    def step(self, model_id: str, params: AdamParams) -> OptimStepResult:
        return self._states[model_id].step(params)

    def export(self, model_id: str, *, optimizer: bool, copy: bool = True) -> ModelState:
        return self._states[model_id].export(optimizer=optimizer, copy=copy)

    def snapshot(self, model_id: str, *, copy: bool) -> ModelState:
        """Returns a model's whole state, with its pending gradient."""
        state = self._states[model_id]
        # Only on a CPU does a copy on the host come out of the training budget.
        if copy and self._budget.on_cpu and state.allocated_bytes > self._spare_bytes():
            raise MemoryBudgetError("there is not enough memory for a copy of the model")
        return state.export(optimizer=False, gradient=True, copy=copy)

    def footprint(self, spec: ModelSpec) -> int:
        """Returns the most bytes that a model of this spec takes on a device."""
        return self._peak_bytes(self._layout(spec))

    @abc.abstractmethod
    def _layout(self, spec: ModelSpec) -> ParameterLayout:
        """Returns the layout of this process's part of a model."""

    @abc.abstractmethod
    def _peak_bytes(self, layout: ParameterLayout) -> int:
        """Returns the most bytes that a state with this layout takes on a device."""

    @abc.abstractmethod
    def _add(self, model_id: str, layout: ParameterLayout, saved: ModelState | None) -> None:
        """Builds a state, from `saved` if it is given, and stores it in `_states`."""

    def _check_admission(self, model_id: str, spec: ModelSpec) -> None:
        """Raises unless the model may be added. A subclass can add limits of its own."""
        self.check_memory(spec)

    def _reserved_bytes(self) -> int:
        """Returns the bytes that the admitted models may still allocate."""
        return sum(
            self._peak_bytes(state.layout) - state.allocated_bytes
            for state in self._states.values()
        )

    def _spare_bytes(self) -> float:
        return self._budget.usable() - self._reserved_bytes()
