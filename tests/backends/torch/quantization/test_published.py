"""Models whose files are quantised: by bitsandbytes, in FP8, and in formats that are refused."""

import sys

import pytest
import torch
import transformers

from tests import tiny
from tests.backends.torch.quantization.files import (
    edit_config,
    is_projection,
    publish_in_fp8,
    rewrite,
)
from tests.backends.torch.quantization.helpers import (
    assert_trains_as,
    bnb,
    load_with_bitsandbytes,
    round_experts,
    through_nf4,
)
from tinsmith.backends.common import pretrained
from tinsmith.backends.torch import factory
from tinsmith.backends.torch.loading import load_model, load_pretrained
from tinsmith.backends.torch.lora.targets import expert_matrices
from tinsmith.backends.torch.meta_model import build_meta_model
from tinsmith.backends.torch.quantization import library
from tinsmith.backends.torch.quantization.weight import QuantizedWeight
from tinsmith.backends.torch.shard_reader import ShardReader, TensorSlice
from tinsmith.core.errors import UserError
from tinsmith.core.options import ModelOptions

FOUR_BIT = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
FP8_WEIGHTS = {"type": "float", "num_bits": 8}


def publish_in_4_bits(folder, family="llama", **settings):
    """Has `transformers` quantise a tiny model and save it, and returns the 4-bit folder."""
    tiny.model(family).save_pretrained(folder / "plain")
    load_with_bitsandbytes(folder / "plain", **settings).save_pretrained(folder / "4bit")
    return folder / "4bit"


def saved_in_4_bits(name, tensor):
    """Returns the tensors as which bitsandbytes saves one."""
    codes, state = bnb.functional.quantize_4bit(tensor.contiguous(), quant_type="nf4")
    parts = state.as_dict(packed=True).items()
    return {name: codes} | {f"{name}.{key}": part.clone() for key, part in parts}


def four_bit_names(model):
    linears = model.linears.items()
    return {name for name, linear in linears if isinstance(linear.weight, QuantizedWeight)}


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"bnb_4bit_use_double_quant": True, "bnb_4bit_quant_storage": "bfloat16"}),
        ("gpt2", {"bnb_4bit_quant_type": "fp4"}),
        # Some layers are skipped, even one of a fused pair. The head is not, so it is in 4 bits.
        ("qwen3", {"llm_int8_skip_modules": ["model.layers.0.self_attn", "layers.1.mlp.up_proj"]}),
    ],
)
def test_a_bitsandbytes_checkpoint_loads_as_it_is(family, settings, tmp_path):
    folder = publish_in_4_bits(tmp_path, family, **settings)
    expected_model = load_with_bitsandbytes(folder)
    expected_names = {
        name
        for name, module in expected_model.named_modules()
        if isinstance(module, bnb.nn.Linear4bit) and name != "lm_head"
    }
    model = load_model(str(folder), "cpu")
    assert four_bit_names(model) == expected_names
    assert (model.info.is_four_bit, model.info.quantization) == (True, None)
    assert bool(model.fused) == (family != "gpt2")
    assert four_bit_names(load_model(str(folder), "cpu", quantization="nf4")) == expected_names

    dequantized = load_model(str(folder), "cpu", quantization="none")
    assert not dequantized.info.is_four_bit
    assert_trains_as(model, expected_model)
    assert_trains_as(dequantized, load_with_bitsandbytes(folder))


def test_experts_that_were_published_one_by_one_are_stacked_in_4_bits(tmp_path, caplog):
    """That is how version 4 of `transformers` saved them."""

    def quantize(name, tensor):
        return saved_in_4_bits(name, tensor) if is_projection(name) else {name: tensor}

    tiny.model("qwen3_moe").save_pretrained(tmp_path)
    expected_model = round_experts(load_with_bitsandbytes(tmp_path))
    rewrite(tmp_path, quantize)
    edit_config(tmp_path, quantization_config=FOUR_BIT)
    model = load_model(str(tmp_path), "cpu")
    stacks = expert_matrices(model.modules["model.layers.1.mlp.experts"])
    assert [type(stack) for stack in stacks.values()] == [QuantizedWeight] * 2
    assert "not its experts" not in caplog.text
    assert_trains_as(model, expected_model)


def test_unsloths_gpt_oss_has_a_linear_layer_for_each_expert(tmp_path):
    """One layer's experts are skipped. Past ten, the experts' names sort out of order."""

    def split(name, tensor):
        if ".experts." not in name:
            return {name.replace(".router.", ".router.linear."): tensor}
        tensors = {}
        for expert, values in enumerate(tensor):
            prefix = f"{name.removesuffix('_bias')}s.{expert}"
            if name.endswith("_bias"):
                tensors[f"{prefix}.bias"] = values.clone()
            elif "layers.0." in name:
                tensors[f"{prefix}.weight"] = values.T.contiguous()
            else:
                tensors |= saved_in_4_bits(f"{prefix}.weight", values.T)
        return tensors

    expected_model = tiny.model("gpt_oss", num_local_experts=12, intermediate_size=64)
    expected_model.save_pretrained(tmp_path)
    round_experts(expected_model.model.layers[1])
    rewrite(tmp_path, split)
    edit_config(tmp_path, quantization_config=FOUR_BIT)
    loaded = load_pretrained(str(tmp_path), torch.float32)
    torch.testing.assert_close(loaded.state_dict(), expected_model.state_dict(), rtol=0, atol=0)
    model = load_model(str(tmp_path), "cpu")
    stacks = expert_matrices(model.modules["model.layers.1.mlp.experts"])
    assert [type(stack) for stack in stacks.values()] == [QuantizedWeight] * 2
    assert_trains_as(model, expected_model)


def test_a_stack_of_experts_that_was_quantised_whole_loads_as_it_is(tmp_path):
    def quantize(name, tensor):
        return saved_in_4_bits(name, tensor) if tensor.ndim == 3 else {name: tensor}

    expected_model = tiny.model("gpt_oss", intermediate_size=64)
    expected_model.save_pretrained(tmp_path)
    for stack in expected_model.parameters():
        if stack.ndim == 3:
            stack.data = through_nf4(stack.data)
    rewrite(tmp_path, quantize)
    edit_config(tmp_path, quantization_config=FOUR_BIT)
    model = load_model(str(tmp_path), "cpu")
    stacks = expert_matrices(model.modules["model.layers.1.mlp.experts"])
    assert [type(stack) for stack in stacks.values()] == [QuantizedWeight] * 2
    assert_trains_as(model, expected_model)


def test_a_vision_model_in_many_files_keeps_its_tower_as_it_was_published(tmp_path):
    """The settings are those of Unsloth's models, whose files have the layers' older names."""
    tiny.save_grid_vision_model("qwen2_5_vl", tmp_path / "plain")
    auto = transformers.AutoModelForImageTextToText
    skipped = ["lm_head", "model.visual", "model.language_model.layers.1.mlp"]
    settings = {"bnb_4bit_use_double_quant": True, "llm_int8_skip_modules": skipped}
    expected_model = load_with_bitsandbytes(tmp_path / "plain", auto=auto, **settings)
    expected_model.save_pretrained(tmp_path / "4bit", max_shard_size="8KB")
    model = load_model(str(tmp_path / "4bit"), "cpu", language_model_only=True)
    assert len(four_bit_names(model)) == 2 * 7 - 3
    assert_trains_as(model, expected_model)


def test_experts_that_were_published_unquantised_stay_so_unless_nf4_is_asked_for(tmp_path, caplog):
    folder = publish_in_4_bits(tmp_path, "qwen3_moe")
    assert_trains_as(load_model(str(folder), "cpu"), load_with_bitsandbytes(folder))
    assert "is published in 4 bits, but not its experts" in caplog.text
    model = load_model(str(folder), "cpu", quantization="nf4")
    assert model.info.quantization == "nf4"
    assert_trains_as(model, round_experts(load_with_bitsandbytes(folder)))


@pytest.mark.parametrize(
    ("suffix", "change", "message"),
    [
        ("up_proj.weight.absmax", lambda tensor: tensor[:-1], "do not fit"),
        ("up_proj.weight", lambda tensor: tensor[:-1], "do not fit"),
        ("up_proj.weight.absmax", None, "lack the tensor .*up_proj.weight.absmax"),
        ("up_proj.weight", None, "lack the tensor .*up_proj.weight'"),
        ("up_proj.weight.quant_state.bitsandbytes__nf4", None, "up_proj.weight' the shape"),
        ("model.norm.weight", None, "lack the tensor 'model.norm.weight'"),
        ("model.norm.weight", lambda tensor: tensor.char(), "int8, in an unknown quantisation"),
    ],
)
def test_damaged_4_bit_files_are_refused(suffix, change, message, tmp_path):
    def damage(name, tensor):
        if not name.endswith(suffix):
            return {name: tensor}
        return {name: change(tensor).clone()} if change else {}

    folder = publish_in_4_bits(tmp_path)
    rewrite(folder, damage)
    with pytest.raises(UserError, match=f"cannot load base model .*{message}"):
        load_model(str(folder), "cpu")


def test_an_8_bit_checkpoint_is_dequantised(model_folder, tmp_path):
    config = transformers.BitsAndBytesConfig(load_in_8bit=True)
    published = transformers.AutoModelForCausalLM.from_pretrained(
        model_folder, quantization_config=config, device_map="cpu"
    )
    published.save_pretrained(tmp_path)
    expected = published.dequantize(torch.float32).state_dict()
    torch.testing.assert_close(load_pretrained(str(tmp_path), torch.float32).state_dict(), expected)


def compressed(**weights):
    groups = {"group_0": {"weights": weights}}
    return {"quant_method": "compressed-tensors", "format": "packed", "config_groups": groups}


@pytest.mark.parametrize(
    ("family", "block_shape", "scale_suffix", "settings"),
    [
        # Blocks of 40 do not divide 64 or 96. Two of 32 would have as many scales.
        ("llama", (40, 40), "_scale_inv", {"quant_method": "fp8", "weight_block_size": [40, 40]}),
        ("llama", (None, None), "_scale_inv", {"quant_method": "fp8"}),
        ("llama", (1, None), "_scale", {"quant_method": "fbgemm_fp8"}),
        ("qwen3_moe", (1, None), "_scale", compressed(**FP8_WEIGHTS)),
        ("llama", (40, 24), "_scale", compressed(**FP8_WEIGHTS, block_structure=[40, 24])),
    ],
)
def test_fp8_is_dequantised(family, block_shape, scale_suffix, settings, tmp_path):
    expected = publish_in_fp8(tmp_path, family, block_shape, scale_suffix, settings).state_dict()
    loaded = load_pretrained(str(tmp_path), torch.float32)
    torch.testing.assert_close(loaded.state_dict(), expected, rtol=0, atol=0)
    assert not hasattr(loaded.config, "quantization_config")


def test_fp8_has_the_values_of_transformers_in_shards_too_and_can_become_nf4(tmp_path):
    settings = {"quant_method": "fp8", "weight_block_size": [16, 16]}
    publish_in_fp8(tmp_path, "qwen3_moe", (16, 16), "_scale_inv", settings)
    expected = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path,
        dtype=torch.float32,
        quantization_config=transformers.FineGrainedFP8Config(dequantize=True),
    ).state_dict()
    model = load_model(str(tmp_path), "cpu")
    assert not model.info.is_four_bit
    torch.testing.assert_close(model.parameters.originals, expected, rtol=0, atol=0)

    slices = {
        name: TensorSlice.full(tensor.shape).narrow(0, slice(1, 3))
        for name, tensor in expected.items()
    }
    reader = ShardReader(str(tmp_path), build_meta_model(str(tmp_path), torch.float32))
    expected_shards = {name: tensor[1:3] for name, tensor in expected.items()}
    torch.testing.assert_close(dict(reader.read(slices)), expected_shards, rtol=0, atol=0)

    model = load_model(str(tmp_path), "cpu", quantization="nf4")
    assert model.info.quantization == "nf4"
    assert_trains_as(model, round_experts(load_with_bitsandbytes(tmp_path / "plain")))


def test_fp8_without_its_scales_is_refused(tmp_path):
    publish_in_fp8(tmp_path, "llama", (1, None), "_other", {"quant_method": "fp8"})
    with pytest.raises(UserError, match=r"lack the tensor .*weight_scale_inv"):
        load_model(str(tmp_path), "cpu")


def test_fp8_that_the_config_does_not_declare_is_never_used_without_its_scales(tmp_path):
    publish_in_fp8(tmp_path, "llama", (1, None), "_scale", None)
    with pytest.raises(UserError, match="its config names no quantisation"):
        load_model(str(tmp_path), "cpu")


def test_tensors_that_the_config_ties_and_the_files_do_not_stay_apart(tmp_path):
    original = tiny.model(tie_word_embeddings=False)
    original.save_pretrained(tmp_path)
    edit_config(tmp_path, tie_word_embeddings=True)
    loaded = load_pretrained(str(tmp_path), torch.float32, rounded_to_nf4=True)
    assert torch.equal(loaded.lm_head.weight, original.lm_head.weight)
    assert torch.equal(loaded.model.embed_tokens.weight, original.model.embed_tokens.weight)
    expected = through_nf4(original.model.layers[0].mlp.up_proj.weight.data)
    assert torch.equal(loaded.model.layers[0].mlp.up_proj.weight, expected)


def assert_refused_at_once(folder, message, **options):
    """The folder has no weights, so any other error would say that they are missing."""
    model_options = ModelOptions(str(folder), **options)
    with pytest.raises(UserError, match=message):
        factory.describe_model(model_options)
    with pytest.raises(UserError, match=message), factory.open_backend(model_options):
        pass


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"quant_method": "gptq", "bits": 4}, "gptq"),
        ({"quant_method": "awq"}, "awq"),
        (compressed(type="int", num_bits=4), r"compressed-tensors \(packed\)"),
        (compressed(type="float", num_bits=4), "compressed-tensors"),
        (compressed(**FP8_WEIGHTS) | {"sparsity_config": {"format": "sparse-24"}}, "compressed-"),
        ({"group_size": 64, "bits": 4}, "MLX"),
    ],
)
def test_other_formats_are_refused_by_name(settings, name, tmp_path):
    tiny.model().config.save_pretrained(tmp_path)
    edit_config(tmp_path, quantization_config=settings)
    assert_refused_at_once(tmp_path, f"it is quantised with {name}.*Use the model that it was made")


def test_gguf_is_refused_by_name(tmp_path):
    (tmp_path / "model-q4_k_m.gguf").write_bytes(b"GGUF")
    for name in (tmp_path, tmp_path / "model-q4_k_m.gguf"):
        assert_refused_at_once(name, "it is in GGUF")
    with (
        pytest.raises(UserError, match="it is in GGUF"),
        pretrained.translate_load_errors("a/b-GGUF"),
    ):
        pass
    tiny.model().save_pretrained(tmp_path)
    assert factory.describe_model(ModelOptions(str(tmp_path))).architecture == "llama"


def test_vllm_is_refused_a_bitsandbytes_checkpoint(tmp_path):
    tiny.model(quantization_config=FOUR_BIT).config.save_pretrained(tmp_path)
    message = "with bitsandbytes .* its built-in sampler"
    assert_refused_at_once(tmp_path, message, inference_config={"replicas": 1})


def test_experts_that_cannot_be_quantised_are_refused_and_not_left_in_16_bits(tmp_path):
    config = tiny.model("llama4_text", num_local_experts=8, intermediate_size_mlp=8).config
    config.save_pretrained(tmp_path)
    assert_refused_at_once(tmp_path, "nf4 cannot hold most .*experts", quantization="nf4")


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    tiny.model().config.save_pretrained(tmp_path)
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    assert_refused_at_once(tmp_path, r"pip install 'tinsmith\[bitsandbytes\]'", quantization="nf4")


def test_importing_bitsandbytes_cannot_reach_the_package_that_downloads_kernels(
    tmp_path, monkeypatch
):
    (tmp_path / "kernels.py").write_text("")
    (tmp_path / "bitsandbytes.py").write_text(
        "try:\n    import kernels\nexcept ImportError:\n    kernels = None\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("bitsandbytes", "kernels"):
        monkeypatch.setitem(sys.modules, name, None)  # So that the test's end restores it.
        del sys.modules[name]
    assert library.bitsandbytes.__wrapped__().kernels is None
    assert "kernels" not in sys.modules
