"""RL as a `Method`: a rollout buffer samples groups, and an updater learns from them."""

import contextlib
import functools
import logging
import statistics
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tinsmith.core.rows import Row
from tinsmith.core.service import SamplingClient, Service, TrainingClient
from tinsmith.rollout.groups import RolloutRunner
from tinsmith.rollout.trajectory import Group, Trajectory
from tinsmith.store.run_folder.folder import RunFolder
from tinsmith.store.run_folder.layout import find_policy
from tinsmith.store.run_folder.state import RewardRecord
from tinsmith.trainer import evaluation
from tinsmith.trainer.algorithms.objective import LossInputs
from tinsmith.trainer.algorithms.update import Updater
from tinsmith.trainer.config.schema import Config
from tinsmith.trainer.data.lengths import drop_long_rows, length_limit
from tinsmith.trainer.data.stream import RowStream
from tinsmith.trainer.failures import log_failures
from tinsmith.trainer.loop import Method, MetricsReport, PendingUpdate, open_training_client
from tinsmith.trainer.methods.rollout_buffer import RolloutBatch, RolloutBuffer
from tinsmith.trainer.preflight import PreflightResult
from tinsmith.trainer.resume.starting_points import trained_roles
from tinsmith.trainer.rewards import load_reward_record
from tinsmith.trainer.tracking.trajectory_log import trajectory_records

logger = logging.getLogger(__name__)

# Each use of randomness adds its own number to the run's seed, so that they are independent.
_SAMPLING_STREAM = 0
_EVALUATION_STREAM = 1
_MINIBATCH_STREAM = 2


class _Evaluator:
    """Rolls a policy out on the held-out rows."""

    def __init__(
        self, config: Config, checked: PreflightResult, service: Service, base: SamplingClient
    ) -> None:
        assert checked.agent
        context_length = service.info.context_length
        settings = config.eval.rollout_settings(config.rollout)
        self._runner = RolloutRunner(
            settings, checked.agent, service.tokenizer, context_length, base
        )
        sources = checked.data.eval
        kept_sources = drop_long_rows(config, "eval.data", sources, context_length)
        self._rows: Sequence[Row] = [row for rows in kept_sources for row in rows]
        max_length, _ = length_limit(config, "eval.data", context_length)
        self._dropped_rows = [
            row.item for rows in sources for row in rows if row.length > max_length
        ]
        self._config = config
        self._tokenizer = service.tokenizer
        self._has_explained_pass_rate = False

    async def evaluate(
        self, policy: SamplingClient, record: RewardRecord, *, during_training: bool
    ) -> MetricsReport:
        """Returns the policy's metrics and replies. The same seeds are used every time."""
        metrics, groups = await evaluation.evaluate(
            self._runner,
            self._rows,
            policy,
            (self._config.seed, _EVALUATION_STREAM),
            dropped=self._dropped_rows,
            pass_threshold=self._config.eval.pass_threshold,
            record=record,
            during_training=during_training,
        )
        log_failures(groups, "The evaluation")
        has_pass_rate = f"eval/{evaluation.OVERALL}/pass@1" in metrics
        if not has_pass_rate and not self._has_explained_pass_rate:
            logger.info(
                "pass@k needs a built-in environment, a reward of 0 or 1, or eval.pass_threshold."
            )
            self._has_explained_pass_rate = True
        records: list[dict[str, Any]] = []
        for index, group in enumerate(groups):
            records += trajectory_records(group, self._tokenizer, None, row=index)
        return MetricsReport(metrics, records)


@dataclass
class _RlMethod:
    """Implements `Method`. The rollouts of a step sample from the policy's latest weights."""

    config: Config
    service: Service
    training_clients: dict[str, TrainingClient]
    updater: Updater
    runner: RolloutRunner
    stream: RowStream[Row]
    evaluator: _Evaluator
    rows_consumed: int
    rewards: RewardRecord

    def __post_init__(self) -> None:
        algorithm = self.config.algorithm
        self.steps = self.stream.steps
        self.buffer = RolloutBuffer(
            sample_group=self._sample_group,
            keeps_group=algorithm.keeps_group,
            batch_size=self.config.batch_size,
            max_staleness=self.config.max_staleness,
            max_sample_batches=algorithm.dynamic_sampling.max_sample_batches,
            steps=self.steps,
            next_row_index=self.rows_consumed,
            rewards=self.rewards,
        )
        self._published_version: int | None = None

    async def next_update(self, completed_steps: int) -> PendingUpdate:
        start_time = time.perf_counter()
        await self._publish_weights(completed_steps)
        publish_time = time.perf_counter()
        batch = await self.buffer.next_batch(completed_steps)
        timings = {
            "time/publish": publish_time - start_time,
            "time/sample": time.perf_counter() - publish_time,
        }
        return functools.partial(self._update, completed_steps, batch, timings)

    async def evaluate(self, completed_steps: int) -> MetricsReport:
        await self._publish_weights(completed_steps)
        return await self.evaluator.evaluate(
            self._sampling_client, self.rewards, during_training=True
        )

    async def _publish_weights(self, version: int) -> None:
        """Makes rollouts sample from the policy's current weights, unless they already do."""
        if self._published_version != version:
            policy = self.training_clients["policy"]
            self._sampling_client = await policy.publish(in_flight=self.config.max_staleness > 0)
            self._published_version = version

    async def _sample_group(self, row_index: int) -> Group:
        seed = (self.config.seed, _SAMPLING_STREAM, row_index)
        return await self.runner.group(self.stream[row_index], self._sampling_client, seed)

    async def _update(
        self, completed_steps: int, batch: RolloutBatch, timings: dict[str, float]
    ) -> MetricsReport:
        config = self.config
        self._log_warnings(completed_steps + 1, batch)
        adam = config.optimizer.adam(completed_steps, self.steps)
        critic_adam = None
        if "critic" in self.training_clients:
            critic_adam = config.critic.adam(completed_steps, self.steps)
        rng = np.random.default_rng([config.seed, _MINIBATCH_STREAM, completed_steps])
        groups = [each.group for each in batch.trained]
        update_metrics, loss_inputs = await self.updater.update(groups, adam, critic_adam, rng)
        self.rows_consumed += len(batch.sampled)
        self.rewards = batch.rewards

        metrics = {
            **_batch_metrics(batch, completed_steps),
            "epoch": self.rows_consumed / self.stream.rows_per_epoch,
            "learning_rate": adam.learning_rate,
            **update_metrics,
            **timings,
        }
        if not config.save_trajectories:
            return MetricsReport(metrics)
        return MetricsReport(metrics, self._records(batch, completed_steps, loss_inputs))

    def _log_warnings(self, step: int, batch: RolloutBatch) -> None:
        log_failures([each.group for each in batch.sampled], f"Step {step}")
        is_short = len(batch.trained) < self.config.batch_size
        if self.config.algorithm.dynamic_sampling.type and is_short:
            logger.warning(
                "Step %d reached max_sample_batches: only %d of %d groups had rewards that differ.",
                step,
                len(batch.trained),
                len(batch.sampled),
            )

    def _records(
        self,
        batch: RolloutBatch,
        completed_steps: int,
        loss_inputs: Mapping[Trajectory, LossInputs],
    ) -> list[dict[str, Any]]:
        """Returns the lines of the step's trajectory file."""
        trained_indices = {each.row_index for each in batch.trained}
        records: list[dict[str, Any]] = []
        for sampled in batch.sampled:
            records += trajectory_records(
                sampled.group,
                self.service.tokenizer,
                loss_inputs,
                row=sampled.row_index,
                staleness=completed_steps - sampled.version,
                trained=sampled.row_index in trained_indices,
            )
        return records


def _batch_metrics(batch: RolloutBatch, completed_steps: int) -> dict[str, float]:
    groups = [each.group for each in batch.sampled]
    staleness = [completed_steps - each.version for each in batch.trained or batch.sampled]
    return {
        **evaluation.summarise(groups),
        "groups/sampled": len(batch.sampled),
        "groups/trained": len(batch.trained),
        "groups/constant": sum(map(_has_constant_reward, groups)),
        "staleness/mean": statistics.fmean(staleness),
        "staleness/max": max(staleness),
    }


def _has_constant_reward(group: Group) -> bool:
    return len({trajectory.reward for trajectory in group.trajectories}) == 1


@contextlib.asynccontextmanager
async def open_method(
    config: Config, checked: PreflightResult, folder: RunFolder
) -> AsyncIterator[Method]:
    """Loads the models, and yields RL as the run's folder last saved it."""
    assert checked.agent
    service = await checked.model.load()
    teacher_service = await checked.teacher.load() if checked.teacher else service
    context_length = min(service.info.context_length, teacher_service.info.context_length)
    base = await service.create_sampling_client()
    evaluator = _Evaluator(config, checked, service, base)
    runner = RolloutRunner(config.rollout, checked.agent, service.tokenizer, context_length, base)
    sources = drop_long_rows(config, "data.train", checked.data.train, context_length)
    stream = RowStream(sources, config)

    training_clients = {}
    for role in trained_roles(config):
        training_clients[role] = await open_training_client(
            role, config, service, folder.resume_point
        )
    reference = None
    if config.algorithm.needs_reference:
        checkpoint = folder.pinned("reference", config.checkpoint)
        reference = await service.create_sampling_client(checkpoint)
    teacher = None
    if config.has_teacher:
        checkpoint = folder.pinned("teacher", config.teacher.checkpoint)
        teacher = await teacher_service.create_sampling_client(checkpoint)
    updater = Updater(
        config.algorithm,
        training_clients["policy"],
        critic=training_clients.get("critic"),
        reference=reference,
        teacher=teacher,
        on_policy=config.max_staleness == 0,
        max_tokens=config.rollout.max_tokens,
    )
    await updater.prepare()

    method = _RlMethod(
        config=config,
        service=service,
        training_clients=training_clients,
        updater=updater,
        runner=runner,
        stream=stream,
        evaluator=evaluator,
        rows_consumed=folder.resume_point.rows_consumed,
        rewards=folder.resume_point.rewards,
    )
    try:
        yield method
    finally:
        await method.buffer.close()


async def evaluate(config: Config, checked: PreflightResult) -> MetricsReport:
    """Returns the rewards of the config's `checkpoint`, or of the base model, on `eval.data`."""
    service = await checked.model.load()
    base = await service.create_sampling_client()
    evaluator = _Evaluator(config, checked, service, base)
    policy = await service.create_sampling_client(find_policy(config.checkpoint))
    return await evaluator.evaluate(policy, load_reward_record(config), during_training=False)
