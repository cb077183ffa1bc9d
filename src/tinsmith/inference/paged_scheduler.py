"""Chooses the tokens of each sampling step: continuous batching, chunked prefill, prefix reuse and preemption."""

import math
from collections import Counter, abc
from dataclasses import dataclass, field
from typing import Generic

import numpy as np

from tinsmith.core.sampling import SamplerStats
from tinsmith.core.training import Array
from tinsmith.inference.admission import DemandForecast, EpisodeTracker, LengthHistory, length_class
from tinsmith.inference.fair_queue import WaitQueue, interleave
from tinsmith.inference.radix_cache import RadixCache
from tinsmith.inference.sequence import (
    FIRST_QUANTUM,
    NO_SLOTS,
    PENDING_TOKEN,
    QUANTUM_GROWTH,
    Chunk,
    Owner,
    PrefixKey,
    Sequence,
)

_PROMPT_TOKENS_PER_STEP = 32  # the price of a prompt, in steps
_SEQUENCES_PER_WAVE = (
    32  # a larger request queues in waves, so that it cannot hold up the requests after it
)
_FAR_LONGER = 4  # times the max_tokens of another sequence
_WORTH_WAITING = 16  # common tokens for which a prefill waits one step to reuse another's work
_MOST_REPEATS = 32  # of one decoding batch while others wait, before they are considered again
_LEAST_BATCH = (
    64  # sequences of unknown length that are admitted together, whatever their max_tokens
)
_EPISODE_SHARE = (
    0.7  # of the cache, past which no episode begins. The rest is for the histories to grow into.
)


@dataclass
class _Plan(Generic[Owner]):
    """A step in the making."""

    budgets: dict[str, int]  # prompt tokens that it can still take from each user
    victims: list[
        Sequence[Owner]
    ]  # the admitted sequences that it has yet to reach, the least urgent first
    yielding: set[
        str
    ]  # users who get no more of the cache while one who has less is waiting for it
    chunks: list[Chunk[Owner]] = field(default_factory=list)
    whole_prompts: dict[PrefixKey, Chunk[Owner]] = field(default_factory=dict)
    underway: set[PrefixKey] = field(default_factory=set)
    longest_admissible: float = (
        math.inf
    )  # the max_tokens that may still pass a sequence which waits for the cache
    held_back: set[str] = field(
        default_factory=set
    )  # users whose running episodes leave no space for another
    forecast: DemandForecast | None = None


class PagedScheduler(Generic[Owner]):
    """Weighted fair queueing over sequences: the earliest deadline gets the batch's rows and the cache first.

    Deadlines are in a clock that advances by one when every sequence could have had a step. A sequence that outlasts
    its quantum gets a longer one with a later deadline, so a short request overtakes long ones and none starves.

    That is the order among one user's sequences. Users have equal shares of the rows, the prompt tokens and the cache.
    """

    def __init__(self, cache: RadixCache, max_sequences: int, prefill_tokens: int) -> None:
        self.cache = cache
        self.max_sequences = max_sequences
        self.prefill_tokens = prefill_tokens
        self.stats = SamplerStats()
        self.oversized: list[
            Sequence[Owner]
        ] = []  # those that the last plan found too long for the whole cache
        self._admitted: dict[Sequence[Owner], None] = {}
        self._waiting: WaitQueue[Sequence[Owner]] = WaitQueue()
        self._users: Counter[str] = Counter()  # how many sequences each has
        self._lengths = LengthHistory()
        self._episodes = EpisodeTracker()
        self._cache_is_short = False
        self._clock = 0.0
        self._batch: list[
            Sequence[Owner]
        ] = []  # the last step's, if it only decoded and nothing has changed since
        self._repeats = 0

    def __len__(self) -> int:
        return len(self._admitted) + len(self._waiting)

    def add(self, sequences: list[Sequence[Owner]]) -> None:
        """Queues one request's sequences."""
        first = sequences[0]
        prompt_key = first.version, first.user, first.prompt.tobytes()
        cached, pause_seconds = self.cache.find_history(
            first.version, first.user, first.prompt[:-1]
        ) or (0, 0.0)
        continues = 0 < len(first.prompt) - 1 - cached < cached and first.score_from is None
        self._episodes.record(first.user, pause_seconds if continues else None)
        self._users[first.user] += len(sequences)
        for index, sequence in enumerate(sequences):
            waves = 1 + index // _SEQUENCES_PER_WAVE
            quantum = min(sequence.max_tokens, FIRST_QUANTUM)
            sequence.deadline = (
                self._clock + quantum * waves + len(sequence.prompt) / _PROMPT_TOKENS_PER_STEP
            )
            sequence.prompt_key = prompt_key
            sequence.history_tokens = cached if continues else 0
            self._queue(sequence)

    def remove(self, sequence: Sequence[Owner], *, reusable: bool) -> None:
        """Ends a sequence. Pass `reusable=False` if its slots may not all have been computed."""
        if sequence.admitted or sequence in self._waiting:
            self._users[sequence.user] -= 1
            if not self._users[sequence.user]:
                del self._users[sequence.user]
            self._lengths.record(sequence)
            self._release(sequence, reusable=reusable)
            self._waiting.discard(sequence)

    def move(self, sequences: list[Sequence[Owner]], version: int) -> None:
        """Changes the weights of one request's sequences, whose tokens so far are then computed again."""
        prompt_key = version, *sequences[0].prompt_key[1:]
        for sequence in sequences:
            self._release(sequence, reusable=False)
            sequence.version = version
            sequence.prompt_key = prompt_key

    def plan(self) -> list[Chunk[Owner]]:
        """Returns the next step. Run its chunks, call `commit`, and then append each sampled token to its sequence."""
        self.oversized = []
        if self._can_repeat():
            return self._decode(self._batch, [sequence.generated[-1] for sequence in self._batch])
        self._make_space_to_decode()
        queue, plan = self._begin_plan()
        rows = 0
        for sequence in queue:
            if rows == self.max_sequences:
                break
            if plan.victims and plan.victims[-1] is sequence:
                plan.victims.pop()
            rows += (
                self._plan_decode(sequence, plan)
                if sequence.decoding
                else self._plan_prefill(sequence, plan)
            )
        self._clock += rows / max(len(self), 1)

        was_short, self._cache_is_short = self._cache_is_short, plan.longest_admissible < math.inf
        is_settled = was_short == self._cache_is_short and all(
            chunk.decodes for chunk in plan.chunks
        )
        self._batch = [chunk.sequence for chunk in plan.chunks] if is_settled else []
        self._repeats = 0
        return plan.chunks

    def plan_ahead(self, running: list[Chunk[Owner]]) -> list[Chunk[Owner]]:
        """Returns the step after one whose tokens are not known yet, with the same rows, or else an empty list."""
        batch = [chunk.sequence for chunk in running]
        if len(batch) != len(self._batch) or any(
            len(each.generated) + 1 == each.max_tokens for each in batch
        ):
            return []
        return self._decode(batch, [PENDING_TOKEN] * len(batch)) if self._can_repeat() else []

    def commit(self, chunks: abc.Sequence[Chunk[Owner]]) -> None:
        """Records that the chunks have run, or are queued on the device."""
        for chunk in chunks:
            if not chunk.decodes:
                for sequence in chunk.sampling or [chunk.sequence]:
                    self._insert_prefix(sequence)
            for sequence in chunk.sampling:
                if len(sequence.generated) >= sequence.quantum_end:
                    quantum = QUANTUM_GROWTH * sequence.quantum_end
                    sequence.deadline = self._clock + quantum
                    sequence.quantum_end += quantum
                    self._repeats = _MOST_REPEATS

    def undo(self, chunks: abc.Sequence[Chunk[Owner]]) -> None:
        """Takes back a step that failed. Each sequence keeps what was computed for it before."""
        self._batch = []
        for chunk in chunks:
            for sequence in {chunk.sequence, *chunk.sampling}:
                self.cache.release(sequence.slots[chunk.start :])
                sequence.set_slots(sequence.slots[: chunk.start])

    def demand(self) -> int:
        """Returns the most slots that the admitted sequences are expected to hold."""
        return self.cache.num_referenced + self._new_forecast().peak()

    def shrink(self, capacity: int) -> Array:
        """Fits into fewer slots, by evicting idle prefixes and then preempting. Returns each old slot's new number."""
        while self.cache.num_referenced > capacity:
            self._preempt(self._cheapest_victim())
        renumbered = self.cache.resize(capacity)
        for sequence in self._admitted:
            sequence.set_slots(renumbered[sequence.slots])
        return renumbered

    def discard_cache(self) -> None:
        """Empties a cache whose contents are lost. The admitted sequences are then computed again."""
        for sequence in list(self._admitted):
            self._preempt(sequence)
        self.cache.evict(self.cache.capacity)

    def _make_space_to_decode(self) -> None:
        while len(self._admitted) > 1 and not self.cache.ensure_free(
            min(len(self._admitted), self.max_sequences)
        ):
            self._preempt(self._cheapest_victim())

    def _cheapest_victim(self) -> Sequence[Owner]:
        """Returns the youngest of the sequences that are like the least urgent one of the user who has the most."""
        admitted = Counter(sequence.user for sequence in self._admitted)
        kind = length_class(
            max(self._admitted, key=lambda sequence: (admitted[sequence.user], sequence.deadline))
        )
        alike = (sequence for sequence in self._admitted if length_class(sequence) == kind)
        return min(alike, key=lambda sequence: len(sequence.generated))

    def _begin_plan(self) -> tuple[list[Sequence[Owner]], _Plan[Owner]]:
        """Returns the candidates, the most urgent first, and an empty plan."""
        newcomers = self._waiting.front(self.max_sequences, _SEQUENCES_PER_WAVE)
        queue = sorted([*self._admitted, *newcomers], key=lambda sequence: sequence.deadline)
        prefilling, yielding = set(self._users), set[str]()
        if len(self._users) > 1:
            admitted = Counter(sequence.user for sequence in self._admitted)
            queue = interleave(sorted(queue, key=lambda sequence: admitted.get(sequence.user, 0)))
            yielding = self._yielding(admitted)
            prefilling = {sequence.user for sequence in queue if not sequence.decoding} - yielding
        budget = max(self.prefill_tokens // max(len(prefilling), 1), 1)
        victims = [sequence for sequence in reversed(queue) if sequence.admitted]
        return queue, _Plan(dict.fromkeys(self._users, budget), victims, yielding)

    def _yielding(self, admitted: Counter[str]) -> set[str]:
        if not self._cache_is_short:
            return set()
        waiting = [user for user, count in self._users.items() if admitted[user] < count]
        least = min((admitted[user] for user in waiting), default=math.inf)
        return {user for user in admitted if admitted[user] > least}

    def _can_repeat(self) -> bool:
        size = len(self._batch)
        others_are_due = self._repeats >= _MOST_REPEATS and size < len(self)
        return (
            0 < size <= self.max_sequences and not others_are_due and self.cache.ensure_free(size)
        )

    def _decode(self, batch: list[Sequence[Owner]], tokens: list[int]) -> list[Chunk[Owner]]:
        self._repeats += 1
        self._clock += len(batch) / len(self)
        slots = self.cache.allocate(len(batch)).tolist()
        return list(map(_decode_chunk, batch, tokens, slots))

    def _plan_decode(self, sequence: Sequence[Owner], plan: _Plan[Owner]) -> bool:
        """Returns whether the sequence has a row in this step."""
        if self._ensure_free(1, plan.victims):
            plan.chunks.append(
                _decode_chunk(sequence, sequence.generated[-1], int(self.cache.allocate(1)[0]))
            )
            return True
        self._preempt(sequence)
        return False

    def _plan_prefill(self, sequence: Sequence[Owner], plan: _Plan[Owner]) -> bool:
        """Returns whether the sequence has a part in this step."""
        can_join = not sequence.generated and sequence.score_from is None
        twin = plan.whole_prompts.get(sequence.prompt_key) if can_join else None
        budget = plan.budgets[sequence.user]
        if not (twin or budget) or self._is_barred(sequence, plan):
            return False
        if twin:
            return self._join(sequence, twin, plan)

        # The last token is always run, because the cache holds no logits. A sequence in mid-prefill has had all its
        # slots inserted, so the match is never shorter than what it holds.
        tokens = sequence.tokens()
        reusable = tokens[: -1 if sequence.score_from is None else sequence.score_from]
        self._hold(sequence, self.cache.match_prefix(sequence.version, sequence.user, reusable))
        start = sequence.num_slots
        ahead = sequence.version, sequence.user, tokens[: start + _WORTH_WAITING].tobytes()
        if ahead in plan.underway and (
            sequence.score_from is None or start + _WORTH_WAITING <= sequence.score_from
        ):
            if not sequence.admitted:
                self._hold(sequence, NO_SLOTS)
            return False
        if not self._admit(sequence, plan):
            return False
        new_tokens = tokens[start : start + budget].tolist()
        if not self._ensure_free(len(new_tokens), plan.victims):
            self._preempt(sequence)
            return False

        new_slots = self.cache.allocate(len(new_tokens))
        sequence.set_slots(np.concatenate([sequence.slots, new_slots]))
        is_whole = sequence.num_slots == len(sequence)
        chunk = Chunk(
            sequence, start, new_tokens, [sequence] if is_whole else [], new_slots.tolist()
        )
        if sequence.cached_tokens is None:
            sequence.cached_tokens = start
        self.stats.recomputed_tokens += max(min(chunk.stop, sequence.most_computed) - start, 0)
        plan.chunks.append(chunk)
        plan.underway.add(ahead)
        plan.budgets[sequence.user] -= len(new_tokens)
        if is_whole and not sequence.generated:
            plan.whole_prompts[sequence.prompt_key] = chunk
        return True

    def _join(self, sequence: Sequence[Owner], twin: Chunk[Owner], plan: _Plan[Owner]) -> bool:
        """Lets a sequence sample from a chunk that ends the same prompt."""
        self._hold(sequence, self.cache.share(twin.sequence.slots))
        if not self._admit(sequence, plan):
            return False
        sequence.cached_tokens = sequence.cached_tokens or twin.sequence.cached_tokens
        twin.sampling.append(sequence)
        return True

    def _is_barred(self, sequence: Sequence[Owner], plan: _Plan[Owner]) -> bool:
        """Returns whether it must not pass a sequence before it that waits for the cache."""
        if sequence.admitted:
            return False
        behind_episodes = sequence.user in plan.held_back and not sequence.history_tokens
        return (
            behind_episodes
            or sequence.max_tokens > plan.longest_admissible
            or sequence.user in plan.yielding
        )

    def _admit(self, sequence: Sequence[Owner], plan: _Plan[Owner]) -> bool:
        """Gives space in the cache to a sequence that holds its cached prefix, or else takes that prefix back."""
        if sequence.admitted:
            return True
        if sequence.num_slots < sequence.history_tokens:  # its history was evicted while it waited
            sequence.history_tokens = 0
        if len(sequence) > self.cache.limit:
            self.oversized.append(sequence)
        elif self._would_evict_episodes(sequence):
            plan.held_back.add(sequence.user)
        elif self._reserve(sequence, plan):
            self._waiting.discard(sequence)
            self._admitted[sequence] = None
            sequence.admitted = True
            return True
        else:
            # Far shorter sequences may still pass it, unless it is they that keep it waiting.
            far_shorter = (sequence.max_tokens - 1) // _FAR_LONGER
            others_are_longer = any(other.max_tokens > far_shorter for other in self._admitted)
            plan.longest_admissible = far_shorter if others_are_longer else 0
        self._hold(sequence, NO_SLOTS)
        return False

    def _would_evict_episodes(self, sequence: Sequence[Owner]) -> bool:
        """Returns whether a sequence with no cached history should wait for the user's running episodes to end.

        If all took turns in too small a cache, each would evict another's history, and every turn would compute one.
        """
        if sequence.history_tokens or sequence.generated:
            return False
        seconds = self._episodes.hold_seconds(sequence.user, device_is_idle=not self._admitted)
        if not seconds:
            return False
        between_turns = self.cache.recently_idle(sequence.user, seconds)
        in_a_turn = any(
            each.history_tokens and each.user == sequence.user for each in self._admitted
        )
        unprefilled = sum(len(each) - each.num_slots for each in [sequence, *self._admitted])
        needed = between_turns + self.cache.num_referenced + unprefilled
        return (between_turns > 0 or in_a_turn) and needed > _EPISODE_SHARE * self.cache.limit

    def _reserve(self, sequence: Sequence[Owner], plan: _Plan[Owner]) -> bool:
        """Returns whether the cache will hold a newcomer beside its peers. It may preempt far longer sequences."""
        longest_peer = _FAR_LONGER * sequence.max_tokens
        plan.forecast = plan.forecast or self._new_forecast()
        needed = len(sequence) - sequence.num_slots
        if any(other.max_tokens <= longest_peer for other in self._admitted):
            needed = plan.forecast.peak(sequence, longest_peer)
        victims = (
            victim
            for victim in plan.victims
            if victim.admitted and victim.max_tokens > longest_peer
        )
        while self.cache.num_referenced + needed > self.cache.limit:
            victim = next(victims, None)
            if victim is None:
                return False
            self._preempt(victim)
        plan.forecast.add(sequence)
        return True

    def _new_forecast(self) -> DemandForecast:
        assumed_length = self.cache.limit // min(max(self.max_sequences // 2, 1), _LEAST_BATCH)
        return DemandForecast(self._lengths, list(self._admitted), assumed_length)

    def _ensure_free(self, count: int, victims: list[Sequence[Owner]]) -> bool:
        candidates = (victim for victim in victims if victim.admitted)
        while not self.cache.ensure_free(count):
            victim = next(candidates, None)
            if victim is None:
                return False
            self._preempt(victim)
        return True

    def _preempt(self, sequence: Sequence[Owner]) -> None:
        self.stats.preemptions += 1
        sequence.most_computed = max(sequence.most_computed, sequence.num_slots)
        self._release(sequence, reusable=True)

    def _release(self, sequence: Sequence[Owner], *, reusable: bool) -> None:
        """Takes a sequence's slots, and sends it back to the queue."""
        self._batch = []
        if reusable and sequence.num_slots:
            self._insert_prefix(sequence)
        self._hold(sequence, NO_SLOTS)
        if sequence.admitted:
            sequence.admitted = False
            del self._admitted[sequence]
            self._queue(sequence)

    def _hold(self, sequence: Sequence[Owner], slots: Array) -> None:
        self.cache.release(sequence.slots)
        sequence.set_slots(slots)

    def _insert_prefix(self, sequence: Sequence[Owner]) -> None:
        tokens = sequence.tokens()[: sequence.num_slots]
        sequence.set_slots(
            self.cache.insert_prefix(sequence.version, sequence.user, tokens, sequence.slots)
        )

    def _queue(self, sequence: Sequence[Owner]) -> None:
        """Those that may pass others are in other lines, so that they are seen behind any number of them."""
        self._batch = []
        self._waiting.add(
            sequence, (*length_class(sequence), bool(sequence.history_tokens)), sequence.deadline
        )


def _decode_chunk(sequence: Sequence[Owner], token: int, slot: int) -> Chunk[Owner]:
    sequence.append_slot(slot)
    return Chunk(sequence, sequence.num_slots - 1, (token,), [sequence], (slot,))
