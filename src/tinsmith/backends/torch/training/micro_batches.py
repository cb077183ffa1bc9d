"""Runs a request's micro-batches on one device: borrows memory for them, and retries one that runs out of it."""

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

_MARGIN = 1.25


class MicroBatchRunner:
    """Each micro-batch writes its gradient to a buffer that is added to the request's only if it succeeds."""

    def __init__(
        self,
        request: ForwardBackward,
        memory: DeviceMemory,
        settings: BackendSettings,
        promised: int,
    ) -> None:
        """`promised` is what the train states have yet to allocate, the request's own gradient included."""
        self._request = request
        self._memory = memory
        # With no backward pass nothing is kept, just as if every layer were recomputed and its input moved away.
        self._choices = memory.choices(
            settings.gradient_checkpointing if request.backward else True
        )
        self._least_choice = 0 if request.backward else len(self._choices) - 1
        # The weights in the model's dtype, and the micro-batch's own gradient.
        self._fixed_bytes = request.state.weights.nbytes * (1.5 if request.backward else 0.5)
        self._reserved = promised + self._fixed_bytes
        self._margin = (
            1.0  # on the estimates of memory, which grows each time that they prove too low
        )
        self._loan = 0.0
        self._has_all_memory = False
        self._sizes = PackSizes(settings.micro_batch_tokens or 0, 0)
        if not settings.micro_batch_tokens:
            # The same with or without a backward pass, so that both give the same log-probabilities to the last bit.
            reserved = promised + 1.5 * request.state.weights.nbytes
            self._sizes = memory.pack_sizes(
                memory.choices(settings.gradient_checkpointing), reserved
            )

    def run(self, pause: Pause | None) -> Generator[None, None, ForwardBackwardResult]:
        """Yields between micro-batches. The gradient joins the model's only at the end."""
        request, pool = self._request, self._memory.pool
        waiting = deque(request.plan(range(len(request.data)), self._sizes))
        try:
            self._borrow(waiting)
            gradient = zeros_like(request.state.weights) if request.backward else None
            earlier = None  # the gradient of the micro-batches that have succeeded, until the last has too
            with request.adapter(gradient) as adapter:
                while waiting:
                    self._run_first(waiting, adapter, gradient, pause)
                    if waiting and gradient is not None:
                        earlier = (zeros_like(gradient) if earlier is None else earlier).add_(
                            gradient
                        )
                        gradient.zero_()
                    if waiting:
                        yield
                        self._borrow(waiting, least_growth=_MARGIN)  # samples may have ended
            result = request.result()
            if gradient is not None:
                request.state.add_gradient(gradient if earlier is None else gradient.add_(earlier))
            return result
        finally:
            pool.claim(self, 0)

    def _run_first(
        self,
        waiting: deque[MicroBatch],
        adapter: Adapter,
        gradient: Tensor | None,
        pause: Pause | None,
    ) -> None:
        """Runs the first micro-batch, or as much of it as fits. The rest of it goes back to wait.

        After running out of memory it first recomputes more, which changes no result, and only then cuts.
        """
        choice = self._choice(waiting[0])
        while not self._try(waiting[0], adapter, choice, pause):
            failed = waiting[0]
            logger.warning(
                "A micro-batch of %d tokens ran out of memory, and is tried again.",
                failed.tokens.size,
            )
            release_memory()
            if gradient is not None:
                gradient.zero_()
            self._margin *= _MARGIN
            if choice < len(self._choices) - 1:
                choice = next(
                    index
                    for index in range(choice + 1, len(self._choices))
                    if self._choices[index].share == 1
                )
            else:
                parts = self._halves(failed)
                waiting.popleft()
                waiting.extendleft(reversed(parts))
            self._borrow(waiting)
        waiting.popleft()

    def _try(
        self, micro_batch: MicroBatch, adapter: Adapter, choice: int, pause: Pause | None
    ) -> bool:
        """Returns False if it runs out of memory."""
        checkpointing = self._choices[choice] if self._request.backward else NO_CHECKPOINTING
        try:
            with self._memory.pool.spending_loan(pause):
                self._request.run(micro_batch, adapter, checkpointing, pause)
        except Exception as error:
            if is_out_of_memory(error):
                return False
            raise
        return True

    def _choice(self, micro_batch: MicroBatch) -> int:
        """Returns the index of the fastest checkpointing that the loan covers, or of the last."""
        tokens = int(micro_batch.tokens.size * self._margin)
        available = (
            min(self._loan, self._memory.spare(self._reserved))
            if self._has_all_memory
            else self._loan
        )
        return max(
            self._memory.fastest_within(tokens, self._choices, available), self._least_choice
        )

    def _borrow(self, micro_batches: deque[MicroBatch], least_growth: float = 1.0) -> None:
        """Takes from the KV cache what the largest of them needs, so that the cache is seldom resized.

        To run fast it takes only what running samples will not need. It takes more only to run at all.
        """
        memory, pool = self._memory, self._memory.pool
        tokens = int(self._margin * max((each.tokens.size for each in micro_batches), default=0))
        fastest = memory.needed(tokens, self._choices[self._least_choice])
        smallest = math.inf if self._has_all_memory else memory.needed(tokens, self._choices[-1])
        wanted = max(min(fastest, memory.spare(self._reserved)), smallest)
        if wanted > least_growth * self._loan:
            self._loan = wanted
            pool.claim(self, self._fixed_bytes + memory.with_margin(wanted), is_loan=True)
            pool.rebalance()

    def _halves(self, failed: MicroBatch) -> list[MicroBatch]:
        """Cuts a micro-batch that ran out of memory. One sequence gets a last try, with all of the cache's memory."""
        data, tokens = self._request.data, failed.tokens.size
        longest = max(failed.members, key=lambda member: len(data[member].tokens))
        length = len(data[longest].tokens)
        if tokens > length:
            parts = self._request.plan(failed.members, PackSizes(tokens // 2, 0))
            return parts if len(parts) > 1 else self._request.plan(failed.members, PackSizes(1, 0))
        if self._has_all_memory:
            raise UserError(f"datum {longest}: the server ran out of memory on its {length} tokens")
        self._has_all_memory = True
        return [failed]
