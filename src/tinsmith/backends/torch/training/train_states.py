"""Keeps the train states of one process: admits the models that fit, steps them and gives out their
state.
"""

import abc
from collections.abc import Callable, Mapping

from torch import Tensor

from tinsmith.backends.common.memory_budget import check_spare
from tinsmith.backends.torch.training.memory import DeviceMemory
from tinsmith.backends.torch.training.train_state import TorchTrainState
from tinsmith.core.errors import MemoryBudgetError
from tinsmith.core.training import AdamParams, OptimStepResult
from tinsmith.core.weights import ModelSpec, ModelState
from tinsmith.formats.parameter_layout import ParameterLayout, bytes_in_training


class TorchTrainStates(abc.ABC):
    """All of a `Backend` or a `Rank` but its passes. `total` is as in `TorchTrainState`."""

    def __init__(self, memory: DeviceMemory, total: Callable[[float], float] | None = None) -> None:
        self._memory = memory
        self._total = total
        self._states: dict[str, TorchTrainState] = {}

    def check_memory(self, spec: ModelSpec) -> None:
        self._admitted(spec)

    def create(self, model_id: str, spec: ModelSpec, *, admitted: bool = False) -> None:
        self._add(
            model_id,
            self._layout(spec) if admitted else self._admitted(spec),
            self._base_parameters(),
        )

    def restore(self, model_id: str, state: ModelState, *, admitted: bool = False) -> None:
        spec = state.weights.spec
        self._add(model_id, self._layout(spec) if admitted else self._admitted(spec), state)

    def remove(self, model_id: str) -> None:
        self._states.pop(model_id, None)
        self._update_reservation()

    def step(self, model_id: str, params: AdamParams) -> OptimStepResult:
        result = self._states[model_id].step(params)
        self._update_reservation()
        return result

    def export(self, model_id: str, *, optimizer: bool) -> ModelState:
        return self._states[model_id].export(optimizer=optimizer)

    def snapshot(self, model_id: str, *, copy: bool) -> ModelState:
        state = self._states[model_id]
        if copy and self._memory.on_cpu and state.allocated_bytes > self._spare():
            raise MemoryBudgetError("there is no room for a copy of the model")
        return state.export(optimizer=False, gradient=True, copy=copy)

    def footprint(self, spec: ModelSpec) -> int:
        return self._peak_bytes(self._layout(spec))

    @abc.abstractmethod
    def _layout(self, spec: ModelSpec) -> ParameterLayout:
        """Returns what this process holds of such a model."""

    @abc.abstractmethod
    def _base_parameters(self) -> Mapping[str, Tensor]:
        """Returns what it holds of the base model's parameters."""

    def _peak_bytes(self, layout: ParameterLayout) -> int:
        return bytes_in_training(layout)

    def _add(
        self, model_id: str, layout: ParameterLayout, start: ModelState | Mapping[str, Tensor]
    ) -> None:
        try:
            self._update_reservation(self._peak_bytes(layout))
            self._states[model_id] = TorchTrainState(
                layout, self._memory.pool.device, start, self._total
            )
        finally:
            self._update_reservation()

    def _update_reservation(self, extra: int = 0) -> None:
        """Keeps the KV cache out of the memory that the states have been promised and have yet to
        allocate.
        """
        self._memory.pool.claim(self, self._reserved_bytes() + extra)
        self._memory.pool.rebalance()

    def _admitted(self, spec: ModelSpec) -> ParameterLayout:
        layout = self._layout(spec)
        check_spare(
            spec,
            self._peak_bytes(layout),
            self._spare(),
            "a worker" if self._total else "the server",
        )
        return layout

    def _reserved_bytes(self) -> int:
        return sum(
            self._peak_bytes(state.layout) - state.allocated_bytes
            for state in self._states.values()
        )

    def _spare(self) -> float:
        return self._memory.usable() - self._reserved_bytes()
