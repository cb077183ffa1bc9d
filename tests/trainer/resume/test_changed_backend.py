"""A run that moves between the PyTorch and JAX backends."""

import pytest
from safetensors.numpy import load_file

import tinsmith
from tests import needs
from tests.backends.torch.torch_helpers import assert_same_tensors


def test_a_run_that_changes_backend_both_ways_equals_one_that_does_not(
    model_folder, tmp_path, monkeypatch
):
    needs.modules("jax", "flax", "optax")
    from tinsmith.backends.jax.model_runner import ModelRunner

    steps_before = []
    adamw = ModelRunner.adamw
    monkeypatch.setattr(
        ModelRunner, "adamw", lambda *each: (steps_before.append(each[-2]), adamw(*each))
    )
    rows = [
        {"prompt": f"Count {index}", "completion": f"It is {index * index}"} for index in range(6)
    ]
    config = {
        "model": str(model_folder),
        "device": "cpu",
        "method": "sft",
        "batch_size": 2,
        "lora": {"rank": 4},
    }
    config |= {"data": {"train": rows}, "optimizer": {"learning_rate": 0.01, "eps": 1e-3}}
    whole = tinsmith.train(config, run_dir=tmp_path / "whole", steps=3)
    for steps, backend in enumerate(["torch", "jax", "torch"], 1):
        moved = tinsmith.train(config, run_dir=tmp_path / "moved", steps=steps, backend=backend)
    assert steps_before == [1]
    assert [row["loss"] for row in moved.metrics] == pytest.approx(
        [row["loss"] for row in whole.metrics], rel=1e-5
    )
    files = sorted(whole.checkpoint.glob("*.safetensors"))
    assert len(files) > 1  # the optimizer's too
    for file in files:
        assert_same_tensors(load_file(moved.checkpoint / file.name), load_file(file), 1e-4)
