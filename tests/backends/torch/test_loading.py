"""Loading a model, and the start-up checks that choose how it runs or refuse it."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests import tiny
from tinsmith.backends.common.tokenizer import load_tokenizer
from tinsmith.backends.torch.attention.interface import IMPLEMENTATION
from tinsmith.backends.torch.backend import TorchBackend
from tinsmith.backends.torch.loading import load_model, wrap_model
from tinsmith.backends.torch.model import TorchModel
from tinsmith.backends.torch.self_check.model import ModelCheck
from tinsmith.backends.torch.settings import TorchSettings
from tinsmith.core.errors import UserError
from tinsmith.core.weights import BaseModelInfo, ModelSpec


def test_the_dtype_suits_the_device_unless_a_flag_says_otherwise(model_folder, device):
    suited, other = ("float32", "bfloat16") if device == "cpu" else ("bfloat16", "float32")
    assert load_model(str(model_folder), device).dtype == getattr(torch, suited)
    chosen = load_model(str(model_folder), device, other)
    assert (chosen.device.type, chosen.dtype) == (device, getattr(torch, other))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "tpu"}, "auto, cpu, cuda"),
        ({"device": "cuda:99"}, "not available"),
        ({"dtype": "half"}, "dtype"),
    ],
)
def test_a_device_or_dtype_that_cannot_be_had_is_refused(model_folder, options, message):
    with pytest.raises(UserError, match=message):
        load_model(str(model_folder), **options)


def drop_a_tensor(folder):
    tensors = load_file(folder / "model.safetensors")
    del tensors["model.norm.weight"]
    save_file(tensors, folder / "model.safetensors")


def pickle_the_weights(folder):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()


def ask_for_own_code(folder):
    (folder / "custom.py").write_text("raise SystemExit('the code ran')")
    (folder / "config.json").write_text(
        json.dumps({"model_type": "custom", "auto_map": {"AutoConfig": "custom.C"}})
    )


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shutil.rmtree, "not a folder with a config.json"),
        (drop_a_tensor, "lack the tensor 'model.norm.weight'"),
        (pickle_the_weights, "model.safetensors"),
        (ask_for_own_code, "custom code"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut"), "cannot load"),
    ],
)
def test_a_folder_that_cannot_be_loaded_whole_and_safely_is_refused(
    model_folder, tmp_path, damage, message
):
    folder = shutil.copytree(model_folder, tmp_path / "model")
    damage(folder)
    with pytest.raises(UserError, match=message):
        load_model(str(folder))


@pytest.mark.parametrize(
    ("family", "reason"), [("bert", "differ from its own"), ("openai-gpt", "keeps no cache")]
)
def test_a_model_that_we_would_run_wrongly_is_refused(family, reason):
    with pytest.raises(UserError, match=f"is not supported: .*{reason}"):
        wrap_model(tiny.model(family), family)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_fallback_path_is_taken_only_where_it_is_needed_and_is_named_in_the_log(family, caplog):
    fast = family in tiny.FAST_FAMILIES
    assert wrap_model(tiny.model(family), family).is_packed == fast
    assert ("takes the fallback path" not in caplog.text) == fast


@pytest.mark.parametrize(
    ("family", "shape"),
    [
        (
            "gpt_oss",
            {
                "num_hidden_layers": 12,
                "layer_types": None,
                "num_local_experts": 32,
                "num_experts_per_tok": 4,
            },
        ),
        ("qwen3_moe", {"num_hidden_layers": 24, "num_experts": 32, "norm_topk_prob": True}),
        ("qwen3_5", {"num_hidden_layers": 24, "layer_types": None}),
    ],
)
def test_rounding_in_a_deep_bfloat16_model_is_not_taken_for_a_fault(family, shape, device):
    model = wrap_model(tiny.model(family, **shape).to(device, torch.bfloat16), family)
    assert model.is_packed == (family in tiny.FAST_FAMILIES)
    assert model.splits_prompts


@pytest.mark.real_model
def test_a_pretrained_model_with_huge_activations_takes_the_fast_path_in_bfloat16():
    assert load_model("HuggingFaceTB/SmolLM2-135M-Instruct", "cpu", "bfloat16").is_packed


def check_packed(model):
    check = ModelCheck(model, tiny.VOCABULARY, tiny.CONTEXT)
    base = TorchModel(model, BaseModelInfo("", "", tiny.VOCABULARY, tiny.CONTEXT))
    model.set_attn_implementation(IMPLEMENTATION)
    check.check_fast_path(base)


def mix_tokens(model):
    model.model.layers[0].mlp.register_forward_hook(
        lambda _, __, y: y + 0.5 * torch.cat([y[:, :1], y[:, :-1]], 1)
    )


def ignore_positions(model):
    def counted(_, args, kwargs):
        return (args[0], torch.arange(args[0].shape[1], device=args[0].device)[None]), {}

    model.model.rotary_emb.register_forward_pre_hook(counted, with_kwargs=True)


def test_a_fault_in_one_layer_of_a_deep_bfloat16_model_is_not_taken_for_rounding(device):
    model = tiny.model(num_hidden_layers=24).to(device, torch.bfloat16)
    model.model.layers[20].mlp.register_forward_hook(
        lambda _, __, y: y + 0.25 * torch.cat([y[:, :1], y[:, :-1]], 1)
    )
    with pytest.raises(UserError, match="on packed sequences differ"):
        check_packed(model)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("fault", [mix_tokens, ignore_positions])
@pytest.mark.parametrize(
    ("family", "shape"),
    [("llama", {}), ("qwen3_moe", {"moe_intermediate_size": 96, "norm_topk_prob": True})],
)
def test_a_model_that_is_wrong_when_packed_is_caught_in_either_dtype(
    family, shape, fault, dtype, device
):
    model = tiny.model(family, num_hidden_layers=6, **shape).to(device, dtype)
    fault(model)
    with pytest.raises(UserError, match="on packed sequences differ"):
        check_packed(model)


def test_experts_in_mxfp4_are_unpacked_and_other_quantised_models_are_refused(tmp_path):
    tiny.model("gpt_oss").save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    rng = torch.Generator().manual_seed(0)
    levels = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
    unpacked = {}
    for name in [name for name in tensors if name.endswith("_proj") and ".experts." in name]:
        experts, inputs, outputs = tensors.pop(name).shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32), generator=rng)
        tensors[f"{name}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8)
        tensors[f"{name}_scales"] = torch.full(codes.shape[:3], 127 - 5, dtype=torch.uint8)
        unpacked[name] = levels[codes].flatten(2).mT / 2**5
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    config = json.loads((tmp_path / "config.json").read_text())

    (tmp_path / "config.json").write_text(
        json.dumps(config | {"quantization_config": {"quant_method": "mxfp4"}})
    )
    loaded = load_model(str(tmp_path), "cpu").parameters.originals
    assert len(unpacked) == 4
    for name, expected in unpacked.items():
        torch.testing.assert_close(loaded[name].data, expected, rtol=0, atol=0)
    (tmp_path / "config.json").write_text(
        json.dumps(config | {"quantization_config": {"quant_method": "awq"}})
    )
    with pytest.raises(UserError, match="quantised with awq"):
        load_model(str(tmp_path))


def test_a_window_that_the_attention_is_not_told_of_limits_the_context():
    assert (
        wrap_model(
            tiny.model("phimoe", sliding_window=20, num_local_experts=2), ""
        ).info.context_length
        == 20
    )
    assert (
        wrap_model(tiny.model("mistral", sliding_window=20), "").info.context_length == tiny.CONTEXT
    )


def test_experts_are_never_silently_left_out_of_an_adapter():
    experts = tiny.model("llama4_text", num_local_experts=2, head_dim=16, intermediate_size_mlp=32)
    trainer = TorchBackend(wrap_model(experts, "experts"), TorchSettings())
    with pytest.raises(UserError, match="train_mlp is not offered"):
        trainer.create("a", ModelSpec())


def test_a_model_may_come_without_a_tokenizer(tmp_path):
    tiny.model().save_pretrained(tmp_path)
    assert load_tokenizer(str(tmp_path)) is None
