"""Predicts the KV cache that sequences and episodes will need, so that few are admitted only to be preempted."""

from collections import defaultdict, deque
from typing import Any

import numpy as np

from tinsmith.core.training import Array
from tinsmith.inference.sequence import Sequence

_REMEMBERED_LENGTHS = 512
_DEVIATIONS = 1.5  # standard ones above the expected demand, for which the cache keeps space
_HORIZONS = np.unique(np.r_[0, np.round(1.12 ** np.arange(130))]).astype(
    np.int64
)  # in steps from now

_REMEMBERED_ARRIVALS = 64
_LEAST_HOLD_SECONDS = 0.2
_MOST_HOLD_SECONDS = 30.0
_MOST_IDLE_HOLD_SECONDS = 1.0


def length_class(sequence: Sequence[Any]) -> tuple[str, int]:
    """Sequences of one user with about the same `max_tokens` are expected to behave alike."""
    return sequence.user, int(sequence.max_tokens).bit_length()


class LengthHistory:
    """The lengths at which recent sequences ended, by class."""

    def __init__(self) -> None:
        self._ends: defaultdict[tuple[str, int], deque[tuple[int, bool]]] = defaultdict(
            lambda: deque(maxlen=_REMEMBERED_LENGTHS)
        )

    def record(self, sequence: Sequence[Any]) -> None:
        if sequence.generated:
            ended_early = len(sequence.generated) < sequence.max_tokens
            self._ends[length_class(sequence)].append((len(sequence.generated), ended_early))

    def survival(self, kind: tuple[str, int], running: list[int]) -> tuple[Array, Array]:
        """Returns sorted lengths, and the chance of outlasting none of them, the first, the first two and so on.

        This is the Kaplan-Meier estimate. It counts sequences that are still `running`, since short ones end first.
        """
        ends = np.array(
            [*self._ends.get(kind, ()), *((length, False) for length in running)], np.int64
        ).reshape(-1, 2)
        lengths, ended = ends[np.lexsort((-ends[:, 1], ends[:, 0]))].T
        at_risk = (
            len(lengths) - np.arange(len(lengths)) + 1
        )  # one more, so that no length is thought impossible
        return lengths, np.r_[1.0, np.cumprod(1 - ended / at_risk)]


class DemandForecast:
    """How many more slots the running sequences are expected to hold at each future step. It lasts for one step.

    A sequence takes a slot at each step, and gives back all that it generated when it ends. So sequences of different
    ages need far less than the sum of their full lengths.
    """

    def __init__(
        self, history: LengthHistory, running: list[Sequence[Any]], assumed_length: int
    ) -> None:
        """A sequence is taken to end by `assumed_length`, twice its length so far, or the longest yet of its class."""
        self._history = history
        self._assumed_length = assumed_length
        self._classes: defaultdict[tuple[str, int], list[Sequence[Any]]] = defaultdict(list)
        for sequence in running:
            self._classes[length_class(sequence)].append(sequence)
        self._survival: dict[tuple[str, int], tuple[Array, Array]] = {}
        self._sequences = [sequence for alike in self._classes.values() for sequence in alike]
        curves = [self._curves(alike) for alike in self._classes.values()]
        self._moments = np.concatenate([np.empty((0, 2, len(_HORIZONS) - 1)), *curves])

    def peak(self, newcomer: Sequence[Any] | None = None, most_max_tokens: float = np.inf) -> int:
        """Returns the most further slots that those within `most_max_tokens` and a `newcomer` will hold at once."""
        counted = [each.admitted and each.max_tokens <= most_max_tokens for each in self._sequences]
        moments = np.tensordot(np.array(counted, float), self._moments, 1)
        unprefilled = sum(
            len(each) - each.num_slots
            for each, on in zip(self._sequences, counted, strict=True)
            if on
        )
        if newcomer is not None:
            moments += self._curves([newcomer])[0]
            unprefilled += len(newcomer) - newcomer.num_slots
        mean, variance = moments
        return unprefilled + int((mean + _DEVIATIONS * np.sqrt(variance)).max(initial=0))

    def add(self, sequence: Sequence[Any]) -> None:
        self._sequences.append(sequence)
        self._moments = np.concatenate([self._moments, self._curves([sequence])])

    def _curves(self, alike: list[Sequence[Any]]) -> Array:
        """Returns [sequences, 2, horizons]: the mean and variance of the most slots gained between two horizons."""
        kind = length_class(alike[0])
        if kind not in self._survival:
            self._survival[kind] = self._history.survival(
                kind, [len(each.generated) for each in self._classes[kind]]
            )
        lengths, chances = self._survival[kind]
        generated = np.array([len(each.generated) for each in alike])[:, None]
        max_tokens = np.array([each.max_tokens for each in alike])[:, None]
        assumed = np.maximum(2 * generated, lengths.max(initial=self._assumed_length))
        remaining = np.minimum(max_tokens, assumed) - generated - 1  # the last token needs no slot

        outlasting = chances[np.searchsorted(lengths, generated + _HORIZONS[:-1], "right")]
        alive = outlasting / outlasting[:, :1] * (_HORIZONS[:-1] <= remaining)
        held = (generated + np.minimum(_HORIZONS[1:], remaining)).astype(float)
        return np.stack([alive * held - generated, alive * (1 - alive) * held**2], 1)


class EpisodeTracker:
    """Notices users whose requests continue earlier ones, as an agent's turns do, and how long they pause between.

    A client sends no episode's id, so a turn is known by its prompt: most of it is an idle prefix in the cache.
    """

    def __init__(self) -> None:
        self._pauses: defaultdict[str, deque[float | None]] = defaultdict(
            lambda: deque(maxlen=_REMEMBERED_ARRIVALS)
        )

    def record(self, user: str, pause_seconds: float | None) -> None:
        """Notes a request's arrival. The pause is None unless it continues an episode."""
        self._pauses[user].append(pause_seconds)

    def hold_seconds(self, user: str, *, device_is_idle: bool) -> float:
        """Returns how long the user's idle prefixes are kept from new episodes. It is zero if they have no episodes."""
        arrivals = self._pauses.get(user, ())
        pauses = [seconds for seconds in arrivals if seconds is not None]
        if 4 * len(pauses) <= len(arrivals):
            return 0.0
        # An idle device may as well compute a history again as wait for its next turn.
        most = _MOST_IDLE_HOLD_SECONDS if device_is_idle else _MOST_HOLD_SECONDS
        return min(_LEAST_HOLD_SECONDS + 2 * max(pauses), most)
