"""4-bit models as `transformers` and bitsandbytes make them, which ours must equal."""

import ctypes
import functools
import json

import numpy as np
import pytest
import torch
import transformers

from tests import needs, reference, tiny
from tests.backends.torch.torch_helpers import (
    assert_same_tensors,
    pass_and_gradient,
    random_weights,
)
from tinsmith.backends.torch.quantization import library

needs.modules("bitsandbytes", "accelerate")
bnb = library.bitsandbytes()


def _as_one_row(kernel, codes, scales, output, block_size, rows, columns):
    if columns.value % block_size.value:
        columns = ctypes.c_longlong(rows.value * columns.value)
        rows = ctypes.c_longlong(1)
    kernel(codes, scales, output, block_size, rows, columns)


# With AVX-512, bitsandbytes has taken each row to begin a block, and the tiny models' rows do not.
# That would make the reference wrong. We pass only whole blocks, so our calls are not changed.
for _form in ("nf4_fp32", "nf4_bf16", "fp4_fp32"):
    _name = f"cdequantize_blockwise_cpu_{_form}"
    _kernel = getattr(bnb.cextension.lib, _name)
    setattr(bnb.cextension.lib, _name, functools.partial(_as_one_row, _kernel))


def load_with_bitsandbytes(
    folder, device="cpu", dtype=torch.float32, auto=transformers.AutoModelForCausalLM, **settings
):
    """Quantises to nf4 with these `BitsAndBytesConfig` settings, unless the folder is quantised."""
    options = {}
    if "quantization_config" not in json.loads((folder / "config.json").read_text()):
        defaults = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": dtype}
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True, **defaults | settings
        )
    model = auto.from_pretrained(folder, dtype=dtype, device_map=device, **options)
    for module in model.modules():
        # With it, a CPU that has AVX512-BF16 would compute in bf16, and have no backward pass.
        if isinstance(module, bnb.nn.Linear4bit):
            module.support_avx512bf16_for_cpu = False
    return model


def through_nf4(matrix):
    """Returns the values of an [outputs, inputs] matrix after bitsandbytes has quantised it."""
    codes, state = bnb.functional.quantize_4bit(matrix.contiguous(), quant_type="nf4")
    return bnb.functional.dequantize_4bit(codes, state)


def round_experts(model):
    """Rounds each expert's matrices as if they were linear layers, which `transformers` omits."""
    for name, stack in model.named_parameters():
        if stack.ndim == 3 and ".experts." in name:
            is_transposed = model.get_submodule(name.rpartition(".")[0]).is_transposed
            for matrix in stack.data.mT if is_transposed else stack.data:
                matrix.copy_(through_nf4(matrix))
    return model


def assert_trains_as(model, expected_model):
    """Compares our log-probabilities and gradients with PEFT's. Returns both sides' adapters."""
    rng = np.random.default_rng(0)
    data = tiny.supervised(rng, tiny.forest(rng, 4))
    weights = random_weights(model)
    plain = reference.with_adapter(expected_model, weights)
    result, gradient = pass_and_gradient(model, weights, data)
    for datum, logprobs in zip(data, result.logprobs, strict=True):
        expected = reference.target_logprobs(plain, datum.tokens, datum.inputs["target_tokens"])
        np.testing.assert_allclose(logprobs, expected.detach().cpu(), rtol=0, atol=1e-4)
    loss = reference.cross_entropy(plain, data)
    loss.backward()
    assert result.metrics["loss:sum"] == pytest.approx(loss.item(), abs=1e-3)
    assert_same_tensors(
        {name: reference.as_peft(name, tensor) for name, tensor in gradient.items()},
        {name: each.grad.cpu().numpy() for name, each in reference.lora_parameters(plain).items()},
        1e-4,
    )
    return weights, plain
