"""The JAX sampler without the engine. Runners are shared, and so are their programs."""

import functools
import gc

import numpy as np
import pytest

from tests import needs, reference, tiny
from tests.backends.torch import torch_helpers
from tests.backends.torch.torch_helpers import sample_all
from tests.conformance.models import Models
from tests.conformance.sampler import PROMPT, request, tokens_of
from tinsmith.core.errors import UserError
from tinsmith.core.sampling import PromptScoring, SampleRequest, SamplingParams

needs.modules("jax", "flax")

import jax

from tests.backends.jax.helpers import compilations
from tinsmith.backends.jax.inference import kv_cache
from tinsmith.backends.jax.inference.sampler import JaxSampler
from tinsmith.backends.jax.model import base_model as jax_model
from tinsmith.backends.jax.model_runner import ModelRunner
from tinsmith.backends.jax.settings import JaxSettings

# With steps this small, the sampler compiles only one shape.
SMALL_STEPS = {"max_batch_sequences": 4, "prefill_tokens": 4}


@pytest.fixture(scope="module")
def load_family(tmp_path_factory):
    @functools.cache
    def open_model(family, device, dtype="float32", **mesh):
        folder = tmp_path_factory.mktemp(family)
        tiny.model(family).save_pretrained(folder)
        return ModelRunner(str(folder), device, dtype, JaxSettings(**mesh)), Models(folder)

    return open_model


@pytest.fixture
def runner(load_family, device):
    return load_family("llama", device)[0]


@pytest.fixture
def models(load_family, device):
    return load_family("llama", device)[1]


def sampler(runner, **settings):
    return JaxSampler(runner, JaxSettings(**{"kv_cache_tokens": 4096} | settings), None)


def assert_own_logprobs(models, requests, results, tolerance=1e-4):
    plain = functools.cache(models.plain)
    for (weights, each), result in zip(requests, results, strict=True):
        for sample in result.samples:
            expected = reference.continuation_logprobs(plain(weights), each.prompt, sample.tokens)
            np.testing.assert_allclose(sample.logprobs, expected, rtol=0, atol=tolerance)


def record(monkeypatch, runner, method):
    """Returns a list that fills with the arguments of each call of a method."""
    calls = []
    run = getattr(runner, method)
    monkeypatch.setattr(runner, method, lambda *args, **kw: calls.append(args) or run(*args, **kw))
    return calls


@pytest.mark.parametrize(
    ("family", "mesh", "specs"),
    [
        (
            "llama3",
            {"fully_sharded_data_parallel_size": 2, "tensor_parallel_size": 2},
            [{"rank": 0}, {}, None],
        ),
        ("qwen3", {}, [{}]),
        ("qwen3_moe", {}, [{}]),
        (
            "deepseek_v3",
            {"expert_parallel_size": 2, "tensor_parallel_size": 2},
            [{}, {"train_mlp": False}, None],
        ),
    ],
)
def test_logprobs_are_each_familys_own(load_family, family, mesh, specs, device):
    runner, models = load_family(family, device, **mesh if device == "cpu" else {})
    versions = [
        None if spec is None else models.weights(seed, **spec) for seed, spec in enumerate(specs)
    ]
    prompts = tiny.forest(np.random.default_rng(0), 4, 12)
    requests = [
        (versions[i % len(versions)], request(each, 1 + i // 3, top_p=0.9))
        for i, each in enumerate(prompts)
    ]
    assert_own_logprobs(models, requests, sample_all(sampler(runner, **SMALL_STEPS), *requests))


def test_bfloat16_is_close_to_float32(load_family, device):
    runner, models = load_family("llama", device, "bfloat16")
    requests = [(weights, request(PROMPT[:2], 2)) for weights in (None, models.weights())]
    assert_own_logprobs(
        models, requests, sample_all(sampler(runner, **SMALL_STEPS), *requests), 0.1
    )


def test_a_seed_gives_the_tokens_and_scores_that_it_gives_on_pytorch(runner, models):
    cuts = [
        {},
        {"temperature": 0.5},
        {"top_k": 5},
        {"top_p": 0.6},
        {"top_k": 9, "top_p": 0.7},
        {"top_k": 10**12},
    ]
    requests = [(None, request(count=7, seed=seed, **each)) for seed, each in enumerate(cuts)]
    scoring = PromptScoring(
        top_k=40, targets=np.random.default_rng(0).integers(-1, 300, (39, 35)), num_alternatives=35
    )
    requests.append((None, SampleRequest(PROMPT, SamplingParams(1, 0.7, seed=0), scoring=scoring)))
    ours, theirs = (
        sample_all(each, *requests)
        for each in (sampler(runner), torch_helpers.sampler(torch_helpers.base()))
    )
    assert list(map(tokens_of, ours)) == list(map(tokens_of, theirs))
    actual = ours[-1].prompt
    expected = theirs[-1].prompt
    # a point may lie on a boundary
    assert (actual.alternatives.tokens == expected.alternatives.tokens).mean() > 0.995
    np.testing.assert_allclose(actual.top.logprobs, expected.top.logprobs, rtol=0, atol=1e-4)
    np.testing.assert_allclose(actual.targets, expected.targets, rtol=0, atol=1e-4)


def test_thousands_of_targets_a_position_take_no_call_for_each_few(runner, monkeypatch):
    def scores(targets):
        requests = SampleRequest(
            PROMPT[:4], SamplingParams(1, seed=0), scoring=PromptScoring(targets=targets)
        )
        return sample_all(sampler(runner), (None, requests))[0].prompt.targets

    targets = np.random.default_rng(0).integers(-1, 300, (3, 20))
    few = scores(targets)
    calls = record(monkeypatch, kv_cache, "_gather_logprobs")
    np.testing.assert_array_equal(scores(np.tile(targets, 100)), np.tile(few, 100))
    assert not calls


def test_after_a_first_sample_no_size_or_setting_or_new_version_compiles_anything(runner, models):
    jax_sampler = sampler(runner)
    versions = [models.weights(seed, rank=5) for seed in range(3)]
    with compilations() as first:
        sample_all(jax_sampler, (versions[0], request(PROMPT[:3])))
    changes = [
        {"max_tokens": 9},
        {"max_tokens": 64},
        {"count": 5},
        {"count": 150},
        {"temperature": 0},
        {"top_k": 7},
    ]
    changes += [{"top_p": 0.5}, {"prompt": np.arange(1, 200)}, {"prompt": np.ones(500, int)}]
    requests = [(versions[index % 3], request(**change)) for index, change in enumerate(changes)]
    with compilations() as later:
        results = [sample_all(jax_sampler, pair)[0] for pair in requests]
    assert (first.count("jit(run_layer)"), later) == (3, [])
    assert_own_logprobs(models, requests[-2:], results[-2:])


def test_the_cache_is_updated_in_place(runner):
    jax_sampler = sampler(runner)
    sample_all(jax_sampler, (None, request()))

    def addresses():
        return [
            each.unsafe_buffer_pointer()
            for pool in runner._objects[jax_sampler._kv_cache_key]._layer_caches
            for each in pool
        ]

    before = addresses()
    assert sample_all(jax_sampler, (None, request()))[0].cached_tokens == len(PROMPT) - 1
    assert addresses() == before


def test_adapters_share_calls_and_more_than_the_lora_slots_hold_run_apart(
    runner, models, monkeypatch
):
    jax_sampler = sampler(runner)
    calls = record(monkeypatch, runner, "run_batch")
    jax_sampler._lora_slots._allowed_ranks = [64]
    # The short-lived ones leave slots with factors for layers that their successors do not adapt.
    wide = [(models.weights(seed, 30), request(PROMPT[:2], 1, 2)) for seed in range(2)]
    narrow = [
        (models.weights(seed, 7, train_mlp=False, train_unembed=False), request(PROMPT[:3], 2))
        for seed in (2, 3)
    ]
    requests = [*wide, *narrow, (None, request(PROMPT[:4]))]
    assert_own_logprobs(models, requests, sample_all(jax_sampler, *requests))
    assert [len(rows.indices) for _, _, rows, *_ in calls[-6:]] == [5] * 6


def test_samples_do_not_depend_on_neighbours_chunks_reuse_or_preemption(runner, models):
    rng = np.random.default_rng(0)
    versions = [None, models.weights()]
    requests = [
        (versions[index % 2], request(prompt[:30], 1 + index % 3, 58, seed=index, top_k=50 + index))
        for index, prompt in enumerate(tiny.forest(rng, 6))
    ]
    large_cache = sampler(runner)
    small_cache = sampler(runner, kv_cache_tokens=90, max_batch_sequences=6, prefill_tokens=2)
    alone = [sample_all(large_cache, pair)[0] for pair in requests]
    assert list(map(tokens_of, sample_all(small_cache, *requests))) == list(map(tokens_of, alone))
    assert small_cache.scheduler.stats.preemptions


@pytest.mark.parametrize("tensor", ["v_proj.lora_B", "k_proj.lora_A", "lm_head.lora_B"])
@pytest.mark.parametrize("value", [np.nan, 1e30])
def test_weights_that_diverge_or_overflow_leave_their_neighbours_alone(
    runner, models, tensor, value
):
    broken = models.weights(1)
    sound = (models.weights(2), request(PROMPT[:3], 2))
    for name, array in broken.tensors.items():
        if tensor in name or (value > 0 and tensor[:-1] in name):
            array[:] = value
    failed, result = sample_all(sampler(runner), (broken, request(PROMPT[:2], 2, top_p=0.5)), sound)
    assert isinstance(failed, UserError)
    assert_own_logprobs(models, [sound], [result])


@pytest.mark.parametrize(
    "error", [jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: out of memory"), ZeroDivisionError()]
)
def test_a_call_that_fails_after_using_up_the_cache_loses_no_other_sample(
    runner, monkeypatch, error
):
    requests = [(None, request(PROMPT[:9], 3)), (None, request(PROMPT[5:], 2, seed=1))]
    jax_sampler = sampler(runner)
    expected = list(map(tokens_of, sample_all(jax_sampler, *requests)))
    run_layer = jax_model.run_layer
    layers = iter(range(10**6))

    def failing(*arguments):
        result = run_layer(*arguments)
        if next(layers) == 7:
            raise error
        return result

    monkeypatch.setattr(jax_model, "run_layer", failing)
    results = sample_all(jax_sampler, *requests)
    if isinstance(error, ZeroDivisionError):
        assert results == [error, error]
        results = sample_all(jax_sampler, *requests)
        assert [each.cached_tokens for each in results] == [0, 0]
    assert list(map(tokens_of, results)) == expected


def test_weights_are_uploaded_once_and_leave_the_device_after_their_version_dies(
    runner, models, monkeypatch
):
    jax_sampler = sampler(runner)
    sample_all(jax_sampler, (None, request()))
    idle = set(runner._objects)
    uploads = record(monkeypatch, runner, "upload")
    gc.disable()
    try:
        versions = [models.weights(1), models.weights(2), models.weights(3, rank=0)]
        for _ in range(2):
            sample_all(jax_sampler, *((each, request(max_tokens=2)) for each in versions))
        assert len({key for key, _ in uploads}) == len(set(runner._objects) - idle) == 3
        versions.clear()
        sample_all(jax_sampler, (None, request()))
    finally:
        gc.enable()
    assert set(runner._objects) == idle
    assert jax_sampler.capacity - jax_sampler._radix_cache.num_free == len(PROMPT) + 7


def test_the_settings_bound_a_step_and_the_cache(runner, monkeypatch):
    jax_sampler = sampler(runner, sample_max_num_sequences=3, prefill_tokens=5, kv_cache_tokens=90)
    calls = record(monkeypatch, runner, "run_batch")
    sample_calls = record(monkeypatch, runner, "sample")
    sample_all(jax_sampler, (None, request(count=7)))
    assert jax_sampler.capacity == 90
    assert max(len(rows.indices) for _, _, rows, *_ in sample_calls) == 3
    assert max(np.count_nonzero(call.positions < len(PROMPT)) for *_, call in calls) == 5
    with pytest.raises(UserError, match="the free memory holds only"):
        sampler(runner, kv_cache_tokens=10**13)
