"""A `Sampler` but for its tensors: takes requests through a scheduler's steps, which a subclass runs on its model."""

import abc
import itertools
import logging
import math
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Set
from typing import Generic, NamedTuple, TypeAlias

from tinsmith.core.errors import UserError
from tinsmith.core.protocols import Tokenizer
from tinsmith.core.sampling import (
    DIVERGED_MESSAGE,
    SampleRequest,
    SampleResult,
    SamplerStats,
    ScoredTokens,
    TokenCallback,
)
from tinsmith.core.weights import InFlightWeights, Policy, Weights
from tinsmith.inference.adapter_cache import AdapterCache
from tinsmith.inference.backoff import Backoff
from tinsmith.inference.paged_scheduler import PagedScheduler
from tinsmith.inference.prompt_logprobs import LogprobQuery, LogprobResult
from tinsmith.inference.request import Adapter, RequestState, SequenceOutput
from tinsmith.inference.sequence import Chunk, Sequence
from tinsmith.inference.static_batch import StaticBatchScheduler
from tinsmith.inference.stop_rules import StopRule

logger = logging.getLogger(__name__)

Chunks: TypeAlias = list[Chunk[SequenceOutput[Adapter]]]


class SamplerOutput(NamedTuple):
    """A row for each sequence that samples in a step, in the order of the chunks."""

    tokens: Iterable[int] = ()
    logprobs: Iterable[float] = ()  # NaN where the weights have diverged
    top: ScoredTokens | None = None  # as many as any of the sequences wants, or more


class _Launched(NamedTuple, Generic[Adapter]):
    chunks: Chunks[Adapter]
    read: Callable[[], SamplerOutput]


class BuiltInSampler(abc.ABC, Generic[Adapter]):
    """With `run_ahead`, it plans and launches each decoding step while the device still runs the one before.

    A sequence that turns out to have stopped then has one token too many computed, which is dropped.
    """

    def __init__(
        self,
        scheduler: PagedScheduler[SequenceOutput[Adapter]]
        | StaticBatchScheduler[SequenceOutput[Adapter]],
        adapters: AdapterCache[Adapter],
        tokenizer: Tokenizer | None,
        *,
        eos_tokens: Set[int],
        capacity: int,
        context_length: int,
        splits_prompts: bool = True,
        run_ahead: bool = False,
    ) -> None:
        if capacity < context_length:
            logger.warning(
                "A sample and its prompt are limited to kv_cache_tokens, which is %d.", capacity
            )
        self.scheduler = scheduler
        self.capacity = capacity
        self._adapters = adapters
        self._tokenizer = tokenizer
        self._eos_tokens = eos_tokens
        self._run_ahead = run_ahead
        self._requests: dict[int, RequestState[Adapter]] = {}
        self._outcomes: dict[
            int, SampleResult | Exception
        ] = {}  # by request id, until `step` returns them
        self._launched: _Launched[Adapter] | None = None  # a step whose tokens have not been read
        # The in-flight requests, by what they follow and the version that they are on.
        self._followers: defaultdict[
            tuple[InFlightWeights, int], dict[RequestState[Adapter], None]
        ] = defaultdict(dict)
        self._backoff = Backoff(scheduler, splits_prompts=splits_prompts)
        self._live_versions: set[int] = set()
        self._expected_versions: set[int] = set()  # that `_reserve_adapter_memory` was last told of
        self._weights_have_changed = False
        self._dead_versions: deque[int] = (
            deque()
        )  # filled by whichever thread drops the last reference

    @abc.abstractmethod
    def _launch(self, chunks: Chunks[Adapter]) -> Callable[[], SamplerOutput]:
        """Starts a step, and returns a function that waits for its output.

        The chunks are sorted by version. It tells the scheduler that they ran, and calls `_score` on each.
        """

    @abc.abstractmethod
    def _can_share_batch(self, adapter: Adapter | None) -> bool:
        """Returns whether an adapter can share a batch with other versions. None is the base model."""

    @abc.abstractmethod
    def _drop_version(self, version: int) -> None:
        """Drops what is cached for a version that has died."""

    @abc.abstractmethod
    def _is_out_of_memory(self, error: Exception) -> bool: ...

    def _reserve_adapter_memory(self, wanted: set[Weights]) -> None:
        """Is told the weights of all requests before a step is planned, if they or their copies have changed."""

    def _cache_will_grow(self) -> bool:
        """Returns whether a sequence that is too long for the cache now should wait, because memory is lent out."""
        return False

    @property
    def stats(self) -> SamplerStats:
        return self.scheduler.stats

    def add(
        self,
        request_id: int,
        policy: Policy,
        request: SampleRequest,
        on_token: TokenCallback | None = None,
    ) -> None:
        self._drop_dead_versions()
        stop = StopRule(request, self._eos_tokens, self._tokenizer)
        state: RequestState[Adapter] = RequestState(request_id, request, policy, stop, on_token)
        if not self._requests:
            self._backoff.reset()
        self._weights_have_changed |= not self._requests or self._needs_space(state.weights)
        self._requests[request_id] = state
        self._enlist(state)
        self.scheduler.add(state.sequences)

    def cancel(self, request_id: int) -> None:
        self._outcomes.pop(request_id, None)
        if request_id in self._requests:
            self._close(self._requests[request_id], reusable=True)

    def step(self) -> Mapping[int, SampleResult | Exception]:
        started = time.monotonic()
        steps = self.stats.steps
        if self._launched:
            self._continue()
        else:
            self._begin()
        self._backoff.advance()
        if self.stats.steps > steps:
            self.stats.seconds += time.monotonic() - started
        outcomes, self._outcomes = self._outcomes, {}
        return outcomes

    def wait_for_device(self) -> None:
        """Does nothing, unless a subclass has a device that queues its work."""

    def _needs_space(self, weights: Weights | None) -> bool:
        if weights is None:
            return False
        return weights.version not in self._expected_versions or not self._adapters.is_loaded(
            weights
        )

    def _begin(self) -> None:
        """Plans a step and runs it. With `run_ahead`, a step that is one batch is left running."""
        for state in self._outdated():
            self._follow(state)
        if self._weights_have_changed:
            self._weights_have_changed = False
            wanted = {state.weights for state in self._requests.values() if state.weights}
            self._expected_versions = {weights.version for weights in wanted}
            self._reserve_adapter_memory(wanted)
        batches = self._batches(self.scheduler.plan())
        for chunks in batches:
            self._launched = self._try_launch(chunks)
            if len(batches) > 1 or not self._run_ahead:
                self._drain()
        self.stats.steps += bool(batches)
        if (
            isinstance(self.scheduler, PagedScheduler)
            and self.scheduler.oversized
            and not self._cache_will_grow()
        ):
            for sequence in self.scheduler.oversized:
                error = UserError(
                    f"the server has memory for only {self.scheduler.cache.limit} tokens of KV "
                    "cache, and a sample "
                    f"has reached {len(sequence)}. Close training clients that are done, "
                    "or shorten the sample."
                )
                self._fail([sequence], error)

    def _continue(self) -> None:
        """Launches the next step if it can have the same rows, and then reads the one that is running."""
        assert self._launched is not None
        ahead = []
        if isinstance(self.scheduler, PagedScheduler) and not self._outdated():
            ahead = self.scheduler.plan_ahead(self._launched.chunks)
        following = self._try_launch(ahead) if ahead else None
        self._drain()
        self._launched = following if self._requests else None
        self.stats.steps += 1

    def _drain(self) -> None:
        """Waits for the step that is running, if there is one, and gives out its tokens."""
        launched, self._launched = self._launched, None
        if launched:
            try:
                self._append(launched.chunks, launched.read())
            except Exception as error:
                self._fail(_sequences_in(launched.chunks), error)

    def _batches(self, planned: Chunks[Adapter]) -> list[Chunks[Adapter]]:
        """Loads the chunks' weights, and parts the chunks that cannot run together."""
        batches: defaultdict[int | None, Chunks[Adapter]] = defaultdict(list)
        planned.sort(key=lambda chunk: (chunk.sequence.version, chunk.sequence.prompt_slot))
        for version, run in itertools.groupby(planned, lambda chunk: chunk.sequence.version):
            chunks = list(run)
            try:
                adapter = self._load(chunks)
            except Exception as error:
                self._fail(_sequences_in(chunks), error)
            else:
                batches[None if self._can_share_batch(adapter) else version] += chunks
        return list(batches.values())

    def _load(self, chunks: Chunks[Adapter]) -> Adapter | None:
        """Gives the requests of one version their adapter, the first time that they run."""
        first = chunks[0].sequence.output.state
        weights = first.weights
        if weights is None:
            return None
        if weights.version not in self._live_versions:
            self._live_versions.add(weights.version)
            weakref.finalize(weights, self._dead_versions.append, weights.version)
        for sequence in _sequences_in(chunks):
            if sequence.output.state.adapter is None:
                self._weights_have_changed |= not self._adapters.is_loaded(weights)
                sequence.output.state.adapter = self._adapters.adapter(weights)
        return first.adapter

    def _try_launch(self, chunks: Chunks[Adapter]) -> _Launched[Adapter] | None:
        try:
            read = self._launch(chunks)
        except Exception as error:
            if self._is_out_of_memory(error):
                self._recover_from_out_of_memory(chunks)
            else:
                self._fail(_sequences_in(chunks), error)
            return None
        self.stats.prefilled_tokens += sum(
            len(chunk.tokens) for chunk in chunks if not chunk.sequence.generated
        )
        return _Launched(chunks, read)

    def _score_prompt(
        self,
        chunk: Chunk[SequenceOutput[Adapter]],
        compute: Callable[[slice, LogprobQuery], LogprobResult],
    ) -> None:
        """Gathers the prompt's log-probabilities from a chunk that has run. `compute` gives those of some rows."""
        if chunk.sequence.score_from is not None:
            scorer = chunk.sequence.output.state.scorer
            scorer.read(chunk.start, len(chunk.tokens), compute)
            chunk.sequence.score_from = scorer.next_position

    def _append(self, chunks: Chunks[Adapter], output: SamplerOutput) -> None:
        sequences = [sequence for chunk in chunks for sequence in chunk.sampling]
        for row, (sequence, token, logprob) in enumerate(
            zip(sequences, output.tokens, output.logprobs, strict=True)
        ):
            state = sequence.output.state
            if sequence.output.stop_reason or not state.sequences:  # it ended while this step ran
                continue
            if math.isnan(logprob):
                self._fail([sequence], UserError(DIVERGED_MESSAGE))
                continue
            top, count = None, state.request.top_logprobs
            if output.top and count:
                top = ScoredTokens(
                    output.top.tokens[row, :count].copy(), output.top.logprobs[row, :count].copy()
                )
            if not sequence.generated:
                self.stats.prompt_tokens += len(sequence.prompt)
            self.stats.generated_tokens += 1
            if state.append(sequence, token, logprob, top):
                self.scheduler.remove(sequence, reusable=True)
                if not state.unfinished:
                    self._outcomes[state.request_id] = state.result()
                    self._close(state, reusable=True)

    def _recover_from_out_of_memory(self, chunks: Chunks[Adapter]) -> None:
        """After running out of memory, has the same sequences planned again in smaller steps."""
        self.scheduler.undo(chunks)
        self._adapters.release()
        if self._backoff.shrink(chunks):
            limits = self.scheduler.max_sequences, self.scheduler.prefill_tokens
            logger.warning(
                "Sampling ran out of memory, and carries on with %d samples and %d prompt tokens.",
                *limits,
            )
            return
        error = UserError(
            f"the server ran out of memory on a sample of {len(chunks[0].sequence)} tokens, "
            "even with no other beside "
            "it. Shorten the prompt or lower max_tokens."
        )
        self._fail(_sequences_in(chunks), error)
        self._backoff.reset()

    def _fail(
        self, sequences: Iterable[Sequence[SequenceOutput[Adapter]]], error: Exception
    ) -> None:
        for state in {sequence.output.state for sequence in sequences}:
            if state.sequences:
                self._outcomes[state.request_id] = error
                self._close(state, reusable=False)

    def _close(self, state: RequestState[Adapter], *, reusable: bool) -> None:
        del self._requests[state.request_id]
        self._delist(state)
        # Emptying the list breaks a cycle, so the weights are freed now and not at some later garbage collection.
        while state.sequences:
            self.scheduler.remove(state.sequences.pop(), reusable=reusable)
        if not self._requests:
            self._launched = None

    def _drop_dead_versions(self) -> None:
        while self._dead_versions:
            version = self._dead_versions.popleft()
            self._live_versions.remove(version)
            self._drop_version(version)

    def _outdated(self) -> list[RequestState[Adapter]]:
        """Returns the in-flight requests for which newer weights have been published."""
        behind = (
            states
            for (flight, version), states in self._followers.items()
            if flight.latest.version != version
        )
        return list(itertools.chain.from_iterable(behind))

    def _follow(self, state: RequestState[Adapter]) -> None:
        """Moves to newer weights, unless the prompt is half scored: its scores are all to come from one version."""
        if state.following and state.scorer.next_position is None:
            self._delist(state)
            self._weights_have_changed = True
            state.adapter = None
            state.weights = state.following.latest
            self._enlist(state)
            self.scheduler.move(state.sequences, state.weights.version)

    def _enlist(self, state: RequestState[Adapter]) -> None:
        if state.following and state.weights:
            self._followers[state.following, state.weights.version][state] = None

    def _delist(self, state: RequestState[Adapter]) -> None:
        if state.following and state.weights:
            key = state.following, state.weights.version
            self._followers[key].pop(state, None)
            if not self._followers[key]:
                del self._followers[key]


def _sequences_in(chunks: Chunks[Adapter]) -> list[Sequence[SequenceOutput[Adapter]]]:
    return [sequence for chunk in chunks for sequence in chunk.sampling or (chunk.sequence,)]
