"""Fingerprints of base models, and checksums of our own files."""

import json
import os
import shutil

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

from tests import tiny
from tests.store.test_checkpoint_files import LINEAR, VALUE, random_state
from tinsmith.core.weights import ModelSpec
from tinsmith.formats import checksums
from tinsmith.formats.checksums import DamagedError
from tinsmith.formats.fingerprint import fingerprint_of, is_same_model
from tinsmith.store.checkpoints import copying
from tinsmith.store.checkpoints.files import read_checkpoint, write_checkpoint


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
    monkeypatch.setattr(
        os, "pread", lambda file, length, at: lengths.append(length) or pread(file, length, at)
    )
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
    assert (
        fingerprint_of("no-such-owner/no-such-model")
        is fingerprint_of(str(tmp_path / "gone"))
        is None
    )
    (tmp_path / "model.safetensors").write_text("version https://git-lfs")
    assert fingerprint_of(str(tmp_path)) is None


@pytest.mark.parametrize("rank", [0, 2])
def test_any_changed_byte_of_a_checkpoints_tensors_is_noticed(tmp_path, rank):
    write_checkpoint(
        tmp_path / "saved", "base", random_state(ModelSpec(rank, value_head=True), LINEAR | VALUE)
    )
    for file in (tmp_path / "saved").glob("*.safetensors"):
        whole = file.read_bytes()
        for place in np.linspace(0, len(whole) - 1, 40, dtype=int):
            if (
                not whole[:place]
                .rstrip(b"0123456789abcdef")
                .endswith(f'{checksums.KEY}":"'.encode())
            ):
                file.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
                with pytest.raises(DamagedError, match=f"{file.name} (is damaged|cannot be read)"):
                    read_checkpoint(tmp_path / "saved", optimizer=True)
        file.write_bytes(whole)
    assert read_checkpoint(tmp_path / "saved", optimizer=True).optimizer.steps == 3


def test_a_whole_file_of_another_checkpoint_is_noticed_and_spoils_only_what_reads_it(tmp_path):
    write_checkpoint(tmp_path / "saved", "base", random_state(ModelSpec(2), LINEAR))
    write_checkpoint(tmp_path / "other", "base", random_state(ModelSpec(2), VALUE | LINEAR))
    shutil.copy(tmp_path / "other" / "optimizer.safetensors", tmp_path / "saved")
    with pytest.raises(DamagedError, match=r"optimizer\.safetensors is damaged"):
        read_checkpoint(tmp_path / "saved", optimizer=True)
    copying.duplicate(tmp_path / "saved", tmp_path / "weights", None, optimizer=False)
    for name in ("saved", "weights"):
        assert read_checkpoint(tmp_path / name, optimizer=False).weights.modules == {"layer"}
