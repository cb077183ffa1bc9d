"""The worker's side of the RPCs: it holds a `Rank`, its running requests and a state in transit."""

import contextlib
import dataclasses
import logging
import logging.handlers
import os
import pickle
import queue
import socket
import traceback
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import psutil
import torch
import torch.distributed as dist
import transformers
from torch.distributed.constants import default_pg_timeout

from tinsmith.backends.common.pretrained import translate_load_errors
from tinsmith.backends.common.stored_tensors import list_tensors
from tinsmith.backends.ray.launcher import DistributedConfig, WorkerGroupError, WorkerMemoryError
from tinsmith.backends.ray.rank import Rank, RankInfo, ReplicaRole
from tinsmith.backends.ray.state_transfer import (
    ShardChunk,
    StateHeader,
    StateKind,
    allocate_state,
    state_sections,
)
from tinsmith.backends.torch.device import is_out_of_memory, release_memory
from tinsmith.core.errors import MemoryBudgetError, UserError, error_prefix
from tinsmith.core.model_metadata import ModelMetadata
from tinsmith.core.training import AdamParams, Array, ForwardBackwardResult, OptimStepResult
from tinsmith.core.weights import BaseModelInfo, ModelSpec, ModelState
from tinsmith.formats.fingerprint import fingerprint_of
from tinsmith.formats.parameter_layout import ParameterLayout, Shard


@dataclass(frozen=True)
class WorkerConfig:
    """What every worker needs to build its `Rank`."""

    make_rank: Callable[[RankInfo], Rank]
    base_model: str  # a Hub name, or an absolute folder
    working_dir: str  # the driver's, which a relative path starts from


class InitReply(NamedTuple):
    """What a worker reports once it has loaded the base model."""

    info: BaseModelInfo
    metadata: ModelMetadata
    role: ReplicaRole


class MicroBatchReply(NamedTuple):
    """What a worker reports after a micro-batch. Only the last reply can have a result."""

    done: bool
    result: ForwardBackwardResult | None = None


class Worker:
    """Serves the driver's RPCs. `WorkerGroup` names these methods by string.

    A `model_key` is a model's id on the workers, which is new each time the model is restored.
    """

    _rank: Rank  # set by `init_rank`

    def __init__(self) -> None:
        self._log_records: queue.SimpleQueue[logging.LogRecord] = queue.SimpleQueue()
        self._store_socket: socket.socket | None = None
        self._attempts: dict[int, Generator[None, None, ForwardBackwardResult | None]] = {}
        self._state_in_transit: ModelState | None = None

    def handle(self, message: bytes) -> bytes:
        """Runs a pickled `(method, args)`.

        Returns its result or its exception, pickled with the log records since the last reply.
        """
        try:
            method, args = pickle.loads(message)
            outcome = getattr(self, method)(*args)
        except Exception as error:
            outcome = _picklable_error(error)
        records = [self._log_records.get() for _ in range(self._log_records.qsize())]
        return pickle.dumps((outcome, records), pickle.HIGHEST_PROTOCOL)

    # Start-up

    def fetch_model(self, config: WorkerConfig, worker_name: str) -> None:
        """Downloads and checks the base model's files.

        This comes before the rendezvous, where the others would give up on a slow download.
        """
        if os.path.isabs(config.base_model) and not os.path.isdir(config.base_model):
            raise UserError(
                f"{worker_name}, cannot see the model folder {config.base_model}. "
                "Put it at that path on every node, or name a model on the Hub."
            )
        with contextlib.suppress(OSError):
            os.chdir(config.working_dir)
        with error_prefix(worker_name), translate_load_errors(config.base_model):
            list_tensors(config.base_model)

    def open_store_port(self, host: str) -> int:
        """Binds and returns a port for the `TCPStore`, whose own would be on every interface."""
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._store_socket = socket.create_server((host, 0), family=family)
        return int(self._store_socket.getsockname()[1])

    def init_rank(
        self,
        config: WorkerConfig,
        store_address: tuple[str, int] | None,
        rank_info: RankInfo,
        distributed: DistributedConfig,
    ) -> InitReply:
        """Joins the process group, and builds the `Rank`, which loads the base model."""
        self._forward_logs(rank_info.rank)
        torch.set_num_threads(distributed.num_threads)
        if rank_info.device != "cpu":
            torch.cuda.set_device(rank_info.device)
        _choose_network_interface(distributed)
        store = self._open_store(store_address, rank_info, distributed)
        dist.init_process_group(
            distributed.backend, store=store, rank=rank_info.rank, world_size=rank_info.world_size
        )
        self._rank = config.make_rank(rank_info)
        info = self._rank.info
        if rank_info.rank == 0:
            # The driver cannot compute this: a Hub model's weights may be on the workers alone.
            info = dataclasses.replace(info, fingerprint=fingerprint_of(info.name))
        return InitReply(info, self._rank.metadata, self._rank.role)

    # Models

    def check_memory(self, spec: ModelSpec) -> None:
        self._rank.check_memory(spec)

    def shards(self, spec: ModelSpec) -> dict[str, Shard]:
        return dict(self._rank.shards(spec))

    def footprint(self, spec: ModelSpec) -> int:
        return self._rank.footprint(spec)

    def create(self, model_key: str, spec: ModelSpec) -> None:
        self._rank.create(model_key, spec, admitted=True)

    def remove(self, model_key: str) -> None:
        self._state_in_transit = None
        self._rank.remove(model_key)

    def release_memory(self) -> None:
        release_memory()

    def head_shard(self, parameter: str) -> tuple[Shard, Array] | None:
        """Returns `Rank.head_shard`, unless another worker owns the same shard."""
        reply = self._rank.head_shard(parameter)
        if reply is None:
            return None
        shard, _ = reply
        return reply if shard.owned else None

    # Training

    def start_forward_backward(
        self,
        attempt_id: int,
        model_key: str,
        pickled_loss: bytes,
        backward: bool,
        shrink: int,
        pickled_data: bytes,
    ) -> MicroBatchReply:
        """Starts a request on this replica's data, and runs its first micro-batch."""
        try:
            loss = pickle.loads(pickled_loss)
        except Exception as error:  # Unpickling imports whatever the user's function uses.
            raise UserError(
                f"a worker cannot load the loss: {error!r}. Install what it needs on every node"
            ) from None
        self._attempts[attempt_id] = self._rank.forward_backward(
            model_key, pickle.loads(pickled_data), loss, backward=backward, shrink=shrink
        )
        return self.run_micro_batch(attempt_id)

    def run_micro_batch(self, attempt_id: int) -> MicroBatchReply:
        try:
            next(self._attempts[attempt_id])
        except StopIteration as stop:
            del self._attempts[attempt_id]
            result = stop.value if self._rank.role.returns_results else None
            return MicroBatchReply(done=True, result=result)
        return MicroBatchReply(done=False)

    def cancel_forward_backward(self, attempt_id: int) -> None:
        attempt = self._attempts.pop(attempt_id, None)
        if attempt is not None:
            attempt.close()

    def step(self, model_key: str, params: AdamParams) -> OptimStepResult:
        return self._rank.step(model_key, params)

    # Sending a state to the driver: `begin_send`, `send_bucket` many times, and `end_send`

    def begin_send(self, model_key: str, kind: StateKind) -> StateHeader:
        if kind == "snapshot":
            state = self._rank.snapshot(model_key, copy=False)
        else:
            state = self._rank.export(model_key, optimizer=kind == "with_optimizer")
        self._state_in_transit = state
        return StateHeader.from_state(state)

    def send_bucket(self, bucket: Sequence[ShardChunk]) -> list[Array]:
        assert self._state_in_transit is not None
        sections = state_sections(self._state_in_transit)
        return [sections[chunk.section][chunk.tensor_name][chunk.rows] for chunk in bucket]

    def end_send(self) -> None:
        self._state_in_transit = None

    # Receiving a state: `begin_receive`, `receive_bucket` many times, and `restore`

    def begin_receive(self, header: StateHeader, shards: Mapping[str, Shard]) -> None:
        layout = ParameterLayout(header.spec, self._rank.metadata, shards)
        self._state_in_transit = allocate_state(header, layout)

    def receive_bucket(self, bucket: Sequence[ShardChunk], arrays: Sequence[Array]) -> None:
        assert self._state_in_transit is not None
        sections = state_sections(self._state_in_transit)
        for chunk, array in zip(bucket, arrays, strict=True):
            sections[chunk.section][chunk.tensor_name][chunk.rows] = array

    def restore(self, model_key: str) -> None:
        state = self._state_in_transit
        assert state is not None
        self._state_in_transit = None
        self._rank.restore(model_key, state, admitted=True)

    def _forward_logs(self, rank: int) -> None:
        """Queues Tinsmith's log records for the driver. Other ranks would only repeat rank 0."""
        package_logger = logging.getLogger("tinsmith")
        package_logger.propagate = False
        package_logger.setLevel(logging.INFO if rank == 0 else logging.ERROR)
        package_logger.addHandler(logging.handlers.QueueHandler(self._log_records))
        transformers.logging.disable_progress_bar()

    def _open_store(
        self, address: tuple[str, int] | None, rank_info: RankInfo, distributed: DistributedConfig
    ) -> Any:
        """Returns the rendezvous store: the `TCPStore` at `address`, or else a `FileStore`."""
        untyped_dist: Any = dist  # The stubs leave out the stores.
        if address is None:
            assert distributed.rendezvous_file is not None
            store = untyped_dist.FileStore(distributed.rendezvous_file, rank_info.world_size)
        else:
            listen_fd = self._store_socket.detach() if self._store_socket else None
            store = untyped_dist.TCPStore(
                *address,
                rank_info.world_size,
                is_master=rank_info.rank == 0,
                master_listen_fd=listen_fd,
            )
        # NCCL uses the store at its first collective, which comes after the model has loaded. That
        # may take longer than a store's own limit of five minutes.
        store.set_timeout(default_pg_timeout)
        return store


def _picklable_error(error: Exception) -> Exception:
    """Returns the exception that the driver is to raise. Call this while handling `error`."""
    if isinstance(error, MemoryBudgetError):
        return MemoryBudgetError(str(error), error.shortfall)
    if isinstance(error, UserError):
        return UserError(str(error))
    if is_out_of_memory(error):
        return WorkerMemoryError(traceback.format_exc())
    return WorkerGroupError(traceback.format_exc())


def _choose_network_interface(distributed: DistributedConfig) -> None:
    """Points gloo at the interface that has this worker's address. On one machine, NCCL too.

    By default gloo uses the address of the host's name, which other nodes often cannot reach.
    """
    for interface, addresses in psutil.net_if_addrs().items():
        if any(entry.address == distributed.host for entry in addresses):
            if distributed.rendezvous_file:
                os.environ.update(GLOO_SOCKET_IFNAME=interface, NCCL_SOCKET_IFNAME=interface)
            else:
                os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
