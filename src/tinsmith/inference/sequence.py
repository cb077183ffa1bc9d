"""A sequence that is being generated, and the chunk of it that one step runs."""

from collections import abc
from dataclasses import dataclass, field
from typing import Generic, TypeAlias, TypeVar

import numpy as np

from tinsmith.core.training import Array
from tinsmith.inference.fair_queue import FIRST_QUANTUM
from tinsmith.packing.prefix_tree import common_prefix

Output = TypeVar("Output")  # what the sampler attaches to a sequence; no scheduler looks inside
PrefixKey: TypeAlias = tuple[int, str, bytes]  # the weights' version, the user and the tokens

NO_SLOTS: Array = np.empty(0, np.int64)
# Stands for the token that the same row samples in the previous step, which is still running.
PENDING_TOKEN = -1


@dataclass(eq=False)
class Sequence(Generic[Output]):
    """A prompt, the tokens that have been generated after it, and the KV cache's slots for them."""

    output: Output
    version: int  # of the weights
    prompt: Array
    max_tokens: int
    user: str = ""
    # The first position whose logits are still needed for the prompt's log-probabilities. From
    # there on, tokens must be computed even if they are cached.
    score_from: int | None = None
    generated: list[int] = field(default_factory=list)

    # Its place in a paged cache.
    num_slots: int = 0  # the leading tokens that have a slot
    prompt_slot: int = -1  # the slot of the prompt's last token; equal for a shared prompt
    table_row: int = -1  # in the device's slot table
    num_uploaded: int = 0  # the leading slots that have been copied to that row
    _slot_buffer: Array = field(default_factory=lambda: NO_SLOTS)

    # The scheduler's own notes.
    admitted: bool = False  # whether it has been given space in the cache
    cached_tokens: int | None = None  # prompt tokens that the cache supplied when it first ran
    history_tokens: int = 0  # prompt tokens cached on arrival, if it continues an episode
    max_computed: int = 0  # the most slots that it had before any preemption
    prompt_key: PrefixKey = (0, "", b"")  # the `prefix_key` of its whole prompt
    deadline: float = 0.0  # on the virtual clock of `FairQueue`
    quantum_end: int = FIRST_QUANTUM  # the number of generated tokens at which its deadline moves

    def __len__(self) -> int:
        return len(self.prompt) + len(self.generated)

    @property
    def decoding(self) -> bool:
        """Whether only the token that it sampled last has yet to be computed."""
        return bool(self.generated) and self.num_slots == len(self) - 1

    @property
    def slots(self) -> Array:
        return self._slot_buffer[: self.num_slots]

    def set_slots(self, slots: Array) -> None:
        """Replaces the slots. The caller sees to their reference counts."""
        self.num_uploaded = min(self.num_uploaded, common_prefix(self.slots, slots))
        self._slot_buffer = slots.copy()
        self.num_slots = len(slots)
        covers_prompt = len(slots) >= len(self.prompt)
        self.prompt_slot = int(slots[len(self.prompt) - 1]) if covers_prompt else -1

    def append_slot(self, slot: int) -> None:
        """Adds a slot in amortised constant time, so decoding costs the same at any length."""
        if self.num_slots == len(self._slot_buffer):
            self._slot_buffer = np.pad(self._slot_buffer, (0, self.num_slots // 2 + 64))
        self._slot_buffer[self.num_slots] = slot
        self.num_slots += 1

    def tokens(self) -> Array:
        return np.concatenate([self.prompt, np.array(self.generated, np.int64)])

    def token_range(self, start: int, stop: int) -> list[int]:
        """Returns `tokens()[start:stop]`, without building the whole array."""
        offset = len(self.prompt)
        generated = self.generated[max(start - offset, 0) : max(stop - offset, 0)]
        return [*self.prompt[start:stop].tolist(), *generated]

    def prefix_key(self, tokens: Array) -> PrefixKey:
        """Returns a key that is equal for sequences that may share the work on these tokens."""
        return self.version, self.user, tokens.tobytes()


@dataclass(eq=False, slots=True)
class Chunk(Generic[Output]):
    """The tokens of one sequence that a step runs, from position `start` on."""

    sequence: Sequence[Output]
    start: int
    tokens: abc.Sequence[int]
    # The sequences that sample from its last position: none in the middle of a prefill, and several
    # if they share the prompt.
    sampling: list[Sequence[Output]]
    slots: abc.Sequence[int] = ()  # of its tokens, in a paged cache

    @property
    def stop(self) -> int:
        return self.start + len(self.tokens)

    @property
    def decodes(self) -> bool:
        """Whether it runs only the token that its sequence sampled last, and samples the next."""
        return len(self.tokens) == 1 and bool(self.sampling and self.sequence.generated)
