"""Adapters that PEFT itself saved, read as checkpoints of ours."""

import json

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests import tiny
from tests.store import folding
from tinsmith.core.errors import UserError
from tinsmith.store.files import import_adapter, read_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

Q = "base_model.model.model.layers.0.self_attn.q_proj"
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


@pytest.fixture
def source(tmp_path):
    return tmp_path / "source"


def make(source, family="llama", dtype=torch.float32, **settings):
    """Saves a random adapter, and returns its log-probabilities."""
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": ["q_proj"]} | settings)
    adapted = peft.get_peft_model(tiny.model(family), config).eval()
    for name, parameter in adapted.named_parameters():
        if "lora_" in name:
            parameter.data = (torch.randn_like(parameter) / 8).to(dtype).float()
    adapted.save_pretrained(source)
    edit_tensors(source, lambda tensors: {name: tensor.to(dtype) for name, tensor in tensors.items()})
    return folding.logprobs(adapted)


def edit_tensors(source, change):
    file = source / "adapter_model.safetensors"
    save_file(change(load_file(file, backend="pread")), file)


def edit_config(source, **changes):
    file = source / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def imported(source):
    spec = import_adapter(source, source.with_name("imported"), "base", None)
    weights = read_checkpoint(source.with_name("imported"), optimizer=False).weights
    assert weights.spec == spec
    assert set(spec.modules) == weights.modules
    return weights


def refused(source, message):
    with pytest.raises(UserError, match=message):
        imported(source)
    assert list(source.parent.iterdir()) == [source]


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"target_modules": "all-linear", "lora_dropout": 0.1}),
        ("llama", {"use_rslora": True, "dtype": torch.bfloat16}),
        ("llama", {"layers_to_transform": [1], "dtype": torch.float16}),
        ("llama", {"target_modules": ["up_proj", "lm_head"]}),
        (
            "llama",
            {
                "target_modules": ["q_proj", "v_proj"],
                "rank_pattern": {"v_proj": 7, r"0\.self_attn\.q_proj": 1},
                "alpha_pattern": {r"^model\.layers\.1\..*": 20},
                "use_rslora": True,
            },
        ),
        ("gpt2", {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
        ("qwen3_moe", {"target_parameters": EXPERTS, "rank_pattern": {"down_proj": 2}}),
        ("qwen3_moe", {"target_parameters": ["0." + EXPERTS[0], "1." + EXPERTS[1]]}),
        ("deepseek_v3", {"target_modules": ["gate_proj", "up_proj", "down_proj"]}),
        ("gpt_oss", {"target_modules": [], "target_parameters": EXPERTS}),
    ],
)
def test_an_imported_adapter_computes_what_it_did_in_peft(source, family, settings):
    expected = make(source, family, **settings)
    actual = folding.logprobs(folding.folded(tiny.model(family), imported(source)))
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4)


def test_hosted_tinkers_name_for_the_head_is_understood(source):
    expected = make(source, target_modules=["up_proj", "lm_head"])
    edit_tensors(
        source,
        lambda tensors: {k.replace("lm_head", "model.unembed_tokens"): tensors[k] for k in tensors if "lora" in k},
    )
    weights = imported(source)
    assert (weights.spec.train_attn, weights.spec.train_mlp, weights.spec.train_unembed) == (False, True, True)
    actual = folding.logprobs(folding.folded(tiny.model("llama"), weights))
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use_dora": True}, "use_dora=True is not offered"),
        ({"modules_to_save": ["norm"]}, "modules_to_save"),
        ({"bias": "all"}, "bias='all'"),
        ({"lora_bias": True}, "lora_bias"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
        ({"trainable_token_indices": [0]}, "trainable_token_indices"),
        ({"target_modules": ["embed_tokens"]}, "embed_tokens.*not a LoRA factor of a linear layer"),
    ],
)
def test_what_is_more_than_plain_lora_is_refused_by_name(source, settings, message):
    make(source, **settings)
    refused(source, message)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "IA3", "r": None}, "peft_type is 'IA3'"),
        ({"r": 5}, r"has shape \(4, 64\).*rank 5"),
        ({"r": 0}, "r: Input should be greater"),
        ({"r": 10**6}, "rank 1000000 is above"),
        ({"lora_alpha": float("nan")}, "lora_alpha"),
        ({"lora_alpha": 1e300}, "infinity"),
        ({"rank_pattern": {"(": 2}}, "not a regular expression"),
        ({"target_parameters": ["experts.down_proj_bias"]}, "down_proj_bias"),
        ({"from_a_later_peft": {"on": 1}}, "from_a_later_peft"),
    ],
)
def test_a_wrong_config_is_refused(source, changes, message):
    make(source)
    edit_config(source, **changes)
    refused(source, message)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{Q}.lora_B.weight": torch.full((64, 4), torch.nan)}, "q_proj.lora_B.weight' holds a NaN"),
        ({f"{Q}.lora_B.weight": torch.ones(64, 4, dtype=torch.int8)}, "is of type I8"),
        ({f"{Q}.lora_B.weight": torch.ones(64)}, r"has shape \(64,\)"),
        ({f"{Q}2.lora_B.weight": torch.ones(64, 4)}, "lacks.*q_proj2.lora_A"),
        ({"mlp.experts.0.up_proj.lora_A.weight": torch.ones(4, 4)}, "target_parameters"),
        ({"mlp.experts.lora_A.weight": torch.ones(4, 4)}, "target_parameters"),
    ],
)
def test_a_wrong_tensor_is_refused(source, changes, message):
    make(source)
    edit_tensors(source, lambda tensors: tensors | changes)
    refused(source, message)


def test_a_pickle_and_a_cut_file_are_refused(source):
    make(source)
    file = source / "adapter_model.safetensors"
    file.write_bytes(file.read_bytes()[:-1])
    refused(source, r"adapter_model\.safetensors cannot be read")
    file.rename(source / "adapter_model.bin")
    refused(source, "pickle")
