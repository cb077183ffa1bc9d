"""The demo run: measure, train by GRPO, and measure again."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from tinsmith.core.protocols import Service, Tokenizer
from tinsmith.core.training import AdamParams
from tinsmith.core.weights import ModelSpec, Weights
from tinsmith.trainer import parcels
from tinsmith.trainer.grpo import Attempt, Grpo

_MODEL_ID = "demo"
_PROMPTS_PER_STEP = 8
_HELD_OUT_PROBLEMS = 60


class Observer(Protocol):
    def evaluated(self, attempts: Sequence[Attempt], *, trained: bool) -> None: ...

    def stepped(self, step: int, attempts: Sequence[Attempt]) -> None: ...


async def run_demo(service: Service, tokenizer: Tokenizer, steps: int, seed: int, observer: Observer) -> Weights:
    # The output head is left alone, so that the adapter can also be merged into a model with tied embeddings.
    await service.create_model(_MODEL_ID, ModelSpec(rank=16, seed=seed, train_unembed=False))
    adam = AdamParams(learning_rate=4e-4, grad_clip_norm=1.0)
    grpo = Grpo(service, tokenizer, _MODEL_ID, parcels.reward, group_size=8, max_tokens=12, adam=adam)
    rng = np.random.default_rng(seed)
    held_out = parcels.make_problems(_HELD_OUT_PROBLEMS, rng, held_out=True)

    observer.evaluated(await grpo.evaluate(held_out), trained=False)
    for step in range(1, steps + 1):
        observer.stepped(step, await grpo.step(parcels.make_problems(_PROMPTS_PER_STEP, rng, held_out=False), rng))
    observer.evaluated(await grpo.evaluate(held_out), trained=True)
    return await service.publish(_MODEL_ID)


def accuracy(attempts: Sequence[Attempt]) -> float:
    return sum(parcels.is_correct(attempt.problem, attempt.reply) for attempt in attempts) / len(attempts)
