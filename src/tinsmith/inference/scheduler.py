"""What a sampler needs of a scheduler, whatever its kind of cache.

Both schedulers follow the policy in `fair_queue.py`. `PagedScheduler` applies it to single
sequences in a paged cache, and `StaticBatchScheduler` to batches in a model's own cache.
"""

import abc
import collections.abc
from typing import Generic

from tinsmith.core.sampling import SamplerStats
from tinsmith.inference.sequence import Chunk, Output, Sequence


class Scheduler(abc.ABC, Generic[Output]):
    """Chooses the tokens that each sampling step runs."""

    def __init__(self, max_sequences: int, prefill_tokens: int) -> None:
        # The most sequences and prompt tokens in a step. `Backoff` lowers them if memory runs out.
        self.max_sequences = max_sequences
        self.prefill_tokens = prefill_tokens
        self.stats = SamplerStats()
        # The sequences that the last plan found to be longer than `token_limit`.
        self.oversized: list[Sequence[Output]] = []

    @property
    @abc.abstractmethod
    def token_limit(self) -> int:
        """The most tokens that the cache may hold at present."""

    @abc.abstractmethod
    def __len__(self) -> int:
        """Returns the number of sequences that are running or waiting."""

    @abc.abstractmethod
    def add(self, sequences: list[Sequence[Output]]) -> None:
        """Queues one request's sequences."""

    @abc.abstractmethod
    def remove(self, sequence: Sequence[Output], *, reusable: bool) -> None:
        """Ends a sequence. Pass `reusable=False` if its last step may have stopped half way."""

    @abc.abstractmethod
    def move(self, sequences: list[Sequence[Output]], version: int) -> None:
        """Moves one request's sequences to other weights, on which they are computed again."""

    @abc.abstractmethod
    def plan(self) -> list[Chunk[Output]]:
        """Returns the chunks of the next step, or [] if nothing can run."""

    def plan_ahead(self, running: list[Chunk[Output]]) -> list[Chunk[Output]]:
        """Returns the step after `running`, whose sampled tokens are not yet known.

        It is [] unless the same sequences can decode again, in the same order.
        """
        return []

    @abc.abstractmethod
    def undo(self, chunks: collections.abc.Sequence[Chunk[Output]]) -> None:
        """Takes back a step that failed, so that its tokens are planned again."""
