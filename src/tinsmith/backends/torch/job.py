"""One sampling request in progress: its lanes, and what each has produced."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from tinsmith.backends.torch.adapter import Adapter
from tinsmith.backends.torch.scoring import PromptScorer
from tinsmith.core.sampling import Sample, SampleRequest, SampleResult, ScoredTokens
from tinsmith.core.training import Array
from tinsmith.core.weights import Weights
from tinsmith.planning.scheduler import Lane
from tinsmith.planning.stops import StopRule

BASE_VERSION = 0
_SAMPLE_STREAMS = 0


@dataclass(eq=False)
class Draft:
    """A sample so far. Its tokens are in its lane."""

    job: "Job"
    stream: np.random.Generator
    logprobs: list[float] = field(default_factory=list)
    top: list[tuple[Array, Array]] = field(default_factory=list)
    stop_reason: Literal["stop", "length"] = "length"


class Job:
    def __init__(
        self, ticket: int, request: SampleRequest, weights: Weights | None, adapter: Adapter | None, stop: StopRule
    ) -> None:
        assert request.params.max_tokens is not None, "validation fills in max_tokens"
        self.ticket = ticket
        self.request = request
        self.weights = weights  # held so that the version, and with it its cache entries, outlives the job
        self.adapter = adapter
        self.scorer = PromptScorer(request)
        self.unfinished = request.num_samples
        self._stop = stop
        version = weights.version if weights else BASE_VERSION
        self.lanes = [
            Lane(
                Draft(self, request.stream(_SAMPLE_STREAMS, index)), version, request.prompt, request.params.max_tokens
            )
            for index in range(request.num_samples)
        ]
        self.lanes[0].score_from = self.scorer.next_position

    def extend(self, lane: Lane[Draft], token: int, logprob: float) -> bool:
        """Adds a drawn token, and says whether it ends the lane."""
        lane.generated.append(token)
        lane.owner.logprobs.append(logprob)
        if self._stop.ends(lane.generated):
            lane.owner.stop_reason = "stop"
        elif len(lane.generated) < lane.max_tokens:
            return False
        self.unfinished -= 1
        return True

    def result(self) -> SampleResult:
        return SampleResult([_sample(lane) for lane in self.lanes], self.scorer.scores, self.lanes[0].reused or 0)


def _sample(lane: Lane[Draft]) -> Sample:
    draft = lane.owner
    top = ScoredTokens(*map(np.stack, zip(*draft.top, strict=True))) if draft.top else None
    return Sample(np.array(lane.generated, np.int64), np.array(draft.logprobs, np.float32), draft.stop_reason, top)
