"""Each private name of `torch` and `transformers` that the backend uses still does its job."""

from pathlib import Path

import pytest
import torch
from torch.nn import functional

from tests import tiny
from tinsmith.backends.torch import internals, matmul


def test_onednn_multiplies_by_a_plain_and_by_a_packed_weight():
    weight = torch.randn(256, 256)
    if not matmul.can_pack(weight):
        pytest.skip("this CPU does not use oneDNN")
    x = torch.randn(3, 256)
    bias = torch.randn(256)
    for operand in (weight, internals.onednn_pack(weight, 3)):
        actual = internals.onednn_linear(x, operand, bias)
        torch.testing.assert_close(actual, x @ weight.T + bias, rtol=0, atol=1e-3)
    assert internals.onednn_supports_bfloat16() in (True, False)


def test_the_flash_kernel_gives_attention_its_log_sum_exp_and_its_gradients():
    q, k, v, grad = torch.randn(4, 1, 2, 5, 8).unbind()
    output, lse = internals.cpu_flash_attention(q, k, v, 0.0, False, attn_mask=None, scale=0.5)
    grads = internals.cpu_flash_attention_backward(
        grad, q, k, v, output, lse, 0.0, False, attn_mask=None, scale=0.5
    )
    leaves = [tensor.clone().requires_grad_() for tensor in (q, k, v)]
    expected = functional.scaled_dot_product_attention(*leaves, scale=0.5)
    torch.testing.assert_close(output, expected)
    torch.testing.assert_close(lse, (0.5 * q @ k.mT).logsumexp(3))
    torch.testing.assert_close(grads, torch.autograd.grad(expected, leaves, grad))


def test_the_softmax_gradient_is_written_in_place():
    scores = torch.randn(3, 5, requires_grad=True)
    grad = torch.randn(3, 5)
    probabilities = scores.softmax(1)
    [expected] = torch.autograd.grad(probabilities, scores, grad)
    internals.softmax_backward_(grad, probabilities.detach(), 1)
    torch.testing.assert_close(grad, expected)


def test_torch_still_declares_the_call_that_ends_a_graphs_allocation():
    """A CPU build lacks the function itself, but ships the same type stubs."""
    stubs = Path(torch.__file__).parent / "_C" / "__init__.pyi"
    assert "def _cuda_endAllocateToPool(device: _int, mempool_id:" in stubs.read_text()


@pytest.mark.parametrize("register", ["register_forward_hook", "register_forward_pre_hook"])
def test_a_modules_hooks_are_seen(register):
    module = torch.nn.Linear(1, 1)
    assert not internals.has_forward_hooks(module)
    getattr(module, register)(lambda *_: None)
    assert internals.has_forward_hooks(module)


def test_a_plain_tensor_can_take_the_place_of_a_parameter():
    module = torch.nn.Linear(1, 1, bias=False)
    internals.parameter_dict(module)["weight"] = torch.tensor([[3.0]])
    assert module(torch.tensor([2.0])).item() == 6


def test_transformers_tells_its_attention_its_experts_activation_and_its_saved_names():
    model = tiny.model("qwen3_moe")
    model.set_attn_implementation("eager")
    assert internals.attention_implementation(model.config) == "eager"

    gate, up = torch.randn(2, 3, 16)
    activation = internals.expert_activation(model.model.layers[0].mlp.experts)
    torch.testing.assert_close(activation(torch.cat([gate, up], 1)), functional.silu(gate) * up)

    name = "model.norm.weight"
    assert internals.names_in_checkpoint(model, name, model.get_parameter(name)) == [name]


def test_transformers_tells_which_modules_it_would_not_quantise():
    model = tiny.model()
    names = ["lm_head", "model.layers.0.mlp.up_proj", "model.layers.1.mlp.up_proj"]
    by_default = internals.is_skipped_by_quantizer(model, None)
    assert [by_default(name) for name in names] == [True, False, False]
    as_listed = internals.is_skipped_by_quantizer(model, ["model.layers.1.mlp"])
    assert [as_listed(name) for name in names] == [False, False, True]
