"""A real `Rank` whose last worker goes wrong on certain inputs."""

import os
import signal
from pathlib import Path

import torch

from tinsmith.backends.torch.training.memory import DeviceMemory
from tinsmith.core.errors import MemoryBudgetError

# A request's first token
LETHAL, FAULTY, NEEDS_SHRINKING, TOO_LARGE = range(290, 294)
# A spec's seed
NO_ROOM, FAILS_LATE = 13, 14
SHORTFALL = 12345
# with this file in the model's folder, a new worker seems to have no memory to spare
CROWDED = "crowded"


class Trapped:
    def __init__(self, make_rank, rank_info):
        self._rank = make_rank(rank_info)
        self._is_last = rank_info.rank == rank_info.world_size - 1
        if Path(self._rank.info.name, CROWDED).exists():
            DeviceMemory.usable = lambda _: 0

    def __getattr__(self, name):
        return getattr(self._rank, name)

    def check_memory(self, spec):
        if self._is_last and spec.seed == NO_ROOM:
            raise MemoryBudgetError("no room here", SHORTFALL)
        self._rank.check_memory(spec)

    def restore(self, model_id, state, **options):
        if self._is_last and state.weights.spec.seed == FAILS_LATE:
            raise torch.OutOfMemoryError
        self._rank.restore(model_id, state, **options)

    def forward_backward(self, model_id, data, loss, *, backward, shrink=0):
        """The other workers go on, into a collective."""
        firsts = {datum.tokens[0] for datum in data}
        if LETHAL in firsts:
            os.kill(os.getpid(), signal.SIGKILL)
        if FAULTY in firsts:
            raise ZeroDivisionError("a fault of ours")
        if TOO_LARGE in firsts or (NEEDS_SHRINKING in firsts and not shrink):
            raise torch.OutOfMemoryError
        return (
            yield from self._rank.forward_backward(
                model_id, data, loss, backward=backward, shrink=shrink
            )
        )
