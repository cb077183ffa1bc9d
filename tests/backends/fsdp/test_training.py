"""What sharding could get wrong in training, beyond the conformance suite."""

import itertools
from unittest import mock

import numpy as np
import pytest
import torch

from tests import tiny
from tests.backends.fsdp.helpers import (
    load_unsharded,
    open_fsdp,
    open_fsdp_with_rank,
    save_tiny_model,
)
from tests.backends.torch import torch_helpers
from tests.backends.torch.torch_helpers import CROSS_ENTROPY, assert_same_tensors, finish
from tests.conformance.backend import STEP, assert_same_pass, assert_same_state, batch, train
from tests.conformance.models import Models
from tinsmith.backends.fsdp.rank import FsdpRank
from tinsmith.backends.torch.training import chunks
from tinsmith.backends.torch.training.memory import DeviceMemory
from tinsmith.core.training import LossSpec
from tinsmith.core.weights import ModelSpec, ModelState


@pytest.fixture(scope="module")
def models(model_folder):
    return Models(model_folder)


@pytest.fixture(scope="module")
def four_workers(model_folder):
    with open_fsdp(model_folder, workers=4, micro_batch_tokens=32) as backend:
        yield backend


def unrelated_sequences(seed, *lengths):
    rng = np.random.default_rng(seed)
    return tiny.supervised(rng, [tiny.tokens(rng, length) for length in lengths])


@pytest.mark.parametrize("rank", [1, 0])
@pytest.mark.parametrize(
    "lengths", [[1], [17], [120, *[20] * 13]], ids=["a token", "a sequence", "unequal packs"]
)
def test_workers_stay_in_lockstep_whatever_data_each_gets(four_workers, models, rank, lengths):
    assert_same_pass(
        four_workers, models.single, models.weights(rank=rank), unrelated_sequences(0, *lengths)
    )


@pytest.mark.parametrize("num_unweighted", [5, 6], ids=["all but one", "all"])
def test_full_fine_tuning_with_packs_that_have_no_gradient(four_workers, models, num_unweighted):
    data = unrelated_sequences(1, *[30] * 6)
    for datum in data[:num_unweighted]:
        datum.inputs["weights"][:] = 0
    assert_same_pass(four_workers, models.single, models.weights(rank=0), data)
    assert_same_pass(
        four_workers, models.single, models.weights(1, rank=0), unrelated_sequences(2, 9)
    )


def test_full_fine_tuning_with_entropy_and_an_idle_value_head(four_workers, models):
    data = unrelated_sequences(3, 20, 7)
    for datum in data:
        datum.inputs["advantages"] = np.ones(len(datum.tokens), np.float32)
    loss = LossSpec("reinforce", {"entropy_loss_coef": 0.7})
    assert_same_pass(
        four_workers, models.single, models.weights(rank=0, value_head=True), data, loss
    )


def test_interleaved_models_of_every_kind_leave_the_base_as_it_was(four_workers, models):
    kinds = {
        "x": {"rank": 0},
        "y": {"rank": 0, "value_head": True},
        "z": {"rank": 7},
        "w": {"rank": 2},
    }
    requests = []
    for seed, (name, kind) in enumerate(kinds.items()):
        weights = models.weights(seed, **kind)
        data = unrelated_sequences(seed, *[30] * (6 + 2 * seed))
        for trainer in (four_workers, models.single):
            trainer.restore(name, ModelState(weights))
        train(models.single, data, name)
        requests.append(four_workers.forward_backward(name, data, CROSS_ENTROPY, backward=True))
    assert len(list(itertools.zip_longest(*requests))) > 1
    for name in kinds:
        assert_same_tensors(
            four_workers.snapshot(name, copy=True).gradient,
            models.single.snapshot(name, copy=True).gradient,
        )
        four_workers.step(name, STEP)
    for trainer in (four_workers, models.single):
        trainer.create("a", ModelSpec(rank=0))
    assert_same_state(four_workers, models.single, 0)


@pytest.mark.parametrize("rank", [3, 0])
def test_a_state_moves_between_layouts_with_its_optimizer_and_gradient(
    four_workers, models, model_folder, rank
):
    single = models.single
    weights = models.weights(rank=rank, value_head=True)
    with open_fsdp(model_folder, tensor_parallel_size=2) as two_workers:
        for trainer in (four_workers, single):
            trainer.restore("a", ModelState(weights))
        for seed, (source, target) in enumerate(
            [(four_workers, two_workers), (two_workers, four_workers)]
        ):
            for trainer in (source, single):
                train(trainer, batch(seed, 3))
                trainer.step("a", STEP)
                train(trainer, batch(seed + 2, 3))
            target.restore("a", source.snapshot("a", copy=True))
            assert_same_state(target, source, 0)
            assert target.step("a", STEP).grad_norm == pytest.approx(
                single.step("a", STEP).grad_norm, rel=1e-5
            )
            assert_same_state(target, single, 1e-5)
            single.restore("a", target.snapshot("a", copy=True))


def with_one_worker_short_of_memory(name, dtype, settings, rank_info):
    if rank_info.rank == 1:
        mock.patch.object(DeviceMemory, "_usable_part", return_value=0).start()
    return FsdpRank(name, dtype, settings, rank_info)


def test_a_worker_that_is_short_of_memory_decides_for_all(models, model_folder):
    data = unrelated_sequences(4, *[100] * 3)
    with open_fsdp_with_rank(
        with_one_worker_short_of_memory, model_folder, tensor_parallel_size=2
    ) as backend:
        assert_same_pass(backend, models.single, models.weights(rank=0), data)
        # The packs have 128 tokens on both workers.
        assert len(list(backend.forward_backward("a", data, CROSS_ENTROPY, backward=False))) == 2


@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])  # the second keeps its routers in fp32
def test_bfloat16_is_as_close_to_float32_as_in_one_process(family, device, tmp_path):
    folder = save_tiny_model(tmp_path, family)
    data = batch(0)
    exact = load_unsharded(folder, device)
    rounded = load_unsharded(folder, device, "bfloat16")
    with open_fsdp(
        folder, device, "bfloat16", workers=max(torch.cuda.device_count(), 2)
    ) as backend:
        for rank in (4, 0):
            weights = torch_helpers.random_weights(exact, rank=rank)
            gradients = []
            for trainer in (backend, torch_helpers.backend(rounded), torch_helpers.backend(exact)):
                trainer.restore("a", ModelState(weights))
                finish(trainer.forward_backward("a", data, CROSS_ENTROPY, backward=True))
                gradients.append(
                    np.concatenate(
                        [*map(np.ravel, trainer.snapshot("a", copy=True).gradient.values())]
                    )
                )
            sharded_gradient, single, expected = gradients
            assert (
                0
                < np.linalg.norm(sharded_gradient - expected)
                < 1.5 * np.linalg.norm(single - expected)
            )
            assert_same_tensors(
                backend.export("a", optimizer=False).weights.tensors, weights.tensors, 0
            )


def rank_with_short_chunks(*arguments):
    chunks.CHUNK_TOKENS = 16
    return FsdpRank(*arguments)


@pytest.mark.parametrize("recompute", [False, True])
def test_one_replica_may_run_its_mlps_in_chunks_while_another_does_not(
    model_folder, models, recompute
):
    settings = {"workers": 4, "tensor_parallel_size": 2, "gradient_checkpointing": recompute}
    with open_fsdp_with_rank(rank_with_short_chunks, model_folder, **settings) as backend:
        for rank in (2, 0):
            data = unrelated_sequences(0, 41, 9)
            assert_same_pass(backend, models.single, models.weights(rank=rank), data)
