"""`target_modules` choose the layers that PEFT would, or are refused by name."""

import functools
import warnings

import peft
import pytest

from tests import reference, tiny
from tinsmith.backends.torch.loading import wrap_model
from tinsmith.core.errors import UserError
from tinsmith.formats import regex_matching
from tinsmith.formats.lora_targets import resolve_targets
from tinsmith.trainer.config.lora import LoraSettings


@functools.cache
def metadata(family):
    return wrap_model(tiny.model(family), family).metadata


def resolved(family, target_modules, **keys):
    spec = LoraSettings.parse({"target_modules": target_modules, **keys}).spec(0)
    return resolve_targets(spec, metadata(family))


@pytest.mark.parametrize(
    ("family", "target_modules"),
    [
        ("llama", ["q_proj", "v_proj"]),
        ("llama", ["1.mlp.up_proj", "model.layers.0.self_attn.o_proj", "lm_head"]),
        ("llama", r"^(?!.*\.0\.).*\.(k|down)_proj"),
        ("llama", "ALL-linear"),
        ("gpt2", ["c_proj"]),
        ("gpt2", "all-linear"),
        ("qwen3_moe", ["q_proj", "gate_proj", "up_proj", "down_proj"]),
        ("qwen3_moe", ["down_proj"]),
        ("qwen3_moe", r".*\.(gate|up)_proj"),
        ("mixtral", ["w1", "w2", "w3"]),
        ("deepseek_v3", ["gate_proj", "up_proj"]),
    ],
)
def test_the_layers_are_those_that_peft_adapts(family, target_modules):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        config = peft.LoraConfig(r=2, target_modules=target_modules)
        adapted = peft.get_peft_model(tiny.model(family), config)
    expected = {name.rpartition(".lora_")[0] for name in reference.lora_parameters(adapted)}
    assert set(resolved(family, target_modules).modules) == expected


@pytest.mark.parametrize(
    ("target_modules", "keys", "kinds", "groups"),
    [
        ("q_proj, up_proj", {}, "q_proj up_proj", (True, True, False)),
        ("q_proj", {"train_unembed": True}, "q_proj lm_head", (True, False, True)),
        (".*v_proj", {"train_unembed": True}, "v_proj lm_head", (True, False, True)),
        (
            ".*(o_proj|up_proj|head)",
            {"train_unembed": False, "train_attn": False},
            "up_proj",
            (False, True, False),
        ),
        ("all-linear", {"train_attn": False}, "gate_proj up_proj down_proj", (False, True, False)),
        (
            "all-linear",
            {"train_attn": False, "train_unembed": True},
            "gate_proj up_proj down_proj lm_head",
            (False, True, True),
        ),
        (["lm_head"], {"train_attn": False, "train_mlp": False}, "lm_head", (False, False, True)),
    ],
)
def test_a_group_that_is_off_overrules_them_and_train_unembed_adds_the_head(
    target_modules, keys, kinds, groups
):
    spec = resolved("llama", target_modules, **keys)
    assert {name.rpartition(".")[2] for name in spec.modules} == set(kinds.split())
    assert (spec.train_attn, spec.train_mlp, spec.train_unembed) == groups


def test_all_linear_has_the_experts_but_no_router():
    kinds = {name.partition(".mlp.")[2] for name in resolved("qwen3_moe", "all-linear").modules}
    assert kinds == {"", "experts.gate_up_proj", "experts.down_proj"}


@pytest.mark.parametrize(
    ("family", "target_modules", "keys", "message"),
    [
        ("llama", ["q_proj", "v_prj"], {}, "'v_prj' matches no layer. Did you mean 'v_proj'"),
        ("llama", ["proj"], {}, "'proj' matches no layer.* LoRA reaches q_proj, k_proj"),
        ("llama", "q_proj|v_proj", {}, "must match a whole name, such as model.layers.0"),
        ("llama", "*_proj", {}, r"'\*_proj' is not a regular expression: nothing to repeat"),
        ("llama", ["embed_tokens"], {}, "model.embed_tokens, which LoRA does not reach"),
        ("llama", ".*(q_proj|tokens)", {}, "model.embed_tokens, which LoRA does not reach"),
        ("llama", ["q_proj", "up_proj"], {"train_mlp": False}, "'up_proj' .* train_mlp = false"),
        ("qwen3_moe", ["gate"], {}, "mlp.gate, which LoRA does not reach"),
        ("qwen3_moe", ["up_proj"], {}, "gate_proj and up_proj are one matrix"),
    ],
)
def test_a_target_that_would_not_be_adapted_is_refused(family, target_modules, keys, message):
    with pytest.raises(UserError, match=f"target_modules: .*{message}"):
        resolved(family, target_modules, **keys)


def test_an_expression_that_would_never_end_is_given_up_on(monkeypatch):
    monkeypatch.setattr(regex_matching, "_MAX_CPU_SECONDS", 0.1)
    with pytest.raises(UserError, match="matching the regular expression took over"):
        resolved("llama", "(.*.*)*!")
