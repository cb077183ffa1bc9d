"""What the driver needs of a set of worker processes, whoever starts them."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol, TypeAlias

from tinsmith.core.options import DevicePlacement, ModelOptions
from tinsmith.core.protocols import Pause


class GroupError(Exception):
    """The group cannot go on, and another must take its place."""


class WorkerLostError(GroupError):
    """A process has died, or its node has."""


class WorkerMemoryError(GroupError):
    """A worker ran out of memory, and lives."""


@dataclass(frozen=True)
class Wiring:
    """How one worker computes, and how it reaches the others."""

    device: str
    collectives: str  # a backend of torch.distributed
    threads: int
    host: str  # its own address
    meeting: (
        str | None
    )  # a file, if all are on one machine; otherwise they meet at a port of the first worker


class Group(Protocol):
    """Processes that each hold a `Worker`. Any thread may use it."""

    @property
    def seats(self) -> Sequence[DevicePlacement]: ...

    @property
    def wirings(self) -> Sequence[Wiring]: ...

    def send(self, rank: int, message: bytes) -> Future[bytes]:
        """For `Worker.answer`, which gets messages in order. The future may raise `WorkerLostError`."""

    def close(self) -> None:
        """Kills the processes, whatever they are doing."""


def collectives_for(device: str) -> str:
    return "gloo" if device == "cpu" else "cpu:gloo,cuda:nccl"


# Starts a group, and calls the pause for as long as it must wait for room.
StartGroup: TypeAlias = Callable[[Pause], Group]
# Holds room for so many workers, in which one group after another can be started.
Launcher: TypeAlias = Callable[[ModelOptions, int], AbstractContextManager[StartGroup]]
