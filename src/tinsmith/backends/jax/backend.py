"""The JAX `Backend`: admits the tenants that fit, and trains them through the `ModelRunner`."""

import functools
from collections.abc import Generator, Sequence

import numpy as np

from tinsmith.backends.common.host_memory import peak_host_memory
from tinsmith.backends.common.memory_budget import check_spare
from tinsmith.backends.common.pretrained import translate_load_errors
from tinsmith.backends.common.rounding import equal_up_to_rounding
from tinsmith.backends.jax.devices import is_out_of_memory
from tinsmith.backends.jax.model.decoder import EMBEDDING, HEAD
from tinsmith.backends.jax.model.loading import Files
from tinsmith.backends.jax.model_runner import ModelRunner
from tinsmith.backends.jax.settings import JaxSettings
from tinsmith.backends.jax.training.forward_backward import Pass
from tinsmith.backends.jax.training.memory import ActivationBudget, run_within
from tinsmith.backends.jax.training.train_state import Tenant, tree_bytes
from tinsmith.core.errors import MemoryBudgetError, UserError
from tinsmith.core.model_metadata import ModelMetadata
from tinsmith.core.protocols import Pause
from tinsmith.core.training import (
    AdamParams,
    Array,
    Datum,
    ForwardBackwardResult,
    LossSpec,
    OptimStepResult,
)
from tinsmith.core.weights import BaseModelInfo, ModelSpec, ModelState
from tinsmith.formats.parameter_layout import ParameterLayout
from tinsmith.losses.registry import resolve_loss

_TREES = 5  # the weights, two moments, the pending gradient and the running request's


class JaxBackend:
    def __init__(self, machine: ModelRunner, settings: JaxSettings) -> None:
        self.info: BaseModelInfo = machine.info
        self.metadata: ModelMetadata = machine.metadata
        self.layers = _Layers(machine)
        self._machine, self._settings, self._memory = machine, settings, ActivationBudget(machine)
        self._tenants: dict[str, Tenant] = {}

    def image_tokens(self, image: bytes) -> Array:
        raise UserError(f"{self.info.name} takes no images, because it is a text model")

    def create(self, model_id: str, spec: ModelSpec) -> None:
        self._admit(model_id, spec, None)

    def restore(self, model_id: str, state: ModelState) -> None:
        self._admit(model_id, state.weights.spec, state)

    def remove(self, model_id: str) -> None:
        if tenant := self._tenants.pop(model_id, None):
            tenant.close()

    def forward_backward(
        self,
        model_id: str,
        data: Sequence[Datum],
        loss: LossSpec,
        *,
        backward: bool,
        pause: Pause | None = None,
    ) -> Generator[None, None, ForwardBackwardResult]:
        attempt = Pass(
            self._machine,
            self._settings,
            self._tenants[model_id],
            resolve_loss(loss),
            backward=backward,
        )
        return (
            yield from run_within(
                self._memory, self._settings, attempt, data, pause, backward=backward
            )
        )

    def step(self, model_id: str, params: AdamParams) -> OptimStepResult:
        return self._tenants[model_id].step(params)

    def export(self, model_id: str, *, optimizer: bool) -> ModelState:
        return self._tenants[model_id].export(optimizer=optimizer)

    def snapshot(self, model_id: str, *, copy: bool) -> ModelState:
        tenant = self._tenants[model_id]
        if copy and self._memory.on_cpu and tenant.allocated_bytes > self._spare():
            raise MemoryBudgetError("there is no room for a copy of the model")
        return tenant.export(optimizer=False, gradient=True, copy=copy)

    def footprint(self, spec: ModelSpec) -> int:
        return _TREES * tree_bytes(self._machine, ParameterLayout(spec, self.metadata))

    def peak_memory(self) -> int | None:
        return peak_host_memory() if self._memory.on_cpu else None

    def release_memory(self) -> None:
        """We keep nothing between passes, and JAX has no call that shrinks its allocator's pool."""

    def _admit(self, model_id: str, spec: ModelSpec, state: ModelState | None) -> None:
        most_rank, most_adapters = self._settings.max_lora_rank, self._settings.max_lora_adapters
        if most_rank and spec.rank > most_rank:
            raise UserError(
                f"rank {spec.rank} is more than this server's max_lora_rank, which is {most_rank}"
            )
        needed = self.footprint(spec)
        adapters = sum(
            tenant.layout.spec.is_lora for name, tenant in self._tenants.items() if name != model_id
        )
        if most_adapters and spec.is_lora and adapters >= most_adapters:
            raise MemoryBudgetError(
                f"the server holds its max_lora_adapters of {most_adapters}. "
                "Close clients that are done."
            )
        check_spare(
            spec,
            needed,
            self._spare(),
            "the server" if self._machine.plan.grid.mesh.size == 1 else "a device",
        )
        try:
            tenant = Tenant(self._machine, ParameterLayout(spec, self.metadata), state)
        except Exception as error:
            if is_out_of_memory(error):
                raise MemoryBudgetError(
                    "the server ran out of memory for the model. Close clients that are done."
                ) from None
            raise
        self.remove(model_id)
        self._tenants[model_id] = tenant

    def _spare(self) -> float:
        return self._memory.usable() - sum(
            _TREES * each.tree_bytes - each.allocated_bytes for each in self._tenants.values()
        )


class _Layers:
    """It reads the head from the model's files, since only one thread may call the `ModelRunner`."""

    text_names = False

    def __init__(self, machine: ModelRunner) -> None:
        self.groups = {target.name: target.group for target in machine.metadata.targets}
        self._name, self._plan = machine.info.name, machine.plan

    def head_matches(self, parameter: str, values: Array) -> bool:
        model = self._plan.model
        if parameter != "weight" or values.shape != (model.vocabulary, model.width):
            return False
        with translate_load_errors(self._name):
            read = functools.partial(
                Files(self._name, tied=model.tied).read,
                EMBEDDING if model.tied else HEAD,
                values.shape,
            )
            return equal_up_to_rounding(
                lambda rows: read((rows, slice(None))).astype(np.float32), self._plan.dtype, values
            )
