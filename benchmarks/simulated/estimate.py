"""Compares the memory estimate of `tinsmith check` with what the simulated device counts."""

import contextlib
import tempfile
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from benchmarks.models import Setup
from benchmarks.simulated.engine import (
    CARD_16_GB,
    CARD_24_GB,
    CARD_48_GB,
    CARD_80_GB,
    SimulatedEngine,
    simulated_engine,
)
from benchmarks.workloads import RANK, Example
from tinsmith.backends.estimate.estimator import estimate_memory
from tinsmith.core.errors import UserError
from tinsmith.core.memory import MemoryEstimate, Workload
from tinsmith.core.options import ModelOptions
from tinsmith.core.weights import ModelSpec

_CONTEXT = 2**21  # It is so long that memory decides which sequences fit.
_ROWS = 2
_EXCESSES = (0.05, 0.1, 0.15)


class Case(NamedTuple):
    """A run on batches of two sequences. With `samples`, it also samples from what it trains."""

    model: str
    card_bytes: float
    tokens: int
    rank: int = RANK
    quantization: str | None = None
    samples: bool = False
    config: Mapping[str, Any] = {}

    @property
    def spec(self) -> ModelSpec:
        return ModelSpec(self.rank, train_unembed=not self.rank)


CASES = [
    Case("random-qwen3-8b", CARD_24_GB, 8000),
    Case("random-qwen3-8b", CARD_16_GB, 8000, quantization="nf4", samples=True),
    Case("random-qwen3-4b", CARD_80_GB, 500, samples=True),
    Case("random-1b", CARD_48_GB, 2000, rank=0),
    Case("random-1b", CARD_16_GB, 30_000, config={"num_key_value_heads": 32}),
    Case("random-gpt-oss-20b", CARD_24_GB, 2000, rank=8, quantization="nf4"),
]


def estimate(case: Case) -> MemoryEstimate:
    """Returns the estimate, from a folder that has only the model's config."""
    workload = Workload(
        trained=(case.spec,),
        sampled=(case.spec,) if case.samples else (),
        samples=case.samples,
        longest=case.tokens,
        batch_tokens=_ROWS * case.tokens,
        limit_length=lambda _: None,
    )
    with tempfile.TemporaryDirectory() as folder:
        config = Setup(case.model, "cuda").config(max_position_embeddings=_CONTEXT, **case.config)
        config.save_pretrained(folder)
        options = ModelOptions(folder, quantization=case.quantization)
        result = estimate_memory([options], workload, int(case.card_bytes))
    assert isinstance(result, MemoryEstimate), result
    return result


class CountedRun:
    """The case on the simulated device, after a first step has allocated the optimizer."""

    def __init__(self, case: Case, engine: SimulatedEngine) -> None:
        self._case = case
        self._engine = engine
        engine.train([Example([0, 1])])
        if case.samples:
            self._weights = engine.backend.export("", optimizer=False).weights
            engine.add(0, self._weights, [0, 1], 1, 2)
            while not engine.step():
                pass

    def peak(self) -> int:
        """Returns the device's peak in a step with the default settings."""
        self._train(self._case.tokens, _ROWS)
        return self._engine.device.peak_bytes

    def runs(self, tokens: int) -> bool:
        """Returns whether a run would keep sequences of this length, and can train on them."""
        if self._case.samples and tokens > self._cache_tokens():
            return False
        try:
            self._train(tokens, _ROWS)
        except UserError:
            return False
        return True

    def first_failure(self, tokens: int) -> float | None:
        """Returns the least of a few fractions by which a longer sequence does not run, if any."""
        for excess in _EXCESSES:
            if not self.runs(int((1 + excess) * tokens)):
                return excess
        return None

    def _cache_tokens(self) -> int:
        """Returns the cache's limit. A sample must also fit beside what train states set aside."""
        self._engine.model.memory_pool.rebalance()
        return self._engine.sampler.paged.cache.slots.limit

    def _train(self, tokens: int, rows: int) -> None:
        self._engine.train([Example([row] * (tokens + 1)) for row in range(rows)])


def runs_on(case: Case, card_bytes: float) -> bool:
    """Returns whether the case loads, is admitted and trains on a card of another size."""
    try:
        with counted_run(case._replace(card_bytes=card_bytes)) as run:
            return run.runs(case.tokens)
    except (UserError, torch.OutOfMemoryError):
        return False


@contextlib.contextmanager
def counted_run(case: Case) -> Iterator[CountedRun]:
    with simulated_engine(
        case.model,
        case.card_bytes,
        spec=case.spec,
        quantization=case.quantization,
        max_position_embeddings=_CONTEXT,
        **case.config,
    ) as engine:
        yield CountedRun(case, engine)


def compare(case: Case) -> str:
    """Returns a row of a table, with each estimated figure beside the counted one."""
    estimated = estimate(case)
    total = estimated.total
    with counted_run(case) as run:
        peak = run.peak()
        runs_longest = run.runs(estimated.longest)
        excess = run.first_failure(estimated.longest)
    is_smallest = runs_on(case, total.needs) and not runs_on(case, total.needs / 1.15)
    method = f"rank {case.rank}" if case.rank else "full"
    cells = [
        f"{case.model}, {case.quantization or 'bf16'}, {method}, {case.tokens:,} tokens",
        f"{case.card_bytes / 1e9:.1f}",
        f"{total.peak / 1e9:.1f} / {peak / 1e9:.1f} ({total.peak / peak - 1:+.1%})",
        f"{estimated.longest:,}",
        "yes" if runs_longest else "NO",
        f"{excess:.0%} more" if excess else "NONE",
        f"{total.needs / 1e9:.1f}",
        "yes" if is_smallest else "NO",
    ]
    return f"| {' | '.join(cells)} |"
