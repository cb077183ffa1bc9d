"""What a worker process holds: its `Rank`, the passes that are running, and states on their way in or out."""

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
from tinsmith.backends.ray.launcher import GroupError, Wiring, WorkerMemoryError
from tinsmith.backends.ray.rank import Place, Rank, Role
from tinsmith.backends.ray.shard_reader import check_files
from tinsmith.backends.ray.state_transfer import Cut, Outline, blank, parts_of
from tinsmith.backends.torch.device import is_out_of_memory, release_memory
from tinsmith.core.errors import MemoryBudgetError, UserError, error_prefix
from tinsmith.core.model_metadata import ModelMetadata
from tinsmith.core.training import AdamParams, Array, ForwardBackwardResult, OptimStepResult
from tinsmith.core.weights import BaseModelInfo, ModelSpec, ModelState
from tinsmith.formats.fingerprint import fingerprint_of
from tinsmith.formats.parameter_layout import ParameterLayout, Shard


@dataclass(frozen=True)
class Recipe:
    make_rank: Callable[[Place], Rank]
    model: str  # a Hub name, or an absolute folder
    directory: str  # the driver's, which a relative path starts from


class Introduction(NamedTuple):
    info: BaseModelInfo
    metadata: ModelMetadata
    role: Role


class Progress(NamedTuple):
    done: bool
    result: ForwardBackwardResult | None = None


class Worker:
    """A message names one of its methods. `key` is a tenant's name here, which is new at each restore."""

    _rank: Rank

    def __init__(self) -> None:
        self._records: queue.SimpleQueue[logging.LogRecord] = queue.SimpleQueue()
        self._listener: socket.socket | None = None
        self._passes: dict[int, Generator[None, None, ForwardBackwardResult | None]] = {}
        self._moving: ModelState | None = None

    def answer(self, message: bytes) -> bytes:
        """The result or an exception, and what has been logged meanwhile."""
        try:
            method, arguments = pickle.loads(message)
            outcome = getattr(self, method)(*arguments)
        except MemoryBudgetError as error:
            outcome = MemoryBudgetError(str(error), error.shortfall)
        except UserError as error:
            outcome = UserError(str(error))
        except Exception as error:
            outcome = (WorkerMemoryError if is_out_of_memory(error) else GroupError)(
                traceback.format_exc()
            )
        records = [self._records.get() for _ in range(self._records.qsize())]
        return pickle.dumps((outcome, records), pickle.HIGHEST_PROTOCOL)

    def listen(self, host: str) -> int:
        """The port at which the group meets. torch's own would listen on every interface."""
        self._listener = socket.create_server(
            (host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
        return int(self._listener.getsockname()[1])

    def fetch(self, recipe: Recipe, who: str) -> None:
        """Before the group meets, where the others would give up on a node whose download is slow."""
        if os.path.isabs(recipe.model) and not os.path.isdir(recipe.model):
            raise UserError(
                f"{who}, cannot see the model folder {recipe.model}. "
                "Put it at that path on every node, or name a model on the Hub."
            )
        with contextlib.suppress(OSError):
            os.chdir(recipe.directory)
        with error_prefix(who), translate_load_errors(recipe.model):
            check_files(recipe.model)

    def join(
        self, recipe: Recipe, place: Place, wiring: Wiring, first: tuple[str, int] | None
    ) -> Introduction:
        ours = logging.getLogger("tinsmith")
        ours.propagate = False
        ours.setLevel(
            logging.ERROR if place.rank else logging.INFO
        )  # the others would repeat the first
        ours.addHandler(logging.handlers.QueueHandler(self._records))
        transformers.logging.disable_progress_bar()
        torch.set_num_threads(wiring.threads)
        if place.device != "cpu":
            torch.cuda.set_device(place.device)
        _choose_interface(wiring)
        stores: Any = dist  # its stubs leave them out
        if first is None:
            assert wiring.meeting is not None
            store = stores.FileStore(wiring.meeting, place.workers)
        else:
            listening = self._listener.detach() if self._listener else None
            store = stores.TCPStore(
                *first, place.workers, is_master=place.rank == 0, master_listen_fd=listening
            )
        # NCCL meets through the store at its first collective, after the load. A store's own limit is five minutes.
        store.set_timeout(default_pg_timeout)
        dist.init_process_group(
            wiring.collectives, store=store, rank=place.rank, world_size=place.workers
        )
        self._rank = recipe.make_rank(place)
        info = self._rank.info
        if place.rank == 0:  # a Hub model's weights may be on the workers' machines alone
            info = dataclasses.replace(info, fingerprint=fingerprint_of(info.name))
        return Introduction(info, self._rank.metadata, self._rank.role)

    def check_memory(self, spec: ModelSpec) -> None:
        self._rank.check_memory(spec)

    def pieces(self, spec: ModelSpec) -> dict[str, Shard]:
        return dict(self._rank.pieces(spec))

    def footprint(self, spec: ModelSpec) -> int:
        return self._rank.footprint(spec)

    def create(self, key: str, spec: ModelSpec) -> None:
        self._rank.create(key, spec, admitted=True)

    def remove(self, key: str) -> None:
        self._moving = None
        self._rank.remove(key)

    def begin(
        self, number: int, key: str, share: bytes, loss: bytes, backward: bool, shrink: int
    ) -> Progress:
        try:
            spec = pickle.loads(loss)
        except Exception as error:  # it imports what the user's function does
            raise UserError(
                f"a worker cannot load the loss: {error!r}. Install what it needs on every node"
            ) from None
        self._passes[number] = self._rank.forward_backward(
            key, pickle.loads(share), spec, backward=backward, shrink=shrink
        )
        return self.advance(number)

    def advance(self, number: int) -> Progress:
        try:
            next(self._passes[number])
        except StopIteration as stop:
            del self._passes[number]
            return Progress(True, stop.value if self._rank.role.reports else None)
        return Progress(False)

    def abandon(self, number: int) -> None:
        if running := self._passes.pop(number, None):
            running.close()

    def step(self, key: str, params: AdamParams) -> OptimStepResult:
        return self._rank.step(key, params)

    def offer(self, key: str, optimizer: bool | None) -> Outline:
        """Readies a state for `give`: an export, or with None a capture."""
        rank = self._rank
        self._moving = (
            rank.snapshot(key, copy=False)
            if optimizer is None
            else rank.export(key, optimizer=optimizer)
        )
        return Outline.of(self._moving)

    def give(self, cuts: Sequence[Cut]) -> list[Array]:
        assert self._moving is not None
        parts = parts_of(self._moving)
        return [parts[cut.part][cut.name][cut.rows] for cut in cuts]

    def withdraw(self) -> None:
        self._moving = None

    def expect(self, outline: Outline, pieces: Mapping[str, Shard]) -> None:
        self._moving = blank(outline, ParameterLayout(outline.spec, self._rank.metadata, pieces))

    def take(self, cuts: Sequence[Cut], arrays: Sequence[Array]) -> None:
        assert self._moving is not None
        parts = parts_of(self._moving)
        for cut, array in zip(cuts, arrays, strict=True):
            parts[cut.part][cut.name][cut.rows] = array

    def restore(self, key: str) -> None:
        assert self._moving is not None
        state, self._moving = self._moving, None
        self._rank.restore(key, state, admitted=True)

    def release_memory(self) -> None:
        release_memory()

    def head_piece(self, parameter: str) -> tuple[Shard, Array] | None:
        found = self._rank.head_piece(parameter)
        return found if found and found[0].owned else None


def _choose_interface(wiring: Wiring) -> None:
    """Left alone, gloo takes the address of the host's name, which the other nodes often cannot reach."""
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address == wiring.host for each in addresses):
            if wiring.meeting:
                os.environ.update(GLOO_SOCKET_IFNAME=name, NCCL_SOCKET_IFNAME=name)
            else:
                os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
