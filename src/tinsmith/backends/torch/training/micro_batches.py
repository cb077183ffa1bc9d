"""Schedules a request's micro-batches on one device, and retries any that runs out of memory."""

import logging
import math
from collections import deque
from collections.abc import Generator

from torch import Tensor

from tinsmith.backends.common.settings import BackendSettings
from tinsmith.backends.torch.device import is_out_of_memory, release_memory, zeros_like
from tinsmith.backends.torch.lora.adapter import Adapter
from tinsmith.backends.torch.training.checkpointing import NO_CHECKPOINTING
from tinsmith.backends.torch.training.forward_backward import ForwardBackward, MicroBatch
from tinsmith.backends.torch.training.memory import DeviceMemory, PackSizes
from tinsmith.core.errors import UserError
from tinsmith.core.protocols import Pause
from tinsmith.core.training import ForwardBackwardResult

logger = logging.getLogger(__name__)

_ESTIMATE_GROWTH = 1.25  # Running out of memory multiplies the request's estimates by this.
_MIN_LOAN_GROWTH = 1.25  # Between micro-batches, a smaller gain is not worth resizing the cache.


class MicroBatchRunner:
    """Runs one request's micro-batches, in memory that it borrows from the KV cache.

    The borrowed memory is the *loan*. A `choice` is an index into the levels of checkpointing,
    which run from the fastest to the smallest. A micro-batch writes its gradient to a buffer, which
    joins the request's only if it succeeds.
    """

    def __init__(
        self,
        request: ForwardBackward,
        memory: DeviceMemory,
        settings: BackendSettings,
        reserved_bytes: int,
    ) -> None:
        """`reserved_bytes` is what train states have yet to allocate, this gradient included."""
        self._request = request
        self._memory = memory
        weight_bytes = request.state.weights.nbytes
        # `_fixed_bytes` does not depend on the tokens. It is a 16-bit copy of the fp32 weights (0.5
        # of their size), and for a backward pass the micro-batch's fp32 gradient (1.0).
        if request.backward:
            self._choices = memory.choices(settings.gradient_checkpointing)
            self._fastest_choice = 0
            self._fixed_bytes = 1.5 * weight_bytes
        else:
            # A forward pass keeps nothing, as if every layer were recomputed and offloaded.
            self._choices = memory.choices(True)
            self._fastest_choice = len(self._choices) - 1
            self._fixed_bytes = 0.5 * weight_bytes
        self._reserved_bytes = reserved_bytes + self._fixed_bytes
        self._estimate_factor = 1.0  # It grows each time that an estimate of memory proves too low.
        self._loan_bytes = 0.0
        self._borrows_everything = False  # This is the last resort, for a sequence that failed.
        if settings.micro_batch_tokens:
            self._sizes = PackSizes(settings.micro_batch_tokens, 0)
        else:
            # A forward-only request is packed as if it had a backward pass, so that both kinds give
            # the same log-probabilities to the last bit.
            backward_choices = memory.choices(settings.gradient_checkpointing)
            self._sizes = memory.pack_sizes(backward_choices, reserved_bytes + 1.5 * weight_bytes)

    def run(self, pause: Pause | None) -> Generator[None, None, ForwardBackwardResult]:
        """Yields between micro-batches. The model's gradient changes only after the last one."""
        request = self._request
        queue = deque(request.plan(range(len(request.data)), self._sizes))
        try:
            self._borrow(queue)
            gradient = zeros_like(request.state.weights) if request.backward else None
            accumulated = None  # The gradient of the micro-batches before the current one.
            with request.adapter(gradient) as adapter:
                while queue:
                    self._run_next(queue, adapter, gradient, pause)
                    if not queue:
                        break
                    if gradient is not None:
                        if accumulated is None:
                            accumulated = zeros_like(gradient)
                        accumulated.add_(gradient)
                        gradient.zero_()
                    yield
                    self._borrow(queue, min_growth=_MIN_LOAN_GROWTH)  # Samples may have ended.
            result = request.result()
            if gradient is not None:
                if accumulated is not None:
                    gradient.add_(accumulated)
                request.state.add_gradient(gradient)
            return result
        finally:
            self._memory.pool.claim(self, 0)

    def _run_next(
        self,
        queue: deque[MicroBatch],
        adapter: Adapter,
        gradient: Tensor | None,
        pause: Pause | None,
    ) -> None:
        """Runs the first micro-batch in the queue, or as much of it as fits, and queues the rest.

        After running out of memory it first recomputes more layers, which changes no result. Only
        then does it split the micro-batch.
        """
        choice = self._choose_checkpointing(queue[0])
        while not self._try_run(queue[0], adapter, choice, pause):
            failed = queue[0]
            logger.warning(
                "A micro-batch of %d tokens ran out of memory, and is tried again.",
                failed.tokens.size,
            )
            release_memory()
            if gradient is not None:
                gradient.zero_()
            self._estimate_factor *= _ESTIMATE_GROWTH
            if choice < len(self._choices) - 1:
                # Skip to the next level that recomputes every layer.
                smaller = range(choice + 1, len(self._choices))
                choice = next(index for index in smaller if self._choices[index].fraction == 1)
            else:
                parts = self._split(failed)
                queue.popleft()
                queue.extendleft(reversed(parts))
            self._borrow(queue)
        queue.popleft()

    def _try_run(
        self, micro_batch: MicroBatch, adapter: Adapter, choice: int, pause: Pause | None
    ) -> bool:
        """Runs a micro-batch, and returns False if it runs out of memory."""
        checkpointing = self._choices[choice] if self._request.backward else NO_CHECKPOINTING
        checkpointing = self._memory.within_host(micro_batch.tokens.size, checkpointing)
        try:
            with self._memory.pool.using_loan(pause):
                self._request.run(micro_batch, adapter, checkpointing, pause)
        except Exception as error:
            if is_out_of_memory(error):
                return False
            raise
        return True

    def _choose_checkpointing(self, micro_batch: MicroBatch) -> int:
        """Returns the index of the fastest choice that the loan covers, or else of the last."""
        tokens = int(micro_batch.tokens.size * self._estimate_factor)
        available = self._loan_bytes
        if self._borrows_everything:
            available = min(available, self._memory.spare(self._reserved_bytes))
        choice = self._memory.fastest_within(tokens, self._choices, available)
        return max(choice, self._fastest_choice)

    def _borrow(self, queue: deque[MicroBatch], min_growth: float = 1.0) -> None:
        """Borrows what the largest queued micro-batch needs, so that the cache is seldom resized.

        For speed it takes only memory that running samples will not need. It takes more only if the
        micro-batch could not run otherwise. The loan changes only if it grows `min_growth` times.
        """
        memory = self._memory
        largest = max((micro_batch.tokens.size for micro_batch in queue), default=0)
        tokens = int(self._estimate_factor * largest)
        fastest_bytes = memory.needed(tokens, self._choices[self._fastest_choice])
        min_bytes = math.inf
        if not self._borrows_everything:
            min_bytes = memory.needed(tokens, self._choices[-1])
        wanted = max(min(fastest_bytes, memory.spare(self._reserved_bytes)), min_bytes)
        if wanted > min_growth * self._loan_bytes:
            self._loan_bytes = wanted
            memory.pool.claim(self, self._fixed_bytes + memory.with_margin(wanted), is_loan=True)
            memory.pool.rebalance()

    def _split(self, failed: MicroBatch) -> list[MicroBatch]:
        """Returns smaller micro-batches to replace one that ran out of memory.

        A single sequence gets one last try with all of the cache's memory, and then `UserError`.
        """
        data = self._request.data
        longest = max(failed.members, key=lambda member: len(data[member].tokens))
        length = len(data[longest].tokens)
        if failed.tokens.size > length:
            parts = self._request.plan(failed.members, PackSizes(failed.tokens.size // 2, 0))
            if len(parts) > 1:
                return parts
            return self._request.plan(failed.members, PackSizes(1, 0))  # The smallest possible.
        if self._borrows_everything:
            raise UserError(f"datum {longest}: {self._why_too_long(length)}")
        self._borrows_everything = True
        return [failed]

    def _why_too_long(self, length: int) -> str:
        reason = f"the server ran out of memory on its {length} tokens"
        offloads = self._request.backward and self._choices[-1].offload
        if offloads and not self._memory.can_offload(length):
            reason += (
                f", and the host has too little free for the "
                f"{self._memory.offloaded(length) / 1e9:.1f} GB of activations that could go there"
            )
        return reason
