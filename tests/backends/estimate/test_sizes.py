"""What the estimate makes of a config, against loaded models and calculations by hand."""

import psutil
import pytest
import torch
import transformers

from tests import tiny
from tinsmith.backends.common import host_memory
from tinsmith.backends.estimate import devices
from tinsmith.backends.estimate.estimator import estimate_memory
from tinsmith.backends.estimate.planned_model import PlannedModel
from tinsmith.backends.torch.inference.cache_sizing import token_bytes
from tinsmith.backends.torch.loading import wrap_model
from tinsmith.core.memory import Workload
from tinsmith.core.options import ModelOptions
from tinsmith.core.weights import ModelSpec

GB = 10**9
# A Llama of 4 layers in an 8B model's widths.
EMBEDDINGS = 128_000 * 4096
MATRICES = 4 * (2 * 4096 * 4096 + 2 * 4096 * 1024 + 3 * 4096 * 14336)
NORMS = 9 * 4096
PARAMETERS = 2 * EMBEDDINGS + MATRICES + NORMS
FULL = ModelSpec(rank=0)


@pytest.fixture
def saved(tmp_path):
    def save(name="model", **changes):
        shape = {
            "vocab_size": 128_000,
            "hidden_size": 4096,
            "intermediate_size": 14336,
            "num_hidden_layers": 4,
            "num_attention_heads": 32,
            "num_key_value_heads": 8,
            "dtype": "bfloat16",
        }
        transformers.LlamaConfig(**shape | changes).save_pretrained(tmp_path / name)
        return str(tmp_path / name)

    return save


def needs(estimate):
    return {part.name: part.needs for part in estimate.parts}


def training(spec, **fields):
    return Workload((spec,), samples=False, limit_length=lambda _: None, **fields)


@pytest.mark.parametrize(
    "family", ["llama", "qwen3_moe", "deepseek_v3", "gemma3", "gpt2", "qwen3_5", "gemma2"]
)
def test_a_config_alone_gives_the_path_and_the_sizes_that_loading_finds(family, tmp_path):
    hf_model = tiny.model(family)
    hf_model.config.save_pretrained(tmp_path)
    stored_bytes = sum(parameter.nbytes for parameter in hf_model.parameters())
    loaded = wrap_model(hf_model, family)
    planned = PlannedModel(str(tmp_path), torch.device("cpu"), torch.float32, None, True)
    assert planned.is_packed == loaded.is_packed
    assert planned.weight_bytes == stored_bytes
    assert token_bytes(planned) == token_bytes(loaded)
    assert planned.activation_sizes == loaded.activation_sizes
    assert planned.metadata.targets == loaded.metadata.targets


@pytest.mark.parametrize(
    ("config", "options", "expected"),
    [
        ({}, {}, 2 * PARAMETERS),
        ({}, {"dtype": "float32"}, 4 * PARAMETERS),
        ({"tie_word_embeddings": True}, {}, 2 * (PARAMETERS - EMBEDDINGS)),
        ({}, {"quantization": "nf4"}, 2 * (PARAMETERS - MATRICES) + MATRICES * 36 / 64),
        ({"quantization_config": {"quant_method": "fp8"}}, {}, 2 * PARAMETERS),
        ({"quantization_config": {"quant_method": "mxfp4"}}, {}, 2 * PARAMETERS),
        (
            {"quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True}},
            {},
            2 * (PARAMETERS - MATRICES) + MATRICES * 36 / 64,
        ),
    ],
)
def test_the_weights_count_as_they_are_held_and_not_as_they_are_stored(
    saved, config, options, expected
):
    estimate = estimate_memory([ModelOptions(saved(**config), **options)], Workload(), 24 * GB)
    assert needs(estimate)["weights"] == expected


def test_a_vision_tower_counts_unless_it_is_left_out(tmp_path):
    tiny.save_vision_model(tmp_path)
    hf_model = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path)
    towers = [hf_model.model.vision_model, hf_model.model.connector]
    sizes = []
    for language_model_only in (False, True):
        options = ModelOptions(str(tmp_path), language_model_only=language_model_only)
        sizes.append(needs(estimate_memory([options], Workload(), 24 * GB))["weights"])
    assert sizes[0] == 2 * hf_model.num_parameters()
    assert sizes[0] - sizes[1] == sum(2 * p.numel() for tower in towers for p in tower.parameters())


def test_base_models_on_one_device_add_up(saved):
    models = [ModelOptions(saved("first")), ModelOptions(saved("second"))]
    assert estimate_memory(models[:1], Workload(), 7 * GB).problem is None
    assert estimate_memory(models, Workload(), 7 * GB).is_hopeless


def test_workers_divide_the_weights_and_the_optimizer_as_the_manual_says(saved):
    def estimate(backend, **settings):
        options = ModelOptions(saved(), backend=backend, backend_config=settings)
        return estimate_memory([options], training(FULL), 80 * GB)

    fsdp = needs(estimate("fsdp", workers=4))
    whole = 2 * EMBEDDINGS + 3 * MATRICES / 4
    assert fsdp["weights"] == 2 * PARAMETERS / 4
    assert fsdp["optimizer"] == pytest.approx(24 * PARAMETERS / 4 + 4 * whole, rel=1e-4)

    megatron = estimate("megatron", tensor_parallel_size=2, pipeline_parallel_size=2)
    assert needs(megatron)["weights"] == 2 * PARAMETERS / 4
    assert needs(megatron)["optimizer"] == 24 * PARAMETERS / 4
    assert megatron.longest is None
    assert "activations are not estimated" in megatron.describe()


@pytest.mark.parametrize("method", ["fp8", "mxfp4"])
def test_workers_have_an_estimate_for_the_files_that_they_dequantise(saved, method):
    model = saved(quantization_config={"quant_method": method})
    options = ModelOptions(model, backend="fsdp", backend_config={"workers": 4})
    estimate = estimate_memory([options], training(FULL), 80 * GB)
    assert needs(estimate)["weights"] == 2 * PARAMETERS / 4


def test_only_what_the_whole_device_could_not_admit_is_hopeless(saved):
    """A train state takes 20 bytes a parameter, and may have 70% of what the weights leave."""
    least = 2 * PARAMETERS + 20 * PARAMETERS / 0.7
    models = [ModelOptions(saved())]
    assert estimate_memory(models, training(FULL), int(0.99 * least)).is_hopeless
    assert estimate_memory(models, training(FULL), int(1.02 * least)).problem is None


def test_one_long_row_is_doubtful_but_only_long_rows_are_hopeless(saved):
    models = [ModelOptions(saved(max_position_embeddings=10**7))]
    lengths = {"longest": 10**6, "batch_tokens": 10**6}
    doubtful = estimate_memory(models, training(ModelSpec(), shortest=100, **lengths), 8 * GB)
    assert doubtful.problem
    assert not doubtful.is_hopeless
    hopeless = estimate_memory(models, training(ModelSpec(), shortest=10**6, **lengths), 8 * GB)
    assert hopeless.is_hopeless


@pytest.mark.parametrize(
    ("dtype", "memory", "swap", "is_hopeless"),
    [
        ("float32", 7, 0, True),
        ("float32", 7, 1, False),
        ("bfloat16", 3, 0, False),  # Some of these 3.8 GB can stay in their files.
        ("bfloat16", 1, 0, True),
    ],
)
def test_a_cpu_is_hopeless_only_beyond_its_container_and_its_swap(
    saved, monkeypatch, tmp_path, dtype, memory, swap, is_hopeless
):
    (tmp_path / "memory.max").write_text(f"{memory * GB}\n")
    (tmp_path / "memory.swap.max").write_text(f"{swap * GB}\n")
    host = psutil.virtual_memory()._replace(total=64 * GB)
    monkeypatch.setattr(host_memory, "_CGROUP", tmp_path)
    monkeypatch.setattr(host_memory.sys, "platform", "linux")
    monkeypatch.setattr(psutil, "virtual_memory", lambda: host)
    monkeypatch.setattr(psutil, "swap_memory", lambda: host)
    monkeypatch.setattr(devices, "free_memory", lambda _: GB // 2)
    estimate = estimate_memory([ModelOptions(saved(), "cpu", dtype)], Workload())
    assert estimate.problem
    assert estimate.is_hopeless == is_hopeless
