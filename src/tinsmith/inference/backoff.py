"""Makes a scheduler's steps smaller when they run out of memory, and larger again later."""

from collections.abc import Sequence
from typing import Any

from tinsmith.inference.scheduler import Scheduler
from tinsmith.inference.sequence import Chunk

_INITIAL_WAIT_STEPS = 64  # the steps after a change of the limits before they are doubled


class Backoff:
    """Halves a scheduler's limits after each failure, and doubles them after enough good steps."""

    def __init__(self, scheduler: Scheduler[Any], *, splits_prompts: bool) -> None:
        """`splits_prompts` says whether the model can take a prompt in several chunks."""
        self._scheduler = scheduler
        self._splits_prompts = splits_prompts
        self._full_limits = scheduler.max_sequences, scheduler.prefill_tokens
        self.reset()

    def reset(self) -> None:
        """Restores the full limits."""
        self._scheduler.max_sequences, self._scheduler.prefill_tokens = self._full_limits
        self._wait_steps = _INITIAL_WAIT_STEPS
        self._steps_since_change = 0
        self._last_change_was_growth = False

    def shrink(self, failed_step: Sequence[Chunk[Any]]) -> bool:
        """Halves the limit on prompt tokens if the step was mostly prefill, or else on sequences.

        Returns False if the step cannot be made smaller.
        """
        scheduler = self._scheduler
        num_tokens = sum(len(chunk.tokens) for chunk in failed_step)
        num_sequences = sum(len(chunk.sampling) or 1 for chunk in failed_step)
        if self._splits_prompts and num_tokens >= 2 * num_sequences:
            scheduler.prefill_tokens = max(min(scheduler.prefill_tokens, num_tokens) // 2, 1)
        elif scheduler.max_sequences > 1:
            scheduler.max_sequences = max(min(scheduler.max_sequences, num_sequences) // 2, 1)
        else:
            return False
        # A failure can lose work, so each attempt to grow that fails doubles the wait for the next.
        if self._last_change_was_growth:
            self._wait_steps *= 2
        self._steps_since_change = 0
        self._last_change_was_growth = False
        return True

    def advance(self) -> None:
        """Counts a step, and doubles the limits if enough have passed."""
        self._steps_since_change += 1
        if self._steps_since_change < self._wait_steps:
            return
        scheduler = self._scheduler
        if (scheduler.max_sequences, scheduler.prefill_tokens) == self._full_limits:
            self.reset()
            return
        max_sequences, prefill_tokens = self._full_limits
        scheduler.max_sequences = min(2 * scheduler.max_sequences, max_sequences)
        scheduler.prefill_tokens = min(2 * scheduler.prefill_tokens, prefill_tokens)
        self._steps_since_change = 0
        self._last_change_was_growth = True
