"""The demo's run, as a config."""

from typing import Any

import numpy as np

from tinsmith.trainer import parcels

_PROMPTS_PER_STEP = 8
_HELD_OUT_PROBLEMS = 60


def demo_config(steps: int, seed: int) -> dict[str, Any]:
    rng = np.random.default_rng(seed)
    return {
        "steps": steps,
        "seed": seed,
        "batch_size": _PROMPTS_PER_STEP,
        "lora": {"rank": 16},
        "eval": {
            "data": parcels.make_rows(_HELD_OUT_PROBLEMS, rng, held_out=True),
            "pass_threshold": 1,
        },
        "data": {
            "train": parcels.make_rows(steps * _PROMPTS_PER_STEP, rng, held_out=False),
            "shuffle": False,
        },
        "environment": {"reward": parcels.reward},
        "rollout": {"n_samples_per_prompt": 8, "max_tokens": 12},
        "optimizer": {"learning_rate": 4e-4},
        "checkpoints": {"interval": steps},
    }
