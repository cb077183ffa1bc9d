"""The inputs and results of sampling."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from tinsmith.core.images import Image
from tinsmith.core.training import Array

StopReason: TypeAlias = Literal["stop", "length"]

# The first part of a key for `SampleRequest.rng`, which keeps its two uses independent.
SAMPLE_RNG_KEY = 0
ALTERNATIVES_RNG_KEY = 1

DIVERGED_MESSAGE = "these weights give NaN logits: training has diverged"


@dataclass(frozen=True)
class SamplingParams:
    """How to choose each token of a sample, and when to stop."""

    max_tokens: int | None = None  # None runs to the end of the context.
    temperature: float = 1.0
    top_k: int = -1  # -1 keeps every token.
    top_p: float = 1.0
    seed: int | None = None
    stop_strings: tuple[str, ...] = ()
    stop_tokens: tuple[int, ...] = ()
    stop_at_eos: bool = True


@dataclass(frozen=True, eq=False)
class PromptScoring:
    """Which log-probabilities of the prompt itself to return. The defaults ask for none."""

    logprobs: bool = False  # Of the prompt's own tokens.
    top_k: int = 0  # Of the likeliest tokens at each position.
    last_n: int | None = None  # Limits `logprobs` and `top_k` to the end of the prompt.
    targets: Array | None = None  # [length - 1, K] ids to score, where -1 asks for nothing.
    num_alternatives: int = 0  # Tokens to sample at each position, in place of the prompt's next.


@dataclass(frozen=True, eq=False)
class SampleRequest:
    """Asks for `num_samples` continuations of one prompt."""

    prompt: Array  # [length] token ids
    params: SamplingParams
    num_samples: int = 1
    top_logprobs: int = 0  # How many of the likeliest tokens to return with each sampled token.
    scoring: PromptScoring = PromptScoring()
    images: Sequence[Image] = ()
    # Users get equal shares of the sampler, and never hit each other's cached prefixes.
    user: str = ""

    def rng(self, *key: int) -> np.random.Generator:
        """Returns a random generator that depends only on the request's seed and on `key`."""
        seed = self.params.seed
        entropy = None if seed is None else seed % 2**64
        return np.random.default_rng(np.random.SeedSequence(entropy, spawn_key=key))


@dataclass(frozen=True, eq=False)
class ScoredTokens:
    """Several tokens for each position, with their log-probabilities."""

    tokens: Array  # [positions, k]
    logprobs: Array  # [positions, k], and NaN at a position that was not scored.


@dataclass(frozen=True, eq=False)
class Sample:
    """One sampled continuation, including the token that stopped it."""

    tokens: Array  # [length]
    logprobs: Array  # [length], the model's own: before temperature, top-k and top-p.
    stop_reason: StopReason
    versions: Array  # [length], the version of the weights that sampled each token.
    top: ScoredTokens | None = None


@dataclass(frozen=True, eq=False)
class SampledToken:
    """One token of a sample that is in progress, as it is streamed."""

    sample_index: int  # Among the request's `num_samples`.
    token: int
    logprob: float
    top: ScoredTokens | None  # Its arrays are [k].
    stop_reason: StopReason | None  # Only a sample's last token has one.


TokenCallback: TypeAlias = Callable[[SampledToken], object]


@dataclass(frozen=True, eq=False)
class PromptScores:
    """The answer to a `PromptScoring`. What was not asked for is None."""

    logprobs: Array | None = None  # [length]
    top: ScoredTokens | None = None  # [length, top_k]
    targets: Array | None = None  # [length - 1, K]
    alternatives: ScoredTokens | None = None  # [length - 1, num_alternatives]

    @classmethod
    def unscored(cls, request: SampleRequest) -> "PromptScores":
        """Allocates the arrays that a request asks for, for a sampler to fill in."""
        scoring = request.scoring
        length = len(request.prompt)
        logprobs = top = targets = alternatives = None
        if scoring.logprobs:
            logprobs = np.full(length, np.nan, np.float32)
        if scoring.top_k:
            top = _unscored_tokens(length, scoring.top_k)
        if scoring.targets is not None:
            targets = np.zeros(scoring.targets.shape, np.float32)
        if scoring.num_alternatives:
            alternatives = _unscored_tokens(length - 1, scoring.num_alternatives)
        return cls(logprobs, top, targets, alternatives)


def _unscored_tokens(positions: int, k: int) -> ScoredTokens:
    tokens = np.zeros((positions, k), np.int64)
    logprobs = np.full((positions, k), np.nan, np.float32)
    return ScoredTokens(tokens, logprobs)


@dataclass
class SamplerStats:
    """The totals of a built-in sampler since it started. Any thread may read them."""

    steps: int = 0
    seconds: float = 0.0  # The time that those steps took.
    generated_tokens: int = 0
    prompt_tokens: int = 0  # A prompt is counted once for each of its samples.
    prefilled_tokens: int = 0  # The prompt tokens that were computed: neither cached nor shared.
    preemptions: int = 0
    recomputed_tokens: int = 0  # The tokens that were computed again after a preemption.
    cache_tokens: int = 0  # The KV cache's present size.

    def since(self, earlier: "SamplerStats") -> "SamplerStats":
        """Returns the growth of each total since an earlier copy, and the cache's present size."""
        growth = {name: value - getattr(earlier, name) for name, value in vars(self).items()}
        growth["cache_tokens"] = self.cache_tokens
        return SamplerStats(**growth)

    @property
    def prefix_hit_rate(self) -> float:
        """The share of prompt tokens that did not have to be computed."""
        if not self.prompt_tokens:
            return 0.0
        return max(1 - self.prefilled_tokens / self.prompt_tokens, 0.0)

    @property
    def tokens_per_second(self) -> float:
        return self.generated_tokens / self.seconds if self.seconds else 0.0


@dataclass(frozen=True, eq=False)
class SampleResult:
    """The answer to a `SampleRequest`."""

    samples: Sequence[Sample]
    prompt: PromptScores
    cached_tokens: int  # The prompt tokens that were found in the prefix cache.
