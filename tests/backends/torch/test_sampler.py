"""The built-in sampler against `transformers` and PEFT, and when memory or a step fails."""

import gc
import weakref

import numpy as np
import pytest
import torch

from tests import reference, tiny
from tests.backends.torch import torch_helpers
from tests.backends.torch.torch_helpers import random_weights, sample_all
from tinsmith.backends.torch.inference import device_adapters, hf_cache_runner, sampling
from tinsmith.backends.torch.loading import wrap_model
from tinsmith.backends.torch.lora.adapter_builder import AdapterBuilder
from tinsmith.core.errors import UserError
from tinsmith.core.sampling import PromptScoring, SampleRequest, SamplingParams
from tinsmith.core.weights import InFlightWeights
from tinsmith.inference import adapter_cache

PROMPT = np.arange(1, 41)


@pytest.fixture
def model(device):
    return torch_helpers.base("llama", device)


@pytest.fixture(params=["llama", "qwen3_5"])
def either_path(request, device):
    return torch_helpers.base(request.param, device)


def request(prompt=PROMPT, count=1, max_tokens=12, **params):
    return SampleRequest(
        prompt, SamplingParams(max_tokens, **{"seed": 0, "stop_at_eos": False} | params), count
    )


def tokens_of(result):
    return [sample.tokens.tolist() for sample in result.samples]


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_logprobs_are_the_models_own_for_adapters_in_one_batch(family, device):
    model = torch_helpers.base(family, device)
    rng = np.random.default_rng(0)
    versions = [None, random_weights(model, 1), random_weights(model, 2, rank=7, train_mlp=False)]
    requests = [
        (versions[index % 3], request(prompt, 3, 20, temperature=0.6, top_p=0.9))
        for index, prompt in enumerate(tiny.forest(rng, 6))
    ]
    results = sample_all(torch_helpers.sampler(model, prefill_tokens=32), *requests)

    for (weights, sample_request), result in zip(requests, results, strict=True):
        plain = tiny.model(family).to(device)
        plain = reference.with_adapter(plain, weights) if weights else plain
        for sample in result.samples:
            expected = reference.continuation_logprobs(plain, sample_request.prompt, sample.tokens)
            np.testing.assert_allclose(sample.logprobs, expected, rtol=0, atol=1e-4)


def test_results_are_the_same_whichever_weights_the_decoding_copy_holds():
    model = torch_helpers.base("llama-wide")
    sampler = torch_helpers.sampler(model)
    versions = [None, random_weights(model, 1), random_weights(model, 2)]
    plain = [
        reference.with_adapter(tiny.model("llama-wide"), w) if w else tiny.model("llama-wide")
        for w in versions
    ]
    scoring = PromptScoring(logprobs=True)
    packed_versions = []
    for indices, max_tokens in [
        ([1], 40),
        ([2], 40),
        ([1], 3),
        ([0, 1, 2], 40),
        ([1], 40),
        ([0], 3),
    ]:
        scored = SampleRequest(
            PROMPT, SamplingParams(max_tokens, stop_at_eos=False), scoring=scoring
        )
        for index, result in zip(
            indices, sample_all(sampler, *((versions[t], scored) for t in indices)), strict=True
        ):
            (sample,) = result.samples
            expected = reference.continuation_logprobs(
                plain[index], PROMPT[:1], [*PROMPT[1:], *sample.tokens]
            )
            np.testing.assert_allclose(
                [*result.prompt.logprobs[1:], *sample.logprobs], expected, rtol=0, atol=1e-4
            )
        packed_versions.append(sampler._router._packed._packed_version)
    if model.head.can_pack:
        assert {0, versions[1].version, versions[2].version} == set(packed_versions)


def test_zero_temperature_is_greedy_generation(model, device):
    expected = (
        tiny.model()
        .to(device)
        .generate(model.tensor(PROMPT)[None], max_new_tokens=30, eos_token_id=None)
    )
    (result,) = sample_all(
        torch_helpers.sampler(model), (None, request(max_tokens=30, temperature=0))
    )
    assert tokens_of(result) == expected[:, len(PROMPT) :].tolist()


@pytest.mark.parametrize(
    ("family", "seed"), [*(("llama", seed) for seed in range(5)), ("qwen3_5", 0)]
)
def test_samples_do_not_depend_on_neighbours_chunks_reuse_or_preemption(family, seed, device):
    model = torch_helpers.base(family, device)
    rng = np.random.default_rng(seed)
    versions = [None, random_weights(model)]
    requests = [
        (
            versions[rng.integers(2)],
            request(prompt[:50], int(rng.integers(1, 4)), 35, seed=index, top_k=50 + index),
        )
        for index, prompt in enumerate(tiny.forest(rng, 6))
    ]
    alone = [sample_all(torch_helpers.sampler(model), pair)[0] for pair in requests]
    small_sampler = torch_helpers.sampler(
        model, kv_cache_tokens=90, prefill_tokens=int(rng.integers(3, 30))
    )

    for sampler in (torch_helpers.sampler(model), small_sampler):
        for result, expected in zip(sample_all(sampler, *requests), alone, strict=True):
            assert tokens_of(result) == tokens_of(expected)
            for sample, same in zip(result.samples, expected.samples, strict=True):
                np.testing.assert_allclose(sample.logprobs, same.logprobs, rtol=0, atol=1e-5)
    assert small_sampler.stats.preemptions


def batch_sizes(model, monkeypatch):
    """Returns a list that gets the number of rows of each step on the fallback path."""
    sizes = []
    run = model.forward_cached
    monkeypatch.setattr(
        model,
        "forward_cached",
        lambda tokens, *rest: sizes.append(len(tokens)) or run(tokens, *rest),
    )
    return sizes


def assert_own_logprobs(plain, requests, results):
    for sample_request, result in zip(requests, results, strict=True):
        for sample in result.samples:
            expected = reference.continuation_logprobs(plain, sample_request.prompt, sample.tokens)
            np.testing.assert_allclose(sample.logprobs, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "shape"),
    [
        ("qwen3_5", {}),
        ("gemma2", {}),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}),
        ("mamba", {}),
    ],
)
def test_requests_that_come_and_go_decode_together_on_the_fallback_path(
    family, shape, device, monkeypatch
):
    model = wrap_model(tiny.model(family, **shape).to(device), family)
    rng = np.random.default_rng(0)
    sampler = torch_helpers.sampler(model)
    sizes = batch_sizes(model, monkeypatch)
    outcomes = {}
    shapes = [(1, 1, 30), (40, 2, 8), (3, 1, 25), (20, 1, 12), (2, 2, 20)]
    requests = [
        request(tiny.tokens(rng, length), count, max_tokens) for length, count, max_tokens in shapes
    ]
    for request_id, sample_request in enumerate(requests):
        sampler.add(request_id, None, sample_request)
        outcomes |= {**sampler.step(), **sampler.step()}
    while len(outcomes) < len(requests):
        outcomes |= sampler.step()
    assert (max(sizes), len(sizes)) == (7, 5 + 29)
    assert_own_logprobs(
        tiny.model(family, **shape).to(device), requests, [outcomes[index] for index in range(5)]
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_that_attends_to_padding_is_sampled_a_prompt_at_a_time(
    dtype, device, monkeypatch, caplog
):
    plain = tiny.model("qwen3_5").to(device, dtype)
    plain.model.register_forward_pre_hook(
        lambda _, args, kw: (args, kw | {"attention_mask": None}), with_kwargs=True
    )
    model = wrap_model(plain, "")
    sizes = batch_sizes(model, monkeypatch)
    requests = [request(PROMPT, 2), request(PROMPT[:5], 3)]
    results = sample_all(
        torch_helpers.sampler(model), *((None, sample_request) for sample_request in requests)
    )
    assert max(sizes) == 3
    assert "in a padded batch differ" in caplog.text
    if dtype == torch.float32:
        assert_own_logprobs(tiny.model("qwen3_5").to(device), requests, results)


def test_a_hybrid_models_memory_is_counted_for_each_token_and_each_sequence(device, monkeypatch):
    model = torch_helpers.base("qwen3_5", device)
    token = 4 * (2 * 2 * 16)  # The attention layer's key and value.
    sequence = 4 * (4 * 8 * 8 + 64 * 4)  # The linear attention layer's two states.
    assert model.cache_bytes_per_token == token
    assert sequence <= model.cache_bytes_per_sequence <= sequence + 64  # It has a few counters too.
    monkeypatch.setattr(hf_cache_runner, "free_memory", lambda _: 1000 * token)
    assert 290 < torch_helpers.sampler(model, kv_cache_tokens=None).capacity < 300
    sizes = batch_sizes(model, monkeypatch)
    sample_all(torch_helpers.sampler(model, kv_cache_tokens=40), (None, request(PROMPT[:1], 16, 3)))
    assert max(sizes) == 4


def test_the_token_that_stops_a_sample_is_kept(either_path):
    sampler = torch_helpers.sampler(either_path)
    (free,) = sample_all(sampler, (None, request(count=8, max_tokens=200, temperature=5)))
    stopped, at_eos = sample_all(
        sampler,
        (None, request(count=8, max_tokens=200, temperature=5, stop_tokens=(5, 6))),
        (
            None,
            request(count=8, max_tokens=200, temperature=5, stop_tokens=(5, 6), stop_at_eos=True),
        ),
    )
    for result, stops in ((stopped, {5, 6}), (at_eos, {5, 6, tiny.EOS})):
        for sample, whole in zip(result.samples, tokens_of(free), strict=True):
            end = next((index + 1 for index, token in enumerate(whole) if token in stops), None)
            assert (sample.tokens.tolist(), sample.stop_reason) == (
                whole[:end],
                "stop" if end else "length",
            )
            assert len(sample.logprobs) == len(sample.tokens)
    assert tokens_of(stopped) != tokens_of(at_eos)


@pytest.mark.parametrize("last_n", [None, 1, 70])
def test_prompt_scores_are_whole_though_the_prompt_is_cached_and_chunked(
    either_path, device, last_n
):
    model = either_path
    rng = np.random.default_rng(0)
    weights = random_weights(model)
    prompt = tiny.tokens(rng, 150)
    targets = rng.integers(-1, 4, (149, 2))
    sampler = torch_helpers.sampler(model, prefill_tokens=100)
    sample_all(sampler, (weights, request(prompt)))
    scorings = PromptScoring(True, 3, last_n), PromptScoring(targets=targets, num_alternatives=5)
    requests = [
        SampleRequest(prompt, SamplingParams(2, seed=0), 2, 4, scoring) for scoring in scorings
    ]
    first, second = sample_all(sampler, *((weights, sample_request) for sample_request in requests))

    with torch.no_grad():
        exact = reference.distribution(
            reference.with_adapter(tiny.model(model.info.name).to(device), weights), prompt
        ).cpu()
    start = 150 - (last_n or 149)
    best = exact.topk(4)
    assert first.cached_tokens == (start - 1 if model.is_packed else 0)
    assert np.isnan(first.prompt.logprobs[:start]).all()
    assert np.isnan(first.prompt.top.logprobs[:start]).all()
    np.testing.assert_allclose(
        first.prompt.logprobs[start:], exact[range(start - 1, 149), prompt[start:]], atol=1e-4
    )
    np.testing.assert_allclose(
        first.prompt.top.logprobs[start:], best.values[start - 1 : -1, :3], atol=1e-4
    )
    np.testing.assert_array_equal(first.prompt.top.tokens[start:], best.indices[start - 1 : -1, :3])
    np.testing.assert_array_equal(first.samples[1].top.tokens[0], best.indices[-1])
    at_targets = np.take_along_axis(exact[:-1].numpy(), targets, 1)
    np.testing.assert_allclose(
        second.prompt.targets, np.where(targets < 0, 0, at_targets), atol=1e-4
    )
    alternatives = second.prompt.alternatives
    np.testing.assert_allclose(
        alternatives.logprobs,
        np.take_along_axis(exact[:-1].numpy(), alternatives.tokens, 1),
        atol=1e-4,
    )


def test_diverged_weights_fail_their_own_request_only(model):
    broken = random_weights(model)
    next(iter(broken.tensors.values()))[:] = np.nan
    (expected,) = sample_all(torch_helpers.sampler(model), (None, request(count=2)))
    requests = [
        (broken, request(count=2, top_p=0.5)),
        (None, request(count=2)),
        (broken, request(PROMPT[:3])),
    ]
    failed, result, also_failed = sample_all(torch_helpers.sampler(model), *requests)
    assert isinstance(failed, UserError)
    assert isinstance(also_failed, UserError)
    assert tokens_of(result) == tokens_of(expected)


def test_a_failed_step_leaves_nothing_uncomputed_in_the_cache(model, monkeypatch):
    sampler = torch_helpers.sampler(model)
    with monkeypatch.context() as patch:
        patch.setattr(model.decoder.embed_tokens, "forward", lambda *args: 1 / 0)
        assert isinstance(sample_all(sampler, (None, request(count=3)))[0], ZeroDivisionError)
    (result,) = sample_all(sampler, (None, request(count=3)))
    assert result.cached_tokens == 0
    assert tokens_of(result) == tokens_of(
        sample_all(torch_helpers.sampler(model), (None, request(count=3)))[0]
    )


def run_out_of_memory(model, monkeypatch, when, error=torch.OutOfMemoryError):
    """Makes the last layer run out of memory, after all layers have written to the cache.

    `when` takes a step's tokens, and says whether that step fails.
    """
    failures = []
    last = model.decoder.layers[-1].mlp.down_proj
    forward = last.forward
    step_tokens = []

    def failing(*args, **kwargs):
        if when(step_tokens[-1]):
            failures.append(step_tokens[-1].numel())
            raise error("DefaultCPUAllocator: can't allocate memory")
        return forward(*args, **kwargs)

    model.decoder.get_input_embeddings().register_forward_pre_hook(
        lambda _, inputs: step_tokens.append(inputs[0])
    )
    monkeypatch.setattr(last, "forward", failing)
    return failures


@pytest.mark.parametrize(
    ("error", "max_tokens"), [(torch.OutOfMemoryError, 5), (RuntimeError, 1), (MemoryError, 20)]
)
def test_steps_that_run_out_of_memory_get_smaller_and_give_the_same_results(
    either_path, monkeypatch, error, max_tokens
):
    rng = np.random.default_rng(0)
    versions = [None, random_weights(either_path)]
    scored = SampleRequest(
        PROMPT[:25], SamplingParams(3, seed=0), scoring=PromptScoring(logprobs=True)
    )
    requests = [
        (versions[index % 2], request(prompt, 4, 6))
        for index, prompt in enumerate(tiny.forest(rng, 4, 12))
    ]
    expected = sample_all(torch_helpers.sampler(either_path), *requests, (None, scored))
    sampler = torch_helpers.sampler(either_path)
    failures = run_out_of_memory(
        either_path, monkeypatch, lambda tokens: tokens.numel() > max_tokens, error
    )
    results = sample_all(sampler, *requests, (None, scored))

    assert 0 < len(failures) < 20
    for result, same in zip(results, expected, strict=True):
        assert tokens_of(result) == tokens_of(same)
        for sample, twin in zip(result.samples, same.samples, strict=True):
            np.testing.assert_allclose(sample.logprobs, twin.logprobs, rtol=0, atol=1e-5)
    np.testing.assert_allclose(
        results[-1].prompt.logprobs, expected[-1].prompt.logprobs, rtol=0, atol=1e-5
    )
    if either_path.is_packed:
        assert sampler.paged.cache.slots.num_referenced == 0


def test_only_the_request_that_does_not_fit_alone_fails(either_path, monkeypatch):
    small = [(None, request(PROMPT[:length], 2, top_k=1)) for length in (3, 9)]
    sampler = torch_helpers.sampler(either_path)
    expected = sample_all(sampler, *small)
    unused = next(
        token
        for token in range(100, 200)
        if all(token not in tokens_of(result)[0] for result in expected)
    )
    run_out_of_memory(either_path, monkeypatch, lambda tokens: unused in tokens)
    failed, *results = sample_all(sampler, (None, request(np.array([1, 2, unused, 4]), 2)), *small)
    assert isinstance(failed, UserError)
    assert "ran out of memory on a sample of 4 tokens" in str(failed)
    assert list(map(tokens_of, results)) == list(map(tokens_of, expected))
    assert (
        sampler.scheduler.max_sequences
        == torch_helpers.sampler(either_path).scheduler.max_sequences
    )


def test_sampling_that_runs_out_of_memory_is_repeated_with_the_same_random_numbers(
    either_path, monkeypatch
):
    (expected,) = sample_all(torch_helpers.sampler(either_path), (None, request(count=6)))
    noise = sampling.exponential_noise

    def failing(keys, *others):
        if len(keys) > 2:
            raise torch.OutOfMemoryError
        return noise(keys, *others)

    sampler = torch_helpers.sampler(either_path)
    monkeypatch.setattr(sampling, "exponential_noise", failing)
    assert tokens_of(sample_all(sampler, (None, request(count=6)))[0]) == tokens_of(expected)


@pytest.fixture
def bf16_model(device):
    """A model for which the sampler must copy an adapter."""
    return wrap_model(tiny.model().to(device, torch.bfloat16), "llama")


def record_copies(monkeypatch, fits=lambda weights, alive: True):
    """Returns a list that gets the version of each copy of weights, and a weak reference to it."""
    copies = []
    for_sampling = AdapterBuilder.for_sampling

    def recording(builder, weights):
        if not fits(weights, sum(copy() is not None for _, copy in copies)):
            raise torch.OutOfMemoryError
        adapter = for_sampling(builder, weights)
        copies.append((weights.version, weakref.ref(adapter)))
        return adapter

    monkeypatch.setattr(AdapterBuilder, "for_sampling", recording)
    return copies


def test_weights_are_copied_when_they_first_run_and_the_latest_are_kept_while_they_live(
    bf16_model, monkeypatch
):
    a, b, c = (random_weights(bf16_model, seed) for seed in range(3))
    size = 2 * sum(array.size for array in a.tensors.values())
    monkeypatch.setattr(adapter_cache, "_MEMORY_SHARE", 2.5 * size / bf16_model.memory_pool.total())
    sampler = torch_helpers.sampler(bf16_model, max_batch_sequences=1)
    copies = record_copies(monkeypatch)
    sampler.add(0, a, request(max_tokens=1))
    sampler.add(1, b, request(max_tokens=1))
    assert (list(sampler.step()), len(copies)) == ([0], 1)
    assert (list(sampler.step()), len(copies)) == ([1], 2)

    sample_all(sampler, (a, request(max_tokens=2)))
    sample_all(sampler, (c, request(max_tokens=2)))
    sample_all(sampler, (a, request(max_tokens=2)))
    alive = [(version, copy() is not None) for version, copy in copies]
    assert alive == [(a.version, True), (b.version, False), (c.version, True)]
    del a
    assert copies[0][1]() is None


def test_weights_that_do_not_fit_displace_idle_copies_and_then_fail_their_own_requests_only(
    bf16_model, monkeypatch
):
    idle, small, huge = (random_weights(bf16_model, seed) for seed in range(3))
    record_copies(monkeypatch, lambda weights, alive: weights is not huge and not alive)
    sampler = torch_helpers.sampler(bf16_model)
    sample_all(sampler, (idle, request()))
    failed, *results = sample_all(
        sampler, (huge, request(count=2)), (small, request()), (None, request())
    )
    assert isinstance(failed, UserError)
    assert "no memory for these weights" in str(failed)
    assert [len(result.samples[0].tokens) for result in results] == [12, 12]


def test_on_the_cpu_in_float32_weights_are_not_copied():
    model = torch_helpers.base()
    weights = random_weights(model)
    lora = device_adapters.DeviceAdapters(model).adapter(weights).lora["lm_head"]
    assert np.shares_memory(lora.a.numpy(), weights.tensors["lm_head.lora_A.weight"])


def test_the_cache_of_a_version_goes_when_the_version_does(model):
    sampler = torch_helpers.sampler(model)
    gc.disable()
    try:
        for seed in range(5):
            sample_all(sampler, (random_weights(model, seed), request(max_tokens=1)))
    finally:
        gc.enable()
    assert sampler.capacity - sampler.paged.cache.slots.num_free == len(PROMPT)


def test_an_in_flight_sample_takes_up_new_weights_and_says_which_made_each_token(
    either_path, device
):
    old = random_weights(either_path, 1)
    new = random_weights(either_path, 2)
    sampler = torch_helpers.sampler(either_path)
    policy = InFlightWeights(old)
    seen = []
    sampler.add(0, policy, request(count=2), seen.append)
    while len(seen) < 10:
        sampler.step()
    policy.latest = new
    while not (outcomes := sampler.step()):
        pass

    plain = [
        reference.with_adapter(tiny.model(either_path.info.name).to(device), weights)
        for weights in (old, new)
    ]
    for index, sample in enumerate(outcomes[0].samples):
        before, after = (
            reference.continuation_logprobs(one, PROMPT, sample.tokens) for one in plain
        )
        assert sample.versions.tolist() == [old.version] * 5 + [new.version] * 7
        np.testing.assert_allclose(sample.logprobs, [*before[:5], *after[5:]], rtol=0, atol=1e-4)
        watched = [
            (event.token, event.stop_reason) for event in seen if event.sample_index == index
        ]
        assert watched == list(zip(sample.tokens, [None] * 11 + ["length"], strict=True))


def test_a_state_space_model_that_cannot_take_a_prompt_in_parts_gets_it_whole():
    model = wrap_model(tiny.model("mamba", max_position_embeddings=None), "")
    weights = random_weights(model, train_mlp=False)
    prompt = np.arange(600) % 200
    (result,) = sample_all(torch_helpers.sampler(model), (weights, request(prompt, 2, 3)))
    plain = reference.with_adapter(tiny.model("mamba"), weights)
    for sample in result.samples:
        expected = reference.continuation_logprobs(plain, prompt, sample.tokens)
        np.testing.assert_allclose(sample.logprobs, expected, rtol=0, atol=1e-4)
