"""The contract between a worker group's driver and the code that each worker runs."""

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
class RankInfo:
    """A worker's rank and device. The workers on one node have adjacent ranks."""

    rank: int
    world_size: int
    device: str  # cpu, or cuda:N


@dataclass(frozen=True)
class ReplicaRole:
    """A worker's part in data parallelism.

    All the workers of one replica get the same data, and one of them returns the results.
    """

    replica: int
    returns_results: bool


class Rank(Protocol):
    """One worker's part of a `Backend`, whose states hold only this worker's shards.

    A rank is built once `torch.distributed` is initialised. Every worker gets every call, in the
    same order, except for `head_shard`. Only `forward_backward` and `step` may use collectives, and
    if either raises on any worker, the whole group is restarted. The other calls may raise on some
    workers alone.
    """

    @property
    def info(self) -> BaseModelInfo: ...

    @property
    def metadata(self) -> ModelMetadata:
        """The metadata of the whole, unsharded model."""

    @property
    def role(self) -> ReplicaRole: ...

    def shards(self, spec: ModelSpec) -> Mapping[str, Shard]:
        """Returns this worker's shard of each trained tensor of such a model.

        Between calls, workers that hold the same entry of a tensor have the same value for it.
        """

    def check_memory(self, spec: ModelSpec) -> None:
        """Raises `MemoryBudgetError` unless another such model fits."""

    def footprint(self, spec: ModelSpec) -> int:
        """Returns the most bytes that such a model takes here, as `check_memory` counts them."""

    def create(self, model_id: str, spec: ModelSpec, *, admitted: bool = False) -> None:
        """Adds a new model. It calls `check_memory` first, unless the driver has `admitted` it."""

    def restore(self, model_id: str, state: ModelState, *, admitted: bool = False) -> None:
        """Adds a model from this worker's shards of its state. `admitted` is as in `create`."""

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
        """Runs this replica's `data`, which may be empty. All workers yield equally often.

        The gradient, summed over the replicas, is added to the model's when the generator
        returns. Only a worker whose role `returns_results` need return one.

        A `shrink` above zero follows running out of memory: the micro-batch size is halved that
        many times, and layers are recomputed if the settings allow it.
        """

    def step(self, model_id: str, params: AdamParams) -> OptimStepResult:
        """Takes an optimizer step, and returns the same result on every worker."""

    def export(self, model_id: str, *, optimizer: bool) -> ModelState: ...

    def snapshot(self, model_id: str, *, copy: bool) -> ModelState: ...

    def head_shard(self, parameter: str) -> tuple[Shard, Array] | None:
        """Returns this worker's shard of the base output head's `weight` or `bias`, in fp32.

        Returns None if the worker has no part of it.
        """
