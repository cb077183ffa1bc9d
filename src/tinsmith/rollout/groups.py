"""Runs the attempts at a row, with a bound on how many are in each stage over all rows."""

import asyncio
from collections.abc import Sequence

from tinsmith.core.protocols import Tokenizer
from tinsmith.core.rows import Row
from tinsmith.core.sampling import Sample, SamplingParams
from tinsmith.core.service import Source
from tinsmith.core.tasks import all_of
from tinsmith.core.training import Array
from tinsmith.rollout.attempt import Attempt, Slots
from tinsmith.rollout.prompts import Prompter
from tinsmith.rollout.recorder import Recorder, Rollout
from tinsmith.rollout.settings import RolloutSettings
from tinsmith.rollout.trajectory import Failure, Group, Trajectory


class _Watched:
    """Remembers a fault of the sampler, which is the run's and not the rollout's, even if the rollout hides it."""

    def __init__(self, source: Source) -> None:
        self.fault: Exception | None = None
        self._source = source

    async def score(self, tokens: Array, last_n: int) -> Array:
        return await self._source.score(tokens, last_n)

    async def sample(self, prompt: Array, params: SamplingParams) -> Sample:
        try:
            return await self._source.sample(prompt, params)
        except Exception as error:
            self.fault = error
            raise


class Rollouts:
    def __init__(
        self, settings: RolloutSettings, rollout: Rollout, tokenizer: Tokenizer, context_length: int, base: Source
    ) -> None:
        """`base` has the weights of the base model."""
        self.settings = settings
        self._max_context = settings.context(context_length)
        self.prompter = Prompter(tokenizer, settings.chat_template_kwargs)
        self._rollout = rollout
        self._base = base
        bounds = settings.setup_concurrency, settings.concurrency, settings.grading_concurrency
        self._slots = Slots(*(asyncio.Semaphore(bound or settings.concurrency) for bound in bounds))

    async def group(self, row: Row, source: Source, seed: Sequence[int]) -> Group:
        attempts = range(self.settings.n_samples_per_prompt)
        outcomes = await all_of(self._attempt(row, source, (*seed, index)) for index in attempts)
        trajectories = [each for each in outcomes if isinstance(each, Trajectory)]
        return Group(row, trajectories, [each for each in outcomes if isinstance(each, Failure)])

    async def _attempt(self, row: Row, source: Source, seed: Sequence[int]) -> Trajectory | Failure:
        attempt, watched, base = Attempt(self.settings.timeout, self._slots), _Watched(source), _Watched(self._base)
        policy = Recorder(watched, self.prompter, self.settings.sampling, self._max_context, seed, attempt, base)
        outcome = await attempt.run(lambda: self._rollout(row, policy))
        if fault := watched.fault or base.fault:
            raise fault
        return outcome
