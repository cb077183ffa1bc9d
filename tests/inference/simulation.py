"""Runs the paged scheduler on a toy model whose slots record the prefix computed into each."""

import numpy as np

from tinsmith.inference.paged_batch import TableRows, TileSizes, plan_paged_batch
from tinsmith.inference.paged_scheduler import PagedScheduler
from tinsmith.inference.radix_cache import RadixCache
from tinsmith.inference.sequence import Sequence


class Simulation:
    """A sampler whose steps take 20 ms each, and which checks every row's keys if `checked`.

    A sequence's `output` is the length at which it stops by itself, if it does.
    """

    def __init__(self, capacity=4096, max_sequences=64, prefill_tokens=256, *, checked=True):
        self.cache = RadixCache(capacity, self._grow, clock=lambda: 0.02 * self.steps)
        self.scheduler = PagedScheduler(self.cache, max_sequences, prefill_tokens)
        self.rng = np.random.default_rng(0)
        self.steps = self.computed = 0
        self.finished = {}
        self._capacity = capacity
        self._checked = checked
        self._memory = {}
        self._table = {}
        self._table_rows = TableRows(max_sequences)

    def add(self, prompt, length, samples=1, version=1, user="", stops_at=None):
        sequences = [
            Sequence(each, version, prompt, length, user) for each in stops_at or [None] * samples
        ]
        self.scheduler.add(sequences)
        return sequences

    def step(self):
        chunks = sorted(self.scheduler.plan(), key=lambda chunk: chunk.sequence.prompt_slot)
        if self._checked and chunks:
            self._compute(chunks)
        self.scheduler.commit(chunks)
        self.steps += 1
        self.computed += sum(len(chunk.tokens) for chunk in chunks)
        sampling = [sequence for chunk in chunks for sequence in chunk.sampling]
        for sequence, token in zip(
            sampling, self.rng.integers(3, size=len(sampling)).tolist(), strict=True
        ):
            sequence.generated.append(token)
            if len(sequence.generated) in (sequence.max_tokens, sequence.output):
                self.scheduler.remove(sequence, reusable=True)
                self.finished[sequence] = self.steps

    def drain(self):
        while len(self.scheduler):
            self.step()
            assert self.steps < 50_000, "the sequences make no progress"

    def lend(self, kept_slots, steps):
        """Shrinks the cache for some steps, as when training borrows its memory."""
        self.cache.limit = kept_slots
        renumbered = self.scheduler.shrink(kept_slots)
        moved = {
            new: self._memory.get(old) for old, new in enumerate(renumbered.tolist()) if new != old
        }
        self._memory = {
            slot: cached for slot, cached in (self._memory | moved).items() if slot < kept_slots
        }
        for _ in range(steps):
            if len(self.scheduler):
                self.step()
        self.cache.limit = self._capacity

    def _grow(self, wanted):
        self.cache.resize(min(wanted, self.cache.limit))

    def _compute(self, chunks):
        """Checks that the tiles and the slot table show each row exactly its own prefix."""
        for row, start, slots in self._table_rows.assign(chunks):
            self._table.update(
                {(row, start + index): slot for index, slot in enumerate(slots.tolist())}
            )
        batch = plan_paged_batch(chunks, TileSizes(max_rows=3, min_saved_keys=8))
        prefixes = []
        for chunk in chunks:
            tokens = chunk.sequence.tokens().tolist()
            assert list(chunk.tokens) == tokens[chunk.start : chunk.stop]
            prefixes += [
                (chunk.sequence.version, *tokens[: at + 1]) for at in range(chunk.start, chunk.stop)
            ]
        for prefix, row, position, slot in zip(
            prefixes, batch.table_rows, batch.positions, batch.slots, strict=True
        ):
            self._table[row, position] = slot
            self._memory[slot] = prefix
        seen = [[] for _ in prefixes]
        for first, count, table_row, start, stop in [*batch.wide_tiles, *batch.narrow_tiles]:
            for row in range(first, first + count):
                positions = range(start, min(stop, batch.positions[row] + 1))
                seen[row] += [
                    self._memory[self._table[table_row, position]] for position in positions
                ]
        for prefix, keys in zip(prefixes, seen, strict=True):
            assert keys == [prefix[:end] for end in range(2, len(prefix) + 1)]
