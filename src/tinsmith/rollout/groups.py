"""Runs groups of attempts, with a limit on how many attempts of all groups are in each stage."""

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


class _ErrorTrackingClient:
    """A `SamplingClient` that remembers a sampling error, even if the rollout swallows it.

    Such an error must stop the run, and not merely fail one attempt.
    """

    def __init__(self, client: SamplingClient) -> None:
        self.error: Exception | None = None
        self._client = client

    async def score(self, tokens: Array, last_n: int) -> Array:
        return await self._client.score(tokens, last_n)

    async def sample(self, prompt: Array, params: SamplingParams) -> Sample:
        try:
            return await self._client.sample(prompt, params)
        except Exception as error:
            self.error = error
            raise


class RolloutRunner:
    """Runs a `Rollout` several times for each row. `base_client` samples from the base model."""

    def __init__(
        self,
        settings: RolloutSettings,
        rollout: Rollout,
        tokenizer: Tokenizer,
        context_length: int,
        base_client: SamplingClient,
    ) -> None:
        self.settings = settings
        self._max_context = settings.context(context_length)
        self.prompt_builder = PromptBuilder(tokenizer, settings.chat_template_kwargs)
        self._rollout = rollout
        self._base_client = base_client
        self._stages = StageSemaphores(
            setup=asyncio.Semaphore(settings.setup_concurrency or settings.concurrency),
            generation=asyncio.Semaphore(settings.concurrency),
            grading=asyncio.Semaphore(settings.grading_concurrency or settings.concurrency),
        )

    async def group(self, row: Row, sampling_client: SamplingClient, seed: Sequence[int]) -> Group:
        """Runs all the attempts at a row concurrently. Each one's seed is `seed` and its index."""
        outcomes = await gather_or_cancel(
            self._run_attempt(row, sampling_client, (*seed, index))
            for index in range(self.settings.n_samples_per_prompt)
        )
        trajectories = []
        failures = []
        for outcome in outcomes:
            if isinstance(outcome, Failure):
                failures.append(outcome)
                continue
            trajectories.append(outcome)
            if outcome.failure:
                failures.append(outcome.failure)
        return Group(row, trajectories, failures)

    async def _run_attempt(
        self, row: Row, sampling_client: SamplingClient, seed: Sequence[int]
    ) -> Trajectory | Failure:
        attempt = Attempt(self.settings.timeout, self._stages)
        client = _ErrorTrackingClient(sampling_client)
        base_client = _ErrorTrackingClient(self._base_client)
        policy = Recorder(
            client,
            self.prompt_builder,
            self.settings.sampling,
            self._max_context,
            seed,
            attempt,
            base_client,
        )
        outcome = await attempt.run(lambda: self._rollout(row, policy))
        sampling_error = client.error or base_client.error
        if sampling_error:
            raise sampling_error
        return _resolve_failure(outcome, policy) if isinstance(outcome, Failure) else outcome


def _resolve_failure(failure: Failure, policy: Recorder) -> Trajectory | Failure:
    """Returns the trajectory that a failed attempt counts as, or the failure if it is left out."""
    if not policy.graded and (failure.left_out or not policy.turns):
        return dataclasses.replace(failure, left_out=True)
    partial = policy.trajectory_so_far()
    # The lists are copied, because a rollout that has timed out may still append to its own.
    trajectory = dataclasses.replace(
        partial,
        turns=list(partial.turns),
        messages=list(partial.messages),
        failure=dataclasses.replace(failure, left_out=False),
    )
    if policy.graded:
        return trajectory
    # Failing must not undo a penalty from an earlier turn.
    return trajectory.as_wrong(min(policy.wrong_reward, trajectory.reward))
