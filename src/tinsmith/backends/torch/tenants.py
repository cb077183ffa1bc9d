"""Keeps the tenants of one process: admits those that fit, steps them and gives out their state."""

import abc
from collections.abc import Callable, Mapping

from torch import Tensor

from tinsmith.backends.room import check_spare
from tinsmith.backends.torch.room import Room
from tinsmith.backends.torch.tenant import Tenant
from tinsmith.core.errors import OutOfRoomError
from tinsmith.core.training import AdamParams, StepResult
from tinsmith.core.weights import ModelSpec, ModelState
from tinsmith.planning.layout import Layout, bytes_in_training


class Tenants(abc.ABC):
    """All of a `Backend` or a `Rank` but its passes. `total` is as in `Tenant`."""

    def __init__(self, room: Room, total: Callable[[float], float] | None = None) -> None:
        self._room = room
        self._total = total
        self._tenants: dict[str, Tenant] = {}

    def check_room(self, spec: ModelSpec) -> None:
        self._admitted(spec)

    def create(self, model_id: str, spec: ModelSpec, *, admitted: bool = False) -> None:
        layout = self._layout(spec) if admitted else self._admitted(spec)
        self._tenants[model_id] = Tenant(layout, self._room.device, self._base(), self._total)

    def restore(self, model_id: str, state: ModelState, *, admitted: bool = False) -> None:
        layout = self._layout(state.weights.spec) if admitted else self._admitted(state.weights.spec)
        self._tenants[model_id] = Tenant(layout, self._room.device, state, self._total)

    def remove(self, model_id: str) -> None:
        self._tenants.pop(model_id, None)

    def step(self, model_id: str, params: AdamParams) -> StepResult:
        return self._tenants[model_id].step(params)

    def export(self, model_id: str, *, optimizer: bool) -> ModelState:
        return self._tenants[model_id].export(optimizer=optimizer)

    def capture(self, model_id: str, *, copy: bool) -> ModelState:
        tenant = self._tenants[model_id]
        if copy and self._room.device.type == "cpu" and tenant.bytes_held > self._spare():
            raise OutOfRoomError("there is no room for a copy of the model")
        return tenant.export(optimizer=False, gradient=True, copy=copy)

    def footprint(self, spec: ModelSpec) -> int:
        return self._most_bytes(self._layout(spec))

    @abc.abstractmethod
    def _layout(self, spec: ModelSpec) -> Layout:
        """What this process holds of such a tenant."""

    @abc.abstractmethod
    def _base(self) -> Mapping[str, Tensor]:
        """What it holds of the base model's parameters."""

    def _most_bytes(self, layout: Layout) -> int:
        return bytes_in_training(layout)

    def _admitted(self, spec: ModelSpec) -> Layout:
        layout = self._layout(spec)
        check_spare(spec, self._most_bytes(layout), self._spare(), "a worker" if self._total else "the server")
        return layout

    def _spare(self) -> float:
        promised = sum(self._most_bytes(tenant.layout) - tenant.bytes_held for tenant in self._tenants.values())
        return self._room.usable() - promised
