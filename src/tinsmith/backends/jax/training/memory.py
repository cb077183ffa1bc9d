"""Runs a pass within the memory budget, and starts it again in smaller micro-batches if it runs out of memory."""

import logging
from collections.abc import Generator, Sequence

import numpy as np

from tinsmith.backends.common.memory_budget import MemoryBudget
from tinsmith.backends.common.settings import BackendSettings
from tinsmith.backends.jax.devices import is_out_of_memory
from tinsmith.backends.jax.model_runner import ModelRunner
from tinsmith.backends.jax.training.forward_backward import Pass
from tinsmith.core.errors import UserError
from tinsmith.core.protocols import Pause
from tinsmith.core.training import Datum, ForwardBackwardResult

logger = logging.getLogger(__name__)


class ActivationBudget(MemoryBudget):
    """`token_bytes` is what a token keeps for the backward pass."""

    def __init__(self, machine: ModelRunner) -> None:
        self._machine = machine
        model, layers = (
            machine.plan.model,
            (each for each in machine.metadata.targets if each.group != "train_unembed"),
        )
        choices = model.mixture.choices if model.mixture else 0
        # A tape has each product's result. The half more is for attention's, and for the layer that is running.
        entries = sum(each.out_features * (choices if each.stack else 1) for each in layers)
        self.token_bytes = 3 / 2 * entries * np.dtype(machine.plan.dtype).itemsize

    @property
    def on_cpu(self) -> bool:
        return self._machine.plan.grid.platform == "cpu"

    def free(self) -> float:
        return self._machine.free_memory()


def run_within(
    memory: ActivationBudget,
    settings: BackendSettings,
    attempt: Pass,
    data: Sequence[Datum],
    pause: Pause | None,
    *,
    backward: bool,
) -> Generator[None, None, ForwardBackwardResult]:
    """Runs a pass, and makes it smaller each time that it runs out of memory."""
    budget, setting = (
        settings.micro_batch_tokens or _micro_batch_tokens(memory),
        settings.gradient_checkpointing,
    )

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
        logger.warning(
            "A pass ran out of memory, and starts again with micro-batches of %d tokens.", budget
        )


def _fits(memory: ActivationBudget, tokens: int) -> bool:
    return tokens * memory.token_bytes <= memory.usable()


def _micro_batch_tokens(memory: ActivationBudget) -> int:
    # A smaller pack is cheaper than computing each layer twice, down to where the device is no longer kept busy.
    budget = memory.default_micro_batch_tokens
    while budget > memory.default_micro_batch_tokens // 8 and not _fits(memory, budget):
        budget //= 2
    return budget
