"""The work that every side does. Shapes are fixed, and every round gets fresh random tokens."""

import functools
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

import numpy as np

T = TypeVar("T")

RANK = 32
LEARNING_RATE = 1e-5

Tokens: TypeAlias = Callable[[int], list[int]]  # that many random tokens


@dataclass(frozen=True)
class Example:
    """The loss is on the tokens from `reply_start` on."""

    tokens: list[int]
    reply_start: int = 1

    def weights(self) -> list[float]:
        return [float(position >= self.reply_start) for position in range(1, len(self.tokens))]


@dataclass(frozen=True)
class Train:
    examples: list[Example]


@dataclass(frozen=True)
class Rollout:
    prompts: list[list[int]]
    samples: int
    max_tokens: int


# Gives the replies, from fixed weights.
SampleCall: TypeAlias = Callable[[Rollout], Awaitable[list[list[int]]]]


@dataclass(frozen=True)
class Tenants:
    """Each tenant samples its rollout and trains on the result."""

    rollouts: list[Rollout]


@dataclass(frozen=True)
class Queued:
    """One tenant sends all of these steps before it waits for the first."""

    steps: list[Train]


@dataclass(frozen=True)
class Grpo:
    """A trainer's whole step: publish, sample this, reward, find the advantages, and train."""

    rollout: Rollout


@dataclass(frozen=True)
class Episode(Train):
    """Turns that branch off one history.

    Its peer is `flat`: one sequence with as many distinct tokens.
    """

    flat: Example


@dataclass(frozen=True)
class Crowd:
    """Episodes whose histories together overflow the KV cache.

    A turn adds an observation and samples a reply.
    """

    observations: list[list[list[int]]]  # by episode and turn
    max_tokens: int
    cache_tokens: int


@dataclass(frozen=True)
class LongGrpo:
    """A GRPO step with long replies, each of which ends at its own length."""

    prompts: list[list[int]]
    lengths: list[list[int]]  # by prompt and reply
    max_tokens: int

    def replies(self) -> list[tuple[list[int], int]]:
        """Each one's prompt and length."""
        return [
            (prompt, length)
            for prompt, own in zip(self.prompts, self.lengths, strict=True)
            for length in own
        ]

    def examples(self) -> list[Example]:
        """The replies differ from their first token on."""
        return [
            Example(prompt + [reply] * length, len(prompt))
            for prompt, lengths in zip(self.prompts, self.lengths, strict=True)
            for reply, length in enumerate(lengths)
        ]


Work: TypeAlias = Train | Rollout | Tenants | Queued | Grpo | Crowd


def _lengths(count: int, low: int, high: int) -> list[int]:
    """Evenly spread, in a fixed shuffled order."""
    return (
        np.random.default_rng(0)
        .permutation(np.linspace(low, high, count).round().astype(int))
        .tolist()
    )


def sft(tokens: Tokens, count: int, low: int, high: int) -> Train:
    return Train([Example(tokens(length)) for length in _lengths(count, low, high)])


def group(tokens: Tokens, prompts: int, length: int, replies: int, low: int, high: int) -> Train:
    starts = [tokens(length) for _ in range(prompts)]
    return Train(
        [
            Example(start + tokens(n), length)
            for start in starts
            for n in _lengths(replies, low, high)
        ]
    )


def rollout(tokens: Tokens, prompts: int, length: int, samples: int, max_tokens: int) -> Rollout:
    return Rollout([tokens(length) for _ in range(prompts)], samples, max_tokens)


def turns(tokens: Tokens, episodes: int, count: int, observed: int, sampled: int) -> Train:
    turn = observed + sampled
    histories = [tokens(count * turn) for _ in range(episodes)]
    ends = range(turn, count * turn + 1, turn)
    return Train([Example(history[:end], end - sampled) for history in histories for end in ends])


def episode(tokens: Tokens, length: int, count: int, sampled: int) -> Episode:
    """Each reply is dropped from the history, as thinking is."""
    history = tokens(length)
    ends = np.linspace(0, length, count + 1)[1:].astype(int).tolist()
    examples = [Example(history[:end] + tokens(sampled + 1), end) for end in ends]
    return Episode(examples, Example(history + tokens(count * sampled + 1), length))


def crowd(
    tokens: Tokens, episodes: int, count: int, observed: int, sampled: int, cache_tokens: int
) -> Crowd:
    observations = [[tokens(observed) for _ in range(count)] for _ in range(episodes)]
    return Crowd(observations, sampled, cache_tokens)


def long_grpo(
    tokens: Tokens, prompts: int, length: int, replies: int, low: int, high: int
) -> LongGrpo:
    lengths = np.reshape(_lengths(prompts * replies, low, high), (prompts, replies)).tolist()
    return LongGrpo([tokens(length) for _ in range(prompts)], lengths, high)


# The sizes that users run on a GPU.
GRPO_8B = functools.partial(long_grpo, prompts=64, length=500, replies=8, low=2000, high=8000)
# One group, in which every reply runs on until it and its prompt have 8,192 tokens.
GROUP_OF_8K = functools.partial(long_grpo, prompts=1, length=500, replies=8, low=7692, high=7692)
AGENT_EPISODE = functools.partial(episode, length=31_400, count=40, sampled=600)

STANDARD: dict[str, Callable[[Tokens], Work]] = {
    "tiny": lambda tokens: sft(tokens, 1, 13, 13),
    "sft": lambda tokens: sft(tokens, 16, 32, 256),
    "group": lambda tokens: group(tokens, 2, 192, 8, 16, 96),
    "rollout": lambda tokens: rollout(tokens, 4, 192, 8, 64),
    "turns": lambda tokens: turns(tokens, 4, 6, 48, 24),
    "tenants": lambda tokens: Tenants([rollout(tokens, 1, 32, 4, 16) for _ in range(8)]),
}

# These show whether a gain belongs to the method or to one shape.
OTHER_SHAPES: dict[str, Callable[[Tokens], Work]] = {
    "sft-short": lambda tokens: sft(tokens, 32, 8, 64),
    "sft-long": lambda tokens: sft(tokens, 3, 256, 1024),
    "group-long-prompt": lambda tokens: group(tokens, 1, 400, 6, 8, 48),
    "group-long-reply": lambda tokens: group(tokens, 2, 48, 4, 32, 192),
    "rollout-wide": lambda tokens: rollout(tokens, 6, 80, 16, 16),
    "rollout-narrow": lambda tokens: rollout(tokens, 2, 48, 4, 128),
}

# These take minutes each, so they run only when they are named.
SLOW: dict[str, Callable[[Tokens], Work]] = {
    "grpo": lambda tokens: Grpo(rollout(tokens, 2, 192, 8, 64)),
    "long": lambda tokens: rollout(tokens, 1, 64, 8, 600),
    "episode": lambda tokens: episode(tokens, 12_000, 28, 100),
    "crowd": lambda tokens: crowd(tokens, 32, 40, 24, 8, 8192),
}

WORKLOADS = STANDARD | OTHER_SHAPES | SLOW


def with_random_tokens(make: Callable[[Tokens], T], vocabulary: int, seed: int = 0) -> T:
    rng = np.random.default_rng(seed)
    return make(lambda count: rng.integers(vocabulary, size=count).tolist())


def warm_up(work: Work) -> Work:
    """The same kind of work, but very little of it."""
    if isinstance(work, Crowd):
        return Rollout([work.observations[0][0][:8]], 2, 4)
    if isinstance(work, Train):
        return Train([Example(work.examples[0].tokens[:8])])
    if isinstance(work, Rollout):
        return Rollout([work.prompts[0][:8]], 2, 4)
    if isinstance(work, Queued):
        return warm_up(work.steps[0])
    if isinstance(work, Grpo):
        return Grpo(Rollout([work.rollout.prompts[0][:8]], work.rollout.samples, 4))
    return Tenants([Rollout([each.prompts[0][:8]], 1, 1) for each in work.rollouts])
