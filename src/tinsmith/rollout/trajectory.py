"""What an episode leaves behind: each of the model's turns, as the tokens that it saw and the tokens that it drew."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from tinsmith.core.rows import Messages, Row
from tinsmith.core.sampling import StopReason
from tinsmith.core.training import Array


@dataclass(frozen=True, eq=False)
class Turn:
    """One call of the model. `logprobs` are the sampler's, one for each of `tokens`."""

    context: Array
    tokens: Array
    logprobs: Array
    stop_reason: StopReason
    reward: float = 0.0


@dataclass(frozen=True, eq=False)
class Segment:
    """One sequence to train on. `sampled` marks the tokens that the model drew, and the last token is one of them."""

    tokens: Array
    sampled: Array


def join_turns(turns: Iterable[tuple[Array, Array]]) -> list[Segment]:
    """Each is a context and a reply. One joins the turn before it only if its context begins with all of that turn."""
    segments: list[Segment] = []
    for context, reply in turns:
        sampled = np.arange(len(context) + len(reply)) >= len(context)
        if segments and np.array_equal(context[: len(segments[-1].tokens)], segments[-1].tokens):
            earlier = segments.pop().sampled
            sampled[: len(earlier)] = earlier
        segments.append(Segment(np.concatenate([context, reply]), sampled))
    return segments


@dataclass(frozen=True, eq=False)
class Trajectory:
    """An array "for each token" has an entry for each sampled token, turn after turn, and none for any other."""

    turns: Sequence[Turn]
    messages: Messages = ()  # for people to read
    metrics: Mapping[str, float] = field(default_factory=dict)
    out_of_context: bool = False  # the episode was not done, but there was no room for another turn

    def __len__(self) -> int:
        return sum(len(turn.tokens) for turn in self.turns)

    @property
    def reward(self) -> float:
        return sum(turn.reward for turn in self.turns)

    @property
    def truncated(self) -> bool:
        return self.out_of_context or self.turns[-1].stop_reason == "length"

    @property
    def logprobs(self) -> Array:
        return np.concatenate([turn.logprobs for turn in self.turns])

    @functools.cached_property
    def segments(self) -> Sequence[Segment]:
        return join_turns((turn.context, turn.tokens) for turn in self.turns)


@dataclass(frozen=True)
class Failure:
    """A rollout that gave nothing to learn from. It is never scored as a wrong answer."""

    cause: str
    timed_out: bool = False


@dataclass(frozen=True, eq=False)
class Group:
    """The attempts at one row."""

    row: Row
    trajectories: Sequence[Trajectory]
    failures: Sequence[Failure] = ()
