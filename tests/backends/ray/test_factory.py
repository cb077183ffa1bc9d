"""What is settled before any worker starts, and what a worker makes of damaged files."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests import tiny
from tinsmith.backends.ray.factory import open_workers, spare_gpu
from tinsmith.backends.torch.loading import load_pretrained
from tinsmith.backends.torch.meta_model import build_meta_model
from tinsmith.backends.torch.shard_reader import ShardReader, TensorSlice
from tinsmith.core.errors import UserError
from tinsmith.core.options import DevicePlacement, ModelOptions

INDEX = "model.safetensors.index.json"


@pytest.fixture
def folder(tmp_path):
    tiny.model("qwen3_moe").save_pretrained(tmp_path, max_shard_size="100KB")
    return tmp_path


def weight_files(folder):
    return sorted(folder.glob("*.safetensors"))


def rewrite(file, change):
    save_file({name: tensor.clone() for name, tensor in change(load_file(file)).items()}, file)


def quantise(folder):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {"quantization_config": {"quant_method": "awq"}})
    )


def read_all(folder):
    model = build_meta_model(str(folder), torch.float32)
    tensors = {name: torch.empty(tensor.shape) for name, tensor in model.named_parameters()}
    ShardReader(str(folder), model).fill(
        tensors,
        {name: TensorSlice.full(tensor.shape) for name, tensor in model.state_dict().items()},
    )
    return tensors


@pytest.mark.parametrize(
    ("damage", "dtype", "message"),
    [
        (lambda folder: None, "float16", "unknown dtype 'float16'"),
        (shutil.rmtree, "auto", "not a folder with a config.json"),
        (quantise, "auto", "quantised with awq"),
        (lambda folder: weight_files(folder)[1].unlink(), "auto", "lacks the file model-00002-"),
        (
            lambda folder: os.truncate(weight_files(folder)[1], 999),
            "auto",
            "its file model-00002-.* is damaged",
        ),
        (
            lambda folder: (folder / INDEX).write_text(""),
            "auto",
            f"{INDEX} is not JSON with a weight_map",
        ),
        (
            lambda folder: (folder / INDEX).write_text("[]"),
            "auto",
            f"{INDEX} is not JSON with a weight_map",
        ),
    ],
)
def test_a_model_that_cannot_load_is_refused_before_any_worker_starts(
    folder, damage, dtype, message
):
    damage(folder)
    options = ModelOptions(str(folder), dtype=dtype, backend="fsdp")
    with (
        pytest.raises(UserError, match=message),
        open_workers(
            options, None, 2, None, launcher=lambda *_: pytest.fail("workers were started")
        ),
    ):
        pass


def test_a_tensor_that_two_files_have_is_read_as_in_one_process(folder):
    rewrite(
        weight_files(folder)[0],
        lambda tensors: tensors | {"model.norm.weight": torch.full([64], 7.0)},
    )
    expected = dict(load_pretrained(str(folder), torch.float32).named_parameters())
    torch.testing.assert_close(read_all(folder), expected, rtol=0, atol=0)


@pytest.mark.parametrize(("lost", "left"), [("experts.2.up_proj", 5), ("up_proj", 0)])
def test_experts_that_the_files_lack_are_named(folder, lost, left):
    for file in weight_files(folder):
        rewrite(
            file,
            lambda tensors: {name: tensor for name, tensor in tensors.items() if lost not in name},
        )
    with pytest.raises(
        ValueError, match=f"have {left} tensors like .*up_proj.*layers.0.*has 6 experts"
    ):
        read_all(folder)


@pytest.mark.parametrize(
    ("used_gpus", "expected"),
    [(["4", "6"], "cuda:1"), (["4", "5", "6"], None), ([None, None], None)],
)
def test_the_built_in_sampler_takes_a_gpu_that_no_worker_has(monkeypatch, used_gpus, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    assert spare_gpu([DevicePlacement("node", gpu) for gpu in used_gpus]) == expected
