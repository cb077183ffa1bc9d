"""What fits a card in nf4 with default settings, counted on the simulated device.

`make simulate` counts the same with all of the layers, and with groups of 8.
"""

import pytest

from benchmarks.simulated import memory
from benchmarks.simulated.engine import CARD_16_GB, CARD_48_GB, CARD_80_GB, simulated_engine
from benchmarks.workloads import Example, LongGrpo
from tinsmith.core.errors import UserError

PROMPT = list(range(500))


def smaller_card(card_bytes, embedding_bytes, fraction):
    """Returns the card for a fraction of a model's layers, which is the harder one to fit.

    It shrinks with the layers, but what a step works in does not.
    """
    return embedding_bytes + fraction * (card_bytes - embedding_bytes)


def assert_grpo_on_8k_tokens_fits(engine):
    engine.train([Example(PROMPT)])  # The optimizer's moments exist from now on.
    step = memory.grpo_step(engine, LongGrpo([PROMPT], [[7692]], 7692))
    assert step.sampling.generated_tokens == 7692
    assert step.training.computed_tokens == 8191
    assert engine.sampler.paged.cache.slots.limit >= 3 * 8192


def test_grpo_on_an_8b_model_with_8k_tokens_fits_16_gb(caplog):
    # The layers' matrices take 4.5 bits for each weight, and the embedding and the head 16.
    weight_bytes = 6.946e9 * 4.5 / 8 + 2 * 151_936 * 4096 * 2
    with simulated_engine("random-qwen3-8b", CARD_16_GB, quantization="nf4") as engine:
        assert weight_bytes < engine.loading_peak < 1.06 * weight_bytes
        assert_grpo_on_8k_tokens_fits(engine)
    assert "ran out of memory" not in caplog.text


def test_grpo_on_a_32b_model_fits_48_gb(caplog):
    card_bytes = smaller_card(CARD_48_GB, 2 * 151_936 * 5120 * 2, 16 / 64)
    with simulated_engine(
        "random-qwen3-32b", card_bytes, quantization="nf4", num_hidden_layers=16
    ) as engine:
        assert_grpo_on_8k_tokens_fits(engine)
    assert "ran out of memory" not in caplog.text


def test_an_8b_model_trains_on_128k_tokens_in_80_gb_without_the_hosts_memory(caplog):
    card_bytes = smaller_card(CARD_80_GB, 2 * 128_256 * 4096 * 2, 12 / 32)
    shape = {"num_hidden_layers": 12, "max_position_embeddings": 2**17}
    with simulated_engine("random-8b", card_bytes, quantization="nf4", **shape) as engine:
        engine.device.host_bytes = 0
        training = memory.training_pass(engine, [Example([0] * (2**17 + 1))])
    assert training.computed_tokens == 2**17
    assert training.offloaded < 1e7
    assert not caplog.messages


def test_inputs_go_to_the_host_only_if_it_has_the_memory():
    """The 6 layers' inputs take 1.97 GB."""
    examples = [Example([0] * 40_001)]
    with simulated_engine("random-8b", 9.5e9, quantization="nf4", num_hidden_layers=6) as engine:
        engine.device.host_bytes = 2e9
        with pytest.raises(UserError, match=r"the host has too little free for the 2\.0 GB"):
            engine.train(examples)
        assert engine.device.counts.downloaded_bytes == 0
        engine.device.host_bytes = 3e9
        offloaded = memory.training_pass(engine, examples).offloaded
    assert offloaded == pytest.approx(6 * 40_000 * 4096 * 2, rel=0.001)


def test_the_longest_sequence_is_found_to_within_two_percent():
    shape = {"num_hidden_layers": 2, "max_position_embeddings": 2**17}
    with simulated_engine("random-8b", 8e9, **shape) as engine:
        length = memory.longest_sequence(engine).computed_tokens
        engine.train([Example([0] * (length + 1))])
        with pytest.raises(UserError, match="ran out of memory"):
            engine.train([Example([0] * int(1.02 * length))])
