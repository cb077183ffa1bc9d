"""The peer for a GRPO step: TRL's `GRPOTrainer`, with all that we do not do turned off."""

import gc
import math
import os
import tempfile
import time
from typing import Any

os.environ.update(HF_HUB_DISABLE_TELEMETRY="1")  # it is read on import

import datasets
import transformers
import trl

from benchmarks.measure.machine import wait_for_gpu
from benchmarks.models import Setup
from benchmarks.sides import grpo
from benchmarks.sides.plain import lora_config
from benchmarks.workloads import LEARNING_RATE, Rollout

_MICRO_BATCH = 4


class Trl(grpo.GrpoSide):
    def grpo_step(self, work: Rollout) -> tuple[float, int]:
        """Seconds and tokens."""
        gc.collect()  # the last run's model
        clock = _Clock()
        with tempfile.TemporaryDirectory() as output_dir:
            trainer = trl.GRPOTrainer(
                Setup(self.model, self.setup.device).load(),
                _rewards,
                self._config(work, output_dir),
                datasets.Dataset.from_list(grpo.rows(work)),
                processing_class=transformers.AutoTokenizer.from_pretrained(self.model),
                callbacks=[clock],
                peft_config=lora_config(),
            )
            trainer.remove_callback(transformers.PrinterCallback)
            trainer.train()
        metrics = trainer.state.log_history[0]
        grpo.check_step(work, tokens := round(metrics["num_tokens"]), metrics)
        return clock.seconds, tokens

    def _config(self, work: Rollout, output_dir: str) -> trl.GRPOConfig:
        samples, (device, _) = len(work.prompts) * work.samples, self.setup.place()
        micro_batch = math.gcd(samples, self.setup.micro_batch or _MICRO_BATCH)
        return trl.GRPOConfig(
            output_dir,
            max_steps=1,
            num_generations=work.samples,
            max_completion_length=work.max_tokens,
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=samples
            // micro_batch,  # all are still sampled as one batch
            learning_rate=LEARNING_RATE,
            lr_scheduler_type="constant",
            adam_beta2=0.95,
            optim="adamw_torch_fused",
            beta=0.0,  # so there is no reference model
            activation_checkpointing=False,
            pad_to_multiple_of=None,
            bf16=False,  # no autocasting: the model is in our dtype
            use_cpu=device.type == "cpu",
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )


class _Clock(transformers.TrainerCallback):
    def on_step_begin(self, *_: Any, **__: Any) -> None:
        wait_for_gpu()
        self._begun = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        wait_for_gpu()
        self.seconds = time.perf_counter() - self._begun


def _rewards(completions: list[list[dict[str, str]]], **_: Any) -> list[float]:
    return [grpo.reward(messages[-1]["content"]) for messages in completions]
