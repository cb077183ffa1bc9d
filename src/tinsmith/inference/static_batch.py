"""Schedules the fallback path, on which a model keeps its own `transformers` cache.

That cache is a padded rectangle with a row for each sequence, so all the chunks of a step must have
the same number of tokens.
"""

import itertools
import weakref
from collections import abc, defaultdict
from dataclasses import dataclass, field
from typing import Any, Generic

from tinsmith.inference.fair_queue import FIRST_QUANTUM, WAVE_SIZE, FairQueue, interleave_users
from tinsmith.inference.scheduler import Scheduler
from tinsmith.inference.sequence import Chunk, Output, PrefixKey, Sequence

# Joining caches may add this much padding to each row. Beyond that, it may fill half of the result.
_FREE_PADDING_TOKENS = 128


@dataclass(frozen=True, eq=False)
class SharedCache:
    """A cache of the model's, which one or more batches use. Its shorter rows are left-padded."""

    state: Any  # the `transformers` cache object
    rows: int
    width: int  # in tokens


@dataclass(eq=False)
class StaticBatch(Generic[Output]):
    """Sequences with one prompt, version and user, which advance together.

    Batches that share a cache advance together too.
    """

    sequences: list[Sequence[Output]]
    deadline: float  # for this and `quantum_end`, see `Schedulable`
    quantum_end: int = FIRST_QUANTUM
    last_step: int = -1  # the number of the step that last ran it
    cache: SharedCache | None = None
    num_computed: int = 0  # the tokens of each sequence that are in the cache
    cache_rows: dict[Sequence[Output], int] = field(default_factory=dict)

    @property
    def user(self) -> str:
        return self.sequences[0].user

    @property
    def version(self) -> int:
        return self.sequences[0].version

    @property
    def length(self) -> int:
        return len(self.sequences[0])

    @property
    def decoding(self) -> bool:
        return bool(self.sequences[0].generated) and self.num_computed == self.length - 1

    def cache_row(self, sequence: Sequence[Output]) -> int:
        """Returns a sequence's row. Until a token has been sampled, row 0 serves them all."""
        return self.cache_rows.get(sequence, 0)

    def drop_cache(self) -> None:
        self.cache = None
        self.num_computed = 0
        self.cache_rows = {}


class StaticBatchScheduler(Scheduler[Output]):
    """Gives the cache's memory to the batches with the earliest deadlines.

    A batch that has memory is *resident*, and the residents are run in rotation. Users have equal
    shares of that memory and of the steps.

    For each step, call `plan`, run its chunks on the `source_caches`, and call `record`.
    """

    def __init__(
        self,
        capacity: int,
        max_sequences: int,
        prefill_tokens: int,
        *,
        fixed_state_tokens: int = 0,
        can_join_caches: bool = False,
    ) -> None:
        """`capacity` is the cache's memory, in tokens.

        `fixed_state_tokens` is the memory, also in tokens, that a sequence takes whatever its
        length, as for the state of linear attention. `can_join_caches` says that the model's caches
        can be concatenated. Decoding batches of one version, of any user, can then share a step.
        """
        super().__init__(max_sequences, prefill_tokens)
        self._capacity = capacity
        self._fixed_state_tokens = fixed_state_tokens
        self._can_join_caches = can_join_caches
        self._batches: dict[Sequence[Output], StaticBatch[Output]] = {}
        self._residents: list[StaticBatch[Output]] = []  # as of the last step
        self._queue: FairQueue[StaticBatch[Output]] = FairQueue()  # all the other batches
        self._newest_by_prompt: weakref.WeakValueDictionary[PrefixKey, StaticBatch[Output]] = (
            weakref.WeakValueDictionary()
        )
        self._num_steps = 0
        self._last_step_by_user: dict[str, int] = {}

    @property
    def token_limit(self) -> int:
        return self._capacity

    def __len__(self) -> int:
        return len(self._batches)

    def add(self, sequences: list[Sequence[Output]]) -> None:
        """Queues one request's sequences. Each must fit in the cache alone, at its full length."""
        first = sequences[0]
        prompt_key = first.prefix_key(first.prompt)
        batch_size = min(self.max_sequences, WAVE_SIZE)
        open_batch = self._unstarted_batch(prompt_key) if first.score_from is None else None
        if open_batch and len(open_batch.sequences) + len(sequences) <= batch_size:
            open_batch.sequences += sequences
            self._batches.update(dict.fromkeys(sequences, open_batch))
            return
        for wave, start in enumerate(range(0, len(sequences), batch_size)):
            batch = StaticBatch(
                sequences[start : start + batch_size], self._queue.first_deadline(wave)
            )
            self._newest_by_prompt[prompt_key] = batch
            self._enqueue(batch)

    def remove(self, sequence: Sequence[Output], *, reusable: bool) -> None:
        batch = self._batches.pop(sequence, None)
        if batch is None:
            return
        batch.sequences.remove(sequence)
        batch.cache_rows.pop(sequence, None)
        if not batch.sequences:
            self._queue.discard(batch)
        if not (reusable and batch.sequences):
            batch.drop_cache()

    def move(self, sequences: list[Sequence[Output]], version: int) -> None:
        moved_from: defaultdict[StaticBatch[Output], list[Sequence[Output]]] = defaultdict(list)
        for sequence in sequences:
            sequence.version = version
            if sequence in self._batches:
                moved_from[self._batches[sequence]].append(sequence)
                self.remove(sequence, reusable=True)
        for old, moved in moved_from.items():
            self._enqueue(StaticBatch(moved, old.deadline, old.quantum_end, old.last_step))

    def plan(self) -> list[Chunk[Output]]:
        """Returns the next step: a chunk for each row of the model's input, all of one length."""
        if not self._batches:
            return []
        running = [batch for batch in self._residents if batch.sequences]
        num_batches = len(running) + len(self._queue)
        candidates = self._queue.candidates(running, self.max_sequences)
        candidates = interleave_users(candidates, lambda batch: len(batch.sequences))
        self._residents = self._choose_residents(candidates)

        # The user who has waited longest steps next, with their batch that has waited longest.
        leader = min(
            self._residents,
            key=lambda batch: (self._last_step_by_user.get(batch.user, -1), batch.last_step),
        )
        can_join = self._can_join_caches and leader.decoding
        groups = self._groups_decoding_with(leader) if can_join else [[leader]]
        batches = list(itertools.chain.from_iterable(groups))
        self._last_step_by_user[leader.user] = self._num_steps
        self._queue.advance_clock(len(batches), num_batches)
        for batch in batches:
            batch.last_step = self._num_steps
            self._queue.renew_quantum(batch, len(batch.sequences[0].generated))
        self._num_steps += 1

        # Chunks keep their rows' order, so a cache is rearranged only if sequences come or go.
        chunks = []
        for group in groups:
            group_chunks = [chunk for batch in group for chunk in self._chunks_of(batch)]
            chunks += sorted(group_chunks, key=self._cache_row)
        return chunks

    def source_caches(
        self, chunks: abc.Sequence[Chunk[Output]]
    ) -> list[tuple[SharedCache, list[int]]]:
        """Returns the caches that the chunks continue, with their rows. A new prompt has none."""
        sources = []
        runs = itertools.groupby(chunks, lambda chunk: self._batches[chunk.sequence].cache)
        for cache, run in runs:
            if cache:
                sources.append((cache, [self._cache_row(chunk) for chunk in run]))
        return sources

    def record(self, state: object, chunks: abc.Sequence[Chunk[Output]]) -> None:
        """Records that the chunks have run, and the model's cache `state` has a row for each."""
        cache = SharedCache(state, len(chunks), max(chunk.stop for chunk in chunks))
        for row, chunk in enumerate(chunks):
            batch = self._batches[chunk.sequence]
            batch.cache = cache
            batch.num_computed = chunk.stop
            batch.cache_rows[chunk.sequence] = row

    def undo(self, chunks: abc.Sequence[Chunk[Output]]) -> None:
        """Takes back a step that failed. It may have changed its caches, so they are dropped."""
        for chunk in chunks:
            if chunk.sequence in self._batches:
                self._batches[chunk.sequence].drop_cache()

    def _unstarted_batch(self, prompt_key: PrefixKey) -> StaticBatch[Output] | None:
        """Returns the newest batch with this prompt, if it has yet to sample a token."""
        batch = self._newest_by_prompt.get(prompt_key)
        if batch is None or not batch.sequences or batch.sequences[0].generated:
            return None
        version, _, _ = prompt_key
        return batch if batch.version == version else None

    def _choose_residents(self, candidates: list[StaticBatch[Output]]) -> list[StaticBatch[Output]]:
        """Returns the first candidates that fit together, and preempts the others."""
        self._split_until_it_fits(candidates[0])
        residents: list[StaticBatch[Output]] = []
        num_tokens = 0
        num_sequences = 0
        for batch in candidates:
            num_tokens += self._padded_tokens(batch)
            num_sequences += len(batch.sequences)
            if not residents or self._fits(num_tokens, num_sequences):
                residents.append(batch)
                self._queue.discard(batch)
            elif batch not in self._queue:
                self.stats.preemptions += batch.num_computed > 0
                batch.drop_cache()
                self._enqueue(batch)
        return residents

    def _split_until_it_fits(self, batch: StaticBatch[Output]) -> None:
        """Sends half of a batch back to the queue, again and again, until the rest fits alone."""
        while len(batch.sequences) > 1:
            if self._fits(self._padded_tokens(batch), len(batch.sequences)):
                return
            half = len(batch.sequences) // 2
            self._enqueue(StaticBatch(batch.sequences[-half:], batch.deadline, batch.quantum_end))
            del batch.sequences[-half:]

    def _groups_decoding_with(self, leader: StaticBatch[Output]) -> list[list[StaticBatch[Output]]]:
        """Returns the batches that decode in the leader's step, grouped by their present cache.

        Another cache joins the leader's if the padding that this adds fits and is modest.
        """
        by_cache: dict[SharedCache | None, list[StaticBatch[Output]]] = {leader.cache: []}
        for batch in self._residents:
            if batch.decoding and batch.version == leader.version:
                by_cache.setdefault(batch.cache, []).append(batch)
        groups: list[list[StaticBatch[Output]]] = []
        # These describe the joined cache so far. It is `num_rows` by `width` tokens, of which
        # `unpadded` are real. The memory `available` to it includes that of the caches it replaces.
        available = self._capacity - sum(map(self._padded_tokens, self._residents))
        num_rows = width = unpadded = 0
        for group in by_cache.values():
            new_num_rows = num_rows + sum(len(batch.sequences) for batch in group)
            new_width = max(width, *map(self._row_tokens, group))
            new_unpadded = unpadded + sum(
                len(batch.sequences) * self._row_tokens(batch) for batch in group
            )
            new_available = available + sum(map(self._padded_tokens, group))
            modest_size = 2 * new_unpadded + _FREE_PADDING_TOKENS * new_num_rows
            if not groups or new_num_rows * new_width <= min(new_available, modest_size):
                groups.append(group)
                num_rows = new_num_rows
                width = new_width
                unpadded = new_unpadded
                available = new_available
        return groups

    def _chunks_of(self, batch: StaticBatch[Output]) -> list[Chunk[Output]]:
        """Returns a batch's next chunks: one for its prompt, and later one for each sequence."""
        has_sampled = bool(batch.sequences[0].generated)
        row_sequences = batch.sequences if has_sampled else batch.sequences[:1]
        start = batch.num_computed
        stop = min(batch.length, start + max(self.prefill_tokens // len(row_sequences), 1))
        chunks = []
        for sequence in row_sequences:
            sampling = []
            if stop == len(sequence):
                sampling = [sequence] if has_sampled else list(batch.sequences)
            chunks.append(Chunk(sequence, start, sequence.token_range(start, stop), sampling))
        return chunks

    def _fits(self, num_tokens: int, num_sequences: int) -> bool:
        return num_tokens <= self._capacity and num_sequences <= self.max_sequences

    def _row_tokens(self, batch: StaticBatch[Output]) -> int:
        """Returns how much of the capacity one of a batch's sequences takes, without padding."""
        return batch.length + self._fixed_state_tokens

    def _padded_tokens(self, batch: StaticBatch[Output]) -> int:
        """Returns how much of the capacity a batch takes, with the padding in its present cache."""
        padding = batch.cache.width - batch.num_computed if batch.cache else 0
        return len(batch.sequences) * (self._row_tokens(batch) + padding)

    def _cache_row(self, chunk: Chunk[Output]) -> int:
        return self._batches[chunk.sequence].cache_row(chunk.sequence)

    def _enqueue(self, batch: StaticBatch[Output]) -> None:
        self._batches.update(dict.fromkeys(batch.sequences, batch))
        self._queue.add(batch, line=batch.user)
