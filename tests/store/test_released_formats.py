"""Data folders as each release wrote them, spelled out so that no change to the writer can change them too."""

import asyncio
import contextlib
import sqlite3

import numpy as np
from safetensors.numpy import save_file

from tinsmith.core.checkpoints import CheckpointPath
from tinsmith.core.weights import ModelSpec
from tinsmith.store import Store
from tinsmith.store.files import read_checkpoint

SPEC_1 = '{"rank": 2, "seed": 5, "train_attn": true, "train_mlp": false, "train_unembed": true}'
MANIFEST_1 = f"""{{
  "format_version": 1, "base_model": "org/base", "spec": {SPEC_1}, "optimizer_steps": 7,
  "path": "tinker://s:train:0/weights/best"
}}"""
DATABASE_1 = f"""
CREATE TABLE alembic_version (version_num VARCHAR(32) NOT NULL PRIMARY KEY);
CREATE TABLE sessions (
    id VARCHAR NOT NULL PRIMARY KEY, details JSON NOT NULL, created_at DOUBLE NOT NULL, finished_at DOUBLE
);
CREATE TABLE runs (
    id VARCHAR NOT NULL PRIMARY KEY, session_id VARCHAR NOT NULL REFERENCES sessions (id), base_model VARCHAR NOT NULL,
    spec JSON NOT NULL, user_metadata JSON NOT NULL, created_at DOUBLE NOT NULL
);
CREATE TABLE checkpoints (
    id VARCHAR NOT NULL PRIMARY KEY, run_id VARCHAR NOT NULL REFERENCES runs (id), kind VARCHAR NOT NULL,
    name VARCHAR NOT NULL, size_bytes BIGINT NOT NULL, user_metadata JSON NOT NULL, created_at DOUBLE NOT NULL,
    expires_at DOUBLE, CONSTRAINT checkpoint_path UNIQUE (run_id, kind, name)
);
INSERT INTO alembic_version VALUES ('0001');
INSERT INTO sessions VALUES ('s', '{{"tags": []}}', 1.0, NULL);
INSERT INTO runs VALUES ('s:train:0', 's', 'org/base', '{SPEC_1}', '{{}}', 2.0);
INSERT INTO checkpoints VALUES ('abc', 's:train:0', 'weights', 'best', 100, '{{}}', 3.0, NULL);
"""
MANIFEST_2 = """{
  "format_version": 2, "base_model": "org/base", "optimizer_steps": 7, "path": null, "expert_stacks": %s,
  "spec": {
    "rank": %d, "seed": 5, "train_attn": true, "train_mlp": true, "train_unembed": true, "value_head": true,
    "modules": %s
  }
}"""
VALUE_HEAD = {"value_head.weight": np.float32([[8, 9]]), "value_head.bias": np.float32([10])}


def test_format_1_opens_whole(tmp_path):
    folder, name, array = tmp_path / "checkpoints" / "abc", "lm_head.lora_A.weight", np.float32([[1], [2]])
    folder.mkdir(parents=True)
    (folder / "tinsmith.json").write_text(MANIFEST_1)
    save_file({f"base_model.model.{name}": array}, folder / "adapter_model.safetensors")
    save_file({f"exp_avg.{name}": 10 * array, f"exp_avg_sq.{name}": 100 * array}, folder / "optimizer.safetensors")
    with contextlib.closing(sqlite3.connect(tmp_path / "tinsmith.db")) as connection:
        connection.executescript(DATABASE_1)

    path = CheckpointPath.parse("tinker://s:train:0/weights/best")
    with contextlib.closing(Store(tmp_path)) as store:
        found, state = asyncio.run(store.find(path)), asyncio.run(store.load(path, optimizer=True))
    assert (found.base_model, state.optimizer.steps) == ("org/base", 7)
    assert found.spec == state.weights.spec == ModelSpec(rank=2, seed=5, train_mlp=False)
    parts = state.weights.tensors, state.optimizer.exp_avg, state.optimizer.exp_avg_sq
    assert [part[name].ravel().tolist() for part in parts] == [[1, 2], [10, 20], [100, 200]]


def read_format_2(folder, manifest, file, stored, tensors):
    (folder / "tinsmith.json").write_text(manifest)
    save_file(stored, folder / file)
    save_file(VALUE_HEAD, folder / "value_head.safetensors")
    tensors = tensors | VALUE_HEAD
    scales = {"exp_avg": 10, "exp_avg_sq": 100, "gradient": -1}
    moments = {f"{part}.{name}": scale * tensors[name] for part, scale in scales.items() for name in tensors}
    save_file(moments, folder / "optimizer.safetensors")

    state = read_checkpoint(folder, optimizer=True)
    parts = state.weights.tensors, state.optimizer.exp_avg, state.optimizer.exp_avg_sq, state.gradient
    for part, scale in zip(parts, (1, *scales.values()), strict=True):
        assert {name: part[name].tolist() for name in part} == {n: (scale * tensors[n]).tolist() for n in tensors}
    assert state.optimizer.steps == 7
    return state.weights.spec


def test_format_2_opens_whole_with_experts(tmp_path):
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
    spec = read_format_2(tmp_path, MANIFEST_2 % (stacks, 2, stacks), "adapter_model.safetensors", stored, tensors)
    assert spec == ModelSpec(2, 5, value_head=True, modules=("m.experts.down_proj", "m.experts.gate_up_proj"))


def test_format_2_opens_whole_with_full_fine_tuning(tmp_path):
    tensors = {"model.norm.weight": np.float32([1, 2])}
    spec = read_format_2(tmp_path, MANIFEST_2 % ("[]", 0, "null"), "model.safetensors", tensors, tensors)
    assert spec == ModelSpec(0, 5, value_head=True)
