"""Wraps a real `Rank`, and makes it fail on certain inputs."""

import os
import signal
from pathlib import Path
from unittest import mock

import torch

from tinsmith.backends.torch.training.memory import DeviceMemory
from tinsmith.core.errors import MemoryBudgetError

# A sequence that begins with one of these tokens makes its worker fail.
LETHAL = 290  # The worker dies.
FAULTY = 291  # The worker raises an ordinary exception.
NEEDS_SHRINKING = 292  # The worker runs out of memory, unless the micro-batches have shrunk.
TOO_LARGE = 293  # The worker always runs out of memory.

# A model whose spec has one of these seeds does not fit on the last worker.
OVER_BUDGET = 13  # `check_memory` says so.
FAILS_LATE = 14  # `check_memory` passes, and `restore` runs out of memory.
SHORTFALL = 12345

# With this file in the model's folder, a new worker seems to have no memory to spare.
CROWDED = "crowded"


class FaultyRank:
    def __init__(self, make_rank, rank_info):
        self._rank = make_rank(rank_info)
        self._is_last = rank_info.rank == rank_info.world_size - 1
        if Path(self._rank.info.name, CROWDED).exists():
            mock.patch.object(DeviceMemory, "usable", return_value=0).start()

    def __getattr__(self, name):
        return getattr(self._rank, name)

    def check_memory(self, spec):
        if self._is_last and spec.seed == OVER_BUDGET:
            raise MemoryBudgetError("no memory here", SHORTFALL)
        self._rank.check_memory(spec)

    def restore(self, model_id, state, **options):
        if self._is_last and state.weights.spec.seed == FAILS_LATE:
            raise torch.OutOfMemoryError
        self._rank.restore(model_id, state, **options)

    def forward_backward(self, model_id, data, loss, *, backward, shrink=0):
        """Fails before any collective, so the other workers are left waiting in one."""
        first_tokens = {datum.tokens[0] for datum in data}
        if LETHAL in first_tokens:
            os.kill(os.getpid(), signal.SIGKILL)
        if FAULTY in first_tokens:
            raise ZeroDivisionError("a fault of ours")
        if TOO_LARGE in first_tokens or (NEEDS_SHRINKING in first_tokens and not shrink):
            raise torch.OutOfMemoryError
        return (
            yield from self._rank.forward_backward(
                model_id, data, loss, backward=backward, shrink=shrink
            )
        )
