"""RL as a `Method`: the feed samples groups, and the updater learns from them."""

import contextlib
import functools
import logging
import statistics
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tinsmith.core.rows import Row
from tinsmith.core.service import SamplingClient, Service, TrainingClient
from tinsmith.rollout.groups import RolloutRunner
from tinsmith.rollout.trajectory import Group
from tinsmith.store.run_folder.folder import RunFolder
from tinsmith.store.run_folder.layout import find_policy
from tinsmith.store.run_folder.state import RewardRecord
from tinsmith.trainer import evaluation
from tinsmith.trainer.algorithms.update import Updater
from tinsmith.trainer.config.schema import Config
from tinsmith.trainer.data.lengths import kept_rows, length_limit
from tinsmith.trainer.data.stream import RowStream
from tinsmith.trainer.failures import log_failures
from tinsmith.trainer.loop import Method, MetricsReport, Update, open_learner
from tinsmith.trainer.methods.rollout_buffer import Batch, RolloutBuffer
from tinsmith.trainer.preflight import PreflightResult
from tinsmith.trainer.rewards import stored_rewards
from tinsmith.trainer.tracking.trajectory_log import trajectory_records

logger = logging.getLogger(__name__)

# Each has random streams of its own.
_SAMPLING, _EVALUATION, _MINIBATCHES = range(3)


@dataclass
class _HeldOut:
    rollouts: RolloutRunner
    rows: Sequence[Row]
    dropped: Sequence[Row]  # for their length
    seed: Sequence[int]
    pass_threshold: float | None
    explained: bool = False  # whether the log has said why there is no pass@k

    async def report(
        self, source: SamplingClient, record: RewardRecord, *, in_a_run: bool
    ) -> MetricsReport:
        metrics, groups = await evaluation.evaluate(
            self.rollouts,
            self.rows,
            source,
            self.seed,
            dropped=self.dropped,
            pass_threshold=self.pass_threshold,
            record=record,
            in_a_run=in_a_run,
        )
        log_failures(groups, "The evaluation")
        if f"eval/{evaluation.OVERALL}/pass@1" not in metrics and not self.explained:
            logger.info(
                "pass@k needs a built-in environment, a reward of 0 or 1, or eval.pass_threshold."
            )
            self.explained = True
        tokenizer = self.rollouts.prompt_builder.tokenizer
        lines = [
            line
            for number, group in enumerate(groups)
            for line in trajectory_records(group, tokenizer, None, row=number)
        ]
        return MetricsReport(metrics, lines)


@dataclass
class _Rl:
    config: Config
    service: Service
    learners: dict[str, TrainingClient]
    updater: Updater
    rollouts: RolloutRunner
    stream: RowStream[Row]
    held_out: _HeldOut
    drawn: int
    rewards: RewardRecord

    def __post_init__(self) -> None:
        config, algorithm = self.config, self.config.algorithm
        self.steps = self.stream.steps
        self.feed = RolloutBuffer(
            self._sample,
            algorithm.keeps,
            config.batch_size,
            config.max_staleness,
            algorithm.dynamic_sampling.max_sample_batches,
            self.steps,
            started=self.drawn,
            rewards=self.rewards,
        )
        self._published = -1

    async def take(self, done: int) -> Update:
        begun = time.perf_counter()
        await self._publish(done)
        published, batch = time.perf_counter(), await self.feed.take(done)
        times = {"time/publish": published - begun, "time/sample": time.perf_counter() - published}
        return functools.partial(self._update, done, batch, times)

    async def evaluate(self, done: int) -> MetricsReport:
        await self._publish(done)
        return await self.held_out.report(self._source, self.rewards, in_a_run=True)

    async def _publish(self, done: int) -> None:
        if self._published != done:
            self._source = await self.learners["policy"].publish(
                in_flight=self.config.max_staleness > 0
            )
            self._published = done

    async def _sample(self, number: int) -> Group:
        return await self.rollouts.group(
            self.stream[number], self._source, (self.config.seed, _SAMPLING, number)
        )

    async def _update(self, done: int, batch: Batch, times: dict[str, float]) -> MetricsReport:
        config = self.config
        sampled = [each.group for each in batch.seen]
        log_failures(sampled, f"Step {done + 1}")
        if config.algorithm.dynamic_sampling.type and len(batch.kept) < config.batch_size:
            counts = done + 1, len(batch.kept), len(batch.seen)
            logger.warning(
                "Step %d reached max_sample_batches: only %d of %d groups had rewards that differ.",
                *counts,
            )
        adam = config.optimizer.adam(done, self.steps)
        critic_adam = config.critic.adam(done, self.steps) if "critic" in self.learners else None
        rng = np.random.default_rng([config.seed, _MINIBATCHES, done])
        learned, lessons = await self.updater.update(
            [each.group for each in batch.kept], adam, critic_adam, rng
        )
        self.drawn += len(batch.seen)
        self.rewards = batch.rewards
        ages = [done - each.version for each in batch.kept or batch.seen]
        metrics = {
            **evaluation.summarise(sampled),
            "groups/sampled": len(batch.seen),
            "groups/trained": len(batch.kept),
            "groups/constant": sum(
                len({each.reward for each in group.trajectories}) == 1 for group in sampled
            ),
            "staleness/mean": statistics.fmean(ages),
            "staleness/max": max(ages),
            "epoch": self.drawn / self.stream.rows,
            "learning_rate": adam.learning_rate,
        }
        lines: list[dict[str, Any]] = []
        for each in batch.seen if config.save_trajectories else ():
            labels = {
                "row": each.number,
                "staleness": done - each.version,
                "trained": each in batch.kept,
            }
            lines += trajectory_records(each.group, self.service.tokenizer, lessons, **labels)
        return MetricsReport(metrics | learned | times, lines)


@contextlib.asynccontextmanager
async def open_method(
    config: Config, checked: PreflightResult, folder: RunFolder
) -> AsyncIterator[Method]:
    algorithm, saved = config.algorithm, folder.saved

    async def frozen(service: Service, role: str, checkpoint: str | None) -> SamplingClient:
        return await service.create_sampling_client(folder.pinned(role, checkpoint))

    assert checked.agent
    service = await checked.model.load()
    teaching = await checked.teacher.load() if checked.teacher else service
    context = min(service.info.context_length, teaching.info.context_length)
    base = await service.create_sampling_client()
    held_out = _held_out(config, checked, service, base)
    rollouts = RolloutRunner(config.rollout, checked.agent, service.tokenizer, context, base)
    stream = RowStream(kept_rows(config, "data.train", checked.data.train, context), config)
    names = ("policy", "critic") if algorithm.needs_critic else ("policy",)
    learners = {name: await open_learner(name, config, service, saved) for name in names}
    updater = Updater(
        algorithm,
        learners["policy"],
        critic=learners.get("critic"),
        reference=await frozen(service, "reference", config.checkpoint)
        if algorithm.needs_reference
        else None,
        teacher=await frozen(teaching, "teacher", config.teacher.checkpoint)
        if config.has_teacher
        else None,
        on_policy=config.max_staleness == 0,
        max_tokens=config.rollout.max_tokens,
    )
    await updater.prepare()
    method = _Rl(
        config, service, learners, updater, rollouts, stream, held_out, saved.drawn, saved.rewards
    )
    try:
        yield method
    finally:
        await method.feed.close()


async def evaluate(config: Config, checked: PreflightResult) -> MetricsReport:
    service = await checked.model.load()
    held_out = _held_out(config, checked, service, await service.create_sampling_client())
    source = await service.create_sampling_client(find_policy(config.checkpoint))
    return await held_out.report(source, stored_rewards(config), in_a_run=False)


def _held_out(
    config: Config, checked: PreflightResult, service: Service, base: SamplingClient
) -> _HeldOut:
    assert checked.agent
    context = service.info.context_length
    rollouts = RolloutRunner(
        config.eval.sampling(config.rollout), checked.agent, service.tokenizer, context, base
    )
    kept = [
        row for rows in kept_rows(config, "eval.data", checked.data.eval, context) for row in rows
    ]
    limit, _ = length_limit(config, "eval.data", context)
    dropped = [row.item for rows in checked.data.eval for row in rows if row.length > limit]
    return _HeldOut(rollouts, kept, dropped, (config.seed, _EVALUATION), config.eval.pass_threshold)
