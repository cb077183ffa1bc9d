"""Our side of a GRPO step: `tinsmith.train`, in process."""

import tempfile

import tinsmith
from benchmarks.sides import grpo
from benchmarks.workloads import LEARNING_RATE, RANK, Rollout


class Trainer(grpo.GrpoSide):
    def grpo_step(self, work: Rollout) -> tuple[float, int]:
        """Seconds and tokens."""
        config = {
            "model": self.model,
            "device": self.setup.device,
            "backend": self.setup.backend,
            "backend_config": self.setup.settings,
            "steps": 1,
            "batch_size": len(work.prompts),
            "lora": {"rank": RANK},
            "data": {"train": grpo.rows(work)},
            "environment": {"reward": _reward},
            "rollout": {"n_samples_per_prompt": work.samples, "max_tokens": work.max_tokens},
            "optimizer": {"learning_rate": LEARNING_RATE},
        }
        with tempfile.TemporaryDirectory() as run_dir:
            (metrics,) = tinsmith.train(config, run_dir=run_dir, progress=False).metrics
        samples = (metrics["groups/trained"] - metrics["groups/constant"]) * work.samples - metrics[
            "rollouts/failed"
        ]
        tokens = round(samples * (metrics["length/prompt"] + metrics["length/mean"]))
        grpo.check_step(work, tokens, metrics)
        return metrics["time/step"], tokens


def _reward(reply: str, row: object) -> float:
    return grpo.reward(reply)
