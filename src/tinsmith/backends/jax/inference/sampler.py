"""The built-in sampler on JAX: turns each of the scheduler's steps into a few fixed shapes for the `ModelRunner`."""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tinsmith.backends.common.sampler_limits import cache_capacity, step_limits
from tinsmith.backends.common.settings import BackendSettings
from tinsmith.backends.jax.devices import is_out_of_memory
from tinsmith.backends.jax.inference.batching import (
    Call,
    Shape,
    Span,
    narrow_shapes,
    plan_calls,
    shape_for,
)
from tinsmith.backends.jax.inference.device_adapters import Bank, DeviceWeights, Placed, new_key
from tinsmith.backends.jax.inference.kv_cache import Rows, token_bytes
from tinsmith.backends.jax.inference.sampling import Dice
from tinsmith.backends.jax.model_runner import ModelRunner
from tinsmith.core.protocols import Tokenizer
from tinsmith.core.sampling import SampleResult, ScoredTokens
from tinsmith.core.training import Array
from tinsmith.core.weights import BASE_VERSION
from tinsmith.inference.gumbel import exponential_noise
from tinsmith.inference.paged_scheduler import PagedScheduler
from tinsmith.inference.prompt_logprobs import LogprobQuery, LogprobResult
from tinsmith.inference.radix_cache import RadixCache
from tinsmith.inference.request import SequenceOutput
from tinsmith.inference.sampler import BuiltInSampler, Chunks, SamplerOutput
from tinsmith.inference.sampling_batch import SamplingBatch

_CPU_SHAPES = Shape(8, 1, 8, 128), Shape(32, 9, 8, 128), Shape(256, 129, 32, 128)
_ACCELERATOR_SHAPES = Shape(32, 1, 8, 512), Shape(256, 33, 8, 512), Shape(1024, 257, 32, 512)


class _Route(NamedTuple):
    """The weights that a sequence runs on in this step."""

    key: str
    ranks: range | None = None  # its own, if the key is the bank's


class JaxSampler(BuiltInSampler[Placed]):
    def __init__(
        self, machine: ModelRunner, settings: BackendSettings, tokenizer: Tokenizer | None
    ) -> None:
        on_cpu, context = machine.plan.grid.platform == "cpu", machine.info.context_length
        capacity = cache_capacity(
            settings, machine.free_memory() // token_bytes(machine.plan), context, on_cpu=on_cpu
        )
        sequences, prefill = step_limits(settings, on_cpu=on_cpu)
        self._machine, self._step_rows = machine, sequences + prefill
        self._shapes = [
            each
            for each in (_CPU_SHAPES if on_cpu else _ACCELERATOR_SHAPES)
            if each.least <= self._step_rows
        ]
        self._slots = RadixCache(capacity)
        self._planner: PagedScheduler[SequenceOutput[Placed]] = PagedScheduler(
            self._slots, sequences, prefill
        )
        self._placed, self._bank = DeviceWeights(machine), Bank(machine)
        self._base, self._cache, self._cache_is_open = Placed(new_key(), 0), new_key(), False
        self._compiled: set[tuple[int, frozenset[str] | None]] = set()
        super().__init__(
            self._planner,
            self._placed,
            tokenizer,
            eos_tokens=machine.metadata.eos_tokens,
            capacity=capacity,
            context_length=context,
        )
        machine.place(self._base.key, {}, trained=False)
        if not on_cpu:  # now, before training counts on that memory
            self._open_cache()

    def step(self) -> Mapping[int, SampleResult | Exception]:
        outcomes = super().step()
        if not self._cache_is_open:
            for state in self._requests.values():
                self._planner.move(state.sequences, state.sequences[0].version)
            for version in (BASE_VERSION, *self._live_versions):
                self._slots.drop_version(version)
        self._tidy()
        self.stats.cache_tokens = self.capacity
        return outcomes

    def cancel(self, request_id: int) -> None:
        super().cancel(request_id)
        self._tidy()

    def _tidy(self) -> None:
        self._placed.sweep()
        if not self._requests:
            self._bank.close()

    def _can_share_batch(self, adapter: Placed | None) -> bool:
        """A step is always one batch, which `_routes` parts."""
        return True

    def _drop_version(self, version: int) -> None:
        self._slots.drop_version(version)

    def _is_out_of_memory(self, error: Exception) -> bool:
        return is_out_of_memory(error)

    def _launch(self, chunks: Chunks[Placed]) -> Callable[[], SamplerOutput]:
        self._open_cache()
        routes, counts = self._routes(chunks), [len(chunk.tokens) for chunk in chunks]
        starts = list(itertools.accumulate(counts, initial=0))
        tokens = np.array([token for chunk in chunks for token in chunk.tokens])
        by_row = [route for route, count in zip(routes, counts, strict=True) for _ in range(count)]
        spans = [
            Span(start, len(chunk.tokens), chunk.sequence.slots)
            for chunk, start in zip(chunks, starts, strict=False)
        ]
        for key in dict.fromkeys(route.key for route in routes):
            for call in plan_calls(
                [span for span in spans if by_row[span.row].key == key], self._shapes, self.capacity
            ):
                self._forward(key, _rows(call.rows, call.shape, by_row), tokens[call.rows], call)
        self._planner.commit(chunks)
        for chunk, start in zip(chunks, starts, strict=False):
            self._score_prompt(chunk, functools.partial(self._answer, by_row, start))
        last_rows = [
            stop - 1 for chunk, stop in zip(chunks, starts[1:], strict=True) for _ in chunk.sampling
        ]
        output = self._sample(chunks, np.array(last_rows, np.int32), by_row)
        return lambda: output

    def _routes(self, chunks: Chunks[Placed]) -> list[_Route]:
        """Versions with few rows share calls, through the bank. Any other has calls of its own."""
        adapters = [chunk.sequence.output.state.adapter or self._base for chunk in chunks]
        counts: Counter[Placed] = Counter()
        for adapter, chunk in zip(adapters, chunks, strict=True):
            counts[adapter] += len(chunk.tokens)
        full = narrow_shapes(self._shapes)[-1].rows
        few = [
            each
            for each, count in counts.items()
            if count < full and (each.mixes or each is self._base)
        ]
        seats = dict(self._bank.seat([each for each in few if each.mixes])) if len(few) > 1 else {}
        if self._base in few:
            seats[self._base.key] = range(0)
        if len(seats) < 2:
            seats = {}
        else:
            self._compile(self._bank.key, self._bank.rank, None)
        for adapter in counts:
            if adapter.key not in seats:
                self._compile(adapter.key, adapter.rank, adapter.kind)
        return [
            _Route(self._bank.key, seats[each.key]) if each.key in seats else _Route(each.key)
            for each in adapters
        ]

    def _compile(self, key: str, rank: int, kind: frozenset[str] | None) -> None:
        """Runs every shape once, on no rows, so that no later request waits for a program. The bank has no `kind`."""
        if (rank, kind) in self._compiled:
            return
        self._compiled.add(
            (rank, kind)
        )  # even if a shape does not fit in memory, since smaller steps may
        none = np.zeros(0, np.int32)
        for shape in self._shapes:
            rows = Rows(none, shape.rows, none.reshape(0, 2) if kind is None else None)
            self._forward(key, rows, none, Call.empty(shape))
            if shape in narrow_shapes(self._shapes):
                self._machine.draw(
                    self._cache,
                    key,
                    rows,
                    self._dice(SamplingBatch.from_params([], [], [], 1), none),
                    0,
                )

    def _open_cache(self) -> None:
        if not self._cache_is_open:
            self._machine.open_cache(self._cache, self.capacity, self._step_rows)
            self._cache_is_open = True

    def _forward(self, key: str, rows: Rows, tokens: Array, call: Call) -> None:
        try:
            self._machine.run_rows(self._cache, key, rows, tokens, call)
        except Exception:
            # The cache was given to the program to update in place, so `step` starts every sequence again.
            self._cache_is_open = False
            self._machine.drop(self._cache)
            self._bank.close()
            raise

    def _sample(
        self, chunks: Chunks[Placed], places: Array, by_row: Sequence[_Route]
    ) -> SamplerOutput:
        sequences = [sequence for chunk in chunks for sequence in chunk.sampling]
        settings = SamplingBatch.from_chunks(chunks, self._machine.info.vocab_size)
        most = max(
            (sequence.output.state.request.top_logprobs for sequence in sequences), default=0
        )
        tokens, logprobs = np.empty(len(sequences), np.int64), np.empty(len(sequences), np.float32)
        top = ScoredTokens(
            np.empty((len(sequences), most), np.int64), np.empty((len(sequences), most), np.float32)
        )
        for key, part, rows in self._head_calls(places, by_row):
            dice = self._dice(settings, part)
            tokens[part], logprobs[part], best = self._machine.draw(
                self._cache, key, rows, dice, most
            )
            if best:
                top.tokens[part], top.logprobs[part] = best.tokens, best.logprobs
        return SamplerOutput(tokens.tolist(), logprobs.tolist(), top)

    def _dice(self, settings: SamplingBatch, rows: Array) -> Dice:
        noise_keys, positions, temperature, top_k, top_p = (each[rows] for each in settings)
        noise = exponential_noise(noise_keys, positions, self._machine.info.vocab_size)
        return Dice(
            temperature.astype(np.float32), top_k.astype(np.int32), top_p.astype(np.float32), noise
        )

    def _answer(
        self, by_row: Sequence[_Route], start: int, asked: slice, query: LogprobQuery
    ) -> LogprobResult:
        places = np.arange(start + asked.start, start + asked.stop, dtype=np.int32)
        return LogprobResult.joined(
            [
                self._machine.answer(self._cache, key, rows, query.part(part))
                for key, part, rows in self._head_calls(places, by_row)
            ]
        )

    def _head_calls(
        self, places: Array, by_row: Sequence[_Route]
    ) -> Iterator[tuple[str, Array, Rows]]:
        """For each call that the output head needs: its weights, and which of the `places` it takes."""
        keys = np.array([by_row[place].key for place in places])
        for key in dict.fromkeys(keys.tolist()):
            left = np.flatnonzero(keys == key)
            while len(left):
                shape = shape_for(narrow_shapes(self._shapes), len(left))
                part, left = left[: shape.rows], left[shape.rows :]
                yield key, part, _rows(places[part], shape, by_row)


def _rows(places: Array, shape: Shape, by_row: Sequence[_Route]) -> Rows:
    ranks = [(own.start, own.stop) for place in places if (own := by_row[place].ranks) is not None]
    return Rows(places, shape.rows, np.array(ranks, np.int32) if ranks else None)
