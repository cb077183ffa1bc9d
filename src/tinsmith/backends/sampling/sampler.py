"""A `Sampler` but for its tensors: takes requests through a scheduler's steps, which a subclass runs on its model."""

import abc
import contextlib
import itertools
import logging
import math
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from typing import Generic, NamedTuple, TypeAlias

import numpy as np

from tinsmith.backends.sampling.job import Adapter, Draft, Job
from tinsmith.backends.sampling.kept_weights import KeptWeights
from tinsmith.backends.sampling.scoring import Answer, Question
from tinsmith.core.errors import UserError
from tinsmith.core.protocols import Tokenizer
from tinsmith.core.sampling import DIVERGED, SampleRequest, SampleResult, ScoredTokens, Watcher
from tinsmith.core.weights import InFlight, Policy
from tinsmith.planning.backoff import Backoff
from tinsmith.planning.cohorts import CohortScheduler
from tinsmith.planning.scheduler import Chunk, Scheduler
from tinsmith.planning.stops import StopRule

logger = logging.getLogger(__name__)

Chunks: TypeAlias = Sequence[Chunk[Draft[Adapter]]]
_Outcomes: TypeAlias = dict[int, SampleResult | Exception]  # by ticket


class Drawn(NamedTuple):
    """A row for each lane that draws in a step, in the order of the chunks."""

    tokens: Sequence[int] = ()
    logprobs: Sequence[float] = ()  # NaN where the weights have diverged
    top: ScoredTokens | None = None  # as many as any of the lanes wants, or more


class BuiltInSampler(abc.ABC, Generic[Adapter]):
    def __init__(
        self,
        scheduler: Scheduler[Draft[Adapter]] | CohortScheduler[Draft[Adapter]],
        weights: KeptWeights[Adapter],
        tokenizer: Tokenizer | None,
        *,
        eos_tokens: Set[int],
        capacity: int,
        context_length: int,
        splits_prompts: bool = True,
    ) -> None:
        if capacity < context_length:
            logger.warning("A sample and its prompt are limited to kv_cache_tokens, which is %d.", capacity)
        self.scheduler = scheduler
        self.capacity = capacity
        self._weights = weights
        self._tokenizer = tokenizer
        self._eos_tokens = eos_tokens
        self._jobs: dict[int, Job[Adapter]] = {}
        # The in-flight jobs, by what they follow and the version that they are on.
        self._followers: defaultdict[tuple[InFlight, int], dict[Job[Adapter], None]] = defaultdict(dict)
        self._backoff = Backoff(scheduler, splits_prompts=splits_prompts)
        self._live_versions: set[int] = set()
        self._dead_versions: deque[int] = deque()  # filled by whichever thread drops the last reference

    @abc.abstractmethod
    def _run(self, chunks: Chunks[Adapter]) -> Drawn:
        """Runs chunks that are sorted by version. It tells the scheduler, and calls `_score` on each."""

    @abc.abstractmethod
    def _mixes(self, adapter: Adapter | None) -> bool:
        """Whether it can share a batch with other versions. None is the base model."""

    @abc.abstractmethod
    def _forget(self, version: int) -> None:
        """Drops what is cached for a version that has died."""

    @abc.abstractmethod
    def _is_out_of_memory(self, error: Exception) -> bool: ...

    def add(self, ticket: int, policy: Policy, request: SampleRequest, watch: Watcher | None = None) -> None:
        while self._dead_versions:
            version = self._dead_versions.popleft()
            self._live_versions.remove(version)
            self._forget(version)
        job: Job[Adapter] = Job(ticket, request, policy, StopRule(request, self._eos_tokens, self._tokenizer), watch)
        if not self._jobs:
            self._backoff.reset()
        self._jobs[ticket] = job
        self._enlist(job)
        self.scheduler.add(job.lanes)

    def cancel(self, ticket: int) -> None:
        if ticket in self._jobs:
            self._close(self._jobs[ticket], reusable=True)

    def step(self) -> Mapping[int, SampleResult | Exception]:
        for job in [
            job for (flight, at), jobs in self._followers.items() if flight.latest.version != at for job in jobs
        ]:
            self._follow(job)
        outcomes: _Outcomes = {}
        batches: defaultdict[int | None, list[Chunk[Draft[Adapter]]]] = defaultdict(list)
        planned = sorted(self.scheduler.plan(), key=lambda chunk: chunk.lane.version)
        for version, run in itertools.groupby(planned, lambda chunk: chunk.lane.version):
            chunks = list(run)
            try:
                adapter = self._load(chunks)
            except Exception as error:
                self._fail(chunks, error, outcomes)
            else:
                batches[None if self._mixes(adapter) else version] += chunks
        for chunks in batches.values():
            try:
                self._advance(chunks, outcomes)
            except Exception as error:
                if self._is_out_of_memory(error):
                    self._retreat(chunks, outcomes)
                else:
                    self._fail(chunks, error, outcomes)
        self._backoff.advance()
        return outcomes

    def _follow(self, job: Job[Adapter]) -> None:
        """Moves to newer weights, unless the prompt is half scored: its scores are all to come from one version."""
        if job.following and job.scorer.next_position is None:
            self._delist(job)
            job.adapter, job.weights = None, job.following.latest
            self._enlist(job)
            self.scheduler.move(job.lanes, job.weights.version)

    def _enlist(self, job: Job[Adapter]) -> None:
        if job.following and job.weights:
            self._followers[job.following, job.weights.version][job] = None

    def _delist(self, job: Job[Adapter]) -> None:
        if job.following and job.weights:
            self._followers[key := (job.following, job.weights.version)].pop(job, None)
            if not self._followers[key]:
                del self._followers[key]

    def _score(self, chunk: Chunk[Draft[Adapter]], ask: Callable[[slice, Question], Answer]) -> None:
        """For `_run`, once a chunk has run. `ask` answers for some of the chunk's rows."""
        if chunk.lane.score_from is not None:
            scorer = chunk.lane.owner.job.scorer
            scorer.read(chunk.start, len(chunk.tokens), ask)
            chunk.lane.score_from = scorer.next_position

    def _advance(self, chunks: Chunks[Adapter], outcomes: _Outcomes) -> None:
        lanes = [lane for chunk in chunks for lane in chunk.drawing]
        with _rewinding([lane.owner.stream for lane in lanes]):
            tokens, logprobs, best = self._run(chunks)
        for row, (lane, token, logprob) in enumerate(zip(lanes, tokens, logprobs, strict=True)):
            job = lane.owner.job
            if job.ticket in outcomes:
                continue
            if math.isnan(logprob):
                outcomes[job.ticket] = UserError(DIVERGED)
                self._close(job, reusable=False)
                continue
            top = None
            if best and (count := job.request.top_logprobs):
                top = ScoredTokens(best.tokens[row, :count].copy(), best.logprobs[row, :count].copy())
            if job.extend(lane, token, logprob, top):
                self.scheduler.remove(lane, reusable=True)
                if not job.unfinished:
                    outcomes[job.ticket] = job.result()
                    self._close(job, reusable=True)

    def _retreat(self, chunks: Chunks[Adapter], outcomes: _Outcomes) -> None:
        """After running out of memory: the same lanes are planned again, in smaller steps."""
        self.scheduler.undo(chunks)
        self._weights.release()
        if self._backoff.shrink(chunks):
            limits = self.scheduler.max_lanes, self.scheduler.prefill_tokens
            logger.warning("Sampling ran out of memory, and carries on with %d samples and %d prompt tokens.", *limits)
            return
        error = UserError(
            f"the server ran out of memory on a sample of {len(chunks[0].lane)} tokens, even with no other beside it. "
            "Shorten the prompt or lower max_tokens."
        )
        self._fail(chunks, error, outcomes)
        self._backoff.reset()

    def _fail(self, chunks: Chunks[Adapter], error: Exception, outcomes: _Outcomes) -> None:
        for job in _jobs_in(chunks):
            outcomes.setdefault(job.ticket, error)
            self._close(job, reusable=False)

    def _close(self, job: Job[Adapter], *, reusable: bool) -> None:
        self._jobs.pop(job.ticket, None)
        self._delist(job)
        # Emptying the list breaks a cycle, so the weights are freed now and not at some later garbage collection.
        while job.lanes:
            self.scheduler.remove(job.lanes.pop(), reusable=reusable)

    def _load(self, chunks: Chunks[Adapter]) -> Adapter | None:
        """Gives the jobs of one version their adapter, the first time that they run."""
        first = chunks[0].lane.owner.job
        if (weights := first.weights) and (new := [job for job in _jobs_in(chunks) if job.adapter is None]):
            if weights.version not in self._live_versions:
                self._live_versions.add(weights.version)
                weakref.finalize(weights, self._dead_versions.append, weights.version)
            for job in new:
                job.adapter = self._weights.adapter(weights)
        return first.adapter


def _jobs_in(chunks: Chunks[Adapter]) -> set[Job[Adapter]]:
    return {lane.owner.job for chunk in chunks for lane in (chunk.lane, *chunk.drawing)}


@contextlib.contextmanager
def _rewinding(streams: Sequence[np.random.Generator]) -> Iterator[None]:
    """A draw that fails uses up no random numbers, so that its seed gives the same tokens when it is tried again."""
    states = [stream.bit_generator.state for stream in streams]
    try:
        yield
    except Exception:
        for stream, state in zip(streams, states, strict=True):
            stream.bit_generator.state = state
        raise
