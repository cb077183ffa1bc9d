"""What goes into sampling and what comes out of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from tinsmith.core.images import Image
from tinsmith.core.training import Array

StopReason: TypeAlias = Literal["stop", "length"]

SAMPLE_RNG_KEY, ALTERNATIVES_RNG_KEY = (
    0,
    1,
)  # the first part of a stream's key, which keeps the two uses apart
DIVERGED_MESSAGE = "these weights give NaN logits: training has diverged"


@dataclass(frozen=True)
class SamplingParams:
    """`max_tokens=None` runs to the end of the context, and `top_k=-1` keeps every token."""

    max_tokens: int | None = None
    temperature: float = 1.0
    top_k: int = -1
    top_p: float = 1.0
    seed: int | None = None
    stop_strings: tuple[str, ...] = ()
    stop_tokens: tuple[int, ...] = ()
    stop_at_eos: bool = True


@dataclass(frozen=True, eq=False)
class PromptScoring:
    """What to report about the prompt itself. The defaults ask for nothing."""

    logprobs: bool = False
    top_k: int = 0
    last_n: int | None = None  # limits `logprobs` and `top_k` to the end of the prompt
    targets: Array | None = None  # [length - 1, K] ids to score; -1 asks for nothing
    num_alternatives: int = 0  # alternative tokens to draw at each position


@dataclass(frozen=True, eq=False)
class SampleRequest:
    prompt: Array
    params: SamplingParams
    num_samples: int = 1
    top_logprobs: int = 0
    scoring: PromptScoring = PromptScoring()
    images: Sequence[Image] = ()
    user: str = ""  # users get equal shares of the sampler, and never each other's cached prefixes

    def rng(self, *key: int) -> np.random.Generator:
        """A random stream that depends on the seed and the key alone."""
        seed = self.params.seed
        return np.random.default_rng(
            np.random.SeedSequence(None if seed is None else seed % 2**64, spawn_key=key)
        )


@dataclass(frozen=True, eq=False)
class ScoredTokens:
    """Token ids and their log-probabilities, both [positions, k]. A position that was not scored holds NaN."""

    tokens: Array
    logprobs: Array


@dataclass(frozen=True, eq=False)
class Sample:
    """Log-probabilities are the model's own, before temperature, top-k and top-p. A stop token is kept."""

    tokens: Array
    logprobs: Array
    stop_reason: StopReason
    versions: Array  # of the weights that made each token
    top: ScoredTokens | None = None


@dataclass(frozen=True, eq=False)
class SampledToken:
    """One token of a sample in progress. `top` holds [k] arrays, and only a sample's last token has a `stop_reason`."""

    sample_index: int
    token: int
    logprob: float
    top: ScoredTokens | None
    stop_reason: StopReason | None


TokenCallback: TypeAlias = Callable[[SampledToken], object]


@dataclass(frozen=True, eq=False)
class PromptScores:
    """The answer to a `PromptScoring`. `logprobs` and `top` have a row for each prompt token; the others one fewer."""

    logprobs: Array | None = None
    top: ScoredTokens | None = None
    targets: Array | None = None
    alternatives: ScoredTokens | None = None

    @classmethod
    def unscored(cls, request: SampleRequest) -> "PromptScores":
        """With room for what the request asks, and nothing scored yet."""

        def unscored(positions: int, count: int) -> ScoredTokens:
            return ScoredTokens(
                np.zeros((positions, count), np.int64),
                np.full((positions, count), np.nan, np.float32),
            )

        wanted, length = request.scoring, len(request.prompt)
        return cls(
            logprobs=np.full(length, np.nan, np.float32) if wanted.logprobs else None,
            top=unscored(length, wanted.top_k) if wanted.top_k else None,
            targets=None if wanted.targets is None else np.zeros(wanted.targets.shape, np.float32),
            alternatives=unscored(length - 1, wanted.num_alternatives)
            if wanted.num_alternatives
            else None,
        )


@dataclass
class SamplerStats:
    """What a built-in sampler has done since it started. Any thread may read it."""

    steps: int = 0
    seconds: float = 0.0  # that those steps took
    generated_tokens: int = 0
    prompt_tokens: int = 0  # with a prompt counted once for each of its samples
    prefilled_tokens: int = (
        0  # those of them that were computed, and not found in the cache or shared
    )
    preemptions: int = 0
    recomputed_tokens: int = 0  # after preemption
    cache_tokens: int = 0  # the KV cache's present size

    def since(self, earlier: "SamplerStats") -> "SamplerStats":
        """Returns what it has done since an earlier copy was made. The cache's size stays as it is now."""
        counts = {name: value - getattr(earlier, name) for name, value in vars(self).items()}
        return SamplerStats(**counts | {"cache_tokens": self.cache_tokens})

    @property
    def prefix_hit_rate(self) -> float:
        return (
            max(1 - self.prefilled_tokens / self.prompt_tokens, 0.0) if self.prompt_tokens else 0.0
        )

    @property
    def tokens_per_second(self) -> float:
        return self.generated_tokens / self.seconds if self.seconds else 0.0


@dataclass(frozen=True, eq=False)
class SampleResult:
    samples: Sequence[Sample]
    prompt: PromptScores
    cached_tokens: int
