"""The fused modules, the LoRA slots, and steps that are planned ahead."""

import numpy as np
import pytest
import torch

from tests import reference, tiny, work
from tests.backends.torch import torch_helpers
from tests.backends.torch.test_sampler import PROMPT, assert_own_logprobs, request, tokens_of
from tests.backends.torch.torch_helpers import random_weights, sample_all
from tinsmith.backends.torch.fused import modules
from tinsmith.backends.torch.inference import adapter_routing
from tinsmith.backends.torch.loading import wrap_model
from tinsmith.backends.torch.lora.adapter import ALL_ROWS, Routing
from tinsmith.backends.torch.settings import TorchSettings
from tinsmith.core.errors import UserError
from tinsmith.core.options import ModelOptions
from tinsmith.core.weights import InFlightWeights
from tinsmith.formats.parameter_layout import ParameterLayout


def assert_exact(plain, requests, results):
    for (weights, sample_request), result in zip(requests, results, strict=True):
        assert_own_logprobs(
            reference.with_adapter(plain(), weights) if weights else plain(),
            [sample_request],
            [result],
        )


def assert_exact_merged_or_not(plain, sampler, weights):
    merged = [(weights, request(max_tokens=33))]
    mixed = [(policy, request(PROMPT[:9], 2, 3)) for policy in (None, weights)]
    assert_exact(plain, merged + mixed, sample_all(sampler, *merged) + sample_all(sampler, *mixed))


@pytest.mark.parametrize("family", ["llama3", "mistral", "qwen2", "qwen3"])
def test_fused_modules_give_the_models_own_results_merged_or_not(family, device, monkeypatch):
    def plain():
        hf_model = tiny.model(family, hidden_size=256, intermediate_size=256)
        for name, parameter in hf_model.named_parameters():
            if "norm" in name:
                torch.nn.init.uniform_(parameter, 0.5, 1)
        return hf_model.to(device)

    model = wrap_model(plain(), family)
    sampler = torch_helpers.sampler(model, fused_decoding=True)
    weights = random_weights(model)
    for fused in model.fused:
        monkeypatch.setattr(fused, "original_forward", None)
    assert_exact_merged_or_not(plain, sampler, weights)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", tiny.FAST_FAMILIES)
def test_every_known_family_is_fused_and_holds_no_weight_twice(family, dtype, device):
    model = wrap_model(tiny.model(family).to(device, dtype), family)
    assert bool(model.fused) == (family != "gpt2")
    for linear in model.linear_groups(fused=True):
        assert linear.weight.data_ptr() == model.modules[linear.names[0]].weight.data_ptr()


def altered(device, dtype):
    hf_model = tiny.model().to(device, dtype)
    original = hf_model.model.layers[0].mlp.forward
    hf_model.model.layers[0].mlp.forward = lambda x: 1.05 * original(x)
    return hf_model


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_that_differs_from_its_family_keeps_its_own_modules(dtype, caplog):
    sampler = torch_helpers.sampler(wrap_model(altered("cpu", dtype), ""))
    assert "its results at model.layers.0.mlp differ by" in caplog.text
    if dtype == torch.float32:
        requests = [(None, request(max_tokens=3))]
        assert_exact(lambda: altered("cpu", dtype), requests, sample_all(sampler, *requests))


@pytest.mark.parametrize(
    ("operation", "fault"),
    [
        (
            "rms_norm",
            lambda real: lambda x, weight, offset, *rest: real(x, weight, offset + 0.05, *rest),
        ),
        ("apply_rope", lambda real: lambda x, cos, sin, *rest: real(x, cos, sin.roll(1, 0), *rest)),
        ("swiglu", lambda real: lambda gate, up, *rest: real(up, gate, *rest)),
    ],
)
def test_a_fault_in_a_fused_module_is_caught_in_bfloat16(
    operation, fault, device, monkeypatch, caplog
):
    monkeypatch.setattr(modules, operation, fault(getattr(modules, operation)))
    model = wrap_model(tiny.model("qwen3", num_hidden_layers=12).to(device, torch.bfloat16), "")
    assert (model.is_packed, model.fused) == (True, [])
    (line,) = caplog.messages
    assert "runs its own SLOWER modules" in line


def test_hooks_on_a_models_modules_still_run(device):
    def plain():
        hf_model = tiny.model().to(device)
        for module in (hf_model.model.layers[0].mlp, hf_model.model.layers[1].self_attn.k_proj):
            module.register_forward_hook(lambda _, __, y: -y)
        return hf_model

    model = wrap_model(plain(), "")
    requests = [(None, request(max_tokens=3))]
    assert model.fused
    assert_exact(plain, requests, sample_all(torch_helpers.sampler(model), *requests))


def test_a_packed_copy_in_bfloat16_keeps_an_update_that_merging_would_round_away():
    model = wrap_model(tiny.model("llama-wide").bfloat16(), "")
    layer = model.linear_groups(fused=True)[0]
    weights = random_weights(model)
    if not layer.can_pack:
        pytest.skip("this CPU has no instructions for bfloat16")
    for name, array in weights.tensors.items():
        array *= 0.01 if "lora_B" in name else 1
    adapter = model.adapter_builder(ParameterLayout(weights.spec, model.metadata)).for_sampling(
        weights
    )
    # On this input, the base weight gives zero.
    layer.weight[:, 1::2] = -layer.weight[:, ::2]
    x = torch.ones(2, 256, dtype=torch.bfloat16)
    layer.pack(adapter)
    with torch.no_grad():
        packed = layer(x, Routing(copy=adapter_routing.WeightCopy.PACKED_WITH_ADAPTER))
        torch.testing.assert_close(
            packed, layer(x, Routing([(ALL_ROWS, adapter)])), rtol=0.02, atol=1e-5
        )
    assert packed[0].abs().max() > 1e-4


def test_the_models_own_layers_give_its_results_merged_or_not():
    def plain():
        return tiny.model(hidden_size=256, intermediate_size=256)

    model = wrap_model(plain(), "")
    sampler = torch_helpers.sampler(model, fused_decoding=False)
    weights = random_weights(model)
    for fused in model.fused:
        fused.forward = None
    assert_exact_merged_or_not(plain, sampler, weights)


@pytest.mark.parametrize(
    ("family", "reason"), [("gpt2", "it is a gpt2 model"), ("gemma2", "fallback path")]
)
def test_fused_decoding_is_refused_for_a_model_with_no_fused_layers(family, reason):
    with pytest.raises(UserError, match=f"fused_decoding does not apply.*{reason}"):
        torch_helpers.sampler(torch_helpers.base(family), fused_decoding=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_fused_decoding_is_refused_for_a_model_that_differs_from_its_family(dtype, device):
    with pytest.raises(UserError, match="failed their start-up check"):
        torch_helpers.sampler(wrap_model(altered(device, dtype), ""), fused_decoding=True)


def test_fused_decoding_is_refused_where_it_cannot_be_obeyed():
    with pytest.raises(UserError, match=r"fused_decoding .* has no effect on vLLM"):
        ModelOptions("", backend_config={"fused_decoding": True}, inference_config={"replicas": 1})
    with pytest.raises(UserError, match="fused_decoding: should be a valid boolean, not 'auto'"):
        TorchSettings.from_mapping({"fused_decoding": "auto"})


@pytest.mark.parametrize("free", [2**30, 0], ids=["in slots", "no memory for slots"])
def test_adapters_of_any_rank_and_layers_come_and_go(free, device, monkeypatch):
    model = torch_helpers.base("llama", device)
    outcomes = {}
    monkeypatch.setattr(adapter_routing, "free_memory", lambda _: free)
    shapes = [
        {"rank": 8},
        {"rank": 2, "train_attn": False},
        {"rank": 3},
        {"rank": 40, "train_mlp": False},
        {"rank": 1},
    ]
    versions = [random_weights(model, seed, **shape) for seed, shape in enumerate(shapes)]
    lengths = zip([*versions, None, versions[1]], [3, 9, 4, 2, 9, 2, 3], strict=True)
    requests = [(policy, request(PROMPT[:5], 1 + length % 3, length)) for policy, length in lengths]
    sampler = torch_helpers.sampler(model, fused_decoding=True)
    for request_id, pair in enumerate(requests):
        sampler.add(request_id, *pair)
        outcomes |= sampler.step()
    while len(outcomes) < len(requests):
        outcomes |= sampler.step()
    assert (sampler._router._slots is not None) == bool(free)
    assert_exact(
        lambda: tiny.model().to(device),
        requests,
        [outcomes[request_id] for request_id in range(len(requests))],
    )


def calls_of_a_step(model, policies, **settings):
    sampler = torch_helpers.sampler(model, **settings)
    for request_id, policy in enumerate(policies):
        sampler.add(request_id, policy, request(PROMPT[:2]))
    sampler.step()
    return work.calls(sampler.step)


def test_a_step_takes_no_more_work_for_more_queued_requests():
    model = torch_helpers.base()
    flight = InFlightWeights(random_weights(model))
    few, many = (
        calls_of_a_step(model, [flight] * count, max_batch_sequences=4) for count in (50, 500)
    )
    assert many < 1.05 * few


def test_a_step_takes_little_more_work_for_an_adapter_in_each_row():
    model = wrap_model(tiny.model(num_hidden_layers=8), "")
    versions = [random_weights(model, seed, train_unembed=False) for seed in range(20)]
    assert calls_of_a_step(model, versions) < 1.2 * calls_of_a_step(model, versions[:2] * 10)


@pytest.mark.parametrize("seed", range(4))
def test_planning_ahead_changes_no_sample_whatever_stops_arrives_or_is_cancelled(seed, device):
    model = torch_helpers.base("llama", device)
    rng = np.random.default_rng(seed)
    tokens_by_mode = []
    versions = [None, random_weights(model)]
    requests = [
        (
            versions[index % 2],
            request(prompt[:30], 3, 25, seed=index, temperature=3, stop_tokens=tuple(range(12))),
        )
        for index, prompt in enumerate(tiny.forest(rng, 6))
    ]
    for run_ahead in (False, True):
        sampler = torch_helpers.sampler(model, run_ahead=run_ahead, kv_cache_tokens=150)
        outcomes = {}
        planned_ahead = 0
        sampler.add(-1, None, request(PROMPT[:2], max_tokens=99))
        for request_id, pair in enumerate(requests):
            sampler.add(request_id, *pair)
            for _ in range(5):
                outcomes |= sampler.step()
                planned_ahead += bool(
                    sampler._launched and sampler._launched.chunks[0].tokens[0] < 0
                )
        sampler.cancel(-1)
        while len(outcomes) < len(requests):
            outcomes |= sampler.step()
        assert (bool(planned_ahead), sampler.paged.cache.slots.num_referenced) == (run_ahead, 0)
        results = [outcomes[index] for index in range(len(requests))]
        tokens_by_mode.append(list(map(tokens_of, results)))
        assert_exact(lambda: tiny.model().to(device), requests, results)
    assert tokens_by_mode[0] == tokens_by_mode[1]


def test_cuda_graphs_are_refused_without_cuda_or_the_built_in_sampler(monkeypatch):
    with pytest.raises(UserError, match="has no effect on vLLM"):
        ModelOptions("", backend_config={"cuda_graphs": True}, inference_config={"replicas": 1})
    with pytest.raises(UserError, match="cuda_graphs: should be a valid boolean, not 1"):
        TorchSettings.from_mapping({"cuda_graphs": 1})
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(UserError, match="cuda_graphs needs a CUDA device, and PyTorch sees none"):
        TorchSettings.from_mapping({"cuda_graphs": True})
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    settings = TorchSettings.from_mapping({"cuda_graphs": True})
    monkeypatch.undo()
    with pytest.raises(UserError, match="because it is on cpu"):
        torch_helpers.TorchSampler(torch_helpers.base(), settings, None)


@pytest.mark.gpu
def test_cuda_graphs_in_bfloat16_stay_close_to_float32():
    model = wrap_model(tiny.model("qwen3").to("cuda", torch.bfloat16), "")
    weights = random_weights(model)
    (result,) = sample_all(
        torch_helpers.sampler(model, cuda_graphs=True), (weights, request(count=5, max_tokens=30))
    )
    plain = reference.with_adapter(tiny.model("qwen3").to("cuda"), weights)
    for sample in result.samples:
        assert (
            np.abs(
                sample.logprobs - reference.continuation_logprobs(plain, PROMPT, sample.tokens)
            ).mean()
            < 0.05
        )
