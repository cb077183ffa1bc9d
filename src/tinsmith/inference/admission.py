"""Forecasts the KV cache that sequences will need, so few are admitted only to be preempted."""

from collections import defaultdict, deque
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tinsmith.core.training import Array
from tinsmith.inference.sequence import Sequence

LengthClass: TypeAlias = tuple[str, int]  # the user, and the number of bits in `max_tokens`

_REMEMBERED_LENGTHS = 512  # in each class
_SAFETY_DEVIATIONS = 1.5  # standard deviations above the expected demand, to keep space for
# The future steps at which demand is forecast. They are further apart the further ahead they are.
_HORIZONS = np.unique(np.r_[0, np.round(1.12 ** np.arange(130))]).astype(np.int64)

_REMEMBERED_ARRIVALS = 64  # for each user
# The bounds on how long a history is protected between two turns; see `hold_seconds`.
_MIN_HOLD_SECONDS = 0.2
_MAX_HOLD_SECONDS = 30.0
_MAX_IDLE_HOLD_SECONDS = 1.0  # while the device has nothing else to do


def length_class(sequence: Sequence[Any]) -> LengthClass:
    """Returns a key for sequences that should end alike: one user's, with similar `max_tokens`."""
    return sequence.user, int(sequence.max_tokens).bit_length()


class SurvivalCurve(NamedTuple):
    """How likely a sequence is to generate more than each number of tokens."""

    lengths: Array  # sorted
    probabilities: Array  # entry i is the chance of outlasting the first i of `lengths`


class LengthHistory:
    """The lengths at which recent sequences ended, by length class."""

    def __init__(self) -> None:
        # Each entry is a length, and whether the sequence stopped there by itself.
        self._endings: defaultdict[LengthClass, deque[tuple[int, bool]]] = defaultdict(
            lambda: deque(maxlen=_REMEMBERED_LENGTHS)
        )

    def record(self, sequence: Sequence[Any]) -> None:
        if sequence.generated:
            length = len(sequence.generated)
            self._endings[length_class(sequence)].append((length, length < sequence.max_tokens))

    def survival(self, key: LengthClass, running_lengths: list[int]) -> SurvivalCurve:
        """Returns the Kaplan-Meier estimate for one class.

        It also counts the sequences that are still running, since the short ones end first.
        """
        censored = [(length, False) for length in running_lengths]
        observations = np.array([*self._endings.get(key, ()), *censored], np.int64).reshape(-1, 2)
        lengths, stopped = observations.T
        order = np.lexsort((-stopped, lengths))
        # One more is at risk than was observed, so that no length is thought impossible.
        at_risk = len(lengths) - np.arange(len(lengths)) + 1
        probabilities = np.r_[1.0, np.cumprod(1 - stopped[order] / at_risk)]
        return SurvivalCurve(lengths[order], probabilities)


class DemandForecast:
    """Forecasts how many more slots the running sequences will need. Each plan makes a new one.

    A sequence takes a slot at each step, and gives back all that it generated when it ends. So
    sequences of different ages need far less than the sum of their full lengths.
    """

    def __init__(
        self, history: LengthHistory, running: list[Sequence[Any]], assumed_length: int
    ) -> None:
        """A sequence is assumed to end by the greatest of three lengths.

        They are `assumed_length`, twice its length so far, and the longest yet in its class.
        """
        self._history = history
        self._assumed_length = assumed_length
        self._running_by_class: defaultdict[LengthClass, list[Sequence[Any]]] = defaultdict(list)
        for sequence in running:
            self._running_by_class[length_class(sequence)].append(sequence)
        self._survival_curves: dict[LengthClass, SurvivalCurve] = {}
        groups = list(self._running_by_class.values())
        self._sequences = [sequence for group in groups for sequence in group]
        # The moments are [sequences, 2, horizons], from `_growth_moments`.
        no_moments = np.empty((0, 2, len(_HORIZONS) - 1))
        self._moments = np.concatenate([no_moments, *map(self._growth_moments, groups)])

    def peak(self, newcomer: Sequence[Any] | None = None, max_tokens: float = np.inf) -> int:
        """Returns the most further slots that will be held at once, with a margin for chance.

        It counts `newcomer`, and the admitted sequences whose `max_tokens` is at most this one.
        """
        is_counted = [each.admitted and each.max_tokens <= max_tokens for each in self._sequences]
        moments = np.tensordot(np.array(is_counted, float), self._moments, 1)  # [2, horizons]
        unprefilled = sum(
            len(sequence) - sequence.num_slots
            for sequence, counted in zip(self._sequences, is_counted, strict=True)
            if counted
        )
        if newcomer is not None:
            moments += self._growth_moments([newcomer])[0]
            unprefilled += len(newcomer) - newcomer.num_slots
        mean, variance = moments
        demand = mean + _SAFETY_DEVIATIONS * np.sqrt(variance)
        return unprefilled + int(demand.max(initial=0))

    def add(self, sequence: Sequence[Any]) -> None:
        """Counts a sequence that is being admitted in later calls of `peak`."""
        self._sequences.append(sequence)
        self._moments = np.concatenate([self._moments, self._growth_moments([sequence])])

    def _growth_moments(self, sequences: list[Sequence[Any]]) -> Array:
        """Returns [sequences, 2, horizons] for sequences of one class.

        These are the mean and the variance of the slots that each has gained, at their greatest
        between one horizon and the next.
        """
        lengths, probabilities = self._survival_curve(length_class(sequences[0]))
        generated = np.array([len(sequence.generated) for sequence in sequences])[:, None]
        max_tokens = np.array([sequence.max_tokens for sequence in sequences])[:, None]
        assumed_length = np.maximum(2 * generated, lengths.max(initial=self._assumed_length))
        # The last token that a sequence samples never needs a slot.
        steps_left = np.minimum(max_tokens, assumed_length) - generated - 1

        # These are [sequences, horizons]. At each horizon a sequence either still runs, and holds
        # `slots_if_running`, or has ended and holds none.
        survival = probabilities[np.searchsorted(lengths, generated + _HORIZONS[:-1], "right")]
        # The division conditions on its having lasted until now, which is horizon 0.
        p_running = survival / survival[:, :1] * (_HORIZONS[:-1] <= steps_left)
        slots_if_running = (generated + np.minimum(_HORIZONS[1:], steps_left)).astype(float)
        mean = p_running * slots_if_running - generated
        variance = p_running * (1 - p_running) * slots_if_running**2
        return np.stack([mean, variance], 1)

    def _survival_curve(self, key: LengthClass) -> SurvivalCurve:
        if key not in self._survival_curves:
            running_lengths = [len(sequence.generated) for sequence in self._running_by_class[key]]
            self._survival_curves[key] = self._history.survival(key, running_lengths)
        return self._survival_curves[key]


class EpisodeTracker:
    """Notices users whose requests continue earlier ones, as an agent's turns do.

    A client sends no episode id, so a turn is known by its prompt: most of that is an idle prefix
    in the cache.
    """

    def __init__(self) -> None:
        self._pauses: defaultdict[str, deque[float | None]] = defaultdict(
            lambda: deque(maxlen=_REMEMBERED_ARRIVALS)
        )

    def record(self, user: str, pause_seconds: float | None) -> None:
        """Notes a request, with the time since its episode's last turn, or None if it has none."""
        self._pauses[user].append(pause_seconds)

    def hold_seconds(self, user: str, *, device_is_idle: bool) -> float:
        """Returns how long the user's idle prefixes are protected from new episodes.

        That is zero unless more than a quarter of their recent requests continued an episode.
        """
        arrivals = self._pauses.get(user, ())
        pauses = [seconds for seconds in arrivals if seconds is not None]
        if 4 * len(pauses) <= len(arrivals):
            return 0.0
        # An idle device may as well compute a history again as wait for its next turn.
        max_seconds = _MAX_IDLE_HOLD_SECONDS if device_is_idle else _MAX_HOLD_SECONDS
        return min(_MIN_HOLD_SECONDS + 2 * max(pauses), max_seconds)
