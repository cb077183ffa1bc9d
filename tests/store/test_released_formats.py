"""Everything that an earlier release stored still opens.

The old formats are spelled out here, so that no change to the writer can change them too.
"""

import asyncio
import contextlib
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.store.helpers import RELEASED, load_released_database
from tinsmith.core.checkpoints import CheckpointPath
from tinsmith.core.weights import ModelSpec
from tinsmith.store.checkpoints.files import read_checkpoint
from tinsmith.store.checkpoints.pointer import read_pointer
from tinsmith.store.db import migrations
from tinsmith.store.keys import KeyStore
from tinsmith.store.store import Store

SPEC_1 = '{"rank": 2, "seed": 5, "train_attn": true, "train_mlp": false, "train_unembed": true}'
MANIFEST_1 = f"""{{
  "format_version": 1, "base_model": "org/base", "spec": {SPEC_1}, "optimizer_steps": 7,
  "path": "tinker://s:train:0/weights/best"
}}"""
MANIFEST_2 = """{
  "format_version": 2, "base_model": "org/base", "optimizer_steps": 7, "path": null,
  "expert_stacks": %s,
  "spec": {
    "rank": %d, "seed": 5, "train_attn": true, "train_mlp": true, "train_unembed": true,
    "value_head": true, "modules": %s
  }
}"""
MANIFEST_4 = """{
  "format_version": 4, "base_model": "org/base", "optimizer_steps": 7, "path": null,
  "expert_stacks": [], "text_names": false, "base_quantization": "nf4", "base_fingerprint": "-a-b",
  "spec": {
    "rank": 4, "seed": 5, "train_attn": true, "train_mlp": false, "train_unembed": false,
    "value_head": true, "modules": ["m.q"], "alpha": 6.0, "use_rslora": true,
    "target_modules": %s
  }
}"""
VALUE_HEAD = {"value_head.weight": np.float32([[8, 9]]), "value_head.bias": np.float32([10])}


def test_every_revision_of_the_database_has_its_fixture():
    revisions = (Path(migrations.__path__[0]) / "versions").glob("[0-9]*.py")
    assert {file.name[:4] for file in revisions} == {file.stem for file in RELEASED.glob("*.sql")}


@pytest.mark.parametrize("revision", sorted(int(file.stem) for file in RELEASED.glob("*.sql")))
def test_each_revision_opens_with_a_checkpoint_of_format_1(tmp_path, database_url, revision):
    folder = tmp_path / "checkpoints" / "abc"
    name = "lm_head.lora_A.weight"
    array = np.float32([[1], [2]])
    folder.mkdir(parents=True)
    (folder / "tinsmith.json").write_text(MANIFEST_1)
    save_file({f"base_model.model.{name}": array}, folder / "adapter_model.safetensors")
    save_file(
        {f"exp_avg.{name}": 10 * array, f"exp_avg_sq.{name}": 100 * array},
        folder / "optimizer.safetensors",
    )
    load_released_database(database_url, revision)

    owner = "ada" if revision >= 3 else "local"
    with contextlib.closing(Store(tmp_path, database_url=database_url)) as store:
        path = CheckpointPath.parse("tinker://s:train:0/weights/best")
        checkpoint = asyncio.run(store.find(path))
        state = asyncio.run(store.read(checkpoint, optimizer=True))
        session = asyncio.run(store.records.session("s"))
        (run,), _ = asyncio.run(store.records.runs(owner, 10, 0, "p"))
        _, samplers = asyncio.run(store.records.run_and_sampler_ids("s"))
    assert (session.display_name, session.finished, session.owner) == ("café", True, owner)
    assert run.metadata == {"a": "b"}
    assert (checkpoint.base_model, checkpoint.project) == ("org/base", "p")
    assert (checkpoint.size_bytes, checkpoint.encrypted) == (5 * 10**9, False)
    added_in_2 = (checkpoint.public, run.last_request_at, session.finish_reason, samplers)
    if revision >= 2:
        assert added_in_2 == (True, 4, "success", ["s:sample:0"])
    else:
        assert added_in_2 == (False, 2, None, [])
    assert checkpoint.spec == state.weights.spec == ModelSpec(rank=2, seed=5, train_mlp=False)
    assert state.weights.spec.scale == 16  # Earlier releases had an alpha of 32.
    assert state.weights.tensors[name].tolist() == [[1], [2]]
    assert state.optimizer.exp_avg[name].tolist() == [[10], [20]]
    assert state.optimizer.exp_avg_sq[name].tolist() == [[100], [200]]
    assert state.optimizer.steps == 7


def read_stored(folder, manifest, file, stored, tensors):
    """Writes a critic's checkpoint, checks that it reads as `tensors`, and returns its spec."""
    (folder / "tinsmith.json").write_text(manifest)
    save_file(stored, folder / file)
    save_file(VALUE_HEAD, folder / "value_head.safetensors")
    tensors = tensors | VALUE_HEAD
    scales = {"exp_avg": 10, "exp_avg_sq": 100, "gradient": -1}
    moments = {
        f"{part}.{name}": scale * tensors[name]
        for part, scale in scales.items()
        for name in tensors
    }
    save_file(moments, folder / "optimizer.safetensors")

    state = read_checkpoint(folder, optimizer=True)
    parts = (
        state.weights.tensors,
        state.optimizer.exp_avg,
        state.optimizer.exp_avg_sq,
        state.gradient,
    )
    for part, scale in zip(parts, (1, *scales.values()), strict=True):
        assert {name: part[name].tolist() for name in part} == {
            n: (scale * tensors[n]).tolist() for n in tensors
        }
    assert state.optimizer.steps == 7
    return state.weights.spec


def test_format_2_opens_with_experts(tmp_path):
    stacks = '["m.experts.down_proj", "m.experts.gate_up_proj"]'
    stored = {
        "base_model.model.m.experts.base_layer.lora_A.weight": np.float32([[1], [2], [3], [4]]),
        "base_model.model.m.experts.base_layer.lora_B.weight": np.float32([[1, 2, 3, 4]]),
        "base_model.model.m.experts.lora_A.weight": np.float32([[5], [6], [7], [8]]),
        "base_model.model.m.experts.lora_B.weight": np.float32([[5, 6, 7, 8]]),
    }
    tensors = {
        "m.experts.gate_up_proj.lora_A.weight": np.float32([[[1], [2]], [[3], [4]]]),
        "m.experts.gate_up_proj.lora_B.weight": np.float32([[[1, 3]], [[2, 4]]]),
        "m.experts.down_proj.lora_A.weight": np.float32([[[5], [6]], [[7], [8]]]),
        "m.experts.down_proj.lora_B.weight": np.float32([[[5, 7]], [[6, 8]]]),
    }
    spec = read_stored(
        tmp_path, MANIFEST_2 % (stacks, 2, stacks), "adapter_model.safetensors", stored, tensors
    )
    assert spec == ModelSpec(
        2, 5, value_head=True, modules=("m.experts.down_proj", "m.experts.gate_up_proj")
    )


def test_format_2_opens_with_full_fine_tuning(tmp_path):
    tensors = {"model.norm.weight": np.float32([1, 2])}
    spec = read_stored(
        tmp_path, MANIFEST_2 % ("[]", 0, "null"), "model.safetensors", tensors, tensors
    )
    assert spec == ModelSpec(0, 5, value_head=True)


@pytest.mark.parametrize(
    ("version", "stored"),
    [
        ('"format_version": 1', "model.language_model.layers.0.q"),
        ('"format_version": 2', "model.language_model.layers.0.q"),
        ('"format_version": 3, "text_names": true', "model.layers.0.q"),
    ],
)
def test_a_vision_models_adapter_opens_under_the_vision_models_names(tmp_path, version, stored):
    (tmp_path / "tinsmith.json").write_text(MANIFEST_1.replace('"format_version": 1', version))
    factors = {
        f"base_model.model.{name}.lora_A.weight": np.float32([[1], [2]])
        for name in (stored, "lm_head")
    }
    save_file(factors, tmp_path / "adapter_model.safetensors")
    assert read_checkpoint(tmp_path, optimizer=False).weights.modules == {
        "model.language_model.layers.0.q",
        "lm_head",
    }


@pytest.mark.parametrize(("stored", "targets"), [('["q"]', ("q",)), ('".*q"', ".*q")])
def test_format_4_opens_with_its_scale_targets_and_quantization(tmp_path, stored, targets):
    tensors = {"m.q.lora_A.weight": np.float32([[1], [2], [3], [4]])}
    factors = {f"base_model.model.{name}": array for name, array in tensors.items()}
    spec = read_stored(tmp_path, MANIFEST_4 % stored, "adapter_model.safetensors", factors, tensors)
    assert (spec.scale, spec.modules, spec.target_modules) == (3, ("m.q",), targets)
    assert read_checkpoint(tmp_path, optimizer=False).weights.base_quantization == "nf4"


def test_a_pointer_of_format_1_opens(tmp_path):
    (tmp_path / "tinker.json").write_text(
        '{"format_version": 1, "path": "tinker://s:train:0/weights/best", "server": "http://a", '
        f'"base_model": "org/base", "spec": {SPEC_1}}}'
    )
    assert read_pointer(tmp_path).spec == ModelSpec(2, 5, train_mlp=False, alpha=32)


def test_keys_of_format_1_still_work(tmp_path):
    (tmp_path / "keys.json").write_text(
        '{"format_version": 1, "keys": [{"id": 1, "user": "team-a", "created_at": 1.0, '
        '"revoked_at": null, "sha256": '
        '"badacc43cf9ff8676d56417a62fbc77e114f13d79bf4f885fd27417387605a15"}]}'
    )
    assert KeyStore(tmp_path).find("tml-example").user == "team-a"
