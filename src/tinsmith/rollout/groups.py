"""Runs the attempts at a row, with a bound on how many are in each stage over all rows."""

import asyncio
import dataclasses
from collections.abc import Sequence

from tinsmith.core.protocols import Tokenizer
from tinsmith.core.rows import Row
from tinsmith.core.sampling import Sample, SamplingParams
from tinsmith.core.service import SamplingClient
from tinsmith.core.training import Array
from tinsmith.rollout.attempt import Attempt, StageSemaphores
from tinsmith.rollout.prompt_builder import PromptBuilder
from tinsmith.rollout.recorder import Recorder, Rollout
from tinsmith.rollout.settings import RolloutSettings
from tinsmith.rollout.trajectory import Failure, Group, Trajectory
from tinsmith.system.tasks import gather_or_cancel


class _Watched:
    """Remembers a fault of the sampler, which is the run's and not the rollout's, even if the rollout hides it."""

    def __init__(self, source: SamplingClient) -> None:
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


class RolloutRunner:
    def __init__(
        self,
        settings: RolloutSettings,
        rollout: Rollout,
        tokenizer: Tokenizer,
        context_length: int,
        base: SamplingClient,
    ) -> None:
        """`base` has the weights of the base model."""
        self.settings = settings
        self._max_context = settings.context(context_length)
        self.prompt_builder = PromptBuilder(tokenizer, settings.chat_template_kwargs)
        self._rollout = rollout
        self._base = base
        bounds = settings.setup_concurrency, settings.concurrency, settings.grading_concurrency
        self._slots = StageSemaphores(
            *(asyncio.Semaphore(bound or settings.concurrency) for bound in bounds)
        )

    async def group(self, row: Row, source: SamplingClient, seed: Sequence[int]) -> Group:
        attempts = range(self.settings.n_samples_per_prompt)
        outcomes = await gather_or_cancel(
            self._attempt(row, source, (*seed, index)) for index in attempts
        )
        trajectories = [each for each in outcomes if isinstance(each, Trajectory)]
        failures = [each if isinstance(each, Failure) else each.failure for each in outcomes]
        return Group(row, trajectories, [failure for failure in failures if failure])

    async def _attempt(
        self, row: Row, source: SamplingClient, seed: Sequence[int]
    ) -> Trajectory | Failure:
        attempt, watched, base = (
            Attempt(self.settings.timeout, self._slots),
            _Watched(source),
            _Watched(self._base),
        )
        policy = Recorder(
            watched,
            self.prompt_builder,
            self.settings.sampling,
            self._max_context,
            seed,
            attempt,
            base,
        )
        outcome = await attempt.run(lambda: self._rollout(row, policy))
        if fault := watched.fault or base.fault:
            raise fault
        return _after_failure(outcome, policy) if isinstance(outcome, Failure) else outcome


def _after_failure(failure: Failure, policy: Recorder) -> Trajectory | Failure:
    """Returns the trajectory that a failed attempt counts as, or the failure alone if the attempt is left out."""
    if not policy.graded and (failure.left_out or not policy.turns):
        return dataclasses.replace(failure, left_out=True)
    so_far = policy.trajectory_so_far()
    trajectory = dataclasses.replace(
        so_far,
        turns=list(so_far.turns),  # a rollout that has timed out may still add to its own lists
        messages=list(so_far.messages),
        failure=dataclasses.replace(failure, left_out=False),
    )
    if policy.graded:
        return trajectory
    return trajectory.as_wrong(
        min(policy.wrong_reward, trajectory.reward)
    )  # failing undoes no earlier penalty
