"""The sampler's fused layers, its stack of adapters, and the steps that it records as graphs."""

import logging
import warnings

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from tests import reference, tiny, work
from tests.backends import driving
from tests.backends.driving import random_weights, sample_all
from tests.backends.test_sampler import PROMPT, assert_own_logprobs, request, tokens_of
from tinsmith.backends.torch import TorchSettings, fused_steps, graphs
from tinsmith.backends.torch.loading import adopt
from tinsmith.core.errors import UserError
from tinsmith.core.options import ModelOptions
from tinsmith.core.weights import InFlight


def assert_exact(plain, asked, results):
    for (weights, each), result in zip(asked, results, strict=True):
        assert_own_logprobs(reference.with_adapter(plain(), weights) if weights else plain(), [each], [result])


def assert_exact_merged_or_not(plain, running, weights):
    merged, mixed = [(weights, request(max_tokens=33))], [(each, request(PROMPT[:9], 2, 3)) for each in (None, weights)]
    assert_exact(plain, merged + mixed, sample_all(running, *merged) + sample_all(running, *mixed))


@pytest.mark.parametrize("family", ["llama3", "mistral", "qwen2", "qwen3"])
def test_fused_layers_give_the_models_own_results_merged_or_not(family, device, monkeypatch):
    def plain():
        made = tiny.model(family, hidden_size=256, intermediate_size=256)
        for name, parameter in made.named_parameters():
            if "norm" in name:
                torch.nn.init.uniform_(parameter, 0.5, 1)
        return made.to(device)

    model = adopt(plain(), family)
    running, weights = driving.sampler(model, fused_decoding=True), random_weights(model)
    monkeypatch.setattr(model, "packed_hidden", None)
    assert_exact_merged_or_not(plain, running, weights)


def altered(device, dtype):
    made = tiny.model().to(device, dtype)
    made.model.layers[0].mlp.register_forward_hook(lambda _, __, y: -y)
    return made


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_that_differs_from_its_family_keeps_its_own_layers(dtype, caplog):
    def plain():
        return altered("cpu", dtype)

    assert driving.sampler(adopt(tiny.model().to(dtype), ""))._cache.fused
    with caplog.at_level(logging.INFO, "tinsmith"):
        running = driving.sampler(adopt(plain(), ""))
    assert "through fused layers differ" in caplog.text
    if dtype == torch.float32:
        assert_exact(plain, asked := [(None, request(max_tokens=3))], sample_all(running, *asked))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_fused_layers_are_used_when_asked_for_and_otherwise_only_on_a_cpu(dtype, device):
    model = adopt(tiny.model().to(device, dtype), "")
    used = [driving.sampler(model, fused_decoding=asked)._cache.fused is not None for asked in (None, True, False)]
    assert used == [device == "cpu", True, False]
    assert not TorchSettings().fuses_on(torch.device("cuda"))


def test_the_models_own_layers_give_its_results_merged_or_not():
    def plain():
        return tiny.model(hidden_size=256, intermediate_size=256)

    model = adopt(plain(), "")
    running, weights = driving.sampler(model, fused_decoding=False), random_weights(model)
    assert_exact_merged_or_not(plain, running, weights)


@pytest.mark.parametrize(("family", "reason"), [("qwen3_moe", "it is a qwen3_moe model"), ("gemma2", "general path")])
def test_fused_decoding_is_refused_for_a_model_with_no_fused_layers(family, reason):
    with pytest.raises(UserError, match=f"fused_decoding does not apply.*{reason}"):
        driving.sampler(driving.base(family), fused_decoding=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_fused_decoding_is_refused_for_a_model_that_differs_from_its_family(dtype, device):
    with pytest.raises(UserError, match="through fused layers differ"):
        driving.sampler(adopt(altered(device, dtype), ""), fused_decoding=True)


def test_fused_decoding_is_refused_where_it_cannot_be_obeyed():
    with pytest.raises(UserError, match=r"fused_decoding .* has no effect on vLLM"):
        ModelOptions("", backend_config={"fused_decoding": True}, inference_config={"replicas": 1})
    with pytest.raises(UserError, match="fused_decoding must be true or false, not 'auto'"):
        TorchSettings(fused_decoding="auto")
    with pytest.raises(UserError, match="fused_decoding cannot be false"):
        TorchSettings(cuda_graphs=True, fused_decoding=False)


@pytest.mark.parametrize("free", [2**30, 0], ids=["stacked", "no memory for a stack"])
def test_adapters_of_any_rank_and_layers_come_and_go(free, device, monkeypatch):
    model, outcomes = driving.base("llama", device), {}
    monkeypatch.setattr(fused_steps, "free_memory", lambda _: free)
    shapes = [{"rank": 8}, {"rank": 2, "train_attn": False}, {"rank": 3}, {"rank": 40, "train_mlp": False}, {"rank": 1}]
    versions = [random_weights(model, seed, **shape) for seed, shape in enumerate(shapes)]
    lengths = zip([*versions, None, versions[1]], [3, 9, 4, 2, 9, 2, 3], strict=True)
    asked = [(each, request(PROMPT[:5], 1 + length % 3, length)) for each, length in lengths]
    running = driving.sampler(model, fused_decoding=True)
    for request_id, pair in enumerate(asked):
        running.add(request_id, *pair)
        outcomes |= running.step()
    while len(outcomes) < len(asked):
        outcomes |= running.step()
    assert (running._cache.fused._stack is not None) == bool(free)
    assert_exact(lambda: tiny.model().to(device), asked, [outcomes[request_id] for request_id in range(len(asked))])


def calls_of_a_step(model, policies, **settings):
    running = driving.sampler(model, **settings)
    for request_id, policy in enumerate(policies):
        running.add(request_id, policy, request(PROMPT[:2]))
    running.step()
    return work.calls(running.step)


def test_a_step_takes_no_more_work_for_more_queued_requests():
    model = driving.base()
    flight = InFlight(random_weights(model))
    few, many = (calls_of_a_step(model, [flight] * count, max_batch_sequences=4) for count in (50, 500))
    assert many < 1.05 * few


def test_a_step_takes_little_more_work_for_a_tenant_in_each_row():
    model = adopt(tiny.model(num_hidden_layers=8), "")
    versions = [random_weights(model, seed, train_unembed=False) for seed in range(20)]
    assert calls_of_a_step(model, versions) < 1.2 * calls_of_a_step(model, versions[:2] * 10)


class Tracer:
    """Does on the CPU what a CUDA graph does: it repeats operations on the same tensors, with none of the Python."""

    def __init__(self, device):
        pass

    def record(self, run):
        return make_fx(lambda: run())()  # which fails if the step reads a value back


def recording_sampler(model, monkeypatch):
    """With the list of its recordings."""
    if model.device.type == "cuda":
        running = driving.sampler(model, cuda_graphs=True)
    else:
        monkeypatch.setattr(graphs, "Recorder", Tracer)
        running = driving.sampler(model)
        running._cache.fused._graphs = graphs.Graphs(model.device)
    recorded, record = [], graphs.Recorder.record
    monkeypatch.setattr(graphs.Recorder, "record", lambda *given: recorded.append(1) or record(*given))
    return running, recorded


@pytest.mark.parametrize("family", ["mistral", "qwen3"])
def test_a_recorded_step_serves_other_tokens_lengths_and_adapters(family, device, monkeypatch):
    model, rng = driving.base(family, device), np.random.default_rng(0)
    running, recorded = recording_sampler(model, monkeypatch)
    first, second, third = (random_weights(model, seed, rank) for seed, rank in enumerate((4, 3, 4)))
    for tenants, length, count, recordings in [
        ([first], 126, 3, 2),  # its keys outgrow the first shape
        ([second], 20, 4, 2),
        ([first, None], 9, 3, 3),  # a larger stack
        ([third, second], 30, 3, 3),
        ([first], 5, 3, 4),
    ]:
        asked = [(each, request(tiny.tokens(rng, length), count, 5)) for each in tenants]
        results = sample_all(running, *asked)
        assert list(map(tokens_of, results)) == list(map(tokens_of, sample_all(driving.sampler(model), *asked)))
        assert_exact(lambda: tiny.model(family).to(device), asked, results)
        assert len(recorded) == recordings


def test_cuda_graphs_are_refused_without_cuda_or_the_built_in_sampler(monkeypatch):
    with pytest.raises(UserError, match="has no effect on vLLM"):
        ModelOptions("", backend_config={"cuda_graphs": True}, inference_config={"replicas": 1})
    with pytest.raises(UserError, match="cuda_graphs must be true or false, not 1"):
        TorchSettings(cuda_graphs=1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(UserError, match="cuda_graphs needs a CUDA device, and PyTorch sees none"):
        TorchSettings.from_mapping({"cuda_graphs": True})
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    settings = TorchSettings(cuda_graphs=True)
    monkeypatch.undo()
    with pytest.raises(UserError, match="needs a CUDA device, but the model is on cpu"):
        driving.TorchSampler(driving.base(), settings, None)


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "reason"), [("qwen3_moe", "it is a qwen3_moe model"), ("gemma2", "general path")])
def test_cuda_graphs_are_refused_for_a_model_with_no_fused_layers(family, reason):
    with pytest.raises(UserError, match=f"cuda_graphs does not apply.*{reason}"):
        driving.sampler(driving.base(family, "cuda"), cuda_graphs=True)


@pytest.mark.gpu
def test_cuda_graphs_in_bfloat16_stay_close_to_float32():
    model = adopt(tiny.model("qwen3").to("cuda", torch.bfloat16), "")
    weights = random_weights(model)
    (result,) = sample_all(driving.sampler(model, cuda_graphs=True), (weights, request(count=5, max_tokens=30)))
    plain = reference.with_adapter(tiny.model("qwen3").to("cuda"), weights)
    for sample in result.samples:
        assert np.abs(sample.logprobs - reference.continuation_logprobs(plain, PROMPT, sample.tokens)).mean() < 0.05


@pytest.mark.gpu
@pytest.mark.parametrize("key", ["fused_decoding", "cuda_graphs"])
def test_a_decoding_step_waits_for_the_gpu_only_to_read_its_tokens_and_their_logprobs(key):
    model = driving.base("llama", "cuda")
    running = driving.sampler(model, **{key: True})
    running.add(0, random_weights(model), request(count=3, top_p=0.9))
    running.add(1, None, request(temperature=0))
    for _ in range(3):
        running.step()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            assert not running.step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(each.message) for each in caught) == 2
