"""Sizes micro-batches to the free memory, and shrinks them if a request runs out of it anyway."""

import logging
from collections.abc import Generator

import numpy as np

from tinsmith.backends.common.memory_budget import MemoryBudget
from tinsmith.backends.common.settings import BackendSettings
from tinsmith.backends.jax.devices import is_out_of_memory
from tinsmith.backends.jax.model_runner import ModelRunner
from tinsmith.backends.jax.training.forward_backward import JaxForwardBackward
from tinsmith.core.errors import UserError
from tinsmith.core.protocols import Pause
from tinsmith.core.training import ForwardBackwardResult

logger = logging.getLogger(__name__)


class JaxMemoryBudget(MemoryBudget):
    """The free memory of the mesh's fullest device, and the activations that would fit in it."""

    def __init__(self, runner: ModelRunner) -> None:
        self._runner = runner
        moe = runner.static.config.moe
        top_k = moe.top_k if moe else 0
        # The backward pass keeps the output of every matmul in the layers.
        saved_elements = sum(
            target.out_features * (top_k if target.stack else 1)
            for target in runner.metadata.targets
            if target.group != "train_unembed"
        )
        # Half as much again is for attention's output, and for the layer that is running.
        self._bytes_per_token = 3 / 2 * saved_elements * np.dtype(runner.static.dtype).itemsize

    @property
    def on_cpu(self) -> bool:
        return self._runner.static.mesh.on_cpu

    def free(self) -> float:
        return self._runner.free_memory()

    def fits(self, num_tokens: int) -> bool:
        """Returns whether a pack's activations fit without gradient checkpointing."""
        return num_tokens * self._bytes_per_token <= self.usable()

    def micro_batch_tokens(self) -> int:
        """Returns the size of a micro-batch, for when the settings give none."""
        # A smaller pack costs less than recomputing layers, until it stops keeping the device busy.
        num_tokens = self.default_micro_batch_tokens
        while num_tokens > self.default_micro_batch_tokens // 8 and not self.fits(num_tokens):
            num_tokens //= 2
        return num_tokens


def run_within_budget(
    request: JaxForwardBackward,
    memory: JaxMemoryBudget,
    settings: BackendSettings,
    pause: Pause | None,
) -> Generator[None, None, ForwardBackwardResult]:
    """Runs a request, and starts it again in a smaller form each time that it runs out of memory.

    It halves the micro-batches first, and then turns on gradient checkpointing. Raises `UserError`
    if one datum still does not fit.
    """
    token_budget = settings.micro_batch_tokens or memory.micro_batch_tokens()
    checkpointing = settings.gradient_checkpointing

    def should_recompute(num_tokens: int) -> bool:
        return not memory.fits(num_tokens) if checkpointing == "auto" else checkpointing

    while True:
        try:
            return (yield from request.run(token_budget, should_recompute, pause))
        except Exception as error:
            pack = request.largest_running_pack
            if pack is None or not is_out_of_memory(error):
                raise
        # The failed micro-batch may have added part of its gradient, so all of them run again.
        lengths = {member: len(request.data[member].tokens) for member in pack.members}
        longest = max(lengths, key=lengths.__getitem__)
        if pack.tokens.size > lengths[longest]:  # The pack can be split.
            token_budget = max(min(token_budget, pack.tokens.size) // 2, 1)
        elif request.backward and checkpointing == "auto":
            checkpointing = True
        else:
            raise UserError(
                f"datum {longest}: the server ran out of memory on its {lengths[longest]} tokens"
            )
        logger.warning(
            "A request ran out of memory, and starts again with micro-batches of %d tokens.",
            token_budget,
        )
