"""The built-in samplers' common loop: takes requests through the steps that a scheduler plans."""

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
from tinsmith.inference.prompt_logprobs import LogprobQuery, LogprobResult
from tinsmith.inference.request import Adapter, RequestState, SequenceOutput
from tinsmith.inference.scheduler import Scheduler
from tinsmith.inference.sequence import Chunk, Sequence
from tinsmith.inference.stop_rules import StopRule

logger = logging.getLogger(__name__)

Chunks: TypeAlias = list[Chunk[SequenceOutput[Adapter]]]


class SamplerOutput(NamedTuple):
    """A step's result, with a row for each sequence that samples, in the order of the chunks."""

    tokens: Iterable[int] = ()
    logprobs: Iterable[float] = ()  # NaN where the weights have diverged
    top: ScoredTokens | None = None  # [rows, k], with k at least each request's `top_logprobs`


class _LaunchedStep(NamedTuple, Generic[Adapter]):
    """A step that the device may still be running. `read_output` waits for it."""

    chunks: Chunks[Adapter]
    read_output: Callable[[], SamplerOutput]


class BuiltInSampler(abc.ABC, Generic[Adapter]):
    """The base of the PyTorch and JAX samplers, which supply `_launch` to run a step on the model.

    With `run_ahead`, it plans and launches each decoding step while the device still runs the one
    before. A sequence that turns out to have stopped then has one extra token, which is dropped.
    """

    def __init__(
        self,
        scheduler: Scheduler[SequenceOutput[Adapter]],
        adapters: AdapterCache[Adapter],
        tokenizer: Tokenizer | None,
        *,
        eos_tokens: Set[int],
        capacity: int,
        context_length: int,
        splits_prompts: bool = True,
        run_ahead: bool = False,
    ) -> None:
        """`capacity` is the KV cache's size in tokens.

        `splits_prompts` says whether the model can prefill a prompt in several chunks.
        """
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
        self._backoff = Backoff(scheduler, splits_prompts=splits_prompts)
        self._requests: dict[int, RequestState[Adapter]] = {}
        self._outcomes: dict[int, SampleResult | Exception] = {}  # until `step` returns them
        self._launched: _LaunchedStep[Adapter] | None = None  # a step whose tokens are still unread
        # Ordered sets of the requests on in-flight weights, by those weights and their version.
        self._in_flight_requests: defaultdict[
            tuple[InFlightWeights, int], dict[RequestState[Adapter], None]
        ] = defaultdict(dict)
        self._live_versions: set[int] = set()  # that may have prefixes in the cache
        # Whichever thread drops the last reference to a version's weights adds it here.
        self._dead_versions: deque[int] = deque()
        self._reserved_versions: set[int] = set()  # as of the last `_reserve_adapter_memory`
        self._reservation_is_stale = False  # whether to call that again before the next plan

    @abc.abstractmethod
    def _launch(self, chunks: Chunks[Adapter]) -> Callable[[], SamplerOutput]:
        """Starts a step, and returns a function that waits for its output.

        The chunks are sorted by version. An implementation must tell its scheduler that they have
        run, with `commit` or `record`, and call `_score_prompt` on each.
        """

    @abc.abstractmethod
    def _can_share_batch(self, adapter: Adapter | None) -> bool:
        """Returns whether an adapter, or None for the base model, can run beside other versions."""

    @abc.abstractmethod
    def _drop_version(self, version: int) -> None:
        """Drops what is cached for a version of the weights that no longer exists."""

    @abc.abstractmethod
    def _is_out_of_memory(self, error: Exception) -> bool:
        """Returns whether an error from `_launch` means that the device ran out of memory."""

    def _reserve_adapter_memory(self, wanted: set[Weights]) -> None:
        """Lets a subclass free memory for the weights of all requests, whenever those change."""

    def _cache_will_grow(self) -> bool:
        """Returns whether training will give memory back, so an oversized sequence can wait."""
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
        """Queues a request, whose outcome a later `step` returns."""
        self._drop_dead_versions()
        stop_rule = StopRule(request, self._eos_tokens, self._tokenizer)
        state: RequestState[Adapter] = RequestState(
            request_id, request, policy, stop_rule, on_token
        )
        if not self._requests:
            self._backoff.reset()
        if not self._requests or self._needs_adapter_memory(state.weights):
            self._reservation_is_stale = True
        self._requests[request_id] = state
        self._track_in_flight(state)
        self.scheduler.add(state.sequences)

    def cancel(self, request_id: int) -> None:
        """Ends a request with no outcome. An unknown id is ignored."""
        self._outcomes.pop(request_id, None)
        if request_id in self._requests:
            self._close(self._requests[request_id], reusable=True)

    def step(self) -> Mapping[int, SampleResult | Exception]:
        """Runs one step, and returns the outcomes of the requests that ended, by their ids."""
        start_time = time.monotonic()
        steps_before = self.stats.steps
        if self._launched:
            self._run_next_step_ahead()
        else:
            self._run_new_step()
        self._backoff.advance()
        if self.stats.steps > steps_before:
            self.stats.seconds += time.monotonic() - start_time
        outcomes = self._outcomes
        self._outcomes = {}
        return outcomes

    def wait_for_device(self) -> None:
        """Does nothing, unless a subclass has a device that queues its work."""

    # Running a step.

    def _run_new_step(self) -> None:
        """Plans a step and runs it. With `run_ahead`, a step of one batch is left running."""
        for state in self._outdated_requests():
            self._move_to_latest_weights(state)
        if self._reservation_is_stale:
            self._reservation_is_stale = False
            wanted = {state.weights for state in self._requests.values() if state.weights}
            self._reserved_versions = {weights.version for weights in wanted}
            self._reserve_adapter_memory(wanted)
        batches = self._split_into_batches(self.scheduler.plan())
        for chunks in batches:
            self._launched = self._try_launch(chunks)
            if len(batches) > 1 or not self._run_ahead:
                self._drain()
        if batches:
            self.stats.steps += 1
        if self.scheduler.oversized and not self._cache_will_grow():
            self._fail_oversized()

    def _run_next_step_ahead(self) -> None:
        """Launches the next step if it has the same sequences, and then reads the running one."""
        assert self._launched is not None
        chunks: Chunks[Adapter] = []
        if not self._outdated_requests():  # a change of weights needs a fresh plan
            chunks = self.scheduler.plan_ahead(self._launched.chunks)
        next_step = self._try_launch(chunks) if chunks else None
        self._drain()
        self._launched = next_step if self._requests else None
        self.stats.steps += 1

    def _drain(self) -> None:
        """Waits for the step that is running, if there is one, and appends its tokens."""
        launched = self._launched
        self._launched = None
        if launched:
            try:
                self._append_tokens(launched.chunks, launched.read_output())
            except Exception as error:
                self._fail(_sequences_in(launched.chunks), error)

    def _split_into_batches(self, planned: Chunks[Adapter]) -> list[Chunks[Adapter]]:
        """Loads the chunks' weights, and separates the versions that cannot run together."""
        # The key None is for all the versions that can share a batch.
        batches: defaultdict[int | None, Chunks[Adapter]] = defaultdict(list)
        # Chunks with one prompt become neighbours, so that attention can read it once for them all.
        planned.sort(key=lambda chunk: (chunk.sequence.version, chunk.sequence.prompt_slot))
        for version, run in itertools.groupby(planned, lambda chunk: chunk.sequence.version):
            chunks = list(run)
            try:
                adapter = self._load_adapter(chunks)
            except Exception as error:
                self._fail(_sequences_in(chunks), error)
            else:
                batches[None if self._can_share_batch(adapter) else version] += chunks
        return list(batches.values())

    def _try_launch(self, chunks: Chunks[Adapter]) -> _LaunchedStep[Adapter] | None:
        """Launches a batch. If that fails, its requests are retried or failed, and this is None."""
        try:
            read_output = self._launch(chunks)
        except Exception as error:
            if self._is_out_of_memory(error):
                self._recover_from_out_of_memory(chunks)
            else:
                self._fail(_sequences_in(chunks), error)
            return None
        self.stats.prefilled_tokens += sum(
            len(chunk.tokens) for chunk in chunks if not chunk.sequence.generated
        )
        return _LaunchedStep(chunks, read_output)

    def _score_prompt(
        self,
        chunk: Chunk[SequenceOutput[Adapter]],
        compute: Callable[[slice, LogprobQuery], LogprobResult],
    ) -> None:
        """Gathers prompt log-probabilities from a chunk that has run; see `PromptScorer.read`."""
        if chunk.sequence.score_from is not None:
            scorer = chunk.sequence.output.state.scorer
            scorer.read(chunk.start, len(chunk.tokens), compute)
            chunk.sequence.score_from = scorer.next_position

    def _append_tokens(self, chunks: Chunks[Adapter], output: SamplerOutput) -> None:
        """Gives each sequence its sampled token, and finishes the requests that this completes."""
        sequences = [sequence for chunk in chunks for sequence in chunk.sampling]
        rows = zip(sequences, output.tokens, output.logprobs, strict=True)
        for row, (sequence, token, logprob) in enumerate(rows):
            state = sequence.output.state
            if sequence.output.stop_reason or not state.sequences:  # it ended while this step ran
                continue
            if math.isnan(logprob):
                self._fail([sequence], UserError(DIVERGED_MESSAGE))
                continue
            top = None
            count = state.request.top_logprobs
            if output.top and count:
                top_tokens = output.top.tokens[row, :count].copy()
                top = ScoredTokens(top_tokens, output.top.logprobs[row, :count].copy())
            if not sequence.generated:
                self.stats.prompt_tokens += len(sequence.prompt)
            self.stats.generated_tokens += 1
            if state.append(sequence, token, logprob, top):
                self.scheduler.remove(sequence, reusable=True)
                if not state.num_unfinished:
                    self._outcomes[state.request_id] = state.result()
                    self._close(state, reusable=True)

    # Failures, and the end of a request.

    def _recover_from_out_of_memory(self, chunks: Chunks[Adapter]) -> None:
        """Has a failed step planned again as smaller ones, or fails it if it cannot be smaller."""
        self.scheduler.undo(chunks)
        self._adapters.release()
        if self._backoff.shrink(chunks):
            logger.warning(
                "Sampling ran out of memory, and carries on with %d samples and %d prompt tokens.",
                self.scheduler.max_sequences,
                self.scheduler.prefill_tokens,
            )
            return
        error = UserError(
            f"the server ran out of memory on a sample of {len(chunks[0].sequence)} tokens, "
            "even with no other beside it. Shorten the prompt or lower max_tokens."
        )
        self._fail(_sequences_in(chunks), error)
        self._backoff.reset()

    def _fail_oversized(self) -> None:
        for sequence in self.scheduler.oversized:
            error = UserError(
                f"the server has memory for only {self.scheduler.token_limit} tokens of KV cache, "
                f"and a sample has reached {len(sequence)}. Close training clients that are done, "
                "or shorten the sample."
            )
            self._fail([sequence], error)

    def _fail(
        self, sequences: Iterable[Sequence[SequenceOutput[Adapter]]], error: Exception
    ) -> None:
        """Ends the requests that these sequences belong to, with an error."""
        for state in {sequence.output.state for sequence in sequences}:
            if state.sequences:
                self._outcomes[state.request_id] = error
                self._close(state, reusable=False)

    def _close(self, state: RequestState[Adapter], *, reusable: bool) -> None:
        """Forgets a request, which is left with no `sequences`. See `Scheduler.remove`."""
        del self._requests[state.request_id]
        self._untrack_in_flight(state)
        # Emptying the list breaks a reference cycle, so the weights are freed now and not at some
        # later garbage collection.
        while state.sequences:
            self.scheduler.remove(state.sequences.pop(), reusable=reusable)
        if not self._requests:
            self._launched = None

    # Versions of the weights.

    def _needs_adapter_memory(self, weights: Weights | None) -> bool:
        if weights is None:
            return False
        is_reserved = weights.version in self._reserved_versions
        return not (is_reserved and self._adapters.is_loaded(weights))

    def _load_adapter(self, chunks: Chunks[Adapter]) -> Adapter | None:
        """Returns the adapter for chunks of one version, and gives it to requests that lack it."""
        first_state = chunks[0].sequence.output.state
        weights = first_state.weights
        if weights is None:
            return None
        if weights.version not in self._live_versions:
            self._live_versions.add(weights.version)
            weakref.finalize(weights, self._dead_versions.append, weights.version)
        for sequence in _sequences_in(chunks):
            state = sequence.output.state
            if state.adapter is None:
                if not self._adapters.is_loaded(weights):
                    self._reservation_is_stale = True
                state.adapter = self._adapters.adapter(weights)
        return first_state.adapter

    def _drop_dead_versions(self) -> None:
        while self._dead_versions:
            version = self._dead_versions.popleft()
            self._live_versions.remove(version)
            self._drop_version(version)

    def _outdated_requests(self) -> list[RequestState[Adapter]]:
        """Returns the requests on in-flight weights of which a newer version has been published."""
        outdated: list[RequestState[Adapter]] = []
        for (in_flight, version), states in self._in_flight_requests.items():
            if in_flight.latest.version != version:
                outdated += states
        return outdated

    def _move_to_latest_weights(self, state: RequestState[Adapter]) -> None:
        # A prompt that is half scored waits, because all its scores must come from one version.
        if state.in_flight and state.scorer.next_position is None:
            self._untrack_in_flight(state)
            self._reservation_is_stale = True
            state.adapter = None
            state.weights = state.in_flight.latest
            self._track_in_flight(state)
            self.scheduler.move(state.sequences, state.weights.version)

    def _track_in_flight(self, state: RequestState[Adapter]) -> None:
        if state.in_flight and state.weights:
            self._in_flight_requests[state.in_flight, state.weights.version][state] = None

    def _untrack_in_flight(self, state: RequestState[Adapter]) -> None:
        if state.in_flight and state.weights:
            key = state.in_flight, state.weights.version
            self._in_flight_requests[key].pop(state, None)
            if not self._in_flight_requests[key]:
                del self._in_flight_requests[key]


def _sequences_in(chunks: Chunks[Adapter]) -> list[Sequence[SequenceOutput[Adapter]]]:
    """Returns the sequences that the chunks serve, including those that share another's prompt."""
    return [sequence for chunk in chunks for sequence in chunk.sampling or (chunk.sequence,)]
