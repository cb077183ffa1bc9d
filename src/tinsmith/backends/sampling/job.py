"""One sampling request in progress: its lanes, and what each has produced."""

from dataclasses import dataclass, field
from typing import Generic, TypeVar

import numpy as np

from tinsmith.backends.sampling.scoring import PromptScorer
from tinsmith.core.sampling import (
    SAMPLE_STREAMS,
    DrawnToken,
    Sample,
    SampleRequest,
    SampleResult,
    ScoredTokens,
    StopReason,
    Watcher,
)
from tinsmith.core.weights import BASE_VERSION, InFlight, Policy, Weights
from tinsmith.planning.scheduler import Lane
from tinsmith.planning.stops import StopRule

Adapter = TypeVar("Adapter")  # a version of the weights, as a backend holds it on the device


@dataclass(eq=False)
class Draft(Generic[Adapter]):
    """A sample so far. Its tokens are in its lane."""

    job: "Job[Adapter]"
    index: int
    stream: np.random.Generator
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    top: list[ScoredTokens] = field(default_factory=list)
    stop_reason: StopReason | None = None


class Job(Generic[Adapter]):
    def __init__(
        self, ticket: int, request: SampleRequest, policy: Policy, stop: StopRule, watch: Watcher | None
    ) -> None:
        assert request.params.max_tokens is not None, "validation fills in max_tokens"
        self.ticket = ticket
        self.request = request
        self.following = policy if isinstance(policy, InFlight) else None
        # Held so that the version, and with it its cache entries, outlives the job.
        self.weights: Weights | None = policy.latest if isinstance(policy, InFlight) else policy
        self.adapter: Adapter | None = None
        self.scorer = PromptScorer(request)
        self.unfinished = request.num_samples
        self._stop = stop
        self._watch = watch
        version = self.weights.version if self.weights else BASE_VERSION
        drafts = (Draft(self, index, request.stream(SAMPLE_STREAMS, index)) for index in range(request.num_samples))
        self.lanes = [Lane(draft, version, request.prompt, request.params.max_tokens, request.user) for draft in drafts]
        self.lanes[0].score_from = self.scorer.next_position

    def extend(self, lane: Lane[Draft[Adapter]], token: int, logprob: float, top: ScoredTokens | None) -> bool:
        """Adds a drawn token, and says whether it ends the lane."""
        draft = lane.owner
        lane.generated.append(token)
        draft.logprobs.append(logprob)
        draft.versions.append(lane.version)
        if top:
            draft.top.append(top)
        draft.stop_reason = self._stop.reason(lane.generated)
        if self._watch:
            self._watch(DrawnToken(draft.index, token, logprob, top, draft.stop_reason))
        self.unfinished -= draft.stop_reason is not None
        return draft.stop_reason is not None

    def result(self) -> SampleResult:
        return SampleResult([_sample(lane) for lane in self.lanes], self.scorer.scores, self.lanes[0].reused or 0)


def _sample(lane: Lane[Draft[Adapter]]) -> Sample:
    draft, top = lane.owner, None
    assert draft.stop_reason is not None
    if draft.top:
        top = ScoredTokens(np.stack([row.tokens for row in draft.top]), np.stack([row.logprobs for row in draft.top]))
    tokens, logprobs = np.array(lane.generated, np.int64), np.array(draft.logprobs, np.float32)
    return Sample(tokens, logprobs, draft.stop_reason, np.array(draft.versions), top)
