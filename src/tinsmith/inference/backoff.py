"""Makes a scheduler's steps smaller when they run out of memory, and larger again later."""

from collections.abc import Sequence
from typing import Any, Protocol

from tinsmith.inference.sequence import Chunk

_FIRST_WAIT = 64  # steps


class _Limited(Protocol):
    max_sequences: int
    prefill_tokens: int


class Backoff:
    def __init__(self, scheduler: _Limited, *, splits_prompts: bool) -> None:
        self._scheduler = scheduler
        self._splits_prompts = splits_prompts
        self._usual = scheduler.max_sequences, scheduler.prefill_tokens
        self.reset()

    def reset(self) -> None:
        self._scheduler.max_sequences, self._scheduler.prefill_tokens = self._usual
        self._wait, self._steps, self._grown = _FIRST_WAIT, 0, False

    def shrink(self, failed: Sequence[Chunk[Any]]) -> bool:
        """Halves the prompt tokens or the sequences, whichever are more. Returns False if neither can be fewer."""
        scheduler = self._scheduler
        tokens, sequences = (
            sum(len(chunk.tokens) for chunk in failed),
            sum(len(chunk.sampling) or 1 for chunk in failed),
        )
        if self._splits_prompts and tokens >= 2 * sequences:
            scheduler.prefill_tokens = max(min(scheduler.prefill_tokens, tokens) // 2, 1)
        elif scheduler.max_sequences > 1:
            scheduler.max_sequences = max(min(scheduler.max_sequences, sequences) // 2, 1)
        else:
            return False
        # A failure can lose work, so each attempt to grow that fails waits twice as long as the last.
        self._wait, self._steps, self._grown = self._wait * (2 if self._grown else 1), 0, False
        return True

    def advance(self) -> None:
        """Counts a step."""
        scheduler, (max_sequences, prefill_tokens) = self._scheduler, self._usual
        self._steps += 1
        if self._steps < self._wait:
            return
        if (scheduler.max_sequences, scheduler.prefill_tokens) == self._usual:
            self.reset()
        else:
            scheduler.max_sequences = min(2 * scheduler.max_sequences, max_sequences)
            scheduler.prefill_tokens = min(2 * scheduler.prefill_tokens, prefill_tokens)
            self._steps, self._grown = 0, True
