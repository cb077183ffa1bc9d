"""Schedules a paged KV cache: continuous batching, chunked prefill, prefix reuse and preemption."""

import math
from collections import Counter, abc
from dataclasses import dataclass, field
from typing import Generic

import numpy as np

from tinsmith.core.training import Array
from tinsmith.inference.admission import DemandForecast, EpisodeTracker, LengthHistory, length_class
from tinsmith.inference.fair_queue import FIRST_QUANTUM, WAVE_SIZE, FairQueue, interleave_users
from tinsmith.inference.radix_cache import RadixCache
from tinsmith.inference.scheduler import Scheduler
from tinsmith.inference.sequence import NO_SLOTS, PENDING_TOKEN, Chunk, Output, PrefixKey, Sequence

_PROMPT_TOKENS_PER_STEP = 32  # this many prompt tokens put a deadline off by one step
_FAR_LONGER = 4  # a sequence is far longer than another if its max_tokens is this many times more
# A prefill waits one step if another is computing this many of its next tokens, and reuses them.
_MIN_SHARED_TOKENS = 16
# While sequences wait, a decoding batch runs at most this many times before a step is planned anew.
_MAX_REPEATS = 32
# Until lengths have been observed, the forecast assumes that this many sequences fit in the cache.
# So a huge max_tokens does not make them run one at a time.
_ASSUMED_BATCH_SIZE = 64
# No new episode begins beyond this share of the cache. The rest is for histories to grow into.
_EPISODE_CACHE_SHARE = 0.7


@dataclass
class _StepPlan(Generic[Output]):
    """A step that is being planned."""

    prefill_budgets: dict[str, int]  # the prompt tokens that it can still take from each user
    # The admitted sequences that planning has yet to reach, the least urgent first.
    preemptible: list[Sequence[Output]]
    # Users who get no more of the cache, because one who has less of it is waiting.
    users_over_share: set[str]
    chunks: list[Chunk[Output]] = field(default_factory=list)
    # The chunks that end a prompt. Other sequences with that prompt can sample from them.
    finished_prompts: dict[PrefixKey, Chunk[Output]] = field(default_factory=dict)
    # For each prefill chunk, its sequence's tokens up to `_MIN_SHARED_TOKENS` past its start.
    prefixes_in_progress: set[PrefixKey] = field(default_factory=set)
    # The largest max_tokens that may still overtake a sequence which is waiting for the cache.
    max_tokens_to_overtake: float = math.inf
    # Users whose running episodes leave no space for another.
    users_at_episode_limit: set[str] = field(default_factory=set)
    forecast: DemandForecast | None = None  # made when the first admission needs it


class PagedScheduler(Scheduler[Output]):
    """Gives a step's places and the cache's slots to the sequences with the earliest deadlines.

    A sequence is *admitted* while it has space in the cache, and otherwise waits in the queue. A
    preempted one goes back to the queue, and later computes again whatever was evicted meanwhile.
    Users have equal shares of a step's sequences, of its prompt tokens and of the cache.

    For each step, call `plan`, run its chunks, call `commit`, and then append each sampled token to
    its sequence.
    """

    def __init__(self, cache: RadixCache, max_sequences: int, prefill_tokens: int) -> None:
        super().__init__(max_sequences, prefill_tokens)
        self.cache = cache
        self._admitted: dict[Sequence[Output], None] = {}  # an ordered set
        self._queue: FairQueue[Sequence[Output]] = FairQueue()  # all the other sequences
        self._sequences_per_user: Counter[str] = Counter()
        self._lengths = LengthHistory()
        self._episodes = EpisodeTracker()
        self._cache_is_contended = False  # whether the last plan left a sequence waiting for space
        # The last step's sequences, if it only decoded and nothing has changed since.
        self._repeatable_batch: list[Sequence[Output]] = []
        self._num_repeats = 0

    @property
    def token_limit(self) -> int:
        return self.cache.limit

    def __len__(self) -> int:
        return len(self._admitted) + len(self._queue)

    def add(self, sequences: list[Sequence[Output]]) -> None:
        first = sequences[0]
        prompt_key = first.prefix_key(first.prompt)
        history_tokens = self._record_arrival(first)
        self._sequences_per_user[first.user] += len(sequences)
        for index, sequence in enumerate(sequences):
            quantum = min(sequence.max_tokens, FIRST_QUANTUM)
            prompt_steps = len(sequence.prompt) / _PROMPT_TOKENS_PER_STEP
            sequence.deadline = (
                self._queue.first_deadline(index // WAVE_SIZE, quantum) + prompt_steps
            )
            sequence.prompt_key = prompt_key
            sequence.history_tokens = history_tokens
            self._enqueue(sequence)

    def remove(self, sequence: Sequence[Output], *, reusable: bool) -> None:
        if sequence.admitted or sequence in self._queue:
            self._sequences_per_user[sequence.user] -= 1
            if not self._sequences_per_user[sequence.user]:
                del self._sequences_per_user[sequence.user]
            self._lengths.record(sequence)
            self._release(sequence, reusable=reusable)
            self._queue.discard(sequence)

    def move(self, sequences: list[Sequence[Output]], version: int) -> None:
        prompt_key = version, *sequences[0].prompt_key[1:]
        for sequence in sequences:
            self._release(sequence, reusable=False)
            sequence.version = version
            sequence.prompt_key = prompt_key

    def plan(self) -> list[Chunk[Output]]:
        """Returns the next step's chunks, whose tokens have their slots already."""
        self.oversized = []
        if self._can_repeat():
            batch = self._repeatable_batch
            return self._repeat(batch, [sequence.generated[-1] for sequence in batch])
        self._free_slots_for_decoding()
        candidates, plan = self._begin_plan()
        num_planned = 0
        for sequence in candidates:
            if num_planned == self.max_sequences:
                break
            if plan.preemptible and plan.preemptible[-1] is sequence:
                plan.preemptible.pop()
            if sequence.decoding:
                num_planned += self._plan_decode(sequence, plan)
            else:
                num_planned += self._plan_prefill(sequence, plan)
        self._queue.advance_clock(num_planned, len(self))

        cache_was_contended = self._cache_is_contended
        self._cache_is_contended = plan.max_tokens_to_overtake < math.inf
        only_decodes = all(chunk.decodes for chunk in plan.chunks)
        is_repeatable = only_decodes and cache_was_contended == self._cache_is_contended
        self._repeatable_batch = [chunk.sequence for chunk in plan.chunks] if is_repeatable else []
        self._num_repeats = 0
        return plan.chunks

    def plan_ahead(self, running: list[Chunk[Output]]) -> list[Chunk[Output]]:
        batch = [chunk.sequence for chunk in running]
        if len(batch) != len(self._repeatable_batch):
            return []
        if any(len(sequence.generated) + 1 == sequence.max_tokens for sequence in batch):
            return []  # the running step samples that sequence's last token
        return self._repeat(batch, [PENDING_TOKEN] * len(batch)) if self._can_repeat() else []

    def commit(self, chunks: abc.Sequence[Chunk[Output]]) -> None:
        """Records that the chunks have run, or are queued on the device."""
        for chunk in chunks:
            if not chunk.decodes:
                for sequence in chunk.sampling or [chunk.sequence]:
                    self._insert_prefix(sequence)
            for sequence in chunk.sampling:
                if self._queue.renew_quantum(sequence, len(sequence.generated)):
                    self._num_repeats = _MAX_REPEATS  # a waiting sequence may now come first

    def undo(self, chunks: abc.Sequence[Chunk[Output]]) -> None:
        """Takes back a step that failed. Each sequence keeps what was computed for it before."""
        self._repeatable_batch = []
        for chunk in chunks:
            for sequence in {chunk.sequence, *chunk.sampling}:
                self.cache.release(sequence.slots[chunk.start :])
                sequence.set_slots(sequence.slots[: chunk.start])

    def demand(self) -> int:
        """Returns the most slots that the admitted sequences are expected to hold."""
        return self.cache.num_referenced + self._new_forecast().peak()

    def shrink(self, capacity: int) -> Array:
        """Fits into fewer slots by evicting and preempting. Returns each old slot's new number."""
        while self.cache.num_referenced > capacity:
            self._preempt(self._cheapest_victim())
        renumbered = self.cache.resize(capacity)
        for sequence in self._admitted:
            sequence.set_slots(renumbered[sequence.slots])
        return renumbered

    def discard_cache(self) -> None:
        """Empties a cache whose contents are lost. The admitted sequences are computed again."""
        for sequence in list(self._admitted):
            self._preempt(sequence)
        self.cache.evict(self.cache.capacity)

    # Planning a step.

    def _can_repeat(self) -> bool:
        """Returns whether the last decoding batch can run again, which skips planning.

        If it can, a slot has been freed for each of its sequences.
        """
        size = len(self._repeatable_batch)
        others_are_due = self._num_repeats >= _MAX_REPEATS and size < len(self)
        return (
            0 < size <= self.max_sequences and not others_are_due and self.cache.ensure_free(size)
        )

    def _repeat(self, batch: list[Sequence[Output]], tokens: list[int]) -> list[Chunk[Output]]:
        """Returns a step in which each of the sequences decodes its token from `tokens`."""
        self._num_repeats += 1
        self._queue.advance_clock(len(batch), len(self))
        slots = self.cache.allocate(len(batch)).tolist()
        return list(map(_decode_chunk, batch, tokens, slots))

    def _begin_plan(self) -> tuple[list[Sequence[Output]], _StepPlan[Output]]:
        """Returns the candidates for the next step, the most urgent first, and an empty plan."""
        candidates = self._queue.candidates(self._admitted, self.max_sequences)
        prefilling_users = set(self._sequences_per_user)
        users_over_share: set[str] = set()
        if len(self._sequences_per_user) > 1:
            admitted_per_user = Counter(sequence.user for sequence in self._admitted)
            candidates.sort(key=lambda sequence: admitted_per_user.get(sequence.user, 0))
            candidates = interleave_users(candidates)
            users_over_share = self._users_over_share(admitted_per_user)
            prefilling_users = {sequence.user for sequence in candidates if not sequence.decoding}
            prefilling_users -= users_over_share
        budget = max(self.prefill_tokens // max(len(prefilling_users), 1), 1)
        prefill_budgets = dict.fromkeys(self._sequences_per_user, budget)
        preemptible = [sequence for sequence in reversed(candidates) if sequence.admitted]
        return candidates, _StepPlan(prefill_budgets, preemptible, users_over_share)

    def _users_over_share(self, admitted_per_user: Counter[str]) -> set[str]:
        """Returns the users with more admitted sequences than one who is waiting for the cache."""
        if not self._cache_is_contended:
            return set()
        waiting_users = [
            user
            for user, count in self._sequences_per_user.items()
            if admitted_per_user[user] < count
        ]
        fewest = min((admitted_per_user[user] for user in waiting_users), default=math.inf)
        return {user for user, count in admitted_per_user.items() if count > fewest}

    def _plan_decode(self, sequence: Sequence[Output], plan: _StepPlan[Output]) -> bool:
        """Adds a sequence's next token to the step, and returns whether there was a slot for it."""
        if not self._ensure_free(1, plan.preemptible):
            self._preempt(sequence)
            return False
        slot = int(self.cache.allocate(1)[0])
        plan.chunks.append(_decode_chunk(sequence, sequence.generated[-1], slot))
        return True

    def _plan_prefill(self, sequence: Sequence[Output], plan: _StepPlan[Output]) -> bool:
        """Adds a sequence's next uncached tokens to the step, and returns whether it could."""
        can_share_prompt = not sequence.generated and sequence.score_from is None
        same_prompt = plan.finished_prompts.get(sequence.prompt_key) if can_share_prompt else None
        budget = plan.prefill_budgets[sequence.user]
        if not (same_prompt or budget) or self._must_wait(sequence, plan):
            return False
        if same_prompt:
            return self._share_prompt(sequence, same_prompt, plan)

        # The last token always runs, because the cache holds no logits. A sequence in the middle of
        # its prefill has inserted all its slots, so the match is never shorter than what it holds.
        tokens = sequence.tokens()
        match_stop = -1 if sequence.score_from is None else sequence.score_from
        matched_slots = self.cache.match_prefix(
            sequence.version, sequence.user, tokens[:match_stop]
        )
        self._replace_slots(sequence, matched_slots)
        start = sequence.num_slots

        # If this step already computes the next tokens for another sequence, wait and reuse them.
        shared_stop = start + _MIN_SHARED_TOKENS
        prefix_key = sequence.prefix_key(tokens[:shared_stop])
        may_reuse = sequence.score_from is None or shared_stop <= sequence.score_from
        if may_reuse and prefix_key in plan.prefixes_in_progress:
            if not sequence.admitted:
                self._replace_slots(sequence, NO_SLOTS)
            return False

        if not self._admit(sequence, plan):
            return False
        new_tokens = tokens[start : start + budget].tolist()
        if not self._ensure_free(len(new_tokens), plan.preemptible):
            self._preempt(sequence)
            return False
        self._add_prefill_chunk(sequence, new_tokens, plan)
        plan.prefixes_in_progress.add(prefix_key)
        return True

    def _add_prefill_chunk(
        self, sequence: Sequence[Output], tokens: list[int], plan: _StepPlan[Output]
    ) -> None:
        start = sequence.num_slots
        slots = self.cache.allocate(len(tokens))
        sequence.set_slots(np.concatenate([sequence.slots, slots]))
        is_last_chunk = sequence.num_slots == len(sequence)
        chunk = Chunk(sequence, start, tokens, [sequence] if is_last_chunk else [], slots.tolist())
        if sequence.cached_tokens is None:
            sequence.cached_tokens = start
        self.stats.recomputed_tokens += max(min(chunk.stop, sequence.max_computed) - start, 0)
        plan.chunks.append(chunk)
        plan.prefill_budgets[sequence.user] -= len(tokens)
        if is_last_chunk and not sequence.generated:
            plan.finished_prompts[sequence.prompt_key] = chunk

    def _share_prompt(
        self, sequence: Sequence[Output], chunk: Chunk[Output], plan: _StepPlan[Output]
    ) -> bool:
        """Lets a sequence sample from a chunk that ends the same prompt, if it can be admitted."""
        self._replace_slots(sequence, self.cache.share(chunk.sequence.slots))
        if not self._admit(sequence, plan):
            return False
        sequence.cached_tokens = sequence.cached_tokens or chunk.sequence.cached_tokens
        chunk.sampling.append(sequence)
        return True

    # Admission.

    def _record_arrival(self, sequence: Sequence[Output]) -> int:
        """Notes a new request. Returns its cached history's length if it continues an episode."""
        history = self.cache.find_history(sequence.version, sequence.user, sequence.prompt[:-1])
        cached_tokens, pause_seconds = history or (0, 0.0)
        new_tokens = len(sequence.prompt) - 1 - cached_tokens
        # A later turn is a prompt that is mostly, but not wholly, an earlier sequence.
        continues_episode = 0 < new_tokens < cached_tokens and sequence.score_from is None
        self._episodes.record(sequence.user, pause_seconds if continues_episode else None)
        return cached_tokens if continues_episode else 0

    def _must_wait(self, sequence: Sequence[Output], plan: _StepPlan[Output]) -> bool:
        """Returns whether a sequence must stay behind an earlier one that waits for the cache."""
        if sequence.admitted:
            return False
        begins_episode = not sequence.history_tokens
        return (
            (begins_episode and sequence.user in plan.users_at_episode_limit)
            or sequence.max_tokens > plan.max_tokens_to_overtake
            or sequence.user in plan.users_over_share
        )

    def _admit(self, sequence: Sequence[Output], plan: _StepPlan[Output]) -> bool:
        """Tries to admit a sequence, and returns whether it is admitted.

        The caller has given it the slots of its cached prefix. They are released if it must wait.
        """
        if sequence.admitted:
            return True
        if sequence.num_slots < sequence.history_tokens:  # its history was evicted while it waited
            sequence.history_tokens = 0
        if len(sequence) > self.cache.limit:
            self.oversized.append(sequence)
        elif self._would_evict_episodes(sequence):
            plan.users_at_episode_limit.add(sequence.user)
        elif self._reserve(sequence, plan):
            self._queue.discard(sequence)
            self._admitted[sequence] = None
            sequence.admitted = True
            return True
        else:
            # Far shorter sequences may still overtake it, unless it is they that keep it waiting.
            far_shorter = (sequence.max_tokens - 1) // _FAR_LONGER
            others_are_longer = any(other.max_tokens > far_shorter for other in self._admitted)
            plan.max_tokens_to_overtake = far_shorter if others_are_longer else 0
        self._replace_slots(sequence, NO_SLOTS)
        return False

    def _would_evict_episodes(self, sequence: Sequence[Output]) -> bool:
        """Returns whether a sequence with no cached history should wait for episodes to end.

        If too many episodes shared the cache, each would evict another's history, and every turn
        would have to compute its history again.
        """
        if sequence.history_tokens or sequence.generated:
            return False
        seconds = self._episodes.hold_seconds(sequence.user, device_is_idle=not self._admitted)
        if not seconds:
            return False
        slots_between_turns = self.cache.recently_idle(sequence.user, seconds)
        has_episodes = slots_between_turns > 0 or any(
            other.history_tokens and other.user == sequence.user for other in self._admitted
        )
        unprefilled = sum(len(each) - each.num_slots for each in [sequence, *self._admitted])
        needed = slots_between_turns + self.cache.num_referenced + unprefilled
        return has_episodes and needed > _EPISODE_CACHE_SHARE * self.cache.limit

    def _reserve(self, sequence: Sequence[Output], plan: _StepPlan[Output]) -> bool:
        """Makes space for a new sequence in the plan's forecast, and returns whether it could.

        The cache must hold the sequence and its peers as they grow. Its peers are the sequences
        that are not far longer. Those that are far longer are preempted if need be.
        """
        peer_max_tokens = _FAR_LONGER * sequence.max_tokens
        plan.forecast = plan.forecast or self._new_forecast()
        needed = len(sequence) - sequence.num_slots
        if any(other.max_tokens <= peer_max_tokens for other in self._admitted):
            needed = plan.forecast.peak(sequence, peer_max_tokens)
        victims = (
            other
            for other in plan.preemptible
            if other.admitted and other.max_tokens > peer_max_tokens
        )
        while self.cache.num_referenced + needed > self.cache.limit:
            victim = next(victims, None)
            if victim is None:
                return False
            self._preempt(victim)
        plan.forecast.add(sequence)
        return True

    def _new_forecast(self) -> DemandForecast:
        batch_size = min(max(self.max_sequences // 2, 1), _ASSUMED_BATCH_SIZE)
        assumed_length = self.cache.limit // batch_size
        return DemandForecast(self._lengths, list(self._admitted), assumed_length)

    # Preemption, and the slots of a sequence.

    def _free_slots_for_decoding(self) -> None:
        """Preempts sequences until there is a free slot for each sequence of a step."""
        while len(self._admitted) > 1:
            if self.cache.ensure_free(min(len(self._admitted), self.max_sequences)):
                return
            self._preempt(self._cheapest_victim())

    def _cheapest_victim(self) -> Sequence[Output]:
        """Returns the sequence to preempt.

        Among the users with the most admitted sequences, the latest deadline picks a length class.
        The victim is the sequence in that class that has generated least, so least work is lost.
        """
        admitted_per_user = Counter(sequence.user for sequence in self._admitted)
        least_urgent = max(
            self._admitted,
            key=lambda sequence: (admitted_per_user[sequence.user], sequence.deadline),
        )
        victim_class = length_class(least_urgent)
        similar = (
            sequence for sequence in self._admitted if length_class(sequence) == victim_class
        )
        return min(similar, key=lambda sequence: len(sequence.generated))

    def _ensure_free(self, count: int, preemptible: list[Sequence[Output]]) -> bool:
        """Evicts and then preempts until `count` slots are free, and returns whether they are."""
        victims = (sequence for sequence in preemptible if sequence.admitted)
        while not self.cache.ensure_free(count):
            victim = next(victims, None)
            if victim is None:
                return False
            self._preempt(victim)
        return True

    def _preempt(self, sequence: Sequence[Output]) -> None:
        self.stats.preemptions += 1
        sequence.max_computed = max(sequence.max_computed, sequence.num_slots)
        self._release(sequence, reusable=True)

    def _release(self, sequence: Sequence[Output], *, reusable: bool) -> None:
        """Takes a sequence's slots, and sends it back to the queue.

        If they are `reusable`, they stay in the cache as an idle prefix.
        """
        self._repeatable_batch = []
        if reusable and sequence.num_slots:
            self._insert_prefix(sequence)
        self._replace_slots(sequence, NO_SLOTS)
        if sequence.admitted:
            sequence.admitted = False
            del self._admitted[sequence]
            self._enqueue(sequence)

    def _replace_slots(self, sequence: Sequence[Output], slots: Array) -> None:
        self.cache.release(sequence.slots)
        sequence.set_slots(slots)

    def _insert_prefix(self, sequence: Sequence[Output]) -> None:
        """Puts a sequence's computed tokens in the radix tree, where others can match them."""
        tokens = sequence.tokens()[: sequence.num_slots]
        slots = self.cache.insert_prefix(sequence.version, sequence.user, tokens, sequence.slots)
        sequence.set_slots(slots)

    def _enqueue(self, sequence: Sequence[Output]) -> None:
        self._repeatable_batch = []
        # Planning sees only the front of each line. Short sequences and later turns of episodes may
        # overtake others, so they have lines of their own, where no backlog hides them.
        line = *length_class(sequence), bool(sequence.history_tokens)
        self._queue.add(sequence, line)


def _decode_chunk(sequence: Sequence[Output], token: int, slot: int) -> Chunk[Output]:
    sequence.append_slot(slot)
    return Chunk(sequence, sequence.num_slots - 1, (token,), [sequence], (slot,))
