import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests import tiny
from tinsmith.backends.torch import TorchBackend, TorchSettings, load_model, load_tokenizer
from tinsmith.backends.torch.loading import adopt
from tinsmith.core.errors import UserError
from tinsmith.core.weights import ModelSpec


def test_the_dtype_suits_the_device_unless_a_flag_says_otherwise(model_folder, device):
    suited, other = ("float32", "bfloat16") if device == "cpu" else ("bfloat16", "float32")
    assert load_model(str(model_folder), device).dtype == getattr(torch, suited)
    chosen = load_model(str(model_folder), device, other)
    assert (chosen.device.type, chosen.dtype) == (device, getattr(torch, other))


@pytest.mark.parametrize(
    ("options", "message"),
    [({"device": "tpu"}, "auto, cpu, cuda"), ({"device": "cuda:99"}, "not available"), ({"dtype": "half"}, "dtype")],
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
    (folder / "config.json").write_text(json.dumps({"model_type": "custom", "auto_map": {"AutoConfig": "custom.C"}}))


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
def test_a_folder_that_cannot_be_loaded_whole_and_safely_is_refused(model_folder, tmp_path, damage, message):
    damage(folder := shutil.copytree(model_folder, tmp_path / "model"))
    with pytest.raises(UserError, match=message):
        load_model(str(folder))


@pytest.mark.parametrize(
    ("family", "settings", "reason"),
    [
        ("gemma2", {}, "soft-caps its logits"),
        ("gemma2", {"final_logit_softcapping": None}, "soft-capped attention"),
        ("granite", {"logits_scaling": 4.0}, "differ from its own"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "conv layers"),
        ("bloom", {}, "is not supported"),
    ],
)
def test_a_model_that_packing_would_change_is_refused(family, settings, reason):
    with pytest.raises(UserError, match=reason):
        adopt(tiny.model(family, **settings), family)


def test_a_window_that_the_attention_is_not_told_of_limits_the_context():
    assert adopt(tiny.model("phimoe", sliding_window=20, num_local_experts=2), "").info.context_length == 20
    assert adopt(tiny.model("mistral", sliding_window=20), "").info.context_length == tiny.CONTEXT


def test_experts_are_never_silently_left_out_of_an_adapter():
    experts = tiny.model("qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16)
    trainer = TorchBackend(adopt(experts, "experts"), TorchSettings())
    with pytest.raises(UserError, match="train_mlp is not offered"):
        trainer.create("a", ModelSpec())


def test_a_model_may_come_without_a_tokenizer(tmp_path):
    tiny.model().save_pretrained(tmp_path)
    assert load_tokenizer(str(tmp_path)) is None
