"""An adapter that PEFT saved is imported as an equivalent checkpoint, or refused by name."""

import functools
import json
import shutil

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests import tiny
from tests.store import lora_reference
from tinsmith.backends.torch.base_layers import TorchLayers
from tinsmith.backends.torch.loading import wrap_model
from tinsmith.core.errors import UserError
from tinsmith.formats import regex_matching
from tinsmith.store.checkpoints.files import import_adapter, read_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

Q = "base_model.model.model.layers.0.self_attn.q_proj"
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


@pytest.fixture
def source(tmp_path):
    return tmp_path / "source"


def save_adapter(source, family="llama", dtype=torch.float32, **settings):
    """Saves a random adapter, and returns its log-probabilities."""
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": ["q_proj"]} | settings)
    adapted = peft.get_peft_model(tiny.model(family), config).eval()
    for name, parameter in adapted.named_parameters():
        if "lora_" in name:
            parameter.data = (torch.randn_like(parameter) / 8).to(dtype).float()
    adapted.save_pretrained(source)
    edit_tensors(
        source, lambda tensors: {name: tensor.to(dtype) for name, tensor in tensors.items()}
    )
    return lora_reference.logprobs(adapted)


def edit_tensors(source, change):
    file = source / "adapter_model.safetensors"
    save_file(change(load_file(file, backend="pread")), file)


def edit_config(source, **changes):
    file = source / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def layers_of(model):
    return TorchLayers(wrap_model(model, "base"))


@functools.cache
def layers(family="llama", dtype=torch.float32):
    return layers_of(tiny.model(family).to(dtype))


def imported(source, base=None):
    spec = import_adapter(source, source.with_name("imported"), "base", base or layers(), None)
    weights = read_checkpoint(source.with_name("imported"), optimizer=False).weights
    assert weights.spec == spec
    assert set(spec.modules) == weights.modules
    return weights


def assert_refused(source, message, base=None):
    with pytest.raises(UserError, match=message):
        imported(source, base)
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
    expected = save_adapter(source, family, **settings)
    actual = lora_reference.logprobs(
        lora_reference.merged(tiny.model(family), imported(source, layers(family)))
    )
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "settings", "expected"),
    [
        ("llama", {"r": 6, "lora_alpha": 7}, (6, 7, False)),
        ("llama", {"lora_alpha": 0.5, "use_rslora": True}, (4, 0.5, True)),
        # PEFT doubles the rank and the alpha of the experts' gate and up projections.
        ("qwen3_moe", {"target_modules": ["q_proj", "gate_proj", "up_proj"]}, (8, 12, False)),
    ],
)
def test_an_adapter_of_one_scale_keeps_it_and_its_factors(source, family, settings, expected):
    save_adapter(source, family, **settings)
    weights = imported(source, layers(family))
    assert (weights.spec.rank, weights.spec.alpha, weights.spec.use_rslora) == expected
    saved = load_file(source / "adapter_model.safetensors")[f"{Q}.lora_B.weight"]
    ours = weights.tensors["model.layers.0.self_attn.q_proj.lora_B.weight"]
    np.testing.assert_array_equal(ours[:, : saved.shape[1]], saved)


@pytest.mark.parametrize(
    ("family", "block", "parts"),
    [
        ("qwen3_moe", "mlp", ("gate_proj", "up_proj", "down_proj")),
        ("mixtral", "block_sparse_moe", ("w1", "w3", "w2")),
    ],
)
def test_an_adapter_with_a_pair_of_factors_for_each_expert_is_stacked(source, family, block, parts):
    """PEFT saved these under `transformers` 4, where each expert had three linear layers."""
    model = tiny.model(family)
    tensors = {}
    experts = model.model.layers[1].mlp.experts
    for index in range(len(experts.down_proj)):
        matrices = (*experts.gate_up_proj.data[index].chunk(2), experts.down_proj.data[index])
        for part, matrix in zip(parts, matrices, strict=True):
            a = torch.randn(3, matrix.shape[1]) / 2
            b = torch.randn(matrix.shape[0], 3) / 2
            matrix += 5 / 3**0.5 * b @ a
            name = f"base_model.model.model.layers.1.{block}.experts.{index}.{part}"
            tensors |= {f"{name}.lora_A.weight": a, f"{name}.lora_B.weight": b}
    config = peft.LoraConfig(r=3, lora_alpha=5, use_rslora=True, target_modules=list(parts))
    config.save_pretrained(source)
    save_file(tensors, source / "adapter_model.safetensors")
    merged = lora_reference.merged(tiny.model(family), imported(source, layers(family)))
    np.testing.assert_allclose(
        lora_reference.logprobs(merged), lora_reference.logprobs(model), rtol=0, atol=1e-4
    )


def test_a_slow_pattern_of_ranks_is_given_up_on(source, monkeypatch):
    monkeypatch.setattr(regex_matching, "_MAX_CPU_SECONDS", 0.1)
    save_adapter(source)
    edit_config(source, rank_pattern={"(.*.*)*!": 2})
    assert_refused(source, "matching the regular expression took over")


def test_hosted_tinkers_name_for_the_head_is_understood(source):
    expected = save_adapter(source, target_modules=["up_proj", "lm_head"])
    edit_tensors(
        source,
        lambda tensors: {
            k.replace("lm_head", "model.unembed_tokens"): tensors[k] for k in tensors if "lora" in k
        },
    )
    weights = imported(source)
    assert (weights.spec.train_attn, weights.spec.train_mlp, weights.spec.train_unembed) == (
        False,
        True,
        True,
    )
    actual = lora_reference.logprobs(lora_reference.merged(tiny.model("llama"), weights))
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4)


def test_a_shared_mlp_counts_as_an_mlp(source):
    shape = {"num_local_experts": 2, "num_experts_per_tok": 1, "shared_intermediate_size": 16}
    config = peft.LoraConfig(r=4, target_modules=["shared_mlp.input_linear"])
    peft.get_peft_model(tiny.model("granitemoeshared", **shape), config).save_pretrained(source)
    spec = imported(source, layers_of(tiny.model("granitemoeshared", **shape))).spec
    assert (spec.train_attn, spec.train_mlp, spec.train_unembed) == (False, True, False)


VISION = transformers.AutoModelForImageTextToText
TEXT_ONLY = transformers.AutoModelForCausalLM


@pytest.fixture(scope="module")
def vision_models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vision")
    tiny.save_vision_model(folder / "smolvlm")
    tiny.save_grid_vision_model("qwen3_5", folder / "qwen3_5")
    return folder


def trained_on_text(model, targets):
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=targets)).eval()
    adapted(input_ids=torch.tensor([lora_reference.PROBE])).logits.square().mean().backward()
    torch.optim.Adam(adapted.parameters(), lr=0.02).step()
    return adapted


@pytest.mark.parametrize(
    ("name", "trained_with", "served_with", "targets"),
    [
        ("smolvlm", VISION, VISION, ["q_proj", "v_proj"]),
        ("qwen3_5", VISION, VISION, "all-linear"),
        ("qwen3_5", VISION, VISION, ["q_proj", "proj"]),  # `proj` is a convolution.
        ("qwen3_5", TEXT_ONLY, VISION, ["q_proj", "lm_head"]),
        ("qwen3_5", VISION, TEXT_ONLY, "all-linear"),
    ],
)
def test_a_vision_models_adapter_is_read_under_either_naming_and_without_its_untrained_tower(
    source, vision_models, name, trained_with, served_with, targets
):
    adapted = trained_on_text(trained_with.from_pretrained(vision_models / name), targets)
    adapted.save_pretrained(source)
    weights = imported(source, layers_of(served_with.from_pretrained(vision_models / name)))
    actual = lora_reference.logprobs(
        lora_reference.merged(served_with.from_pretrained(vision_models / name), weights)
    )
    np.testing.assert_allclose(actual, lora_reference.logprobs(adapted), rtol=0, atol=1e-4)


def test_a_vision_models_older_names_are_understood(source, vision_models):
    adapted = trained_on_text(TEXT_ONLY.from_pretrained(vision_models / "qwen3_5"), ["up_proj"])
    adapted.save_pretrained(source)
    older = "base_model.model.language_model."
    edit_tensors(
        source, lambda tensors: {k.replace("base_model.model.", older): tensors[k] for k in tensors}
    )
    served = VISION.from_pretrained(vision_models / "qwen3_5")
    weights = imported(source, layers_of(VISION.from_pretrained(vision_models / "qwen3_5")))
    actual = lora_reference.logprobs(lora_reference.merged(served, weights))
    np.testing.assert_allclose(actual, lora_reference.logprobs(adapted), rtol=0, atol=1e-4)


def test_a_trained_tower_is_refused_by_name_and_so_is_an_untrained_one_alone(source, vision_models):
    base = layers_of(VISION.from_pretrained(vision_models / "smolvlm"))
    trained_on_text(VISION.from_pretrained(vision_models / "smolvlm"), ["q_proj"]).save_pretrained(
        source
    )
    edit_tensors(
        source, lambda tensors: {name: tensors[name] for name in tensors if "vision_model" in name}
    )
    assert_refused(source, "adapts no layer that LoRA reaches", base)
    edit_tensors(source, lambda tensors: {name: tensor + 1e-6 for name, tensor in tensors.items()})
    assert_refused(
        source, r"changes 'model\.vision_model\.encoder\.layers\.0\.self_attn\.q_proj'", base
    )


def test_a_layer_under_both_namings_is_refused(source):
    save_adapter(source)
    edit_tensors(
        source,
        lambda tensors: (
            tensors
            | {k.replace("layers", "language_model.layers"): 2 * tensors[k] for k in tensors}
        ),
    )
    assert_refused(source, "q_proj' twice")


@pytest.mark.parametrize("served", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("saved", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("parameter", ["weight", "bias"])
def test_the_copy_of_the_head_may_differ_from_the_base_models_by_rounding_alone(
    source, parameter, saved, served
):
    save_adapter(source, "phi", saved, target_modules=["lm_head"])
    assert imported(source, layers("phi", served)).modules == {"lm_head"}
    shutil.rmtree(source.with_name("imported"))

    def nudged(tensors):
        values = tensors[f"base_model.model.lm_head.base_layer.{parameter}"].view(-1)
        values[-1] *= 1 + 4 * max(torch.finfo(saved).eps, torch.finfo(served).eps)
        return tensors

    edit_tensors(source, nudged)
    assert_refused(
        source,
        f"lm_head.base_layer.{parameter}' differs from this base model's",
        layers("phi", served),
    )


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
    save_adapter(source, **settings)
    assert_refused(source, message)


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
    save_adapter(source)
    edit_config(source, **changes)
    assert_refused(source, message)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {f"{Q}.lora_B.weight": torch.full((64, 4), torch.nan)},
            "q_proj.lora_B.weight' holds a NaN",
        ),
        ({f"{Q}.lora_B.weight": torch.ones(64, 4, dtype=torch.int8)}, "is of type I8"),
        ({f"{Q}.lora_B.weight": torch.ones(64)}, r"has shape \(64,\)"),
        ({f"{Q}2.lora_B.weight": torch.ones(64, 4)}, "lacks.*q_proj2.lora_A"),
        ({"lm_head.base_layer.weight": torch.ones(7, 64)}, "differs from this base"),
        ({"lm_head.base_layer.bias": torch.ones(300)}, "differs from this base"),
        ({"mlp.experts.0.up_proj.lora_A.weight": torch.ones(4, 4)}, "lacks.*experts.0.gate_proj"),
        ({"mlp.experts.w1.lora_A.weight": torch.ones(4, 4)}, "target_parameters"),
        ({"mlp.experts.lora_A.weight": torch.ones(4, 4)}, "target_parameters"),
    ],
)
def test_a_wrong_tensor_is_refused(source, changes, message):
    save_adapter(source)
    edit_tensors(source, lambda tensors: tensors | changes)
    assert_refused(source, message)


def test_a_pickle_and_a_cut_file_are_refused(source):
    save_adapter(source)
    file = source / "adapter_model.safetensors"
    file.write_bytes(file.read_bytes()[:-1])
    assert_refused(source, r"adapter_model\.safetensors cannot be read")
    file.rename(source / "adapter_model.bin")
    assert_refused(source, "pickle")
