"""The driver's RPCs to one group of workers, from the group's start to its first fault."""

import itertools
import logging
import pickle
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, FIRST_EXCEPTION, Future, wait
from typing import Any, TypeAlias

from tinsmith.backends.ray.launcher import WorkerGroupError, WorkerMemoryError, WorkerProcesses
from tinsmith.backends.ray.rank import RankInfo
from tinsmith.backends.ray.state_transfer import (
    ShardChunk,
    StateHeader,
    StateKind,
    allocate_state,
    index_in_full_tensor,
    plan_buckets,
    state_sections,
)
from tinsmith.backends.ray.worker import InitReply, WorkerConfig
from tinsmith.core.errors import MemoryBudgetError
from tinsmith.core.protocols import Pause
from tinsmith.core.weights import ModelSpec, ModelState
from tinsmith.formats.parameter_layout import ParameterLayout, Shard

Args: TypeAlias = tuple[object, ...]
ShardsByRank: TypeAlias = Sequence[Mapping[str, Shard]]

_PAUSE_INTERVAL_SECONDS = 0.005
_DEATH_REPORT_SECONDS = 3  # how long Ray may take to report that a worker has died


class WorkerGroup:
    """Calls the methods of `Worker` by name, on one worker or on all.

    A call that leaves the workers in an unknown state closes the group. Only one thread at a time
    may use it, except for `rpc`.
    """

    def __init__(
        self, processes: WorkerProcesses, config: WorkerConfig, pause: Pause | None
    ) -> None:
        """Returns once every worker has loaded the base model."""
        self.placements = processes.placements
        self.world_size = len(processes.distributed_configs)
        self.closed = False
        self._processes = processes
        self._shards: dict[str, ShardsByRank] = {}  # for each model that the workers hold
        try:
            replies = self._init_ranks(config, pause)
        except BaseException:
            self.close()
            raise
        self.info = replies[0].info
        self.metadata = replies[0].metadata
        self.roles = [reply.role for reply in replies]

    def __contains__(self, model_key: str) -> bool:
        return model_key in self._shards

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._processes.close()

    def rpc(self, rank: int, method: str, *args: object) -> Any:
        """Calls one worker, between the calls that all of them get."""
        outcome = _unpack_reply(self._send(rank, method, args))
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def collective_rpc(
        self,
        method: str,
        *args: object,
        per_rank: Sequence[Args] | None = None,
        pause: Pause | None = None,
    ) -> list[Any]:
        """Calls a method that may use collectives on every worker, and returns the results by rank.

        Each worker gets `args`, followed by its own entry of `per_rank`. Any error closes the
        group, because the other workers may wait for ever for the one that raised. So this also
        suits a call with no collectives whose failure would leave the workers in different states.
        """
        return self._call_all(method, args, per_rank, pause, collective=True)

    def rpc_all(
        self,
        method: str,
        *args: object,
        per_rank: Sequence[Args] | None = None,
        pause: Pause | None = None,
    ) -> list[Any]:
        """Calls a method that uses no collectives, with the same arguments as `collective_rpc`.

        A `UserError` or a lack of memory leaves the group running. If several workers raise, the
        error with the largest shortfall of memory is the one raised here.
        """
        outcomes = self._call_all(method, args, per_rank, pause, collective=False)
        errors = [outcome for outcome in outcomes if isinstance(outcome, Exception)]
        if not errors:
            return outcomes
        worst = max(errors, key=lambda error: getattr(error, "shortfall", 0))
        if type(worst) is WorkerMemoryError:
            raise MemoryBudgetError("a worker has no memory for the model")
        raise worst

    def check_memory(self, spec: ModelSpec) -> None:
        """Raises `MemoryBudgetError` unless such a model fits on every worker."""
        self.rpc_all("check_memory", spec)

    def add(
        self, model_key: str, initial: ModelSpec | ModelState, pause: Pause | None = None
    ) -> None:
        """Adds a new model, or one with this whole state, to every worker or to none.

        The memory budget is not checked: a model whose replay was refused could be neither trained
        nor saved.
        """
        spec = initial if isinstance(initial, ModelSpec) else initial.weights.spec
        shards = self.rpc_all("shards", spec)
        try:
            if isinstance(initial, ModelSpec):
                self.rpc_all("create", model_key, spec, pause=pause)
            else:
                self._scatter_state(initial, shards, pause)
                self.rpc_all("restore", model_key, pause=pause)
        except Exception:
            if not self.closed:
                self.remove(model_key)
            raise
        self._shards[model_key] = shards

    def remove(self, model_key: str) -> None:
        self._shards.pop(model_key, None)
        self.collective_rpc("remove", model_key)

    def gather_state(
        self, model_key: str, kind: StateKind, pause: Pause | None = None
    ) -> ModelState:
        """Assembles a model's whole state, reading each shard from the worker that owns it."""
        owned_shards = [_owned(shards) for shards in self._shards[model_key]]
        try:
            header: StateHeader = self.rpc_all("begin_send", model_key, kind, pause=pause)[0]
            state = allocate_state(header, ParameterLayout(header.spec, self.metadata))
            sections = state_sections(state)
            for buckets in _bucket_rounds(state, owned_shards):
                per_rank = [(bucket,) for bucket in buckets]
                replies = self.rpc_all("send_bucket", per_rank=per_rank, pause=pause)
                for shards, bucket, arrays in zip(owned_shards, buckets, replies, strict=True):
                    for chunk, array in zip(bucket, arrays, strict=True):
                        tensor = sections[chunk.section][chunk.tensor_name]
                        index = index_in_full_tensor(chunk, shards[chunk.tensor_name], tensor)
                        tensor[index] = array
        finally:
            if not self.closed:
                self.collective_rpc("end_send")
        return state

    def _scatter_state(
        self, state: ModelState, shards_by_rank: ShardsByRank, pause: Pause | None
    ) -> None:
        """Sends each worker its own shards of a whole state."""
        header = StateHeader.from_state(state)
        shard_args = [(shards,) for shards in shards_by_rank]
        self.rpc_all("begin_receive", header, per_rank=shard_args, pause=pause)
        sections = state_sections(state)
        for buckets in _bucket_rounds(state, shards_by_rank):
            per_rank = []
            for shards, bucket in zip(shards_by_rank, buckets, strict=True):
                arrays = []
                for chunk in bucket:
                    tensor = sections[chunk.section][chunk.tensor_name]
                    index = index_in_full_tensor(chunk, shards[chunk.tensor_name], tensor)
                    arrays.append(tensor[index])
                per_rank.append((bucket, arrays))
            self.rpc_all("receive_bucket", per_rank=per_rank, pause=pause)

    def _init_ranks(self, config: WorkerConfig, pause: Pause | None) -> list[InitReply]:
        configs = self._processes.distributed_configs
        names = [f"worker {rank}, on {own.host}" for rank, own in enumerate(configs)]
        self.rpc_all("fetch_model", config, per_rank=[(name,) for name in names], pause=pause)
        store_address = None
        if not configs[0].rendezvous_file:
            host = configs[0].host
            store_address = (host, self.rpc(0, "open_store_port", host))
        per_rank = [
            (RankInfo(rank, self.world_size, own.device), own) for rank, own in enumerate(configs)
        ]
        return self.collective_rpc(
            "init_rank", config, store_address, per_rank=per_rank, pause=pause
        )

    def _call_all(
        self,
        method: str,
        args: Args,
        per_rank: Sequence[Args] | None,
        pause: Pause | None,
        *,
        collective: bool,
    ) -> list[Any]:
        """Returns each rank's result, or its exception if the group can go on after that."""
        outcomes: list[Any] = [None] * self.world_size
        timeout = _PAUSE_INTERVAL_SECONDS if pause else None
        try:
            pending: dict[Future[bytes], int] = {}
            for rank, own_args in enumerate(per_rank or [()] * self.world_size):
                pending[self._send(rank, method, args + own_args)] = rank
            while pending:
                if pause:
                    pause()
                for reply in wait(pending, timeout, FIRST_COMPLETED).done:
                    rank = pending.pop(reply)
                    outcome = _unpack_reply(reply)
                    outcomes[rank] = outcome
                    if not isinstance(outcome, Exception):
                        continue
                    # An unexpected error has exactly this type. A lack of memory is a subclass.
                    if collective or type(outcome) is WorkerGroupError:
                        if not isinstance(outcome, WorkerMemoryError):
                            _raise_if_any_died(pending)
                        raise outcome
        except BaseException:
            self.close()
            raise
        return outcomes

    def _send(self, rank: int, method: str, args: Args) -> Future[bytes]:
        return self._processes.send(rank, pickle.dumps((method, args), pickle.HIGHEST_PROTOCOL))


def _raise_if_any_died(replies: Iterable[Future[bytes]]) -> None:
    """Waits briefly for a `WorkerLostError`, which would be the real cause of another's error.

    A worker's death makes the others fail in any way at all, and they say so before Ray does.
    """
    for reply in wait(replies, _DEATH_REPORT_SECONDS, FIRST_EXCEPTION).done:
        reply.result()


def _unpack_reply(reply: Future[bytes]) -> Any:
    """Logs the worker's records in this process, and returns the call's result or exception."""
    outcome, records = pickle.loads(reply.result())
    for record in records:
        logger = logging.getLogger(record.name)
        if logger.isEnabledFor(record.levelno):
            logger.handle(record)
    return outcome


def _owned(shards: Mapping[str, Shard]) -> dict[str, Shard]:
    return {name: shard for name, shard in shards.items() if shard.owned}


def _bucket_rounds(
    state: ModelState, shards_by_rank: ShardsByRank
) -> Iterator[tuple[list[ShardChunk], ...]]:
    """Yields one bucket for each rank at a time. A rank that has no more gets an empty one."""
    buckets_by_rank = [plan_buckets(state, shards) for shards in shards_by_rank]
    return itertools.zip_longest(*buckets_by_rank, fillvalue=[])
