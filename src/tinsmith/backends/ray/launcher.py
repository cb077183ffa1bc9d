"""What the driver needs of a set of worker processes, whether Ray starts them or a test does."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol, TypeAlias

from tinsmith.core.options import DevicePlacement, ModelOptions
from tinsmith.core.protocols import Pause


class WorkerGroupError(Exception):
    """A fault after which the worker group cannot go on, and a new one must take its place."""


class WorkerLostError(WorkerGroupError):
    """A worker's process has died, or its node has."""


class WorkerMemoryError(WorkerGroupError):
    """A worker ran out of memory, but its process is alive."""


@dataclass(frozen=True)
class DistributedConfig:
    """What one worker computes on, and how it reaches the others through `torch.distributed`."""

    device: str
    backend: str  # of `torch.distributed`
    num_threads: int
    host: str  # the worker's own address
    # The path of a `FileStore`, if all are on one machine. Otherwise rank 0 serves a `TCPStore`.
    rendezvous_file: str | None


class WorkerProcesses(Protocol):
    """Processes that each hold a `Worker`, in the order of their ranks. Any thread may use them."""

    @property
    def placements(self) -> Sequence[DevicePlacement]: ...

    @property
    def distributed_configs(self) -> Sequence[DistributedConfig]: ...

    def send(self, rank: int, message: bytes) -> Future[bytes]:
        """Passes a message to that rank's `Worker.handle`, which gets its messages in order.

        The future may raise `WorkerLostError`.
        """

    def close(self) -> None:
        """Kills the processes, whatever they are doing."""


def distributed_backend_for(device: str) -> str:
    return "gloo" if device == "cpu" else "cpu:gloo,cuda:nccl"


# Starts one set of processes. It keeps calling the `Pause` while it waits for resources.
StartProcesses: TypeAlias = Callable[[Pause], WorkerProcesses]
# Reserves resources for a number of workers, in which one set after another can be started.
Launcher: TypeAlias = Callable[[ModelOptions, int], AbstractContextManager[StartProcesses]]
