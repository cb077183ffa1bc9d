"""What the GPU path does at real sizes with default settings, counted on the simulated device."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from benchmarks.simulated import counts
from benchmarks.simulated.engine import CARD_24_GB, CARD_80_GB, simulated_engine
from benchmarks.simulated.runtime import simulating
from benchmarks.workloads import AGENT_EPISODE, GRPO_8B, Example, LongGrpo, with_random_tokens
from tests import work
from tests.inference.simulation import Simulation
from tests.paths import ROOT
from tinsmith.packing.prefix_tree import plan_packs

GRPO = with_random_tokens(GRPO_8B, 150_000)
EPISODE = with_random_tokens(AGENT_EPISODE, 150_000)


def test_the_device_counts_and_refuses_as_a_gpu_would():
    with simulating(1000, has_values=True) as device:
        x = torch.ones(100).to("cuda")
        counted = device.reset()
        device.watch([x])
        assert float(x[:50].clone().sum()) == 50
        assert (counted.launches.total(), counted.waits, counted.watched_bytes) == (2, 1, 200)
        with pytest.raises(RuntimeError, match="same device"):
            x + torch.ones(100)
        with pytest.raises(torch.OutOfMemoryError):
            x.repeat(2)
        with (
            pytest.raises(RuntimeError, match="cannot wait"),
            torch.cuda.graph(torch.cuda.CUDAGraph()),
        ):
            x.sum().item()


@pytest.mark.parametrize("name", ["random-qwen3-8b", "random-gpt-oss-20b"])
def test_a_decoding_step_is_one_replay_of_the_same_kernels_at_any_length_and_with_any_adapters(
    name,
):
    with simulated_engine(name, CARD_80_GB, num_hidden_layers=2) as engine:
        steps = [
            counts.decoding_step(engine, 32, *shape) for shape in [(200, 1), (8000, 1), (200, 4)]
        ]
    assert {step[:4] for step in steps} == {(steps[0].launches, 1, 1, 0)}


def test_the_hosts_work_for_a_step_does_not_grow_with_the_length(monkeypatch):
    calls = []
    uploaded = []
    with simulated_engine("random-qwen3-8b", CARD_80_GB, num_hidden_layers=1) as engine:
        monkeypatch.setattr(engine.sampler, "cancel", lambda _: None)
        for length in (200, 8000):
            counts.decoding_step(engine, 64, length)
            counted = engine.device.reset()
            calls.append(work.calls(engine.sampler.step))
            uploaded.append(counted.uploaded_bytes)
            while engine.sampler._requests:
                engine.sampler.step()
    assert calls[1] < 1.05 * calls[0]
    assert uploaded[0] == uploaded[1] < 64 * 200


def test_the_sampler_can_wait_for_what_training_has_queued():
    with simulated_engine("random-qwen3-8b", CARD_80_GB, num_hidden_layers=1) as engine:
        counted = engine.device.reset()
        engine.sampler.wait_for_device()
        assert counted.waits == 1


def test_grpo_8b_fills_the_card_with_cache_and_then_trains_on_few_tokens_twice():
    with simulated_engine("random-qwen3-8b", CARD_80_GB) as engine:
        stats = counts.rollout(
            engine, LongGrpo(GRPO.prompts[:1], [[2] * 8], 8000), engine.weights()
        )
        slots = engine.sampler.paged.cache.slots
        with engine.sampler._exclusive():
            assert slots.ensure_free(slots.limit)
        assert slots.capacity >= 350_000
        assert stats.prefilled_tokens == 500

        run = Simulation(
            slots.capacity, engine.sampler.scheduler.max_sequences, 4096, checked=False
        )
        for prompt, lengths in zip(GRPO.prompts, GRPO.lengths, strict=True):
            run.add(np.array(prompt), GRPO.max_tokens, stops_at=lengths)
        run.drain()
        assert run.scheduler.stats.recomputed_tokens < 0.05 * np.sum(GRPO.lengths)

        examples = GRPO.examples()
        memory = engine.backend._memory
        budget, stretch = memory.pack_sizes(memory.choices("auto"), 2e9)
        packs = plan_packs(
            [np.array(example.tokens[:-1]) for example in examples], budget, stretch=stretch
        )
        assert sum(len(pack.tokens) for pack in packs) <= 1.1 * counts.distinct_tokens(examples)
        result, _ = engine.train(examples[:8])
        assert result.computed_tokens <= 1.1 * counts.distinct_tokens(examples[:8])
        assert slots.capacity < 100_000 < slots.limit


def test_a_full_cache_makes_way_for_many_adapters_and_a_pass_with_few_resizes(monkeypatch, caplog):
    with simulated_engine("random-qwen3-4b", CARD_24_GB, num_hidden_layers=6) as engine:
        cache = engine.sampler.paged.cache
        resizes = []
        with engine.sampler._exclusive():
            assert cache.slots.ensure_free(cache.slots.limit)
        monkeypatch.setattr(
            cache, "_on_move", lambda: resizes.append(engine.sampler.paged.graphs.clear())
        )
        for index, rank in enumerate([32] * 16 + [128]):
            engine.add(index, engine.weights(rank), [1, 2, 3], 1, 100)
            for _ in range(4):
                counted = engine.device.reset()
                engine.sampler.step()
            assert counted.graph_replays == 1
        assert len(resizes) <= 4
        engine.train([Example(list(range(20_000)))])
    assert not caplog.messages


def test_a_long_episode_shares_its_history_and_little_traffic_is_outside_products_and_attention(
    caplog,
):
    with simulated_engine("random-qwen3-8b", CARD_80_GB) as engine:
        result, device_counts = engine.train(EPISODE.examples)
        assert (
            result.computed_tokens <= 1.1 * counts.distinct_tokens(EPISODE.examples) == 1.1 * 55_400
        )
        assert device_counts.launches["tree_attention.backward_q"] <= 4 * 36
        # This is the traffic of the model's own modules, with an attention call for each branch.
        unfused_bytes = 285e9
        assert (
            counts.other_traffic(engine.train([Example(list(range(2500)), 500)])[1])
            <= unfused_bytes / 2
        )
    assert "ran out of memory" not in caplog.text


def test_a_4b_model_samples_and_trains_a_32k_episode_on_24_gb(caplog):
    with simulated_engine("random-qwen3-4b", CARD_24_GB) as engine:
        weights = engine.weights()
        device_counts = engine.device.reset()
        engine.add(0, weights, EPISODE.examples[-1].tokens, 1, 4)
        while not (outcomes := engine.sampler.step()):
            pass
        assert len(outcomes[0].samples[0].tokens) == 4
        assert (
            device_counts.uploaded_bytes
            < sum(array.nbytes for array in weights.tensors.values()) + 5e6
        )
        assert len(engine.train(EPISODE.examples)[0].logprobs) == 40
    assert "ran out of memory" not in caplog.text


def test_every_kernel_compiles_for_each_kind_of_card_and_spills_nothing():
    """Ada (89) stands for Ampere too: it has the same instructions, and less shared memory."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    script = "from benchmarks.simulated.__main__ import kernels; kernels([89, 90, 120])"
    command = [sys.executable, "-c", script]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("| `") == 11, done.stdout
