"""Training against `transformers`, PEFT and `torch.optim.AdamW`."""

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
from tinsmith.backends.torch import head, matmul
from tinsmith.backends.torch.attention import strips
from tinsmith.backends.torch.loading import wrap_model
from tinsmith.backends.torch.lora.adapter import LoRAFactors
from tinsmith.backends.torch.lora.experts import GroupedLoRAFactors, grouped_linear
from tinsmith.backends.torch.lora.grouped import Groups
from tinsmith.backends.torch.model import TorchModel
from tinsmith.core.sampling import SampleRequest, SamplingParams
from tinsmith.core.training import AdamParams, Datum
from tinsmith.core.weights import ModelSpec


def peft_gradient(plain, data):
    loss = reference.cross_entropy(plain, data)
    loss.backward()
    return loss.item(), {
        name: tensor.grad.cpu().numpy() for name, tensor in reference.lora_parameters(plain).items()
    }


def assert_matches_peft(family, device, data, **targets):
    model = torch_helpers.base(family, device)
    weights = random_weights(model, **targets)
    plain = reference.with_adapter(tiny.model(family).to(device), weights)
    result, gradient = pass_and_gradient(model, weights, data)

    for datum, logprobs in zip(data, result.logprobs, strict=True):
        expected = reference.target_logprobs(plain, datum.tokens, datum.inputs["target_tokens"])
        np.testing.assert_allclose(
            logprobs, expected.detach().cpu(), rtol=0, atol=1e-4, strict=True
        )
    loss, expected = peft_gradient(plain, data)
    assert result.metrics["loss:sum"] == pytest.approx(loss, abs=1e-3)
    assert_same_tensors(
        {name: reference.as_peft(name, tensor) for name, tensor in gradient.items()}, expected, 1e-4
    )


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_logprobs_and_gradients(family, device):
    rng = np.random.default_rng(0)
    assert_matches_peft(family, device, tiny.supervised(rng, tiny.forest(rng, 12, longest=90)))


@pytest.mark.parametrize("max_keys", [0, 512], ids=["fused", "strips"])
@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_layers_that_have_norm_weights_and_biases(family, max_keys, device, monkeypatch):
    def with_norm_weights(*args, make=tiny.model):
        model = make(*args, attention_bias=True, mlp_bias=True)
        for name, parameter in model.named_parameters():
            if "norm" in name:
                torch.nn.init.normal_(parameter, 1, 0.3)
        return model

    monkeypatch.setattr(tiny, "model", with_norm_weights)
    monkeypatch.setattr(strips, "_MAX_KEYS", max_keys)
    rng = np.random.default_rng(0)
    assert_matches_peft(family, device, tiny.supervised(rng, tiny.forest(rng, 4)))


@pytest.mark.parametrize("onednn", [False, True])
def test_each_library_of_products(onednn, monkeypatch):
    monkeypatch.setattr(
        matmul, "_prefers_onednn", lambda _, weight: onednn and matmul.can_pack(weight)
    )
    rng = np.random.default_rng(0)
    for length in (13, 70):
        assert_matches_peft("llama-wide", "cpu", tiny.supervised(rng, [tiny.tokens(rng, length)]))


@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_cpu_without_bfloat16_multiplies_in_float32_and_rounds_once(is_transposed, monkeypatch):
    monkeypatch.setattr(matmul, "_HAS_ONEDNN", True)
    monkeypatch.setattr(matmul, "_ONEDNN_DTYPES", {torch.float32})
    monkeypatch.setattr(matmul, "_IS_INTEL", True)
    # Whole numbers make the sums exact in float32, and they are too large for bfloat16.
    x, weight, total = torch.randint(9, (3, 256, 256), generator=torch.Generator().manual_seed(0))
    weight = weight.T if is_transposed else weight
    product = x @ weight.T
    actual = matmul.linear(x.bfloat16(), weight.bfloat16(), total[0].bfloat16())
    assert torch.equal(actual, (product + total[0]).bfloat16())
    actual = matmul.add_linear(total.bfloat16(), x.bfloat16(), weight.bfloat16(), 2.0)
    assert torch.equal(actual, (total + 2 * product).bfloat16())


@pytest.mark.parametrize("only", ["train_attn", "train_mlp", "train_unembed"])
def test_each_target_alone(only, device):
    rng = np.random.default_rng(1)
    targets = {"train_attn": False, "train_mlp": False, "train_unembed": False, only: True}
    assert_matches_peft("llama", device, tiny.supervised(rng, tiny.forest(rng, 4)), **targets)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"), [(1, 16, 8), (300, 16, 8), (40, 7, 5), (40, 256, 256)]
)
def test_experts_of_any_size_and_load_get_their_own_products_and_gradients(
    rows, inputs, outputs, dtype, device
):
    """Small whole numbers make every sum exact, in either dtype.

    The first and last experts are never chosen.
    """
    rng = np.random.default_rng(0)

    def sparse(*shape):
        return torch.tensor(
            rng.choice([-1, 0, 1], shape, p=[0.1, 0.8, 0.1]), dtype=dtype, device=device
        )

    choices = torch.tensor(rng.choice([1, 2, 4], (rows, 2), p=[0.8, 0.15, 0.05]), device=device)
    x = sparse(rows, inputs).requires_grad_()
    weight = sparse(6, outputs, inputs)
    bias = sparse(6, outputs)
    a = sparse(6, 3, inputs)
    b = sparse(6, outputs, 3)
    dy = sparse(rows, 2, outputs)
    lora = LoRAFactors(a, b, 2.0, torch.zeros_like(a).float(), torch.zeros_like(b).float())
    groups = Groups(choices.flatten(), 6, use_kernel=device == "cuda")
    y = grouped_linear(
        x, groups, weight, bias, GroupedLoRAFactors(groups, lora), repeats=2
    ).view_as(dy)
    y.backward(dy)

    plain_x, a, b = (tensor.detach().float().requires_grad_() for tensor in (x, a, b))
    expected = torch.einsum("rcoi,ri->rco", (weight + 2 * b @ a)[choices], plain_x) + bias[choices]
    expected.backward(dy.float())
    actual = y.float(), x.grad.float(), lora.a_gradient, lora.b_gradient
    torch.testing.assert_close(actual, (expected, plain_x.grad, a.grad, b.grad), rtol=0, atol=0)


@pytest.mark.parametrize("kept_columns", [0, 256, 300])
def test_many_targets_for_each_position_across_tiles_of_the_vocabulary(
    kept_columns, device, monkeypatch
):
    monkeypatch.setattr(TorchModel, "logit_budget", lambda _, tokens: tokens * kept_columns * 4)
    monkeypatch.setitem(head._TILE_LOGITS, device, 1)
    rng = np.random.default_rng(2)
    data = []
    for count, sequence in zip([3, 1, 40], tiny.forest(rng, 3), strict=True):
        shape = (len(sequence), count)
        inputs = {
            "target_tokens": tiny.tokens(rng, shape),
            "weights": rng.normal(size=shape).astype(np.float32),
        }
        data.append(Datum(sequence, inputs))
    assert_matches_peft("llama", device, data)


@pytest.mark.parametrize(
    "params",
    [
        AdamParams(1e-3, eps=1e-4),
        AdamParams(1e-2, beta1=0.5, beta2=0.7, eps=1e-3, weight_decay=0.3, grad_clip_norm=2.0),
    ],
)
def test_three_steps_from_a_fresh_adapter(params, device):
    trainer = torch_helpers.backend(torch_helpers.base("llama", device))
    rng = np.random.default_rng(3)
    trainer.create("a", ModelSpec(rank=8))
    plain = reference.with_adapter(
        tiny.model().to(device), trainer.export("a", optimizer=False).weights
    )
    parameters = reference.lora_parameters(plain)
    betas = params.beta1, params.beta2
    optimizer = torch.optim.AdamW(
        parameters.values(), params.learning_rate, betas, params.eps, params.weight_decay
    )

    for _ in range(3):
        data = tiny.supervised(rng, tiny.forest(rng, 5))
        finish(trainer.forward_backward("a", data, CROSS_ENTROPY, backward=True))
        optimizer.zero_grad()
        reference.cross_entropy(plain, data).backward()
        norm = torch.nn.utils.clip_grad_norm_(
            parameters.values(), params.grad_clip_norm or torch.inf
        )
        optimizer.step()
        assert trainer.step("a", params).grad_norm == pytest.approx(norm.item(), rel=1e-4)

    for name, array in trainer.export("a", optimizer=False).weights.tensors.items():
        np.testing.assert_allclose(
            array, parameters[name].detach().cpu(), rtol=0, atol=1e-5, err_msg=name
        )


def test_bfloat16_stays_near_float32(device):
    """bfloat16 has 8 bits of precision, so this looks for gross errors only."""
    model = wrap_model(tiny.model().to(device, torch.bfloat16), "llama")
    rng = np.random.default_rng(4)
    weights = random_weights(model)
    data = tiny.supervised(rng, tiny.forest(rng, 8))
    plain = reference.with_adapter(tiny.model().to(device), weights)

    gradient = pass_and_gradient(model, weights, data)[1]
    expected = peft_gradient(plain, data)[1]
    assert all(
        np.linalg.norm(gradient[name] - tensor) < 0.1 * np.linalg.norm(tensor)
        for name, tensor in expected.items()
    )
    request = SampleRequest(data[0].tokens, SamplingParams(20, seed=0), num_samples=3)
    for sample in torch_helpers.sample_all(torch_helpers.sampler(model), (weights, request))[
        0
    ].samples:
        exact = reference.continuation_logprobs(plain, request.prompt, sample.tokens)
        np.testing.assert_allclose(sample.logprobs, exact, atol=0.1)
