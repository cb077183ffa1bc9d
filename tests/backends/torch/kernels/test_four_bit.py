"""4-bit weights on the GPU path, against `transformers` and PEFT on the CPU."""

import numpy as np
import pytest
import torch

from tests import reference, tiny
from tests.backends.torch import torch_helpers
from tests.backends.torch.kernels.test_start_up_checks import Faulty
from tests.backends.torch.quantization.helpers import bnb, load_with_bitsandbytes, round_experts
from tests.backends.torch.test_parity import peft_gradient
from tests.backends.torch.test_sampler import PROMPT, assert_own_logprobs, request
from tinsmith.backends.torch.loading import load_model
from tinsmith.backends.torch.lora.adapter import Routing
from tinsmith.backends.torch.lora.grouped import Groups
from tinsmith.backends.torch.quantization.weight import QuantizedWeight, quantize
from tinsmith.backends.torch.self_check import kernels
from tinsmith.backends.torch.self_check.kernels import KernelChecks, ModelShapes, check_rows_close

pytestmark = pytest.mark.gpu
CUDA = torch.device("cuda", 0)
DTYPES = [torch.float32, torch.bfloat16]


def normal(*shape):
    return torch.tensor(np.random.default_rng(0).standard_normal(shape, np.float32))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rows", [1, 24, 600])
def test_the_fused_product_equals_dequantising_first(rows, dtype):
    """The weight is the second part of a stacked one, so it begins within its storage."""
    _, weight = quantize(normal(192 + 128, 256), dtype, CUDA).split([192, 128])
    x = normal(rows, 256).to(CUDA, dtype)
    bias = normal(128).to(CUDA, dtype)
    expected = x.float() @ weight.dequantize().float().T + bias.float()
    check_rows_close("products", weight.linear(x, bias, use_kernel=True), expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("outputs", "inputs"), [(5, 64), (70, 576)])
def test_a_decoding_step_dequantises_no_stack_of_experts(outputs, inputs, dtype, monkeypatch):
    weight = quantize(normal(6, outputs, inputs), dtype, CUDA)
    x = normal(4, inputs).to(CUDA, dtype)
    expert_ids = torch.tensor([5, 1, 1, 2], device=CUDA)
    expected = torch.einsum("roi,ri->ro", weight.dequantize().float()[expert_ids], x.float())
    monkeypatch.delattr(QuantizedWeight, "dequantize")
    check_rows_close("products", Groups(expert_ids, 6, use_kernel=True).matmul(x, weight), expected)


def test_the_start_up_check_finds_a_fault_in_the_kernels_4_bit_part(monkeypatch):
    from tinsmith.backends.torch.kernels import grouped_matmul

    def shifted(levels):
        return None if levels is None else levels + 0.05

    faulty = Faulty(grouped_matmul._matmul, "levels_ptr", shifted)
    monkeypatch.setattr(grouped_matmul, "_matmul", faulty)
    checks = KernelChecks("model")
    checks.enable(ModelShapes(CUDA, torch.bfloat16, 64, 700, [], has_four_bit_experts=True))
    assert "4-bit products differ" in checks.why_not("grouped_matmul")


@pytest.mark.parametrize(
    "is_wrong",
    [
        pytest.param(lambda rows, outputs: False, id="never"),
        pytest.param(lambda rows, outputs: True, id="always"),
        pytest.param(lambda rows, outputs: rows == 1, id="for one row"),
        pytest.param(lambda rows, outputs: outputs == 2 * 96, id="for merged projections"),
    ],
)
def test_a_wrong_fused_product_is_left_out(is_wrong, tmp_path, monkeypatch, caplog):
    for name in kernels._CHECKS.keys() - {"bitsandbytes"}:
        monkeypatch.setitem(kernels._CHECKS, name, lambda _: None)
    matmul_4bit = bnb.matmul_4bit
    faults = []

    def faulty(x, codes, state, bias):
        faults.append(is_wrong(len(x), state.shape[0]))
        return matmul_4bit(x, codes, state, bias=bias) * (1.05 if faults[-1] else 1)

    monkeypatch.setattr(bnb, "matmul_4bit", faulty)
    tiny.model(num_hidden_layers=1).save_pretrained(tmp_path)
    model = load_model(str(tmp_path), "cuda", "bfloat16", quantization="nf4")
    is_sound = not is_wrong(1, 2 * 96)
    assert model.fused
    assert ("the bitsandbytes kernel failed" not in caplog.text) == is_sound
    faults.clear()
    with torch.no_grad():
        for linear in model.linear_groups(fused=True):
            linear(normal(1, linear.weight.shape[1]).to(CUDA, torch.bfloat16), Routing())
    assert bool(faults) == is_sound


@pytest.mark.usefixtures("unchecked_kernels")
@pytest.mark.parametrize("family", ["qwen3", "gpt_oss"])
def test_training_and_graphs_match_peft_on_bitsandbytes(family, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "tinsmith.backends.torch.self_check.cuda_graphs._run_requests", lambda *_: None
    )
    tiny.model(family, num_hidden_layers=1, layer_types=["full_attention"]).save_pretrained(
        tmp_path
    )
    model = load_model(str(tmp_path), "cuda", "float32", quantization="nf4")
    assert model.fused
    weights = torch_helpers.random_weights(model)
    plain = reference.with_adapter(round_experts(load_with_bitsandbytes(tmp_path)), weights)

    rng = np.random.default_rng(0)
    data = tiny.supervised(rng, tiny.forest(rng, 2, longest=12))
    result, gradient = torch_helpers.pass_and_gradient(model, weights, data, flex_attention=True)
    loss, expected = peft_gradient(plain, data)
    assert result.metrics["loss:sum"] == pytest.approx(loss, abs=1e-3)
    torch_helpers.assert_same_tensors(
        {name: reference.as_peft(name, array) for name, array in gradient.items()}, expected, 1e-4
    )

    sample_request = request(PROMPT[:3], 1, 3)
    sampler = torch_helpers.sampler(model, cuda_graphs=True)
    results = torch_helpers.sample_all(sampler, (weights, sample_request))
    assert_own_logprobs(plain, [sample_request], results)
