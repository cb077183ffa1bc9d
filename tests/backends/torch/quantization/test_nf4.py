"""Quantising to nf4 while loading, against `transformers`, PEFT and bitsandbytes."""

import gc

import numpy as np
import pytest
import torch
import transformers
from torch.multiprocessing.reductions import StorageWeakRef

from tests import reference, tiny
from tests.backends.torch import torch_helpers
from tests.backends.torch.quantization.helpers import (
    assert_trains_as,
    bnb,
    load_with_bitsandbytes,
    round_experts,
    through_nf4,
)
from tinsmith.backends.torch.loading import load_model, load_pretrained
from tinsmith.backends.torch.meta_model import build_meta_model
from tinsmith.backends.torch.quantization import weight as weight_module
from tinsmith.backends.torch.quantization.plan import weight_bytes
from tinsmith.backends.torch.quantization.weight import QuantizedWeight, quantize
from tinsmith.core.errors import UserError
from tinsmith.core.sampling import SampleRequest, SamplingParams
from tinsmith.core.training import Datum

FAMILIES = ["llama", "qwen2", "gpt2", "qwen3_moe", "deepseek_v3", "gpt_oss", "qwen3_5", "qwen2_moe"]
QWEN2_MOE = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 32,
}


def load_nf4(folder, device="cpu", dtype="float32", **options):
    return load_model(str(folder), device, dtype, quantization="nf4", **options)


@pytest.mark.parametrize("family", FAMILIES)
def test_training_and_sampling_equal_peft_on_bitsandbytes(family, device, tmp_path):
    tiny.model(family, **QWEN2_MOE if family == "qwen2_moe" else {}).save_pretrained(tmp_path)
    model = load_nf4(tmp_path, device)
    assert model.info.quantization == "nf4"
    assert model.is_packed == (family not in tiny.FALLBACK_FAMILIES)
    assert bool(model.fused) == (family not in ("gpt2", "qwen3_5"))
    expected_model = round_experts(load_with_bitsandbytes(tmp_path, device))
    weights, plain = assert_trains_as(model, expected_model)

    prompt = tiny.tokens(np.random.default_rng(1), 9)
    request = SampleRequest(prompt, SamplingParams(max_tokens=6, seed=0), num_samples=2)
    [result] = torch_helpers.sample_all(torch_helpers.sampler(model), (weights, request))
    for sample in result.samples:
        expected = reference.continuation_logprobs(plain, prompt, sample.tokens)
        np.testing.assert_allclose(sample.logprobs, expected, rtol=0, atol=1e-4)


def test_in_bfloat16_the_codes_are_those_of_transformers(model_folder, device):
    model = load_nf4(model_folder, device, "bfloat16")
    expected_model = load_with_bitsandbytes(model_folder, device, torch.bfloat16)
    assert model.fused
    assert len(model.linears) == 14
    for name, linear in model.linears.items():
        expected = expected_model.get_submodule(name).weight
        assert torch.equal(linear.weight.codes.flatten(), expected.data.flatten())
        assert torch.equal(linear.weight.scales, expected.quant_state.absmax)


@pytest.mark.parametrize("shape", [(7, 5), (3, 64), (30, 50), (3, 7, 5), (2, 16, 96)])
def test_a_weight_of_any_shape_has_the_values_that_bitsandbytes_gives(shape, device, monkeypatch):
    monkeypatch.setitem(weight_module._QUANTIZE_CHUNK_BLOCKS, device, 2)
    monkeypatch.setattr(weight_module, "_MAX_KERNEL_VALUES", 1000)
    values = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device)
    weight = quantize(values, torch.float32, values.device)
    # bitsandbytes compiles a function to dequantise a matrix of odd width, so it gets one row.
    rows = [matrix.flatten() for matrix in values.view(-1, *shape[-2:])]
    padded = [torch.nn.functional.pad(row, (0, -len(row) % 64)).view(-1, 64) for row in rows]
    expected = torch.stack([through_nf4(each).flatten()[: len(rows[0])] for each in padded])
    assert torch.equal(weight.dequantize(), expected.view(shape))
    assert torch.equal(weight.mT.dequantize(), expected.view(shape).mT)


@pytest.mark.parametrize("shape", [(192, 64), (150, 7)])
def test_a_cpu_multiplies_by_a_large_weight_in_chunks(shape, monkeypatch):
    monkeypatch.setattr(weight_module, "_CPU_CHUNK_VALUES", 100)
    torch.manual_seed(0)
    weight = quantize(torch.randn(shape), torch.float32, torch.device("cpu"))
    x = torch.randn(3, shape[1])
    bias = torch.randn(shape[0])
    torch.testing.assert_close(weight.linear(x, bias), x @ weight.dequantize().T + bias)


def test_projections_that_end_within_a_block_are_not_merged(tmp_path):
    shape = {"hidden_size": 24, "intermediate_size": 20, "num_attention_heads": 2}
    tiny.model(**shape).save_pretrained(tmp_path)
    model = load_nf4(tmp_path)
    merged = [linear.names for linear in model.linear_groups(fused=True) if len(linear.names) > 1]
    assert [len(names) for names in merged] == [3, 3]
    expected_model = reference.pretrained(tmp_path)
    for name in model.linears:
        matrix = expected_model.get_submodule(name).weight.data
        blocks = torch.nn.functional.pad(matrix.flatten(), (0, -matrix.numel() % 64)).view(-1, 64)
        matrix.copy_(through_nf4(blocks).flatten()[: matrix.numel()].view_as(matrix))
    assert_trains_as(model, expected_model)


def live_storages():
    gc.collect()
    tensors = [
        each for each in gc.get_objects() if type(each) in (torch.Tensor, torch.nn.Parameter)
    ]
    storages = [tensor.untyped_storage() for tensor in tensors if tensor.is_cpu]
    return {storage.data_ptr(): storage.nbytes() for storage in storages}


def test_one_4_bit_copy_is_all_that_training_and_sampling_keep(tmp_path, monkeypatch):
    """The model is wide enough that a CPU would otherwise pack a second copy to decode with."""
    shape = {"hidden_size": 256, "moe_intermediate_size": 128, "vocab_size": 200}
    tiny.model("qwen2_moe", **QWEN2_MOE | shape).save_pretrained(tmp_path)
    planned_bytes = weight_bytes(build_meta_model(str(tmp_path), torch.float32), "nf4")
    assert planned_bytes < (tmp_path / "model.safetensors").stat().st_size / 4
    before = live_storages()
    model = load_nf4(tmp_path)
    held_bytes = sum(size for address, size in live_storages().items() if address not in before)
    assert held_bytes == pytest.approx(planned_bytes, rel=0.01)

    # No dequantised matrix may outlive the product that it was made for.
    dequantize = QuantizedWeight.dequantize
    storages = []
    most_alive = 0

    def recording(weight):
        nonlocal most_alive
        values = dequantize(weight)
        storages.append(StorageWeakRef(values.untyped_storage()))
        most_alive = max(most_alive, sum(not storage.expired() for storage in storages))
        return values

    monkeypatch.setattr(QuantizedWeight, "dequantize", recording)
    weights = torch_helpers.random_weights(model)
    tokens = np.arange(1, 20)
    data = [Datum(tokens, {"target_tokens": tokens, "weights": np.ones(19, np.float32)})]
    torch_helpers.pass_and_gradient(model, weights, data)
    request = SampleRequest(tokens, SamplingParams(max_tokens=33, stop_at_eos=False))
    torch_helpers.sample_all(torch_helpers.sampler(model), (weights, request))
    assert storages
    assert most_alive <= 2
    assert not any(linear.can_pack for linear in model.linear_groups(fused=True))


def test_the_start_up_check_finds_a_wrong_4_bit_product(model_folder, monkeypatch):
    def wrong_linear(weight, x, bias, use_kernel):
        return torch.nn.functional.linear(x, weight.dequantize().flip(0), bias)

    monkeypatch.setattr(QuantizedWeight, "linear", wrong_linear)
    with pytest.raises(UserError, match="differ from its own"):
        load_nf4(model_folder)


def test_a_vision_model_has_its_tower_in_4_bits_too(tmp_path):
    tiny.save_vision_model(tmp_path)
    model = load_nf4(tmp_path)
    assert model.vision
    assert model.fused
    auto = transformers.AutoModelForImageTextToText
    expected_model = load_with_bitsandbytes(tmp_path, auto=auto)
    rounded = load_pretrained(str(tmp_path), torch.float32, rounded_to_nf4=True)
    expected = {
        name: bnb.functional.dequantize_4bit(parameter.data, parameter.quant_state)
        if isinstance(parameter, bnb.nn.Params4bit)
        else parameter.data
        for name, parameter in expected_model.named_parameters()
    }
    torch.testing.assert_close(rounded.state_dict(), expected, rtol=0, atol=0)
    assert type(rounded.model.vision_model.encoder.layers[0].mlp.fc1) is torch.nn.Linear
    assert_trains_as(load_nf4(tmp_path, language_model_only=True), expected_model)
