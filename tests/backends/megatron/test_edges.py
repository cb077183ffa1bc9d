"""What the Megatron backend refuses, and how it behaves off the usual path."""

import functools
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch

from tests import needs, tiny
from tests.backends.megatron.helpers import (
    EXPERT,
    PIPELINE,
    STEP,
    TENSOR,
    assert_trains_alike,
    batch,
    open_megatron,
    random_state,
    save_tiny_model,
    train,
)
from tests.backends.ray import forked, memory
from tests.backends.torch import torch_helpers
from tinsmith.backends.megatron.factory import open_backend
from tinsmith.backends.megatron.settings import MegatronSettings
from tinsmith.backends.ray.factory import open_workers
from tinsmith.backends.torch.loading import load_model
from tinsmith.core.errors import UserError
from tinsmith.core.options import ModelOptions
from tinsmith.core.training import Datum, LossSpec


@pytest.mark.parametrize(
    ("config", "workers"),
    [
        ({}, 1),
        (TENSOR | PIPELINE, 4),
        (TENSOR | EXPERT, 2),
        (TENSOR | {"expert_parallel_size": 3}, 6),
        ({"workers": 5}, 5),
    ],
)
def test_workers_default_to_the_fewest_that_the_sizes_need(config, workers):
    assert MegatronSettings.from_mapping(config).world_size == workers


@pytest.mark.parametrize(
    ("family", "overrides", "config", "message"),
    [
        (
            "qwen2",
            {},
            {},
            "it is a qwen2 model, and not one of llama, qwen3, qwen3_moe. Use --backend fsdp",
        ),
        ("llama", {"attention_bias": True}, {}, "sets attention_bias. Use --backend fsdp"),
        ("llama", {"mlp_bias": True}, {}, "sets mlp_bias"),
        ("llama", {"hidden_act": "gelu"}, {}, "hidden_act is gelu"),
        ("qwen3", {"use_sliding_window": True, "sliding_window": 8}, {}, "sets sliding_window"),
        (
            "llama",
            {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}},
            {},
            "rope_type is dynamic",
        ),
        ("llama", {}, EXPERT, "expert_parallel_size is 2, but .* has no experts"),
        (
            "llama",
            {},
            {"tensor_parallel_size": 4},
            "tensor_parallel_size is 4, but it must divide the 2 key-value",
        ),
        ("llama", {"intermediate_size": 97}, TENSOR, "must divide the 97 units"),
        ("llama", {}, {"pipeline_parallel_size": 3}, "must divide the 2 layers"),
        ("qwen3_moe", {}, {"expert_parallel_size": 4}, "must divide the 6 experts"),
        (
            "llama",
            {},
            TENSOR | PIPELINE | {"workers": 6},
            "workers is 6, but these sizes need a multiple of 4",
        ),
        ("llama", {}, {"tensor_parallel_size": None}, "should be a valid integer, not None"),
        ("llama", {}, {"pipeline_parallel_size": 0}, "should be greater than 0, not 0"),
        ("llama", {}, {"context_parallel_size": 2}, "context_parallel_size"),
    ],
)
def test_what_it_cannot_run_is_refused_before_any_worker_starts(
    tmp_path, family, overrides, config, message
):
    needs.modules("megatron")
    tiny.model(family, **overrides).config.save_pretrained(tmp_path)
    with pytest.raises(UserError, match=message):
        open_backend(ModelOptions(str(tmp_path), backend_config=config, backend="megatron"))


def test_without_the_library_it_names_the_extra(model_folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "megatron", None)
    with pytest.raises(UserError, match=r"pip install '.\[megatron\]'"):
        open_backend(ModelOptions(str(model_folder), backend="megatron"))


def test_a_tensor_that_the_files_lack_is_named(tmp_path):
    tiny.model().save_pretrained(tmp_path)
    tensors = safetensors.torch.load_file(tmp_path / "model.safetensors")
    del tensors["model.layers.1.mlp.up_proj.weight"]
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    with (
        pytest.raises(UserError, match=r"lack the tensor 'model.layers.1.mlp.up_proj.weight'"),
        open_megatron(tmp_path),
    ):
        pass


def measured_rank(name, rank_info):
    from tinsmith.backends.megatron.rank import MegatronRank

    with memory.profile(rank_info) as loading:
        rank = MegatronRank(name, "float32", MegatronSettings(), rank_info)
    Path(name, "peak").write_text(str(memory.peak(loading, name)))
    return rank


def test_a_worker_holds_its_stage_once_as_it_loads(tmp_path):
    needs.modules("megatron")
    model = tiny.model(num_hidden_layers=8)
    model.save_pretrained(tmp_path)
    options = ModelOptions(str(tmp_path), "cpu")
    make_rank = functools.partial(measured_rank, str(tmp_path))
    with open_workers(options, make_rank, 1, MegatronSettings(), launcher=forked.launch):
        peak_bytes = int((tmp_path / "peak").read_text())
    model_bytes = sum(parameter.nbytes for parameter in model.parameters())
    assert model_bytes <= peak_bytes < 1.5 * model_bytes


def test_in_bfloat16_it_is_as_near_to_fp32_as_one_process_is(tmp_path, group_device):
    folder = save_tiny_model(tmp_path, "qwen3")
    exact, single = (
        torch_helpers.backend(load_model(str(folder), group_device, each))
        for each in ("float32", "bfloat16")
    )

    def errors(backend, state):
        outputs = []
        for each in (backend, exact):
            result, _, after = train(each, state, batch())
            gradient = [array.ravel() for array in after.optimizer.exp_avg.values()]
            outputs.append([np.concatenate(result.logprobs), np.concatenate(gradient)])
        return np.array([np.linalg.norm(ours - true) for ours, true in zip(*outputs, strict=True)])

    with open_megatron(folder, group_device, "bfloat16", **TENSOR) as backend:
        for rank in (4, 0):
            state = random_state(exact, rank=rank)
            assert (errors(backend, state) < 2 * errors(single, state)).all()


def raising_loss(ops, logprobs, inputs, config):
    raise ZeroDivisionError


def test_three_stages_run_in_rounds_and_outlive_a_loss_that_raises_at_the_last(
    tmp_path, monkeypatch
):
    monkeypatch.setattr("tinsmith.backends.ray.worker_group._DEATH_REPORT_SECONDS", 0)
    rope = {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}
    folder = save_tiny_model(tmp_path, "llama", num_hidden_layers=3, rope_parameters=rope)
    rng = np.random.default_rng(0)
    single = torch_helpers.backend(load_model(str(folder), "cpu"))
    data = tiny.supervised(rng, [tiny.tokens(rng, 5 + index) for index in range(14)])
    state = random_state(single, rank=0)
    with open_megatron(folder, pipeline_parallel_size=3, micro_batch_tokens=1) as backend:
        backend.restore("", state)
        bad = [
            Datum(datum.tokens, {**datum.inputs, "advantages": datum.inputs["weights"]})
            for datum in data
        ]
        with pytest.raises(UserError, match="the loss mine raised ZeroDivisionError"):
            torch_helpers.finish(
                backend.forward_backward(
                    "", bad, LossSpec("mine", formula=raising_loss), backward=True
                )
            )
        assert not backend.step("", STEP).had_gradient
        # A pack for each sequence: a round of twelve, and then one with fewer packs than stages.
        assert (
            len(
                list(
                    backend.forward_backward("", data, torch_helpers.CROSS_ENTROPY, backward=False)
                )
            )
            == 1
        )
        assert_trains_alike(backend, single, state, data)
