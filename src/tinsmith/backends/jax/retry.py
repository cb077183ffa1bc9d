"""Runs a pass within the memory budget, and starts it again in smaller micro-batches if it runs out of memory."""

import logging
from collections.abc import Callable, Generator, Sequence
from typing import Protocol

from tinsmith.backends.common.memory_budget import MemoryBudget
from tinsmith.backends.common.settings import Settings
from tinsmith.backends.jax.devices import is_out_of_memory
from tinsmith.core.errors import UserError
from tinsmith.core.protocols import Pause
from tinsmith.core.training import Datum, PassResult
from tinsmith.packing.padding import Batch
from tinsmith.packing.prefix_tree import Pack

logger = logging.getLogger(__name__)


class ActivationBudget(MemoryBudget):
    token_bytes: float  # what a token keeps for the backward pass


class Attempt(Protocol):
    pack: Pack | Batch | None  # the last that it began

    def run(
        self, data: Sequence[Datum], budget: int, recompute: Callable[[int], bool], pause: Pause | None = None
    ) -> Generator[None, None, PassResult]: ...


def run_within(
    memory: ActivationBudget,
    settings: Settings,
    attempt: Attempt,
    data: Sequence[Datum],
    pause: Pause | None,
    *,
    backward: bool,
) -> Generator[None, None, PassResult]:
    """Runs a pass, and makes it smaller each time that it runs out of memory."""
    budget, setting = settings.micro_batch_tokens or _micro_batch_tokens(memory), settings.gradient_checkpointing

    def recompute(tokens: int) -> bool:
        return not _fits(memory, tokens) if setting == "auto" else setting

    while True:
        try:
            return (yield from attempt.run(data, budget, recompute, pause))
        except Exception as error:
            if not is_out_of_memory(error) or (pack := attempt.pack) is None:
                raise
        # It has spoilt the gradient, so the whole request starts again.
        longest = max(pack.members, key=lambda member: len(data[member].tokens))
        if pack.tokens.size > (length := len(data[longest].tokens)):
            budget = max(min(budget, pack.tokens.size) // 2, 1)
        elif backward and setting == "auto":
            setting = True
        else:
            raise UserError(f"datum {longest}: the server ran out of memory on its {length} tokens")
        attempt.pack = None
        logger.warning("A pass ran out of memory, and starts again with micro-batches of %d tokens.", budget)


def _fits(memory: ActivationBudget, tokens: int) -> bool:
    return tokens * memory.token_bytes <= memory.usable()


def _micro_batch_tokens(memory: ActivationBudget) -> int:
    # A smaller pack is cheaper than computing each layer twice, down to where the device is no longer kept busy.
    budget = memory.usual_tokens
    while budget > memory.usual_tokens // 8 and not _fits(memory, budget):
        budget //= 2
    return budget
