"""Records what an engine has done lately, for the dashboard: training curves and token rates.

The records are in memory and of bounded size. Only the event loop touches them.
"""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np
from cachetools import FIFOCache

from tinsmith.core.sampling import SampleResult
from tinsmith.core.training import (
    AdamParams,
    Array,
    Datum,
    ForwardBackwardResult,
    LossSpec,
    OptimStepResult,
)

MAX_CURVE_POINTS = 4096
MAX_MODELS_PER_USER = 64
METRICS = ("loss", "grad_norm", "tokens_per_second", "tokens", "learning_rate", "time/step")

PERIOD_SECONDS = 5  # Tokens are counted in periods of this length.
_NUM_PERIODS = 180
_PERIODS_PER_RATE = 6  # A request is counted when it ends, so a rate is a mean over several.

TokenUse: TypeAlias = Literal["trained", "sampled"]


@dataclass
class _StepTotals:
    """Sums over a model's `forward_backward` calls since its last optimizer step."""

    loss: float = 0.0
    weight: float = 0.0  # The sum of the tokens' weights, or NaN if the loss has no mean.
    tokens: int = 0

    @property
    def reported_loss(self) -> float:
        """The mean loss if it has a mean, or else the sum."""
        if not self.tokens:
            return math.nan
        return self.loss / self.weight if self.weight > 0 else self.loss


class Curve:
    """One model's `METRICS` at each optimizer step.

    Past `MAX_CURVE_POINTS`, each pair of neighbouring points is merged into their mean, so the
    curve always covers the whole run.
    """

    def __init__(self) -> None:
        self.steps = 0
        self.last_step_at = math.nan
        self.pending = _StepTotals()
        self._steps_per_point = 1
        # [points, 2, metrics]: the sum of a point's finite values, and their number.
        self._totals = np.zeros((16, 2, len(METRICS)))

    def add(self, values: Sequence[float]) -> None:
        """Adds one step, with a value for each of `METRICS`."""
        if self.steps == len(self._totals) * self._steps_per_point:
            self._double_capacity()
        is_finite = np.isfinite(values)
        point = self._totals[self.steps // self._steps_per_point]
        point[0] += np.where(is_finite, values, 0)
        point[1] += is_finite
        self.steps += 1

    def columns(self) -> dict[str, list[float]]:
        """Returns a column for each metric, and a "step" column of where each point ends."""
        num_points = math.ceil(self.steps / self._steps_per_point)
        with np.errstate(invalid="ignore"):
            means = self._totals[:num_points, 0] / self._totals[:num_points, 1]
        point_ends = np.arange(1, num_points + 1) * self._steps_per_point
        steps = np.minimum(point_ends, self.steps)
        metric_columns = dict(zip(METRICS, means.T.tolist(), strict=True))
        return {"step": steps.tolist(), **metric_columns}

    def _double_capacity(self) -> None:
        """Makes space for twice as many steps: with more points, or else more steps in each."""
        self._totals = np.concatenate([self._totals, np.zeros_like(self._totals)])
        if len(self._totals) > MAX_CURVE_POINTS:
            self._totals = self._totals[::2] + self._totals[1::2]
            self._steps_per_point *= 2


class Activity:
    """One engine's curves and token counts."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        # By user, and then by model id. The model that was trained longest ago is evicted first.
        # In an `LRUCache`, the dashboard's reads would count as use too.
        self.curves: defaultdict[str, FIFOCache[str, Curve]] = defaultdict(
            lambda: FIFOCache(MAX_MODELS_PER_USER)
        )
        # The tokens that requests held, and those that the model ran after sharing prefixes. The
        # keys are "passes" for training and "prompts" for sampling.
        self.requested_tokens: Counter[str] = Counter()
        self.computed_tokens: Counter[str] = Counter()
        self._clock = clock
        self._tokens_by_period: defaultdict[TokenUse, Counter[int]] = defaultdict(Counter)

    def record_forward_backward(
        self,
        user: str,
        model_id: str,
        data: Sequence[Datum],
        loss: LossSpec,
        result: ForwardBackwardResult,
        backward: bool,
    ) -> None:
        """Counts a call's tokens, and adds its loss to the model's next point if it trained."""
        tokens = sum(len(datum.tokens) for datum in data)
        self.requested_tokens["passes"] += tokens
        # With padding the model runs more tokens than were asked for, which counts as no saving.
        self.computed_tokens["passes"] += min(result.computed_tokens or tokens, tokens)
        if not backward:
            return
        self._count_tokens("trained", tokens)
        pending = self._curve_to_update(user, model_id).pending
        pending.weight += _total_weight(data, loss)
        pending.loss += result.metrics["loss:sum"]
        pending.tokens += tokens

    def record_optim_step(
        self, user: str, model_id: str, params: AdamParams, result: OptimStepResult
    ) -> None:
        now = self._clock()
        curve = self._curve_to_update(user, model_id)
        loss = curve.pending.reported_loss
        tokens = curve.pending.tokens
        seconds = now - curve.last_step_at
        rate = tokens / seconds if seconds > 0 else math.nan
        curve.add([loss, result.grad_norm, rate, tokens, params.learning_rate, seconds])
        curve.pending = _StepTotals()
        curve.last_step_at = now

    def record_sample(self, prompt_tokens: int, result: SampleResult) -> None:
        self._count_tokens("sampled", sum(len(sample.tokens) for sample in result.samples))
        self.requested_tokens["prompts"] += prompt_tokens * len(result.samples)
        self.computed_tokens["prompts"] += prompt_tokens - result.cached_tokens

    def rates(self, use: TokenUse) -> Array:
        """Returns the tokens per second at the end of each recent period. The last ends now."""
        current_period, elapsed = divmod(self._clock(), PERIOD_SECONDS)
        first_period = int(current_period) - _NUM_PERIODS + 1
        counts = [self._tokens_by_period[use][first_period + i] for i in range(_NUM_PERIODS)]
        window_tokens = np.convolve(counts, np.ones(_PERIODS_PER_RATE))[:_NUM_PERIODS]
        window_seconds = np.full(_NUM_PERIODS, float(_PERIODS_PER_RATE * PERIOD_SECONDS))
        window_seconds[-1] -= PERIOD_SECONDS - elapsed
        rates: Array = window_tokens / window_seconds
        return rates

    def _curve_to_update(self, user: str, model_id: str) -> Curve:
        curves = self.curves[user]
        curve = curves.get(model_id) or Curve()
        curves[model_id] = curve  # Setting it again moves it to the back of the eviction queue.
        return curve

    def _count_tokens(self, use: TokenUse, tokens: int) -> None:
        counts = self._tokens_by_period[use]
        counts[int(self._clock() // PERIOD_SECONDS)] += tokens
        if len(counts) > _NUM_PERIODS:
            del counts[min(counts)]


def _total_weight(data: Sequence[Datum], loss: LossSpec) -> float:
    """Returns what to divide a summed loss by for its mean, or NaN if it has no mean.

    Only cross-entropy has one. Negative weights are advantages or a custom loss's gradients.
    """
    if loss.name != "cross_entropy" or loss.formula:
        return math.nan
    weights = np.concatenate([datum.inputs["weights"].ravel() for datum in data])
    return float(weights.sum(dtype=np.float64)) if (weights >= 0).all() else math.nan
