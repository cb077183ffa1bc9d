"""One sampling request in progress: its sequences, and what each has produced."""

from dataclasses import dataclass, field
from typing import Generic, TypeVar

import numpy as np

from tinsmith.core.sampling import (
    SAMPLE_RNG_KEY,
    Sample,
    SampledToken,
    SampleRequest,
    SampleResult,
    ScoredTokens,
    StopReason,
    TokenCallback,
)
from tinsmith.core.weights import BASE_VERSION, InFlightWeights, Policy, Weights
from tinsmith.inference.prompt_logprobs import PromptScorer
from tinsmith.inference.sequence import Sequence
from tinsmith.inference.stop_rules import StopRule

Adapter = TypeVar("Adapter")  # a version of the weights, as a backend holds it on the device


@dataclass(eq=False)
class SequenceOutput(Generic[Adapter]):
    """What one sequence has produced so far, other than its tokens, which its `Sequence` has."""

    state: "RequestState[Adapter]"
    index: int  # among the request's samples
    noise_key: int  # with a position, it decides the random numbers there
    # These lists have an entry for each generated token.
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)  # of the weights that sampled it
    top: list[ScoredTokens] = field(default_factory=list)  # empty without `top_logprobs`
    stop_reason: StopReason | None = None


class RequestState(Generic[Adapter]):
    """A request that the sampler has accepted, with a sequence for each of its samples."""

    def __init__(
        self,
        request_id: int,
        request: SampleRequest,
        policy: Policy,
        stop_rule: StopRule,
        on_token: TokenCallback | None,
    ) -> None:
        max_tokens = request.params.max_tokens
        assert max_tokens is not None, "validation fills in max_tokens"
        self.request_id = request_id
        self.request = request
        self.in_flight = policy if isinstance(policy, InFlightWeights) else None
        # This reference keeps the version, and with it its cached prefixes, alive for the request.
        self.weights: Weights | None = (
            policy.latest if isinstance(policy, InFlightWeights) else policy
        )
        self.adapter: Adapter | None = None  # set when the request first runs
        self.scorer = PromptScorer(request)
        self.num_unfinished = request.num_samples
        self._stop_rule = stop_rule
        self._on_token = on_token
        version = self.weights.version if self.weights else BASE_VERSION
        self.sequences: list[Sequence[SequenceOutput[Adapter]]] = []
        for index in range(request.num_samples):
            noise_key = int(request.rng(SAMPLE_RNG_KEY, index).integers(2**63))
            output = SequenceOutput(self, index, noise_key)
            self.sequences.append(
                Sequence(output, version, request.prompt, max_tokens, request.user)
            )
        self.sequences[0].score_from = self.scorer.next_position  # only one scores the prompt

    def append(
        self,
        sequence: Sequence[SequenceOutput[Adapter]],
        token: int,
        logprob: float,
        top: ScoredTokens | None,
    ) -> bool:
        """Adds a sampled token to one of the sequences, and returns whether that ends it."""
        output = sequence.output
        sequence.generated.append(token)
        output.logprobs.append(logprob)
        output.versions.append(sequence.version)
        if top:
            output.top.append(top)
        output.stop_reason = self._stop_rule.reason(sequence.generated)
        if self._on_token:
            self._on_token(SampledToken(output.index, token, logprob, top, output.stop_reason))
        if output.stop_reason is None:
            return False
        self.num_unfinished -= 1
        return True

    def result(self) -> SampleResult:
        """Returns the request's result, once all of its sequences have ended."""
        samples = [_finished_sample(sequence) for sequence in self.sequences]
        return SampleResult(samples, self.scorer.scores, self.sequences[0].cached_tokens or 0)


def _finished_sample(sequence: Sequence[SequenceOutput[Adapter]]) -> Sample:
    output = sequence.output
    assert output.stop_reason is not None
    top = None
    if output.top:
        top_tokens = np.stack([row.tokens for row in output.top])
        top = ScoredTokens(top_tokens, np.stack([row.logprobs for row in output.top]))
    tokens = np.array(sequence.generated, np.int64)
    logprobs = np.array(output.logprobs, np.float32)
    return Sample(tokens, logprobs, output.stop_reason, np.array(output.versions), top)
