"""Full fine-tuning and value heads, against the plain `transformers` model."""

import numpy as np
import pytest
import torch

from tests import reference, tiny
from tests.backends.torch import torch_helpers
from tests.backends.torch.torch_helpers import (
    CROSS_ENTROPY,
    assert_same_tensors,
    finish,
    pass_and_gradient,
    random_weights,
)
from tinsmith.backends.torch.loading import wrap_model
from tinsmith.core.errors import UserError
from tinsmith.core.sampling import SampleRequest, SamplingParams
from tinsmith.core.training import AdamParams, Datum, LossSpec
from tinsmith.core.weights import ModelSpec, ModelState, Weights

REQUEST = SampleRequest(
    np.arange(1, 30), SamplingParams(8, seed=0, stop_at_eos=False), num_samples=2
)


def plain_model(family, device, weights):
    plain = tiny.model(family).to(device)
    if weights is None:
        return plain
    if weights.spec.is_lora:
        return reference.with_adapter(plain, weights)
    for name, parameter in plain.named_parameters():
        parameter.data.copy_(torch.from_numpy(weights.tensors[name]))
    return plain


def gradients(parameters):
    return {name: parameter.grad.cpu().numpy() for name, parameter in parameters.items()}


@pytest.mark.parametrize(
    "family", ["llama", "gpt2", "gpt_oss", "deepseek_v3", "qwen3_5", "gemma2", "granite", "phi"]
)
def test_every_parameter_gets_the_plain_gradient(family, device):
    model = torch_helpers.base(family, device)
    rng = np.random.default_rng(0)
    weights = random_weights(model, rank=0)
    data = tiny.supervised(rng, tiny.forest(rng, 6))
    _, gradient = pass_and_gradient(
        model, weights, data, micro_batch_tokens=50, gradient_checkpointing=True
    )

    plain = plain_model(family, device, weights)
    reference.cross_entropy(plain, data).backward()
    assert_same_tensors(gradient, gradients(dict(plain.named_parameters())), 1e-4)


def test_steps_equal_adamw_and_leave_the_base_model_as_it_was(device):
    model = torch_helpers.base("llama", device)
    rng = np.random.default_rng(1)
    plain = tiny.model().to(device)
    trainer = torch_helpers.backend(model)
    optimizer = torch.optim.AdamW(plain.parameters(), 1e-3, (0.9, 0.95), 1e-3, 0.1)
    trainer.create("a", ModelSpec(rank=0))
    for _ in range(3):
        data = tiny.supervised(rng, tiny.forest(rng, 5))
        finish(trainer.forward_backward("a", data, CROSS_ENTROPY, backward=True))
        trainer.step("a", AdamParams(1e-3, eps=1e-3, weight_decay=0.1))
        optimizer.zero_grad()
        reference.cross_entropy(plain, data).backward()
        optimizer.step()

    trained = trainer.export("a", optimizer=False).weights.tensors
    untouched = dict(tiny.model().named_parameters())
    for name, parameter in plain.named_parameters():
        np.testing.assert_allclose(
            trained[name], parameter.detach().cpu(), rtol=0, atol=1e-5, err_msg=name
        )
        assert model.parameters.originals[name].cpu().equal(untouched[name])


@pytest.mark.parametrize("family", ["llama-wide", "qwen3_moe", "qwen3_5"])
def test_all_kinds_of_weights_sample_together_in_the_midst_of_a_full_pass(family, device):
    model = torch_helpers.base(family, device)
    rng = np.random.default_rng(2)
    trained, *others = versions = [
        random_weights(model, seed, rank) for seed, rank in enumerate([0, 0, 4])
    ]
    sampler = torch_helpers.sampler(model)
    outcomes = {}
    data = tiny.supervised(rng, tiny.forest(rng, 6))
    for request_id, weights in enumerate([*versions, None]):
        sampler.add(request_id, weights, REQUEST)

    trainer = torch_helpers.backend(model, micro_batch_tokens=40, gradient_checkpointing=True)
    trainer.restore("", ModelState(trained))
    finish(
        trainer.forward_backward(
            "", data, CROSS_ENTROPY, backward=True, pause=lambda: outcomes.update(sampler.step())
        )
    )
    while len(outcomes) < 4:
        outcomes |= sampler.step()

    gradient = trainer.snapshot("", copy=False).gradient
    assert_same_tensors(gradient, pass_and_gradient(model, trained, data)[1], 1e-4)
    for request_id, weights in enumerate([trained, *others, None]):
        for sample in outcomes[request_id].samples:
            expected = reference.continuation_logprobs(
                plain_model(family, device, weights), REQUEST.prompt, sample.tokens
            )
            np.testing.assert_allclose(sample.logprobs, expected, rtol=0, atol=1e-4)


def test_full_fine_tuning_of_a_bfloat16_model_keeps_updates_too_small_for_it(device):
    trainer = torch_helpers.backend(wrap_model(tiny.model().to(device, torch.bfloat16), "llama"))
    trainer.create("a", ModelSpec(rank=0))
    data = tiny.supervised(np.random.default_rng(3), [np.arange(1, 20)])
    finish(trainer.forward_backward("a", data, CROSS_ENTROPY, backward=True))
    trainer.step("a", AdamParams(1e-5))
    norm = trainer.export("a", optimizer=False).weights.tensors["model.norm.weight"]
    np.testing.assert_allclose(np.abs(norm - 1), 1e-5, rtol=0.02)


@pytest.mark.parametrize("rank", [0, 4])
def test_a_critic_has_the_values_and_gradients_of_a_linear_layer_on_the_last_hidden_state(
    rank, device
):
    model = torch_helpers.base("llama", device)
    rng = np.random.default_rng(4)
    weights = random_weights(model, rank=rank, value_head=True, train_unembed=not rank)
    data = []
    for tokens in tiny.forest(rng, 5):
        old, returns = rng.normal(size=(2, len(tokens))).astype(np.float32)
        data.append(Datum(tokens, {"target_tokens": tokens, "values": old, "returns": returns}))
    result, gradient = pass_and_gradient(
        model, weights, data, loss=LossSpec("ppo_critic", {"value_clip": 100})
    )

    plain = plain_model("llama", device, weights)
    head = {
        name: torch.tensor(weights.tensors[name], device=device, requires_grad=True)
        for name in ("value_head.weight", "value_head.bias")
    }
    for datum, values in zip(data, result.values, strict=True):
        hidden = plain(model.tensor(datum.tokens)[None], output_hidden_states=True).hidden_states[
            -1
        ][0]
        expected = torch.nn.functional.linear(hidden, *head.values())[:, 0]
        np.testing.assert_allclose(values, expected.detach().cpu(), rtol=0, atol=1e-5)
        (0.5 * (expected - model.tensor(datum.inputs["returns"])) ** 2).sum().backward()
    trained = reference.lora_parameters(plain) if rank else dict(plain.named_parameters())
    assert_same_tensors(gradient, gradients(trained | head), 1e-4)


def test_an_adapter_made_elsewhere_may_have_only_some_layers_and_idle_ones_besides():
    model = torch_helpers.base()
    whole = random_weights(model)
    only = ("model.layers.1.self_attn.v_proj",)
    tensors = {name: array for name, array in whole.tensors.items() if name.startswith(only)}
    partial = Weights(ModelSpec(4, modules=only), tensors)
    data = tiny.supervised(np.random.default_rng(5), [np.arange(9)])
    expected = reference.cross_entropy(reference.with_adapter(tiny.model(), partial), data).item()

    tower = {
        "tower.fc1.lora_A.weight": np.ones((4, 2), np.float32),
        "tower.fc1.lora_B.weight": np.zeros((2, 4), np.float32),
    }
    result, gradient = pass_and_gradient(model, Weights(partial.spec, tensors | tower), data)
    assert (result.metrics["loss:sum"], gradient.keys()) == (
        pytest.approx(expected, abs=1e-4),
        tensors.keys(),
    )
    tower["tower.fc1.lora_B.weight"] += 1
    with pytest.raises(UserError, match="no place for"):
        pass_and_gradient(model, Weights(partial.spec, tensors | tower), data)
    with pytest.raises(UserError, match=r"'model\.embed_tokens' that LoRA does not reach"):
        torch_helpers.backend(model).create("", ModelSpec(modules=("model.embed_tokens",)))
