"""A sequence that is being generated, and the part of it that one step runs."""

from collections import abc
from dataclasses import dataclass, field
from typing import Generic, TypeAlias, TypeVar

import numpy as np

from tinsmith.core.training import Array
from tinsmith.packing.prefix_tree import common_prefix

Owner = TypeVar("Owner")
PrefixKey: TypeAlias = tuple[int, str, bytes]  # the weights' version, the user and the tokens

NO_SLOTS: Array = np.empty(0, np.int64)
FIRST_QUANTUM = 16  # steps that a new sequence runs for before others may overtake it
QUANTUM_GROWTH = (
    3  # a quantum is this many times all before it, which bounds the work that preemption repeats
)
PENDING_TOKEN = (
    -1
)  # stands for the token that the same row samples in the step before, which is still running


@dataclass(eq=False)
class Sequence(Generic[Owner]):
    """A prompt, the tokens that have been generated after it, and the KV cache's slots for them."""

    output: Owner
    version: int
    prompt: Array
    max_tokens: int
    user: str = ""
    # The first position whose output is still needed for scoring. Cached tokens cannot stand in from there on.
    score_from: int | None = None
    generated: list[int] = field(default_factory=list)

    num_slots: int = 0  # leading tokens that have a slot
    prompt_slot: int = (
        -1
    )  # of the prompt's last token. Sequences that have the same one share their prompt.
    table_row: int = -1  # in the device's slot table
    num_uploaded: int = 0  # leading slots that the table's row has
    _slot_buffer: Array = field(default_factory=lambda: NO_SLOTS)

    # The scheduler's own notes.
    admitted: bool = False  # whether it has been given space in the cache
    cached_tokens: int | None = None  # prompt tokens that the cache supplied when it first ran
    history_tokens: int = (
        0  # prompt tokens that were cached when it arrived, if it continues an episode
    )
    most_computed: int = 0  # the most slots that it had before a preemption
    prompt_key: PrefixKey = (0, "", b"")
    deadline: float = 0.0
    quantum_end: int = FIRST_QUANTUM

    def __len__(self) -> int:
        return len(self.prompt) + len(self.generated)

    @property
    def decoding(self) -> bool:
        return bool(self.generated) and self.num_slots == len(self) - 1

    @property
    def slots(self) -> Array:
        return self._slot_buffer[: self.num_slots]

    def set_slots(self, slots: Array) -> None:
        self.num_uploaded = min(self.num_uploaded, common_prefix(self.slots, slots))
        self._slot_buffer = slots.copy()
        self.num_slots = len(slots)
        self.prompt_slot = (
            int(slots[len(self.prompt) - 1]) if len(slots) >= len(self.prompt) else -1
        )

    def append_slot(self, slot: int) -> None:
        """Adds a slot in amortised constant time, so that a decoding step costs the same at any length."""
        if self.num_slots == len(self._slot_buffer):
            self._slot_buffer = np.pad(self._slot_buffer, (0, self.num_slots // 2 + 64))
        self._slot_buffer[self.num_slots] = slot
        self.num_slots += 1

    def tokens(self) -> Array:
        return np.concatenate([self.prompt, np.array(self.generated, np.int64)])

    def token_range(self, start: int, stop: int) -> list[int]:
        offset = len(self.prompt)
        return [
            *self.prompt[start:stop].tolist(),
            *self.generated[max(start - offset, 0) : max(stop - offset, 0)],
        ]


@dataclass(eq=False, slots=True)
class Chunk(Generic[Owner]):
    """The tokens of one sequence that a step runs, from position `start` on. They have their slots already."""

    sequence: Sequence[Owner]
    start: int
    tokens: abc.Sequence[int]
    # The sequences that sample from its last position: none in mid-prefill, and many when they share the prompt.
    sampling: list[Sequence[Owner]]
    slots: abc.Sequence[int] = ()  # of those tokens, in a paged cache

    @property
    def stop(self) -> int:
        return self.start + len(self.tokens)

    @property
    def decodes(self) -> bool:
        """Whether it runs only the token that its sequence sampled last, and samples the next."""
        return len(self.tokens) == 1 and bool(self.sampling and self.sequence.generated)
