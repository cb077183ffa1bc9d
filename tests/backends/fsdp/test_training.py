"""What sharding could get wrong in training, beyond the conformance suite."""

import itertools

import numpy as np
import pytest
import torch

from tests import tiny
from tests.backends.fsdp.helpers import saved, sharded, watched, whole
from tests.backends.torch import torch_helpers
from tests.backends.torch.torch_helpers import CROSS_ENTROPY, assert_same_tensors, finish
from tests.conformance.backend import STEP, assert_same_pass, assert_same_state, batch, train
from tests.conformance.models import Models
from tinsmith.backends.fsdp.rank import FsdpRank
from tinsmith.backends.torch.training.memory import DeviceMemory
from tinsmith.core.training import LossSpec
from tinsmith.core.weights import ModelSpec, ModelState


@pytest.fixture(scope="module")
def models(model_folder):
    return Models(model_folder)


@pytest.fixture(scope="module")
def four(model_folder):
    with sharded(model_folder, workers=4, micro_batch_tokens=32) as backend:
        yield backend


def separate(seed, *lengths):
    rng = np.random.default_rng(seed)
    return tiny.supervised(rng, [tiny.tokens(rng, length) for length in lengths])


@pytest.mark.parametrize("rank", [1, 0])
@pytest.mark.parametrize(
    "lengths", [[1], [17], [120, *[20] * 13]], ids=["a token", "a sequence", "unequal packs"]
)
def test_workers_keep_step_whatever_their_shares(four, models, rank, lengths):
    assert_same_pass(four, models.single, models.weights(rank=rank), separate(0, *lengths))


@pytest.mark.parametrize("silent", [5, 6], ids=["all but one", "all"])
def test_full_fine_tuning_with_packs_that_have_no_gradient(four, models, silent):
    data = separate(1, *[30] * 6)
    for datum in data[:silent]:
        datum.inputs["weights"][:] = 0
    assert_same_pass(four, models.single, models.weights(rank=0), data)
    assert_same_pass(four, models.single, models.weights(1, rank=0), separate(2, 9))


def test_full_fine_tuning_with_entropy_and_an_idle_value_head(four, models):
    data = separate(3, 20, 7)
    for datum in data:
        datum.inputs["advantages"] = np.ones(len(datum.tokens), np.float32)
    loss = LossSpec("reinforce", {"entropy_loss_coef": 0.7})
    assert_same_pass(four, models.single, models.weights(rank=0, value_head=True), data, loss)


def test_tenants_of_every_kind_take_turns_and_leave_the_base_as_it_was(four, models):
    kinds = {
        "x": {"rank": 0},
        "y": {"rank": 0, "value_head": True},
        "z": {"rank": 7},
        "w": {"rank": 2},
    }
    passes = []
    for seed, (name, kind) in enumerate(kinds.items()):
        weights, data = models.weights(seed, **kind), separate(seed, *[30] * (6 + 2 * seed))
        for each in (four, models.single):
            each.restore(name, ModelState(weights))
        train(models.single, data, name)
        passes.append(four.forward_backward(name, data, CROSS_ENTROPY, backward=True))
    assert len(list(itertools.zip_longest(*passes))) > 1
    for name in kinds:
        assert_same_tensors(
            four.snapshot(name, copy=True).gradient,
            models.single.snapshot(name, copy=True).gradient,
        )
        four.step(name, STEP)
    for each in (four, models.single):
        each.create("a", ModelSpec(rank=0))
    assert_same_state(four, models.single, 0)


@pytest.mark.parametrize("rank", [3, 0])
def test_a_state_moves_between_layouts_with_its_optimizer_and_gradient(
    four, models, model_folder, rank
):
    single, weights = models.single, models.weights(rank=rank, value_head=True)
    with sharded(model_folder, tensor_parallel_size=2) as two:
        for each in (four, single):
            each.restore("a", ModelState(weights))
        for seed, (giver, taker) in enumerate([(four, two), (two, four)]):
            for each in (giver, single):
                train(each, batch(seed, 3))
                each.step("a", STEP)
                train(each, batch(seed + 2, 3))
            taker.restore("a", giver.snapshot("a", copy=True))
            assert_same_state(taker, giver, 0)
            assert taker.step("a", STEP).grad_norm == pytest.approx(
                single.step("a", STEP).grad_norm, rel=1e-5
            )
            assert_same_state(taker, single, 1e-5)
            single.restore("a", taker.snapshot("a", copy=True))


def with_one_worker_short_of_memory(name, dtype, settings, rank_info):
    if rank_info.rank == 1:
        DeviceMemory._spare = lambda *_: 0
    return FsdpRank(name, dtype, settings, rank_info)


def test_a_worker_that_is_short_of_memory_decides_for_all(models, model_folder):
    data = separate(4, *[100] * 3)
    with watched(with_one_worker_short_of_memory, model_folder, tensor_parallel_size=2) as backend:
        assert_same_pass(backend, models.single, models.weights(rank=0), data)
        # packs of 128 tokens
        assert len(list(backend.forward_backward("a", data, CROSS_ENTROPY, backward=False))) == 2


@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])  # the second keeps its routers in fp32
def test_bfloat16_is_as_close_to_float32_as_in_one_process(family, device, tmp_path):
    folder, data = saved(tmp_path, family), batch(0)
    exact, rounded = whole(folder, device), whole(folder, device, "bfloat16")
    with sharded(folder, device, "bfloat16", workers=max(torch.cuda.device_count(), 2)) as backend:
        for rank in (4, 0):
            weights, gradients = torch_helpers.random_weights(exact, rank=rank), []
            for each in (backend, torch_helpers.backend(rounded), torch_helpers.backend(exact)):
                each.restore("a", ModelState(weights))
                finish(each.forward_backward("a", data, CROSS_ENTROPY, backward=True))
                gradients.append(
                    np.concatenate(
                        [*map(np.ravel, each.snapshot("a", copy=True).gradient.values())]
                    )
                )
            ours, single, expected = gradients
            assert 0 < np.linalg.norm(ours - expected) < 1.5 * np.linalg.norm(single - expected)
            assert_same_tensors(
                backend.export("a", optimizer=False).weights.tensors, weights.tensors, 0
            )
