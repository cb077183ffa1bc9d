"""The KV cache takes the memory that is free, and gives back what training needs."""

import concurrent.futures
import itertools
import threading
from unittest import mock

import numpy as np
import pytest
import torch

from tests import tiny
from tests.backends.torch import torch_helpers
from tests.backends.torch.test_sampler import request, tokens_of
from tests.backends.torch.torch_helpers import CROSS_ENTROPY, finish, sample_all
from tinsmith.backends.torch.inference import kv_cache
from tinsmith.backends.torch.inference.device_adapters import DeviceAdapters
from tinsmith.backends.torch.loading import wrap_model
from tinsmith.core.errors import UserError
from tinsmith.core.weights import ModelSpec


class SmallDevice:
    """A model whose memory pool holds `slots` of KV cache. A trained token takes about 30."""

    def __init__(self, monkeypatch, slots, **settings):
        monkeypatch.setattr(kv_cache, "INITIAL_SLOTS", 64)
        self.model = wrap_model(tiny.model(), "")
        self.sampler = torch_helpers.sampler(self.model, kv_cache_tokens=slots, **settings)
        self.slots, self.size = (
            self.sampler.paged.cache.slots,
            slots * self.sampler.paged.token_bytes,
        )
        self.trainer = torch_helpers.backend(self.model)
        self.trainer.create("", ModelSpec(1, train_mlp=False, train_unembed=False))
        monkeypatch.setattr(self.model.memory_pool, "total", lambda: self.size)

    def training(self, length, count=1):
        rng = np.random.default_rng(0)
        data = tiny.supervised(rng, tiny.tokens(rng, (count, length)))
        return self.trainer.forward_backward(
            "", data, CROSS_ENTROPY, backward=True, pause=self._step
        )

    def _step(self):
        assert not self.sampler.step()


def prompts(count, length):
    return [request(np.arange(length) % 250 + index, 1, 20, seed=index) for index in range(count)]


def test_the_cache_grows_as_it_is_needed_and_idle_prefixes_go_first_when_a_pass_borrows(
    monkeypatch,
):
    small = SmallDevice(monkeypatch, 3000)
    sample_all(small.sampler, *((None, sample_request) for sample_request in prompts(2, 40)))
    assert small.slots.capacity == 128
    sample_all(small.sampler, *((None, sample_request) for sample_request in prompts(9, 300)))
    assert small.slots.capacity > 2500
    running = request(np.arange(200, 100, -1), 2, 20)
    small.sampler.add(0, None, running)
    small.sampler.step()
    finish(small.training(100))
    assert small.slots.capacity < 1000
    assert small.slots.limit > 2500
    assert small.sampler.stats.preemptions == 0
    while not (outcomes := small.sampler.step()):
        pass
    assert tokens_of(outcomes[0]) == tokens_of(
        sample_all(torch_helpers.sampler(torch_helpers.base()), (None, running))[0]
    )


@pytest.mark.parametrize("run_ahead", [False, True])
def test_a_pass_that_needs_nearly_everything_preempts_samples_which_then_carry_on(
    run_ahead, monkeypatch
):
    small = SmallDevice(monkeypatch, 3000, run_ahead=run_ahead)
    requests = prompts(6, 400)
    outcomes = {}
    for request_id, sample_request in enumerate(requests):
        small.sampler.add(request_id, None, sample_request)
    for _ in range(8):
        small.sampler.step()
    finish(small.training(300))
    assert small.sampler.stats.preemptions
    while len(outcomes) < len(requests):
        outcomes |= small.sampler.step()
    alone = sample_all(
        torch_helpers.sampler(torch_helpers.base()),
        *((None, sample_request) for sample_request in requests),
    )
    assert [tokens_of(outcomes[index]) for index in range(6)] == list(map(tokens_of, alone))


def test_a_sample_waits_for_memory_that_is_lent_and_is_refused_if_there_is_none_to_come_back(
    monkeypatch,
):
    small = SmallDevice(monkeypatch, 1000)
    micro_batches = small.training(500, count=3)
    next(micro_batches)
    small.sampler.add(0, None, prompts(1, 400)[0])
    assert (small.sampler.step(), small.sampler.stats.steps) == ({}, 0)
    micro_batches.close()
    while not (outcomes := small.sampler.step()):
        pass
    assert len(outcomes[0].samples[0].tokens) == 20
    small.size //= 3
    (refused,) = sample_all(small.sampler, (None, prompts(1, 400)[0]))
    assert isinstance(refused, UserError)
    assert "tokens of KV cache, and a sample has reached 400" in str(refused)


def test_two_models_on_one_device_have_equal_shares(monkeypatch):
    small = SmallDevice(monkeypatch, 3000)
    teacher = wrap_model(tiny.model(), "")
    sample_all(small.sampler, *((None, sample_request) for sample_request in prompts(9, 300)))
    teacher.memory_pool = small.model.memory_pool
    other = torch_helpers.sampler(teacher, kv_cache_tokens=2000)
    assert 1400 < small.slots.capacity == other.paged.cache.slots.limit <= 1500


def test_one_model_trains_while_another_thread_samples_from_another_on_the_same_pool(monkeypatch):
    small = SmallDevice(monkeypatch, 3000)
    teacher = wrap_model(tiny.model(), "")
    teacher.memory_pool = small.model.memory_pool
    other = torch_helpers.sampler(teacher, kv_cache_tokens=2000)
    short = request(max_tokens=2)
    sampled = []
    versions = [torch_helpers.random_weights(torch_helpers.base(), seed) for seed in range(2)]

    def sample():
        sampled.extend(
            tokens_of(*sample_all(other, (versions[index % 2], short))) for index in range(150)
        )

    def train():
        while sampling.is_alive():
            finish(small.training(60))

    sampling, training = (threading.Thread(target=work, daemon=True) for work in (sample, train))
    for thread in (sampling, training):
        thread.start()
    for thread in (sampling, training):
        thread.join(300)
    assert (training.is_alive(), sampled) == (False, sampled[:2] * 75)
    assert len(sampled) == 150


def test_a_sample_that_waited_for_a_loan_is_not_refused_when_the_loan_ends_beside_another(
    monkeypatch,
):
    small = SmallDevice(monkeypatch, 1000)
    outcomes = {}
    small.model.memory_pool.claim(small, 0.8 * small.size, is_loan=True)
    for request_id, sample_request in enumerate([*prompts(1, 10), *prompts(1, 400)]):
        small.sampler.add(request_id, None, sample_request)
    for _ in range(4):
        small.sampler.step()
    small.model.memory_pool.claim(small, 0)
    small.model.memory_pool.rebalance()
    while len(outcomes) < 2:
        outcomes |= small.sampler.step()
    assert [len(result.samples[0].tokens) for result in outcomes.values()] == [20, 20]


def test_samples_are_computed_again_if_memory_runs_out_while_the_cache_moves_them(monkeypatch):
    small = SmallDevice(monkeypatch, 3000)
    requests = prompts(3, 100)
    outcomes = {}
    failed = []
    sample_all(small.sampler, *((None, request(np.full(300, token), 1, 2)) for token in range(5)))
    for request_id, sample_request in enumerate(requests):
        small.sampler.add(request_id, None, sample_request)
    for _ in range(4):
        small.sampler.step()

    def fail(arrays, device):
        failed.append(len(arrays[0]))
        raise torch.OutOfMemoryError

    monkeypatch.setattr(kv_cache, "upload_all", fail)
    small.sampler.limit_slots(500)
    assert (failed[0] > 0, small.slots.capacity) == (True, 500)
    while len(outcomes) < len(requests):
        outcomes |= small.sampler.step()
    alone = sample_all(
        torch_helpers.sampler(torch_helpers.base()),
        *((None, sample_request) for sample_request in requests),
    )
    assert [tokens_of(outcomes[index]) for index in range(3)] == list(map(tokens_of, alone))


def test_the_cache_makes_space_again_for_weights_whose_copy_has_left_the_device(monkeypatch):
    small = SmallDevice(monkeypatch, 3000)
    weights = torch_helpers.random_weights(torch_helpers.base(), 0)
    monkeypatch.setattr(DeviceAdapters, "device_bytes", lambda *_: small.size // 2)
    small.sampler.add(0, None, request(max_tokens=50))
    for request_id in (1, 2):
        small.sampler.add(request_id, weights, request(max_tokens=4))
        small.sampler.step()
        assert small.slots.limit <= 1500
        while request_id not in small.sampler.step():
            pass
        small.sampler._adapters.release()
        small.model.memory_pool.rebalance()
        assert small.slots.limit > 2500


def test_a_pass_lets_its_sampler_run_while_it_waits_for_another_models_micro_batch(monkeypatch):
    small = SmallDevice(monkeypatch, 3000)
    rng = np.random.default_rng(0)
    paused = threading.Event()
    data = tiny.supervised(rng, tiny.tokens(rng, (1, 10)))
    micro_batches = small.trainer.forward_backward(
        "", data, CROSS_ENTROPY, backward=True, pause=paused.set
    )
    with concurrent.futures.ThreadPoolExecutor(1) as thread, small.model.memory_pool.using_loan():
        result = thread.submit(finish, micro_batches)
        assert (paused.wait(120), result.done()) == (True, False)
    assert len(result.result().logprobs) == 1


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("CUDA error: out of memory", True),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", True),
        ("Triton Error [CUDA]: out of memory", True),
        ("CUDA error: an illegal memory access was encountered", False),
    ],
)
def test_a_step_is_tried_again_when_a_library_outside_the_allocator_runs_out_of_memory(
    message, expected, monkeypatch
):
    small = SmallDevice(monkeypatch, 3000)
    forward = mock.Mock(wraps=small.sampler.paged.forward)
    forward.side_effect = itertools.chain([RuntimeError(message)], itertools.repeat(mock.DEFAULT))
    monkeypatch.setattr(small.sampler.paged, "forward", forward)
    outcomes = sample_all(
        small.sampler, *((None, sample_request) for sample_request in prompts(2, 40))
    )
    assert [not isinstance(outcome, Exception) for outcome in outcomes] == [expected] * 2


def test_a_cache_gives_up_its_memory_while_another_base_model_loads(monkeypatch):
    small = SmallDevice(monkeypatch, 3000)
    [sample_request] = prompts(1, 300)
    [before] = sample_all(small.sampler, (None, sample_request))
    with small.model.memory_pool.vacated():
        assert small.sampler.cache_bytes == 0
    [after] = sample_all(small.sampler, (None, sample_request))
    assert tokens_of(after) == tokens_of(before)
