"""The contract between a group's driver and what each of its workers runs."""

from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from tinsmith.core.model_metadata import ModelMetadata
from tinsmith.core.training import (
    AdamParams,
    Array,
    Datum,
    ForwardBackwardResult,
    LossSpec,
    OptimStepResult,
)
from tinsmith.core.weights import BaseModelInfo, ModelSpec, ModelState
from tinsmith.formats.parameter_layout import Shard


@dataclass(frozen=True)
class Place:
    """A worker's place in its group. Workers on one node are next to each other."""

    rank: int
    workers: int
    device: str  # cpu, or cuda:N


@dataclass(frozen=True)
class Role:
    """The workers of one replica get the same share of a request, and one of them reports its results."""

    replica: int
    reports: bool


class Rank(Protocol):
    """A `Backend` whose states hold only its own pieces. It is made once `torch.distributed` is initialised.

    Every worker gets every call, in the same order. Only `forward_backward` and `step` may use collectives, and if either
    raises on any worker, the whole group is started again. The other calls may raise on some workers alone.
    """

    @property
    def info(self) -> BaseModelInfo: ...

    @property
    def metadata(self) -> ModelMetadata:
        """Of the whole model."""

    @property
    def role(self) -> Role: ...

    def pieces(self, spec: ModelSpec) -> Mapping[str, Shard]:
        """What it holds of such a tenant. Between calls, workers that hold the same entry have the same value."""

    def check_memory(self, spec: ModelSpec) -> None:
        """Raises `MemoryBudgetError` unless another such tenant fits."""

    def footprint(self, spec: ModelSpec) -> int:
        """The most bytes that it holds of such a tenant, as `check_memory` counts them."""

    def create(self, model_id: str, spec: ModelSpec, *, admitted: bool = False) -> None:
        """It checks for room, unless the tenant has been `admitted`."""

    def restore(self, model_id: str, state: ModelState, *, admitted: bool = False) -> None: ...

    def remove(self, model_id: str) -> None: ...

    def forward_backward(
        self,
        model_id: str,
        data: Sequence[Datum],
        loss: LossSpec,
        *,
        backward: bool,
        shrink: int = 0,
    ) -> Generator[None, None, ForwardBackwardResult | None]:
        """`data` is its replica's share, which may be empty. Every worker yields as many times as the others.

        The gradient, summed over the replicas, joins the tenant's when the generator returns. Only a worker that
        reports need return a result. After running out of memory, the micro-batches are halved `shrink` times, and
        layers are recomputed if the settings allow it.
        """

    def step(self, model_id: str, params: AdamParams) -> OptimStepResult:
        """The same result on every worker."""

    def export(self, model_id: str, *, optimizer: bool) -> ModelState: ...

    def snapshot(self, model_id: str, *, copy: bool) -> ModelState: ...

    def head_piece(self, parameter: str) -> tuple[Shard, Array] | None:
        """Its piece of the base output head's `weight` or `bias`, in fp32, if it has one. For `BaseLayers`."""
