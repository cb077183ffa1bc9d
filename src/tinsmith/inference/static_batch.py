"""Schedules sampling for a model that keeps its own cache, where every row of a step takes as many tokens."""

import itertools
import weakref
from collections import abc, defaultdict
from dataclasses import dataclass, field
from typing import Any, Generic

from tinsmith.core.sampling import SamplerStats
from tinsmith.inference.fair_queue import WaitQueue, interleave
from tinsmith.inference.sequence import FIRST_QUANTUM, QUANTUM_GROWTH, Chunk, Owner, Sequence

_MAX_SEQUENCES = 32
_FREE_PADDING = 128  # tokens for each row. Beyond that, padding may take up to half of a cache.


@dataclass(frozen=True, eq=False)
class SharedCache:
    """One of the model's caches. Rows end together, so the shorter are padded on the left."""

    state: Any
    rows: int
    width: int


@dataclass(eq=False)
class StaticBatch(Generic[Owner]):
    """Sequences with one prompt, version and user, which advance together. So do the batches that share a cache."""

    sequences: list[Sequence[Owner]]
    deadline: float
    quantum_end: int = FIRST_QUANTUM
    last_step: int = -1
    cache: SharedCache | None = None
    computed: int = 0  # tokens in each of its rows
    rows: dict[Sequence[Owner], int] = field(default_factory=dict)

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
        return bool(self.sequences[0].generated) and self.computed == self.length - 1

    def row(self, sequence: Sequence[Owner]) -> int:
        """Until a token has been drawn, the first row serves them all."""
        return self.rows.get(sequence, 0)

    def forget(self) -> None:
        self.cache, self.computed, self.rows = None, 0, {}


class StaticBatchScheduler(Generic[Owner]):
    """Users take steps in turn, and so do each user's batches that fit in memory.

    Users have equal shares of that memory, and within a share the earliest deadline is given it first. If the model's
    caches can be joined, a batch that decodes takes along the others of its version, whoever's they are.
    """

    def __init__(
        self,
        capacity: int,
        max_sequences: int,
        prefill_tokens: int,
        *,
        sequence_tokens: int = 0,
        joins: bool = False,
    ) -> None:
        """A sequence's state of fixed size takes as much of the `capacity` as `sequence_tokens` tokens."""
        self.max_sequences = max_sequences
        self.prefill_tokens = prefill_tokens
        self._capacity = capacity
        self._sequence_tokens = sequence_tokens
        self._joins = joins
        self._batches: dict[Sequence[Owner], StaticBatch[Owner]] = {}
        self._residents: list[StaticBatch[Owner]] = []  # in the last step
        self._waiting: WaitQueue[StaticBatch[Owner]] = WaitQueue()  # all of the others
        self._newest: weakref.WeakValueDictionary[tuple[int, str, bytes], StaticBatch[Owner]] = (
            weakref.WeakValueDictionary()
        )
        self._steps = 0
        self._last_steps: dict[str, int] = {}  # of each user
        self._clock = 0.0  # advances by one when every batch could have had a step
        self.stats = SamplerStats()

    def __len__(self) -> int:
        return len(self._batches)

    def add(self, sequences: list[Sequence[Owner]]) -> None:
        """Queues one request's sequences. Each must fit alone, at its full length."""
        first, size = sequences[0], min(self.max_sequences, _MAX_SEQUENCES)
        key = first.version, first.user, first.prompt.tobytes()
        twin = self._newest.get(key) if first.score_from is None else None
        waiting = (
            twin
            and twin.sequences
            and not twin.sequences[0].generated
            and twin.version == first.version
        )
        if twin and waiting and len(twin.sequences) + len(sequences) <= size:
            twin.sequences += sequences
            self._batches.update(dict.fromkeys(sequences, twin))
            return
        for start in range(0, len(sequences), size):
            batch = StaticBatch(
                list(sequences[start : start + size]),
                self._clock + FIRST_QUANTUM * (1 + start // size),
            )
            self._newest[key] = batch
            self._enrol(batch)

    def remove(self, sequence: Sequence[Owner], *, reusable: bool) -> None:
        """Ends a sequence. Pass `reusable=False` if its last step may have stopped half way."""
        if batch := self._batches.pop(sequence, None):
            batch.sequences.remove(sequence)
            batch.rows.pop(sequence, None)
            if not batch.sequences:
                self._waiting.discard(batch)
            if not (reusable and batch.sequences):
                batch.forget()

    def move(self, sequences: list[Sequence[Owner]], version: int) -> None:
        """Changes the weights of one request's sequences, whose tokens so far are then computed again."""
        leaving: defaultdict[StaticBatch[Owner], list[Sequence[Owner]]] = defaultdict(list)
        for sequence in sequences:
            sequence.version = version
            if sequence in self._batches:
                leaving[self._batches[sequence]].append(sequence)
                self.remove(sequence, reusable=True)
        for old, own in leaving.items():
            self._enrol(StaticBatch(own, old.deadline, old.quantum_end, old.last_step))

    def plan(self) -> list[Chunk[Owner]]:
        """The next step: a chunk for each row of the batch, all of one length. Run it on `sources`, then `record`."""
        if not self._batches:
            return []
        staying = [batch for batch in self._residents if batch.sequences]
        batches, newcomers = (
            len(staying) + len(self._waiting),
            self._waiting.front(self.max_sequences, _MAX_SEQUENCES),
        )
        queue = sorted([*staying, *newcomers], key=lambda batch: batch.deadline)
        resident = self._residents = self._resident(
            interleave(queue, lambda batch: len(batch.sequences))
        )
        leader = min(
            resident, key=lambda batch: (self._last_steps.get(batch.user, -1), batch.last_step)
        )
        groups = self._company(leader, resident) if self._joins and leader.decoding else [[leader]]
        self._last_steps[leader.user] = self._steps
        self._clock += sum(map(len, groups)) / batches
        for batch in itertools.chain(*groups):
            batch.last_step = self._steps
            if len(batch.sequences[0].generated) >= batch.quantum_end:
                quantum = QUANTUM_GROWTH * batch.quantum_end
                batch.deadline, batch.quantum_end = (
                    self._clock + quantum,
                    batch.quantum_end + quantum,
                )
        self._steps += 1
        # In the order of their rows, so that a cache is rearranged only when sequences come or go.
        by_cache = ([chunk for batch in group for chunk in self._chunks(batch)] for group in groups)
        return [chunk for chunks in by_cache for chunk in sorted(chunks, key=self._row)]

    def sources(self, chunks: abc.Sequence[Chunk[Owner]]) -> list[tuple[SharedCache, list[int]]]:
        """The rows that the chunks carry on from, in order. There are none at the start of a prompt."""
        runs = itertools.groupby(chunks, lambda chunk: self._batches[chunk.sequence].cache)
        return [(cache, list(map(self._row, run))) for cache, run in runs if cache]

    def record(self, state: object, chunks: abc.Sequence[Chunk[Owner]]) -> None:
        """The chunks have run, and `state` has a row for each."""
        cache = SharedCache(state, len(chunks), max(chunk.stop for chunk in chunks))
        for row, chunk in enumerate(chunks):
            batch = self._batches[chunk.sequence]
            batch.cache, batch.computed, batch.rows[chunk.sequence] = cache, chunk.stop, row

    def undo(self, chunks: abc.Sequence[Chunk[Owner]]) -> None:
        """Takes back a step that failed. It may have changed its caches, so their tokens are computed again."""
        for chunk in chunks:
            if batch := self._batches.get(chunk.sequence):
                batch.forget()

    def _chunks(self, batch: StaticBatch[Owner]) -> list[Chunk[Owner]]:
        first, start = batch.sequences[0], batch.computed
        rows = (
            [(sequence, [sequence]) for sequence in batch.sequences]
            if first.generated
            else [(first, list(batch.sequences))]
        )
        stop = min(len(first), start + max(self.prefill_tokens // len(rows), 1))
        return [
            Chunk(
                sequence,
                start,
                sequence.token_range(start, stop),
                ends if stop == len(sequence) else [],
            )
            for sequence, ends in rows
        ]

    def _company(
        self, leader: StaticBatch[Owner], resident: list[StaticBatch[Owner]]
    ) -> list[list[StaticBatch[Owner]]]:
        """The batches that decode with the leader, by cache. Caches are joined if the padding fits and is modest."""
        by_cache: dict[SharedCache | None, list[StaticBatch[Owner]]] = {leader.cache: []}
        for batch in resident:
            if batch.decoding and batch.version == leader.version:
                by_cache.setdefault(batch.cache, []).append(batch)
        groups: list[list[StaticBatch[Owner]]] = []
        spare = self._capacity - sum(map(self._size, resident))
        rows = width = needed = 0
        for group in by_cache.values():
            new_rows = rows + sum(len(batch.sequences) for batch in group)
            new_width = max(width, *(batch.length + self._sequence_tokens for batch in group))
            new_needed = needed + sum(
                len(batch.sequences) * (batch.length + self._sequence_tokens) for batch in group
            )
            new_spare = spare + sum(map(self._size, group))
            if not groups or new_rows * new_width <= min(
                new_spare, 2 * new_needed + _FREE_PADDING * new_rows
            ):
                groups.append(group)
                rows, width, needed, spare = new_rows, new_width, new_needed, new_spare
        return groups

    def _resident(self, queue: list[StaticBatch[Owner]]) -> list[StaticBatch[Owner]]:
        first = queue[0]
        while not self._fits(self._size(first), len(first.sequences)) and (
            half := len(first.sequences) // 2
        ):
            self._enrol(StaticBatch(first.sequences[-half:], first.deadline, first.quantum_end))
            del first.sequences[-half:]
        resident: list[StaticBatch[Owner]] = []
        tokens = sequences = 0
        for batch in queue:
            tokens, sequences = tokens + self._size(batch), sequences + len(batch.sequences)
            if not resident or self._fits(tokens, sequences):
                resident.append(batch)
                self._waiting.discard(batch)
            elif batch not in self._waiting:
                self.stats.preemptions += batch.computed > 0
                batch.forget()
                self._enrol(batch)
        return resident

    def _fits(self, tokens: int, sequences: int) -> bool:
        return tokens <= self._capacity and sequences <= self.max_sequences

    def _size(self, batch: StaticBatch[Owner]) -> int:
        padding = batch.cache.width - batch.computed if batch.cache else 0
        return len(batch.sequences) * (batch.length + padding + self._sequence_tokens)

    def _row(self, chunk: Chunk[Owner]) -> int:
        return self._batches[chunk.sequence].row(chunk.sequence)

    def _enrol(self, batch: StaticBatch[Owner]) -> None:
        self._batches.update(dict.fromkeys(batch.sequences, batch))
        self._waiting.add(batch, batch.user, batch.deadline)
