"""Workers read only their own shards, from every kind of file, and refuse what they cannot run."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests import needs, tiny
from tests.backends.fsdp.helpers import (
    assert_as_one_process,
    open_fsdp,
    open_fsdp_with_rank,
    save_tiny_model,
)
from tests.backends.ray import memory
from tests.backends.torch.quantization.files import publish_in_fp8
from tests.backends.torch.torch_helpers import CROSS_ENTROPY, finish
from tests.conformance.backend import STEP, batch
from tinsmith.backends.fsdp import shards
from tinsmith.backends.fsdp.rank import FsdpRank
from tinsmith.backends.fsdp.settings import FsdpSettings
from tinsmith.backends.torch import shard_reader
from tinsmith.core.errors import UserError
from tinsmith.core.weights import ModelSpec


def rewrite(folder, change):
    tensors = load_file(folder / "model.safetensors")
    save_file(
        {name: tensor.clone() for name, tensor in change(tensors).items()},
        folder / "model.safetensors",
    )


def measured_rank(name, dtype, settings, rank_info):
    """Builds a rank. Rank 0 records the bytes that it reads, and its peak memory."""
    usage = {"read": 0}
    read = shard_reader._Source.read

    def counted(*arguments):
        tensor = read(*arguments)
        usage["read"] += tensor.nbytes
        return tensor

    shard_reader._Source.read = counted
    with memory.profile(rank_info) as loading:
        rank = FsdpRank(name, dtype, settings, rank_info)
    rank.create("full", ModelSpec(rank=0))
    with memory.profile(rank_info) as training:
        finish(rank.forward_backward("full", batch(0, 1), CROSS_ENTROPY, backward=True))
    rank.step("full", STEP)
    if rank_info.rank == 0:
        usage |= {"loading": memory.peak(loading, name), "training": memory.peak(training, name)}
        usage["state"] = rank._states["full"].allocated_bytes
        Path(name, "usage.json").write_text(json.dumps(usage))
    return rank


def test_no_worker_reads_or_holds_the_whole_model(tmp_path):
    model = tiny.model("qwen3_moe", num_hidden_layers=16, num_experts=8, moe_intermediate_size=128)
    model.save_pretrained(tmp_path)
    size = sum(parameter.nbytes for parameter in model.parameters())
    with open_fsdp_with_rank(measured_rank, tmp_path, workers=4, gradient_checkpointing=True):
        usage = json.loads((tmp_path / "usage.json").read_text())
    assert usage["read"] == size / 4
    assert size / 4 < usage["loading"] < size / 2
    assert usage["state"] == 3 * size / 4  # the weights and two moments
    # Half of this is the base model's shards, which are set aside, and FSDP's gradient.
    assert usage["training"] < size


@pytest.mark.parametrize(
    ("family", "tp_size"),
    [("deepseek_v3", 1), ("gpt_oss", 1), ("gpt2", 1), ("gemma3", 2), ("qwen3_5", 2), ("gemma2", 1)],
)
def test_other_families_with_and_without_packing(family, tp_size, tmp_path, caplog):
    with open_fsdp(
        save_tiny_model(tmp_path, family), workers=2, tensor_parallel_size=tp_size
    ) as backend:
        assert ("takes the fallback path" in caplog.text) == (family in tiny.FALLBACK_FAMILIES)
        assert_as_one_process(backend, tmp_path)


def test_tensor_parallelism_with_biases_and_an_mlp_that_does_not_divide_evenly(tmp_path):
    save_tiny_model(tmp_path, "qwen2", intermediate_size=95)
    with open_fsdp(tmp_path, tensor_parallel_size=2, micro_batch_tokens=64) as backend:
        assert_as_one_process(backend, tmp_path)


def test_many_files_in_bfloat16_with_their_own_end_tokens(tmp_path):
    # past ten, the experts' names sort out of order
    model = tiny.model("qwen3_moe", num_experts=12).bfloat16()
    model.generation_config.eos_token_id = [0, 7]
    model.save_pretrained(tmp_path, max_shard_size="50KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 3
    with open_fsdp(tmp_path, workers=2) as backend:
        assert backend.metadata.eos_tokens == {0, 7}
        assert_as_one_process(backend, tmp_path)


def test_one_worker_and_files_that_have_tied_embeddings_under_the_heads_name(tmp_path):
    head = {"model.embed_tokens.weight": "lm_head.weight"}
    rewrite(
        save_tiny_model(tmp_path),
        lambda tensors: {head.get(name, name): tensor for name, tensor in tensors.items()},
    )
    with open_fsdp(tmp_path) as backend:
        assert_as_one_process(backend, tmp_path)


def test_a_vision_model_whose_names_change_as_it_loads_is_served_as_its_language_model(tmp_path):
    needs.modules("PIL")
    tiny.save_grid_vision_model("qwen2_5_vl", tmp_path)
    with open_fsdp(tmp_path, workers=2) as backend:
        assert_as_one_process(backend, tmp_path)
        with pytest.raises(UserError, match="takes no images"):
            backend.image_tokens(tiny.picture(0))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda tensors: {name: tensors[name] for name in tensors if "model.norm" not in name},
            "lack the tensor 'model.norm",
        ),
        (lambda tensors: tensors | {"model.norm.weight": torch.ones(65)}, r"the shape \(65,\)"),
        (
            lambda tensors: tensors | {"lm_head.weight": torch.zeros(300, 64)},
            "give them different values",
        ),
    ],
)
def test_files_that_do_not_fit_their_config_are_refused(change, message, tmp_path):
    rewrite(save_tiny_model(tmp_path), change)
    with pytest.raises(UserError, match=f"cannot load base model .*{message}"), open_fsdp(tmp_path):
        pass


def test_fp8_whose_blocks_straddle_the_shards(tmp_path):
    settings = {"quant_method": "fp8", "weight_block_size": [24, 24]}
    publish_in_fp8(tmp_path, "qwen3_moe", (24, 24), "_scale_inv", settings)
    with open_fsdp(tmp_path, workers=2) as backend:
        assert_as_one_process(backend, tmp_path)


def test_a_4_bit_model_is_refused(tmp_path):
    settings = {"quant_method": "bitsandbytes", "load_in_4bit": True}
    tiny.model(quantization_config=settings).config.save_pretrained(tmp_path)
    with (
        pytest.raises(UserError, match=r"with bitsandbytes .* the torch backend"),
        open_fsdp(tmp_path),
    ):
        pass


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda first, second: setattr(first, "mlp", second.mlp), "its layers share parameters"),
        (
            lambda first, _: setattr(first, "experts", torch.nn.ModuleList()),
            "each of its experts is a module",
        ),
    ],
)
def test_layers_through_which_workers_could_not_stay_in_lockstep_are_refused(change, message):
    model = tiny.model()
    change(*model.model.layers)
    with pytest.raises(UserError, match=message):
        shards._decoder_layers(model)


@pytest.mark.parametrize(
    ("family", "overrides", "message"),
    [
        (
            "llama",
            {"num_key_value_heads": 1},
            r"\(2\) does not divide the 1 heads of model.layers.0.self_attn.k_proj",
        ),
        (
            "llama",
            {"attention_bias": True},
            r"\(llama\) cannot run under fsdp: tensor parallelism cannot split",
        ),
        ("gpt2", {}, r"\(gpt2\) cannot run under fsdp: tensor parallelism cannot split"),
    ],
)
def test_attention_that_cannot_be_split_is_refused(family, overrides, message, tmp_path):
    with (
        pytest.raises(UserError, match=message),
        open_fsdp(save_tiny_model(tmp_path, family, **overrides), tensor_parallel_size=2),
    ):
        pass


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"workers": 0}, "workers: should be .*, not"),
        ({"tensor_parallel_size": None}, "tensor_parallel_size: should be a valid integer"),
        ({"workers": 3, "tensor_parallel_size": 2}, "must be a multiple of tensor_parallel_size"),
        ({"pipeline_parallel_size": 2}, "backend_config: unknown key 'pipeline_parallel_size'"),
    ],
)
def test_bad_settings_are_refused(config, message):
    with pytest.raises(UserError, match=message):
        FsdpSettings.from_mapping(config)
