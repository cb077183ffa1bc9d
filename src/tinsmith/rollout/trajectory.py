"""What an episode leaves behind: each of the model's turns, as the tokens that it saw and the tokens that it drew."""

import dataclasses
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
    turns: tuple[int, ...] = ()  # the places of the turns that were joined to make it


def join_turns(turns: Iterable[tuple[Array, Array]]) -> list[Segment]:
    """Each is a context and a reply. One extends the longest segment so far that its context begins with, if any."""
    segments: list[Segment] = []
    for turn, (context, reply) in enumerate(turns):
        tokens, sampled = (
            np.concatenate([context, reply]),
            np.arange(len(context) + len(reply)) >= len(context),
        )
        extended = [at for at, each in enumerate(segments) if _begins_with(context, each.tokens)]
        if not extended:
            segments.append(Segment(tokens, sampled, (turn,)))
            continue
        at = max(extended, key=lambda at: len(segments[at].tokens))
        sampled[: len(segments[at].tokens)] = segments[at].sampled
        segments[at] = Segment(tokens, sampled, (*segments[at].turns, turn))
    return segments


def _begins_with(tokens: Array, start: Array) -> bool:
    """Most that do not already differ at the end of `start`, which spares comparing a long common prefix."""
    return (
        len(tokens) >= len(start)
        and tokens[len(start) - 1] == start[-1]
        and (tokens[: len(start)] == start).all()
    )


@dataclass(frozen=True)
class Failure:
    """Why an attempt raised or timed out. It is `left_out` of training if the reply cannot have caused that."""

    cause: str
    timed_out: bool = False
    left_out: bool = True


@dataclass(frozen=True, eq=False)
class Trajectory:
    """An array "for each token" has an entry for each sampled token, turn after turn, and none for any other."""

    turns: Sequence[Turn]
    messages: Messages = ()  # for people to read
    metrics: Mapping[str, float] = field(default_factory=dict)
    out_of_context: bool = False  # the episode was not done, but there was no room for another turn
    built_in: bool = (
        False  # a built-in environment gives the rewards, and so defines a wrong answer and a pass
    )
    can_pass: bool = True  # false where the reward is no grade of the answer, whatever its values
    graded: bool = True  # if not, its reward stands in for a grade, and is that of a wrong answer
    failure: Failure | None = None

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

    def as_wrong(self, reward: float) -> "Trajectory":
        """Returns an ungraded copy whose whole reward is this one, on its last turn."""
        turns = [dataclasses.replace(turn, reward=0.0) for turn in self.turns[:-1]]
        turns.append(dataclasses.replace(self.turns[-1], reward=reward))
        return dataclasses.replace(self, turns=turns, graded=False)

    def by_turn(self, array: Array) -> list[Array]:
        """Cuts an array for each token into one for each turn."""
        return np.split(array, np.cumsum([len(turn.tokens) for turn in self.turns])[:-1])

    def by_segment(self, array: Array) -> list[Array]:
        """Deals an array for each token out to the segments, whose turns may be interleaved."""
        of_turn = self.by_turn(array)
        return [
            np.concatenate([of_turn[turn] for turn in segment.turns]) for segment in self.segments
        ]

    def from_segments(self, parts: Sequence[Array]) -> Array:
        """Undoes `by_segment`."""
        joined: Array = np.concatenate(parts)[
            np.argsort(np.concatenate(self.by_segment(np.arange(len(self)))))
        ]
        return joined


@dataclass(frozen=True, eq=False)
class Group:
    """The attempts at one row. A failure that is not `left_out` also has a trajectory, as that one's `failure`."""

    row: Row
    trajectories: Sequence[Trajectory]
    failures: Sequence[Failure] = ()

    @property
    def left_out(self) -> list[Failure]:
        return [failure for failure in self.failures if failure.left_out]

    @property
    def attempts(self) -> int:
        return len(self.trajectories) + len(self.left_out)

    @property
    def all_failed(self) -> bool:
        """Whether every attempt failed before it had a grade."""
        return all(each.failure and not each.graded for each in self.trajectories)
