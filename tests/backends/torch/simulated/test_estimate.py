"""The estimate of `tinsmith check`, against what the simulated device counts."""

import pytest

from benchmarks.simulated.estimate import Case, counted_run, estimate, runs_on

TOLERANCE = 0.15
MIXTURE = {
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "num_key_value_heads": 4,
    "num_experts": 32,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "num_hidden_layers": 3,
}
CASES = {
    "lora-long": Case("random-qwen3-8b", 12e9, 20_000, config={"num_hidden_layers": 3}),
    "nf4-sampling": Case(
        "random-8b", 8e9, 3000, quantization="nf4", samples=True, config={"num_hidden_layers": 3}
    ),
    "full-short": Case(
        "random-1b", 16e9, 600, rank=0, config={"num_hidden_layers": 3, "vocab_size": 50_000}
    ),
    "experts": Case("random-qwen3-8b", 10e9, 9000, config=MIXTURE),
}


@pytest.mark.parametrize("name", CASES)
def test_the_totals_and_the_longest_sequence_are_those_that_the_device_counts(name):
    case = CASES[name]
    estimated = estimate(case)
    assert estimated.problem is None
    with counted_run(case) as run:
        assert estimated.total.peak == pytest.approx(run.peak(), rel=TOLERANCE)
        assert run.runs(estimated.longest)
        assert not run.runs(int(estimated.longest / (1 - TOLERANCE)))
    assert runs_on(case, estimated.total.needs)
    assert not runs_on(case, estimated.total.needs / (1 + TOLERANCE))
