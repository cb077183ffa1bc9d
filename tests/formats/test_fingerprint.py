"""A fingerprint tells base models apart by their weights, however those are stored."""

import json
import os

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

from tests import tiny
from tinsmith.formats.fingerprint import fingerprint_of, is_same_model


def fingerprint(model, folder, **options):
    model.save_pretrained(folder, **options)
    return fingerprint_of(str(folder))


@pytest.mark.parametrize("family", ["llama-wide", "qwen3_moe", "gpt2"])
def test_a_copy_in_another_dtype_or_in_shards_is_the_same_model(tmp_path, family):
    original = fingerprint(tiny.model(family), tmp_path / "original")
    assert fingerprint(tiny.model(family), tmp_path / "shards", max_shard_size="100KB") == original
    for dtype in (torch.bfloat16, torch.float16):
        narrow = fingerprint(tiny.model(family).to(dtype), tmp_path / str(dtype))
        assert is_same_model(original, narrow)
        for again in (torch.float32, torch.float16):
            assert is_same_model(
                narrow, fingerprint(tiny.model(family).to(dtype).to(again), tmp_path / "again")
            )


@pytest.mark.parametrize(("dtype", "change"), [(torch.float32, 1e-6), (torch.bfloat16, 1e-2)])
@pytest.mark.parametrize(
    "name", ["model.layers.1.self_attn.q_proj.weight", "model.norm.weight", "lm_head.weight"]
)
def test_a_small_change_to_one_tensor_makes_another_model(tmp_path, name, dtype, change):
    model = tiny.model("llama-wide").to(dtype)
    original = fingerprint(model, tmp_path / "original")
    model.get_parameter(name).data += change
    assert not is_same_model(original, fingerprint(model, tmp_path / "tuned"))


def test_a_fingerprint_reads_little_of_a_large_model(tmp_path, monkeypatch):
    size = 10**8
    header = {
        f"w{n}": {"dtype": "BF16", "data_offsets": [n * size, (n + 1) * size]} for n in range(600)
    }
    text = json.dumps(header).encode()
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + 600 * size)
    lengths = []
    pread = os.pread

    def counting_pread(descriptor, length, offset):
        lengths.append(length)
        return pread(descriptor, length, offset)

    monkeypatch.setattr(os, "pread", counting_pread)
    assert fingerprint_of(str(tmp_path))
    assert 0 < sum(lengths) < 10**7
    (tmp_path / "model.safetensors").unlink()


def test_the_fingerprint_that_checkpoints_store_stays_the_same(tmp_path):
    values = np.arange(3_000_000, dtype=np.float32) / 70_001
    save_file(
        {"large": values, "small": values[:9], "packed": np.uint8([1, 2])},
        tmp_path / "model.safetensors",
    )
    assert fingerprint_of(str(tmp_path)) == "b2d5ab9e31e8c039-65ed6a03d5dd7e38-0f4a4eef228f8e96"


def test_a_model_without_readable_weights_has_no_fingerprint(tmp_path):
    assert fingerprint_of("no-such-owner/no-such-model") is None
    assert fingerprint_of(str(tmp_path / "gone")) is None
    (tmp_path / "model.safetensors").write_text("version https://git-lfs")
    assert fingerprint_of(str(tmp_path)) is None
