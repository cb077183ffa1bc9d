import pytest

from tests.trainer import user_code


@pytest.fixture
def config(model_folder, tmp_path):
    """A short GRPO run on the tiny model."""
    return {
        "model": str(model_folder),
        "device": "cpu",
        "run_dir": str(tmp_path / "run"),
        "steps": 4,
        "batch_size": 2,
        "lora": {"rank": 4, "train_unembed": True},
        "data": {"train": user_code.ROWS, "shuffle": False},
        "environment": {"reward": "tests.trainer.user_code:letters"},
        "rollout": {"n_samples_per_prompt": 4, "max_tokens": 6},
        "optimizer": {"learning_rate": 0.02},
    }
