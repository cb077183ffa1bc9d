"""GRPO: sample a group of replies to each prompt, and move towards those that beat their group."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tinsmith.core.errors import UserError
from tinsmith.core.protocols import Service, Tokenizer
from tinsmith.core.sampling import Sample, SampleRequest, SamplingParams
from tinsmith.core.training import AdamParams, Array, Datum, LossSpec
from tinsmith.core.weights import Weights


@dataclass(frozen=True)
class Problem:
    question: str
    answer: str


@dataclass(frozen=True)
class Attempt:
    problem: Problem
    prompt: Array
    sample: Sample
    reply: str
    reward: float


@dataclass(frozen=True)
class Grpo:
    service: Service
    tokenizer: Tokenizer
    model_id: str
    reward: Callable[[Problem, str], float]
    group_size: int
    max_tokens: int
    adam: AdamParams

    async def step(self, problems: Sequence[Problem], rng: np.random.Generator) -> list[Attempt]:
        """One update, on policy. Returns the attempts that it learned from."""
        weights = await self.service.publish(self.model_id)
        seeded = [(each, SamplingParams(self.max_tokens, seed=int(rng.integers(2**63)))) for each in problems]
        groups = await asyncio.gather(*(self._attempt(weights, *pair, self.group_size) for pair in seeded))
        attempts = [attempt for group in groups for attempt in group]
        advantages = np.concatenate([group_advantages([each.reward for each in group]) for group in groups])
        tokens = sum(len(attempt.sample.tokens) for attempt in attempts)
        data = [
            to_datum(attempt.prompt, attempt.sample, advantage / tokens)
            for attempt, advantage in zip(attempts, advantages, strict=True)
            if advantage
        ]
        if data:
            await self.service.run_pass(self.model_id, data, LossSpec("importance_sampling"), backward=True)
            if not np.isfinite((await self.service.optim_step(self.model_id, self.adam)).grad_norm):
                raise UserError("the gradient is not finite: training has diverged")
        return attempts

    async def evaluate(self, problems: Sequence[Problem]) -> list[Attempt]:
        """One greedy attempt at each problem."""
        weights, greedy = await self.service.publish(self.model_id), SamplingParams(self.max_tokens, temperature=0)
        groups = await asyncio.gather(*(self._attempt(weights, problem, greedy, 1) for problem in problems))
        return [attempt for (attempt,) in groups]

    async def _attempt(self, weights: Weights, problem: Problem, params: SamplingParams, count: int) -> list[Attempt]:
        prompt = np.array(self.tokenizer.encode_chat([{"role": "user", "content": problem.question}]))
        attempts = []
        for sample in (await self.service.sample(weights, SampleRequest(prompt, params, count))).samples:
            reply = self.tokenizer.decode(sample.tokens.tolist(), special=False)
            attempts.append(Attempt(problem, prompt, sample, reply, self.reward(problem, reply)))
        return attempts


def group_advantages(rewards: Sequence[float]) -> Array:
    """Each reward in standard deviations from its group's mean. Equal rewards give exactly zero."""
    values = np.array(rewards, np.float64)
    if values.min() == values.max():
        return np.zeros(len(values))
    advantages: Array = (values - values.mean()) / (values.std(ddof=1) + 1e-6)
    return advantages


def to_datum(prompt: Array, sample: Sample, advantage: float) -> Datum:
    tokens, unscored = np.concatenate([prompt, sample.tokens]), np.zeros(len(prompt) - 1)
    inputs = {
        "target_tokens": tokens[1:],
        "logprobs": np.concatenate([unscored, sample.logprobs]),
        "advantages": np.concatenate([unscored, np.full(len(sample.tokens), advantage)]),
    }
    return Datum(tokens[:-1], inputs)
