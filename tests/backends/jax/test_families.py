"""Each family against `transformers` and the PyTorch backend, and the models that are refused."""

import json
import shutil

import numpy as np
import pytest
import safetensors.numpy
import transformers

from tests import needs

needs.modules("jax", "flax", "optax")

import jax
import jax.numpy as jnp

from tests import reference, tiny
from tests.backends.jax.helpers import FAMILIES, open_jax_backend, save_tiny_model, sequences
from tests.backends.torch.torch_helpers import CROSS_ENTROPY, assert_same_tensors, finish
from tests.conformance.backend import KINDS, assert_same_pass, batch, train
from tests.conformance.models import Models
from tinsmith.backends.jax.model.grouped_matmul import grouped_matmul
from tinsmith.core.errors import UserError
from tinsmith.core.training import Datum
from tinsmith.core.weights import ModelSpec, ModelState


def logprobs(backend, data):
    return finish(backend.forward_backward("a", data, CROSS_ENTROPY, backward=False)).logprobs


def assert_as_transformers(backend, plain, data, tolerance):
    for datum, actual in zip(data, logprobs(backend, data), strict=True):
        expected = reference.target_logprobs(plain, datum.tokens, datum.inputs["target_tokens"])
        np.testing.assert_allclose(actual, expected.detach(), rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    ("family", "kind"),
    [("llama3", "full"), ("qwen3", "lora"), ("qwen3_moe", "lora"), ("deepseek_v3", "full")],
)
def test_a_family_equals_transformers_and_trains_as_on_pytorch(tmp_path, device, family, kind):
    """The model is in several bf16 files, and the pack spans several tiles."""
    folder = save_tiny_model(tmp_path, family, "bfloat16", "100KB", **FAMILIES[family])
    assert len(list(folder.glob("*.safetensors"))) > 1
    backend = open_jax_backend(folder, device)
    models = Models(folder)
    data = batch(0, 9) + sequences(0, 90)
    expected = models.single.metadata
    assert (set(backend.metadata.targets), backend.metadata.parameters) == (
        set(expected.targets),
        expected.parameters,
    )
    backend.create("a", ModelSpec(**KINDS[kind]))
    assert_as_transformers(backend, models.plain(), data, 1e-4)
    assert_same_pass(backend, models.single, models.weights(**KINDS[kind]), data)


def test_latent_attention_with_plain_queries_and_experts_that_are_saved_as_stacks(tmp_path):
    plain = tiny.model(
        "deepseek_v3", q_lora_rank=None, rope_interleave=False, first_k_dense_replace=0
    )
    plain.save_pretrained(tmp_path, save_original_format=False)
    assert "model.layers.0.mlp.experts.gate_up_proj" in safetensors.numpy.load_file(
        tmp_path / "model.safetensors"
    )
    backend = open_jax_backend(tmp_path)
    backend.create("a", ModelSpec(0))
    assert_as_transformers(backend, plain, sequences(0, 16), 1e-4)


def test_bfloat16_computes_near_fp32_and_keeps_its_state_in_fp32(tmp_path, device):
    """Every expert is chosen, so that rounding cannot change a choice."""
    folder = save_tiny_model(tmp_path, "qwen3_moe", num_experts=2)
    backend = open_jax_backend(folder, device, "bfloat16")
    models = Models(folder)
    data = sequences(0, 30)
    for each in (backend, models.single):
        each.restore("a", ModelState(models.weights()))
    error = np.abs(train(backend, data).logprobs[0] - train(models.single, data).logprobs[0]).max()
    assert 1e-4 < error < 0.1
    actual, expected = (each.snapshot("a", copy=True) for each in (backend, models.single))
    assert_same_tensors(actual.weights.tensors, expected.weights.tensors, 0)
    assert_same_tensors(actual.gradient, expected.gradient, 0.1)


def test_bfloat16_loses_none_of_a_common_tokens_gradient(tmp_path, device):
    folder = save_tiny_model(tmp_path, "llama3", num_hidden_layers=1)
    count = 256
    inputs = {"target_tokens": np.full(count, 7), "weights": np.ones(count, "f")}
    data = [Datum(np.array([first, *[5] * (count - 1)]), inputs) for first in range(10, 14)]
    backends = open_jax_backend(folder, device, "bfloat16"), Models(folder).single
    for each in backends:
        each.create("a", ModelSpec(0))
        train(each, data)
    actual, expected = (
        each.snapshot("a", copy=True).gradient["model.embed_tokens.weight"][5] for each in backends
    )
    assert np.linalg.norm(actual - expected) < 0.03 * np.linalg.norm(expected)


@pytest.mark.parametrize("platform", ["cpu", "tpu"])
def test_a_group_of_rows_meets_only_its_own_expert(platform):
    """The TPU's `ragged_dot` runs on the CPU too.

    Groups are empty, within a tile and over several, and some rows are in none.
    """
    rng = np.random.default_rng(0)
    sizes = np.array([3, 0, 21, 8, 1])
    x, matrices, grad_y = (
        rng.normal(size=shape).astype("f") for shape in [(37, 6), (5, 4, 6), (37, 4)]
    )
    experts = np.eye(6, 5, dtype="f")[np.repeat(range(6), [*sizes, 4])]

    def with_gradients(function):
        y, vjp = jax.vjp(function, jnp.array(x), jnp.array(matrices))
        return y, *vjp(grad_y)

    actual = jax.jit(
        lambda: with_gradients(lambda *each: grouped_matmul(*each, jnp.array(sizes), platform))
    )()
    sums = [
        ("te,ti,eoi->to", x, matrices),
        ("te,to,eoi->ti", grad_y, matrices),
        ("te,to,ti->eoi", grad_y, x),
    ]
    for result, (formula, *factors) in zip(actual, sums, strict=True):
        np.testing.assert_allclose(result, np.einsum(formula, experts, *factors), atol=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "mistral"}, "it is a mistral model.*--backend torch"),
        (
            {"quantization_config": {"quant_method": "fp8"}},
            "quantised with fp8. Use the model that it was made from",
        ),
        (
            {"model_type": "qwen3_moe", "use_sliding_window": True},
            "sliding_window.*--backend torch",
        ),
        ({"hidden_act": "gelu"}, "hidden_act is gelu.*--backend torch"),
        (
            {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}},
            "rope_type is dynamic.*--backend torch",
        ),
        (
            {"rope_parameters": {"partial_rotary_factor": 0.5}},
            "partial_rotary_factor.*--backend torch",
        ),
        ({"hidden_size": "64"}, "hidden_size' expected int"),
        (
            {"rope_parameters": {"rope_type": "linear"}},
            "check the values in its JSON files.*factor",
        ),
        (
            {"model_type": "deepseek_v3", "first_k_dense_replace": 0, "n_group": None},
            "n_group is None",
        ),
        (
            {"model_type": "qwen3_moe", "num_experts_per_tok": 200},
            "num_experts_per_tok is 200, of 128 experts",
        ),
        ({"vocab_size": 2**40}, "GB of each device in float32.*tensor_parallel_size"),
        ({"tie_word_embeddings": False}, "lack the tensor 'lm_head.weight'"),
        ({"intermediate_size": 80}, r"the shape \(96, 64\), but its config makes that \(80, 64\)"),
    ],
)
def test_what_would_not_run_exactly_is_refused_by_name(model_folder, tmp_path, change, message):
    config = shutil.copytree(model_folder, tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(UserError, match=message):
        open_jax_backend(config.parent)


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("model.norm.weight", np.ones(64, np.int8), "'model.norm.weight' is quantised to I8"),
        (
            "lm_head.weight",
            np.ones((tiny.VOCABULARY, 64), "f"),
            "ties 'lm_head.weight' to the embedding",
        ),
    ],
)
def test_files_that_belie_their_config_are_refused(model_folder, tmp_path, name, tensor, message):
    file = shutil.copytree(model_folder, tmp_path / "model") / "model.safetensors"
    safetensors.numpy.save_file(safetensors.numpy.load_file(file) | {name: tensor}, file)
    with pytest.raises(UserError, match=message):
        open_jax_backend(file.parent)


@pytest.mark.parametrize(
    ("file", "text"),
    [("model.safetensors.index.json", text) for text in ("", "[]", "{}")]
    + [("model-00002-*", "version https://git")],
)
def test_a_damaged_file_is_named(tmp_path, file, text):
    (path,) = save_tiny_model(tmp_path, shard="100KB").glob(file)
    path.write_text(text)
    with pytest.raises(UserError, match=path.name):
        open_jax_backend(tmp_path)


@pytest.mark.parametrize("tokens", ["12", [0, "12"]])
def test_an_end_token_that_is_written_as_text_is_refused(model_folder, tmp_path, tokens):
    folder = shutil.copytree(model_folder, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": tokens}))
    with pytest.raises(UserError, match="eos_token_id must be a whole number or a list of them"):
        open_jax_backend(folder)


@pytest.mark.real_model
def test_smollm2_equals_transformers():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    plain = reference.pretrained(name)
    backend = open_jax_backend(name)
    text = (
        "A kettle heats water with a coil, "
        "and a strip of two metals turns it off when steam arrives. " * 5
    )
    ids = np.array(transformers.AutoTokenizer.from_pretrained(name).encode(text))
    backend.create("a", ModelSpec(4))
    data = [Datum(ids[:-1], {"target_tokens": ids[1:], "weights": np.ones(len(ids) - 1, "f")})]
    assert_as_transformers(backend, plain, data, 5e-4)
