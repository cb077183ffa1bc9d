"""What an engine has done lately, for the dashboard: each model's curves, and tokens by the second.

It is kept in memory, within bounds. A request only hands its result to the thread that does all the sums and reads.
"""

import asyncio
import math
import time
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from tinsmith.core.sampling import SampleResult
from tinsmith.core.training import AdamParams, Datum, LossSpec, PassResult, StepResult

T = TypeVar("T")

POINTS = 4096  # of a curve
MODELS = 64  # of a user
PERIOD_SECONDS, _PERIODS = 5, 180
_METRICS = ("loss", "grad_norm", "tokens_per_second", "tokens", "learning_rate", "time/step")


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
        self._sums = np.zeros((16, 2, len(_METRICS)))  # for each point, of its finite values and of their number

    def add(self, values: Sequence[float]) -> None:
        if self.steps == len(self._sums) * self._stride:
            empty = np.zeros_like(self._sums)
            self._sums = np.concatenate([self._sums, empty])
            if len(self._sums) > POINTS:
                self._sums, self._stride = self._sums[::2] + self._sums[1::2], 2 * self._stride
        finite = np.isfinite(values)
        self._sums[self.steps // self._stride] += np.where(finite, values, 0), finite
        self.steps += 1

    def columns(self) -> dict[str, list[float]]:
        count = math.ceil(self.steps / self._stride)
        with np.errstate(invalid="ignore"):
            means = self._sums[:count, 0] / self._sums[:count, 1]
        steps = np.minimum(np.arange(1, count + 1) * self._stride, self.steps)
        return {"step": steps.tolist(), **dict(zip(_METRICS, means.T.tolist(), strict=True))}


@dataclass
class Records:
    """`asked` counts the tokens of each use in requests, and `computed` those that the model ran for them."""

    curves: defaultdict[str, OrderedDict[str, Curve]] = field(default_factory=lambda: defaultdict(OrderedDict))
    periods: dict[int, Counter[str]] = field(default_factory=dict)
    asked: Counter[str] = field(default_factory=Counter)
    computed: Counter[str] = field(default_factory=Counter)

    def recent(self, use: str, now: float) -> list[int]:
        """The tokens in each of the last periods, of which the last is not over."""
        last = int(now // PERIOD_SECONDS)
        return [self.periods.get(each, Counter())[use] for each in range(last - _PERIODS + 1, last + 1)]

    def add_pass(self, now: float, curve: Curve | None, data: Sequence[Datum], loss: str, result: PassResult) -> None:
        tokens = sum(len(datum.tokens) for datum in data)
        self._count(now, "trained" if curve else "scored", tokens)
        self.asked["passes"] += tokens
        self.computed["passes"] += min(result.computed or tokens, tokens)  # padding saves nothing
        if curve and data:
            curve.pending.weight += _weight(data) if loss == "cross_entropy" else math.nan
            curve.pending.loss += result.metrics["loss:sum"]
            curve.pending.tokens += tokens

    def add_step(self, now: float, curve: Curve, params: AdamParams, result: StepResult) -> None:
        done, seconds = curve.pending, now - curve.stepped_at
        loss = (done.loss / done.weight if done.weight > 0 else done.loss) if done.tokens else math.nan
        rate = done.tokens / seconds if seconds > 0 else math.nan
        curve.add([loss, result.grad_norm, rate, done.tokens, params.learning_rate, seconds])
        curve.pending, curve.stepped_at = _Pending(), now

    def add_samples(self, now: float, prompt_tokens: int, result: SampleResult) -> None:
        self._count(now, "sampled", sum(len(sample.tokens) for sample in result.samples))
        self.asked["prompts"] += prompt_tokens * len(result.samples)
        self.computed["prompts"] += prompt_tokens - result.cached_tokens

    def curve(self, user: str, model_id: str) -> Curve:
        """Makes room, if it must, by forgetting the user's model that has been idle longest."""
        own = self.curves[user]
        if model_id not in own:
            own[model_id] = Curve()
        own.move_to_end(model_id)
        if len(own) > MODELS:
            own.popitem(last=False)
        return own[model_id]

    def _count(self, now: float, use: str, tokens: int) -> None:
        self.periods.setdefault(int(now // PERIOD_SECONDS), Counter())[use] += tokens
        if len(self.periods) > _PERIODS:
            del self.periods[min(self.periods)]


class Activity:
    def __init__(self) -> None:
        self._records = Records()
        self._thread = ThreadPoolExecutor(1, "activity")

    def passed(
        self, user: str, model_id: str, data: Sequence[Datum], loss: LossSpec, result: PassResult, backward: bool
    ) -> None:
        now, kept = time.monotonic(), self._records
        self._thread.submit(
            lambda: kept.add_pass(now, kept.curve(user, model_id) if backward else None, data, loss.name, result)
        )

    def stepped(self, user: str, model_id: str, params: AdamParams, result: StepResult) -> None:
        now, kept = time.monotonic(), self._records
        self._thread.submit(lambda: kept.add_step(now, kept.curve(user, model_id), params, result))

    def sampled(self, prompt_tokens: int, result: SampleResult) -> None:
        self._thread.submit(self._records.add_samples, time.monotonic(), prompt_tokens, result)

    async def read(self, look: Callable[[Records], T]) -> T:
        """It sees all that was handed over before."""
        return await asyncio.wrap_future(self._thread.submit(look, self._records))


def _weight(data: Sequence[Datum]) -> float:
    """Weights of both signs are advantages or a custom loss's slopes, and make no mean."""
    flat = np.concatenate([datum.inputs["weights"].ravel() for datum in data])
    return float(flat.sum(dtype=np.float64)) if (flat >= 0).all() else math.nan
