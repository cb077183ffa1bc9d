"""What an engine has done lately, for the dashboard: each model's curves, and tokens by the second.

It is kept in memory, within bounds, and only the event loop touches it.
"""

import math
import time
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tinsmith.core.sampling import SampleResult
from tinsmith.core.training import (
    AdamParams,
    Array,
    Datum,
    ForwardBackwardResult,
    LossSpec,
    OptimStepResult,
)

MAX_CURVE_POINTS = 4096  # of a curve
MAX_MODELS_PER_USER = 64  # of a user
PERIOD_SECONDS, _PERIODS = 5, 180
_RATE_PERIODS = 6  # a request counts when it ends, so a rate is a mean over several
METRICS = ("loss", "grad_norm", "tokens_per_second", "tokens", "learning_rate", "time/step")


@dataclass
class _Pending:
    """The passes since a model's last step."""

    loss: float = 0.0
    weight: float = 0.0  # NaN if the loss has no mean
    tokens: int = 0


class Curve:
    """When it is full, each two points become their mean. So it always covers the whole run."""

    def __init__(self) -> None:
        self.steps = 0
        self.stepped_at = math.nan
        self.pending = _Pending()
        self._stride = 1
        self._sums = np.zeros(
            (16, 2, len(METRICS))
        )  # for each point, of its finite values and of their number

    def add(self, values: Sequence[float]) -> None:
        if self.steps == len(self._sums) * self._stride:
            self._sums = np.concatenate([self._sums, np.zeros_like(self._sums)])
            if len(self._sums) > MAX_CURVE_POINTS:
                self._sums, self._stride = self._sums[::2] + self._sums[1::2], 2 * self._stride
        finite = np.isfinite(values)
        self._sums[self.steps // self._stride] += np.where(finite, values, 0), finite
        self.steps += 1

    def columns(self) -> dict[str, list[float]]:
        count = math.ceil(self.steps / self._stride)
        with np.errstate(invalid="ignore"):
            means = self._sums[:count, 0] / self._sums[:count, 1]
        steps = np.minimum(np.arange(1, count + 1) * self._stride, self.steps)
        return {"step": steps.tolist(), **dict(zip(METRICS, means.T.tolist(), strict=True))}


class Activity:
    """`asked` counts the tokens of "passes" and "prompts" in requests, and `computed` those that the model ran."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.curves: defaultdict[str, OrderedDict[str, Curve]] = defaultdict(
            OrderedDict
        )  # by user and model
        self.asked: Counter[str] = Counter()
        self.computed: Counter[str] = Counter()
        self._clock = clock
        self._periods: defaultdict[str, Counter[int]] = defaultdict(
            Counter
        )  # the tokens of each use in each

    def record_forward_backward(
        self,
        user: str,
        model_id: str,
        data: Sequence[Datum],
        loss: LossSpec,
        result: ForwardBackwardResult,
        backward: bool,
    ) -> None:
        tokens = sum(len(datum.tokens) for datum in data)
        self.asked["passes"] += tokens
        self.computed["passes"] += min(
            result.computed_tokens or tokens, tokens
        )  # padding saves nothing
        if backward:
            self._count("trained", tokens)
            pending = self._curve(user, model_id).pending
            pending.weight += (
                _weight(data) if loss.name == "cross_entropy" and not loss.formula else math.nan
            )
            pending.loss += result.metrics["loss:sum"]
            pending.tokens += tokens

    def record_optim_step(
        self, user: str, model_id: str, params: AdamParams, result: OptimStepResult
    ) -> None:
        now, curve = self._clock(), self._curve(user, model_id)
        done, seconds = curve.pending, now - curve.stepped_at
        loss = (
            (done.loss / done.weight if done.weight > 0 else done.loss) if done.tokens else math.nan
        )
        rate = done.tokens / seconds if seconds > 0 else math.nan
        curve.add([loss, result.grad_norm, rate, done.tokens, params.learning_rate, seconds])
        curve.pending, curve.stepped_at = _Pending(), now

    def sampled(self, prompt_tokens: int, result: SampleResult) -> None:
        self._count("sampled", sum(len(sample.tokens) for sample in result.samples))
        self.asked["prompts"] += prompt_tokens * len(result.samples)
        self.computed["prompts"] += prompt_tokens - result.cached_tokens

    def rates(self, use: str) -> Array:
        """Tokens "trained" or "sampled" a second, at the end of each of the last periods. The last ends now."""
        last, elapsed = divmod(self._clock(), PERIOD_SECONDS)
        counts = [self._periods[use][int(last) - back] for back in reversed(range(_PERIODS))]
        seconds = np.full(_PERIODS, float(_RATE_PERIODS * PERIOD_SECONDS))
        seconds[-1] -= PERIOD_SECONDS - elapsed
        rates: Array = np.convolve(counts, np.ones(_RATE_PERIODS))[:_PERIODS] / seconds
        return rates

    def _curve(self, user: str, model_id: str) -> Curve:
        """Makes room, if it must, by forgetting the user's model that has been idle longest."""
        own = self.curves[user]
        if model_id not in own:
            own[model_id] = Curve()
        own.move_to_end(model_id)
        if len(own) > MAX_MODELS_PER_USER:
            own.popitem(last=False)
        return own[model_id]

    def _count(self, use: str, tokens: int) -> None:
        periods = self._periods[use]
        periods[int(self._clock() // PERIOD_SECONDS)] += tokens
        if len(periods) > _PERIODS:
            del periods[min(periods)]


def _weight(data: Sequence[Datum]) -> float:
    """Weights of both signs are advantages or a custom loss's slopes, and make no mean."""
    flat = np.concatenate([datum.inputs["weights"].ravel() for datum in data])
    return float(flat.sum(dtype=np.float64)) if (flat >= 0).all() else math.nan
