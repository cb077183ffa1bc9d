"""Sequences that are longer than a usual micro-batch, with the chunks made small to match."""

import numpy as np
import pytest

from tests import reference, tiny
from tests.backends.torch import torch_helpers
from tests.backends.torch.test_parity import peft_gradient
from tests.backends.torch.test_sampler import assert_own_logprobs, request
from tests.backends.torch.test_training import peak_bytes
from tests.backends.torch.torch_helpers import (
    CROSS_ENTROPY,
    assert_same_tensors,
    finish,
    pass_and_gradient,
    random_weights,
)
from tinsmith.backends.torch.loading import wrap_model
from tinsmith.backends.torch.training import chunks
from tinsmith.backends.torch.training.activations import activation_sizes
from tinsmith.backends.torch.training.checkpointing import Checkpointing
from tinsmith.backends.torch.training.memory import DeviceMemory
from tinsmith.core.weights import ModelSpec, ModelState, Weights


@pytest.fixture
def short_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_TOKENS", 16)


@pytest.fixture
def data():
    rng = np.random.default_rng(0)
    return tiny.supervised(rng, [tiny.tokens(rng, 41)])


def gradient_with_and_without_recomputing(model, weights, data):
    kept, again = (
        pass_and_gradient(model, weights, data, gradient_checkpointing=on)[1]
        for on in (False, True)
    )
    assert_same_tensors(again, kept, 0)
    return kept


@pytest.mark.parametrize(
    "targets",
    [{}, {"train_attn": False}, {"train_mlp": False}, {"train_attn": False, "train_mlp": False}],
    ids=str,
)
def test_chunks_give_pefts_gradient_and_recomputing_them_changes_no_bit(
    targets, data, device, short_chunks
):
    model = torch_helpers.base("qwen3", device)
    weights = random_weights(model, **targets)
    gradient = gradient_with_and_without_recomputing(model, weights, data)
    _, expected = peft_gradient(reference.with_adapter(tiny.model("qwen3"), weights), data)
    as_peft = {name: reference.as_peft(name, array) for name, array in gradient.items()}
    assert_same_tensors(as_peft, expected, 1e-4)


def test_the_backward_pass_stops_at_the_first_adapted_layer(data, short_chunks):
    """FSDP's workers gather the layers that it reaches, and only some of them may have chunks."""
    model = torch_helpers.base()
    needs_gradient = []
    model.decoder.norm.register_forward_pre_hook(
        lambda _, inputs: needs_gradient.append(inputs[0].requires_grad)
    )
    pass_and_gradient(model, random_weights(model, train_attn=False, train_mlp=False), data)
    assert needs_gradient == [False]


def test_chunks_give_the_gradient_of_a_full_fine_tune(data, device, short_chunks):
    plain = tiny.model("qwen3")
    tensors = {name: tensor.detach().numpy() for name, tensor in plain.named_parameters()}
    model = torch_helpers.base("qwen3", device)
    gradient = gradient_with_and_without_recomputing(model, Weights(ModelSpec(0), tensors), data)
    reference.cross_entropy(plain, data).backward()
    expected = {name: tensor.grad.numpy() for name, tensor in plain.named_parameters()}
    assert_same_tensors(gradient, expected, 1e-4)


def test_a_long_step_of_the_sampler_gives_each_prompt_its_own_adapter(short_chunks):
    model = torch_helpers.base()
    versions = [random_weights(model, seed) for seed in range(2)]
    requests = [request(np.arange(length), 1, 2) for length in (20, 150)]
    results = torch_helpers.sample_all(
        torch_helpers.sampler(model), *zip(versions, requests, strict=True)
    )
    for weights, sample_request, result in zip(versions, requests, results, strict=True):
        plain = reference.with_adapter(tiny.model(), weights)
        assert_own_logprobs(plain, [sample_request], [result])


def test_a_recomputed_mlp_holds_one_chunk_and_runs_no_more_often_than_a_whole_one(monkeypatch):
    model = wrap_model(tiny.model(intermediate_size=4096, num_hidden_layers=1), "wide")
    rows = []
    model.modules["model.layers.0.mlp.down_proj"].register_forward_pre_hook(
        lambda _, inputs: rows.append(len(inputs[0]))
    )
    whole = peak_bytes(model, 1, 256, gradient_checkpointing=True)
    monkeypatch.setattr(chunks, "CHUNK_TOKENS", 32)
    assert peak_bytes(model, 1, 256, gradient_checkpointing=True) < whole / 3
    assert rows == [256] * 2 + [32] * 16


@pytest.mark.parametrize("rank", [4, 0])
@pytest.mark.parametrize("recompute", [False, True])
def test_long_steps_of_the_sampler_between_layers_change_no_bit_of_the_gradient(
    rank, recompute, data, short_chunks
):
    model = torch_helpers.base()
    weights = random_weights(model, rank=rank)
    _, expected = pass_and_gradient(model, weights, data, gradient_checkpointing=False)
    sampler = torch_helpers.sampler(model)
    others = [random_weights(model, 1), random_weights(model, 2, rank=0)]
    lengths = []

    def pause():
        lengths.append(30 + len(lengths))
        prompt = np.arange(lengths[-1])[::-1].copy()
        torch_helpers.sample_all(sampler, (others[len(lengths) % 2], request(prompt, 1, 1)))

    trainer = torch_helpers.backend(model, gradient_checkpointing=recompute)
    trainer.restore("", ModelState(weights))
    finish(trainer.forward_backward("", data, CROSS_ENTROPY, backward=True, pause=pause))
    assert len(lengths) > len(model.layers)
    assert_same_tensors(trainer.snapshot("", copy=True).gradient, expected, 0)


@pytest.mark.parametrize("recompute", [False, True])
def test_a_cpu_expects_the_activations_that_a_pass_holds(recompute):
    shape = {"hidden_size": 192, "intermediate_size": 512, "head_dim": 32}
    heads = {"num_attention_heads": 6, "num_key_value_heads": 2}
    model = wrap_model(tiny.model(num_hidden_layers=6, **shape, **heads), "deep")
    memory = DeviceMemory(model.memory_pool, activation_sizes(model, with_margin=False))
    counted = peak_bytes(model, 2, 400, gradient_checkpointing=recompute)
    assert memory.needed(800, Checkpointing(recompute)) == pytest.approx(counted, rel=0.15)
