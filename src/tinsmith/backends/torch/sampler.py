"""The built-in `Sampler`: runs the scheduler's steps on the model that also trains."""

import contextlib
import itertools
import logging
import math
import weakref
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from tinsmith.backends.torch.adapter import Adapter
from tinsmith.backends.torch.caches import OwnCache, PooledCache
from tinsmith.backends.torch.decoding_copy import DecodingCopy
from tinsmith.backends.torch.device import is_out_of_memory
from tinsmith.backends.torch.device_weights import DeviceWeights
from tinsmith.backends.torch.draw import draw
from tinsmith.backends.torch.frozen import ALL_ROWS, Routing, Source
from tinsmith.backends.torch.job import Draft, Job
from tinsmith.backends.torch.model import BaseModel
from tinsmith.backends.torch.settings import TorchSettings
from tinsmith.core.errors import UserError
from tinsmith.core.protocols import Tokenizer
from tinsmith.core.sampling import DIVERGED, SampleRequest, SampleResult, ScoredTokens, Watcher
from tinsmith.core.weights import Policy
from tinsmith.planning.backoff import Backoff
from tinsmith.planning.scheduler import Chunk, Lane
from tinsmith.planning.stops import StopRule

logger = logging.getLogger(__name__)

_Outcomes: TypeAlias = dict[int, SampleResult | Exception]  # by ticket


class TorchSampler:
    def __init__(self, model: BaseModel, settings: TorchSettings, tokenizer: Tokenizer | None) -> None:
        self._model = model
        self._tokenizer = tokenizer
        self._cache = PooledCache(model, settings) if model.is_packed else OwnCache(model, settings)
        if self.capacity < model.info.context_length:
            logger.warning("A sample and its prompt are limited to kv_cache_tokens, which is %d.", self.capacity)
        self.scheduler = self._cache.scheduler
        self._copy = DecodingCopy(model)
        self._jobs: dict[int, Job] = {}
        self._weights = DeviceWeights(model)
        self._backoff = Backoff(self.scheduler, splits_prompts=model.splits_prompts)
        self._live_versions: set[int] = set()
        self._dead_versions: deque[int] = deque()  # filled by whichever thread drops the last reference

    @property
    def capacity(self) -> int:
        return self._cache.capacity

    def add(self, ticket: int, policy: Policy, request: SampleRequest, watch: Watcher | None = None) -> None:
        while self._dead_versions:
            version = self._dead_versions.popleft()
            self._live_versions.remove(version)
            self._cache.forget(version)
        stop = StopRule(request, self._model.eos_tokens, self._tokenizer)
        job = Job(ticket, request, policy, self._model, stop, watch)
        if not self._jobs:
            self._backoff.reset()
        self._jobs[ticket] = job
        self.scheduler.add(job.lanes)

    def cancel(self, ticket: int) -> None:
        if ticket in self._jobs:
            self._close(self._jobs[ticket], reusable=True)

    @torch.inference_mode()
    def step(self) -> Mapping[int, SampleResult | Exception]:
        for job in self._jobs.values():
            self._follow(job)
        outcomes: _Outcomes = {}
        batches: defaultdict[int | None, list[Chunk[Draft]]] = defaultdict(list)
        planned = sorted(self.scheduler.plan(), key=lambda chunk: chunk.lane.version)
        for version, run in itertools.groupby(planned, lambda chunk: chunk.lane.version):
            chunks = list(run)
            try:
                adapter = self._load(chunks)
            except Exception as error:
                self._fail(chunks, error, outcomes)
            else:
                mixes = self._model.mixes_tenants and not (adapter and adapter.parameters)
                batches[None if mixes else version] += chunks
        for chunks in batches.values():
            try:
                self._run(chunks, outcomes)
            except Exception as error:
                if is_out_of_memory(error):
                    self._retreat(chunks, outcomes)
                else:
                    self._fail(chunks, error, outcomes)
        self._backoff.advance()
        return outcomes

    def _follow(self, job: Job) -> None:
        """Moves to newer weights, unless the prompt is half scored: its scores are all to come from one version."""
        if job.following and (latest := job.following.latest) is not job.weights and job.scorer.next_position is None:
            job.adapter, job.weights = None, latest
            self.scheduler.move(job.lanes, latest.version)

    def _run(self, chunks: Sequence[Chunk[Draft]], outcomes: _Outcomes) -> None:
        source = self._copy.prepare(chunks)
        counts = [len(chunk.tokens) for chunk in chunks]
        with self._model.routed(_routing([chunk.lane for chunk in chunks], counts, source)):
            hidden = self._cache.forward(chunks)
        lanes, rows, row = [], [], 0
        for chunk, count in zip(chunks, counts, strict=True):
            if chunk.lane.score_from is not None:
                self._score(chunk, hidden[row : row + count], source)
            row += count
            lanes += chunk.drawing
            rows += [row - 1] * len(chunk.drawing)
        if lanes:
            logits = self._model.head.logits(hidden[rows], _routing(lanes, [1] * len(lanes), source))
            self._draw(lanes, logits.log_softmax(1), outcomes)

    def _score(self, chunk: Chunk[Draft], hidden: Tensor, source: Source) -> None:
        job = chunk.lane.owner.job
        routing = _routing([chunk.lane], [1], source)
        job.scorer.read(chunk.start, hidden, lambda rows: self._model.head.logits(rows, routing).log_softmax(1))
        chunk.lane.score_from = job.scorer.next_position

    def _draw(self, lanes: list[Lane[Draft]], logprobs: Tensor, outcomes: _Outcomes) -> None:
        requests = [lane.owner.job.request for lane in lanes]
        streams = [lane.owner.stream for lane in lanes]
        with _rewinding(streams):
            tokens = draw(logprobs, [request.params for request in requests], streams)
            tokens.clamp_(max=logprobs.shape[1] - 1)  # a row of NaN may have picked padding; it fails below
            chosen = logprobs.gather(1, tokens[:, None])[:, 0].tolist()
            if most := max(request.top_logprobs for request in requests):
                top_logprobs, top_tokens = (part.cpu().numpy() for part in logprobs.topk(most))
        for row, (lane, token, logprob) in enumerate(zip(lanes, tokens.tolist(), chosen, strict=True)):
            job = lane.owner.job
            if job.ticket in outcomes:
                continue
            if math.isnan(logprob):
                outcomes[job.ticket] = UserError(DIVERGED)
                self._close(job, reusable=False)
                continue
            count = job.request.top_logprobs
            top = ScoredTokens(top_tokens[row, :count].copy(), top_logprobs[row, :count].copy()) if count else None
            if job.extend(lane, token, logprob, top):
                self.scheduler.remove(lane, reusable=True)
                if not job.unfinished:
                    outcomes[job.ticket] = job.result()
                    self._close(job, reusable=True)

    def _retreat(self, chunks: Sequence[Chunk[Draft]], outcomes: _Outcomes) -> None:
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

    def _fail(self, chunks: Sequence[Chunk[Draft]], error: Exception, outcomes: _Outcomes) -> None:
        for job in _jobs_in(chunks):
            outcomes.setdefault(job.ticket, error)
            self._close(job, reusable=False)

    def _close(self, job: Job, *, reusable: bool) -> None:
        self._jobs.pop(job.ticket, None)
        # Emptying the list breaks a cycle, so the weights are freed now and not at some later garbage collection.
        while job.lanes:
            self.scheduler.remove(job.lanes.pop(), reusable=reusable)

    def _load(self, chunks: Sequence[Chunk[Draft]]) -> Adapter | None:
        """Gives the jobs of one version their adapter, the first time that they run."""
        first = chunks[0].lane.owner.job
        if (weights := first.weights) and (new := [job for job in _jobs_in(chunks) if job.adapter is None]):
            if weights.version not in self._live_versions:
                self._live_versions.add(weights.version)
                weakref.finalize(weights, self._dead_versions.append, weights.version)
            for job in new:
                job.adapter = self._weights.adapter(weights)
        return first.adapter


def _jobs_in(chunks: Sequence[Chunk[Draft]]) -> set[Job]:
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


def _routing(lanes: Sequence[Lane[Draft]], counts: Sequence[int], source: Source) -> Routing:
    """Lanes of one version are next to each other, and lane i has `counts[i]` rows."""
    routes, start = [], 0
    for adapter, run in itertools.groupby(zip(lanes, counts, strict=True), lambda pair: pair[0].owner.job.adapter):
        stop = start + sum(count for _, count in run)
        if adapter:
            routes.append((ALL_ROWS if stop - start == sum(counts) else slice(start, stop), adapter))
        start = stop
    return Routing(routes, source)
