"""The results of rollouts: turns as tokens, the sequences to train on, failures and groups."""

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
    """One call of the model: the tokens that it saw, and the tokens that it sampled."""

    context: Array  # [prompt_length], the prompt
    tokens: Array  # [reply_length]
    logprobs: Array  # [reply_length], as the sampler reported them
    stop_reason: StopReason
    reward: float = 0.0


@dataclass(frozen=True, eq=False)
class Segment:
    """One sequence to train on, made of turns that extend one another. It ends with a reply."""

    tokens: Array  # [length]
    sampled: Array  # [length], true for the tokens that the model sampled
    turns: tuple[int, ...] = ()  # the indices of the turns that were joined to make it


def join_turns(turns: Iterable[tuple[Array, Array]]) -> list[Segment]:
    """Joins turns, given as (context, reply) tokens, into as few sequences as their order allows.

    A turn extends the longest segment so far that its context starts with, or else starts a new
    one.
    """
    segments: list[Segment] = []
    for turn_index, (context, reply) in enumerate(turns):
        tokens = np.concatenate([context, reply])
        sampled = np.arange(len(tokens)) >= len(context)
        prefixes = [segment for segment in segments if _starts_with(context, segment.tokens)]
        if not prefixes:
            segments.append(Segment(tokens, sampled, (turn_index,)))
            continue
        prefix = max(prefixes, key=lambda segment: len(segment.tokens))
        sampled[: len(prefix.tokens)] = prefix.sampled
        segments[segments.index(prefix)] = Segment(tokens, sampled, (*prefix.turns, turn_index))
    return segments


def _starts_with(tokens: Array, prefix: Array) -> bool:
    length = len(prefix)
    # Most mismatches show at the prefix's last token, which spares comparing a long shared prompt.
    if len(tokens) < length or tokens[length - 1] != prefix[-1]:
        return False
    return bool((tokens[:length] == prefix).all())


@dataclass(frozen=True)
class Failure:
    """Why an attempt raised or timed out."""

    cause: str
    timed_out: bool = False
    # Whether the attempt is left out of training, as it is if the reply cannot have caused this.
    left_out: bool = True


@dataclass(frozen=True, eq=False)
class Trajectory:
    """The record of one episode. Its `len` is the number of tokens that the model sampled.

    A *per-token array* has one entry for each of those tokens, turn after turn.
    """

    turns: Sequence[Turn]
    messages: Messages = ()  # the transcript, for people to read
    metrics: Mapping[str, float] = field(default_factory=dict)
    # Whether the episode was not done, but no further turn fitted in the context.
    out_of_context: bool = False
    # Whether a built-in environment gave the rewards, and so defines a wrong answer and a pass.
    built_in: bool = False
    # False if the reward is not a grade of the answer, whatever its values.
    can_pass: bool = True
    # False if the reward is that of a wrong answer only because there is no real grade.
    graded: bool = True
    failure: Failure | None = None

    def __len__(self) -> int:
        return sum(len(turn.tokens) for turn in self.turns)

    @property
    def reward(self) -> float:
        """The sum of the turns' rewards."""
        return sum(turn.reward for turn in self.turns)

    @property
    def truncated(self) -> bool:
        """Whether the episode ran out of context, or its last reply ran out of tokens."""
        return self.out_of_context or self.turns[-1].stop_reason == "length"

    @property
    def logprobs(self) -> Array:
        """The sampler's log-probabilities, as a per-token array."""
        return np.concatenate([turn.logprobs for turn in self.turns])

    @functools.cached_property
    def segments(self) -> Sequence[Segment]:
        """The sequences to train on."""
        return join_turns((turn.context, turn.tokens) for turn in self.turns)

    def as_wrong(self, reward: float) -> "Trajectory":
        """Returns an ungraded copy with this reward on its last turn, and none on the others."""
        turns = [dataclasses.replace(turn, reward=0.0) for turn in self.turns[:-1]]
        turns.append(dataclasses.replace(self.turns[-1], reward=reward))
        return dataclasses.replace(self, turns=turns, graded=False)

    def by_turn(self, array: Array) -> list[Array]:
        """Splits a per-token array into one array for each turn."""
        turn_ends = np.cumsum([len(turn.tokens) for turn in self.turns])
        return np.split(array, turn_ends[:-1])

    def by_segment(self, array: Array) -> list[Array]:
        """Splits a per-token array into one for each segment, whose turns may be interleaved."""
        turn_arrays = self.by_turn(array)
        segment_arrays = []
        for segment in self.segments:
            segment_arrays.append(np.concatenate([turn_arrays[turn] for turn in segment.turns]))
        return segment_arrays

    def from_segments(self, parts: Sequence[Array]) -> Array:
        """Joins one array for each segment into a per-token array, which undoes `by_segment`."""
        token_indices = np.concatenate(self.by_segment(np.arange(len(self))))
        array: Array = np.concatenate(parts)[np.argsort(token_indices)]
        return array


@dataclass(frozen=True, eq=False)
class Group:
    """The attempts at one row.

    A failure that is not `left_out` also has a trajectory, and is that trajectory's `failure`.
    """

    row: Row
    trajectories: Sequence[Trajectory]
    failures: Sequence[Failure] = ()

    @property
    def left_out(self) -> list[Failure]:
        """The failures of the attempts that have no trajectory."""
        return [failure for failure in self.failures if failure.left_out]

    @property
    def attempts(self) -> int:
        """The number of attempts, with those that are left out."""
        return len(self.trajectories) + len(self.left_out)

    @property
    def all_failed(self) -> bool:
        """Whether every attempt failed before it had a grade."""
        return all(each.failure and not each.graded for each in self.trajectories)
