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

from tinsmith.agents.base import Agent
from tinsmith.agents.catalog import open_agent
from tinsmith.core.errors import UserError
from tinsmith.core.rows import Row
from tinsmith.core.service import Learner, OpenService, Service, Source
from tinsmith.rollout.groups import Rollouts
from tinsmith.rollout.trajectory import Group
from tinsmith.store.run_folder import RunFolder, find_policy
from tinsmith.trainer import evaluation
from tinsmith.trainer.config import Config
from tinsmith.trainer.datasets import Data, Stream, Unfit, fitted
from tinsmith.trainer.feed import Batch, Feed
from tinsmith.trainer.loop import Method, Report, Update, open_learner
from tinsmith.trainer.transcripts import lines_of
from tinsmith.trainer.update import Updater

logger = logging.getLogger(__name__)

# Each has random streams of its own.
_SAMPLING, _EVALUATION, _MINIBATCHES = range(3)


@dataclass
class _HeldOut:
    rollouts: Rollouts
    rows: Sequence[Row]
    seed: Sequence[int]

    async def report(self, source: Source) -> Report:
        metrics, groups = await evaluation.evaluate(self.rollouts, self.rows, source, self.seed)
        if any(group.failures for group in groups):
            logger.warning("The evaluation leaves out failed rollouts. %s", evaluation.commonest_failure(groups))
        tokenizer = self.rollouts.prompter.tokenizer
        lines = [line for number, group in enumerate(groups) for line in lines_of(group, tokenizer, None, row=number)]
        return Report(metrics, lines)


@dataclass
class _Rl:
    config: Config
    service: Service
    learners: dict[str, Learner]
    updater: Updater
    rollouts: Rollouts
    stream: Stream[Row]
    held_out: _HeldOut
    drawn: int

    def __post_init__(self) -> None:
        config, algorithm = self.config, self.config.algorithm
        self.steps = self.stream.steps
        self.feed = Feed(
            self._sample,
            algorithm.keeps,
            config.batch_size,
            config.max_staleness,
            algorithm.dynamic_sampling.max_sample_batches,
            self.steps,
            started=self.drawn,
        )
        self._published = -1

    async def take(self, done: int) -> Update:
        begun = time.perf_counter()
        await self._publish(done)
        published, batch = time.perf_counter(), await self.feed.take(done)
        times = {"time/publish": published - begun, "time/sample": time.perf_counter() - published}
        return functools.partial(self._update, done, batch, times)

    async def evaluate(self, done: int) -> Report:
        await self._publish(done)
        return await self.held_out.report(self._source)

    async def _publish(self, done: int) -> None:
        if self._published != done:
            self._source = await self.learners["policy"].publish(in_flight=self.config.max_staleness > 0)
            self._published = done

    async def _sample(self, number: int) -> Group:
        return await self.rollouts.group(self.stream[number], self._source, (self.config.seed, _SAMPLING, number))

    async def _update(self, done: int, batch: Batch, times: dict[str, float]) -> Report:
        config = self.config
        sampled = [each.group for each in batch.seen]
        if any(group.failures for group in sampled):
            logger.warning("Step %d leaves out failed rollouts. %s", done + 1, evaluation.commonest_failure(sampled))
        if config.algorithm.dynamic_sampling.type and len(batch.kept) < config.batch_size:
            counts = done + 1, len(batch.kept), len(batch.seen)
            logger.warning("Step %d reached max_sample_batches: only %d of %d groups had rewards that differ.", *counts)
        adam = config.optimizer.adam(done, self.steps)
        critic_adam = config.critic.adam(done, self.steps) if "critic" in self.learners else None
        rng = np.random.default_rng([config.seed, _MINIBATCHES, done])
        learned, lessons = await self.updater.update([each.group for each in batch.kept], adam, critic_adam, rng)
        self.drawn += len(batch.seen)
        ages = [done - each.version for each in batch.kept or batch.seen]
        metrics = {
            **evaluation.summarise(sampled),
            "groups/sampled": len(batch.seen),
            "groups/trained": len(batch.kept),
            "groups/constant": sum(len({each.reward for each in group.trajectories}) == 1 for group in sampled),
            "staleness/mean": statistics.fmean(ages),
            "staleness/max": max(ages),
            "epoch": self.drawn / self.stream.rows,
            "learning_rate": adam.learning_rate,
        }
        lines: list[dict[str, Any]] = []
        for each in batch.seen if config.save_trajectories else ():
            labels = {"row": each.number, "staleness": done - each.version, "trained": each in batch.kept}
            lines += lines_of(each.group, self.service.tokenizer, lessons, **labels)
        return Report(metrics | learned | times, lines)


@contextlib.asynccontextmanager
async def open_method(
    config: Config, data: Data[Row], services: OpenService, folder: RunFolder
) -> AsyncIterator[Method]:
    algorithm, saved = config.algorithm, folder.saved
    _warn_of_idle_bounds(config)

    async def frozen(service: Service, role: str, checkpoint: str | None) -> Source:
        return await service.frozen(folder.pinned(role, find_policy(checkpoint)))

    async with contextlib.AsyncExitStack() as stack:
        every_row = [row for rows in (*data.train, *data.eval) for row in rows]
        opening = open_agent(config.agent, config.environment, every_row, needs_reward=config.needs_reward)
        agent = await stack.enter_async_context(opening)
        service = teaching = await stack.enter_async_context(services(config.model))
        if config.teacher.model not in (None, config.model):
            teaching = await stack.enter_async_context(services(config.teacher.model))
            _check_vocabularies(service, teaching)
        context = min(service.info.context_length, teaching.info.context_length)
        base = await service.frozen()
        held_out = await _held_out(config, data, agent, service, base)
        rollouts = Rollouts(config.rollout, agent, service.tokenizer, context, base)
        stream = Stream([await _fitting(rows, agent, rollouts, config, "data.train") for rows in data.train], config)
        names = ("policy", "critic") if algorithm.needs_critic else ("policy",)
        learners = {name: await open_learner(name, config, service, saved) for name in names}
        updater = Updater(
            algorithm,
            learners["policy"],
            critic=learners.get("critic"),
            reference=await frozen(service, "reference", config.checkpoint) if algorithm.needs_reference else None,
            teacher=await frozen(teaching, "teacher", config.teacher.checkpoint) if config.has_teacher else None,
            on_policy=config.max_staleness == 0,
            max_tokens=config.rollout.max_tokens,
        )
        await updater.prepare()
        method = _Rl(config, service, learners, updater, rollouts, stream, held_out, saved.drawn)
        stack.push_async_callback(method.feed.close)
        yield method


async def evaluate(config: Config, data: Data[Row], services: OpenService) -> Report:
    every_row = [row for rows in data.eval for row in rows]
    async with (
        open_agent(
            config.agent, config.environment, every_row, whole=not config.data.train, needs_reward=config.needs_reward
        ) as agent,
        services(config.model) as service,
    ):
        held_out = await _held_out(config, data, agent, service, await service.frozen())
        return await held_out.report(await service.frozen(find_policy(config.checkpoint)))


def _warn_of_idle_bounds(config: Config) -> None:
    algorithm = config.algorithm
    minibatches = (algorithm.policy_mini_batch_size or config.batch_size) < config.batch_size
    if config.max_staleness or minibatches or algorithm.update_epochs_per_batch > 1 or algorithm.own_loss:
        return
    bounds = {"policy_loss_type", "eps_clip_low", "eps_clip_high", "clip_ratio_c", "cispo", "sapo", "dppo"}
    if given := algorithm.model_dump(include=bounds, exclude_defaults=True):
        logger.warning(
            "algorithm.%s changes nothing: with one update on each fresh batch, the ratio is 1. It acts with "
            "max_staleness, update_epochs_per_batch, or a policy_mini_batch_size below batch_size.",
            " and ".join(given),
        )


async def _held_out(config: Config, data: Data[Row], agent: Agent, service: Service, base: Source) -> _HeldOut:
    settings = config.eval.sampling(config.rollout)
    rollouts = Rollouts(settings, agent, service.tokenizer, service.info.context_length, base)
    agent.check_template(rollouts.prompter)
    kept = [row for rows in data.eval for row in await _fitting(rows, agent, rollouts, config, "eval.data")]
    return _HeldOut(rollouts, kept, (config.seed, _EVALUATION))


async def _fitting(rows: Sequence[Row], agent: Agent, rollouts: Rollouts, config: Config, key: str) -> list[Row]:
    most = min(rollouts.longest_prompt, config.data.max_length or rollouts.longest_prompt)
    why = "data.max_length" if most == config.data.max_length else "the most that leave room to reply"
    unfit = Unfit(f"have a prompt of over {most} tokens, which is {why}")
    lengths = {row: rollouts.prompt_length(await agent.as_sent(row)) for row in rows}
    return fitted(rows, lambda row: row if lengths[row] <= most else unfit, key)


def _check_vocabularies(student: Service, teacher: Service) -> None:
    """The teacher may know more tokens, as it only scores the student's. Their ids must mean the same."""
    for token in range(0, student.info.vocab_size, 7):
        spelling = student.tokenizer.token_bytes(token)
        if spelling and spelling != teacher.tokenizer.token_bytes(token):
            raise UserError(
                f"teacher.model: {teacher.info.name} has another tokenizer than {student.info.name} (see token "
                f"{token}), so it cannot score its tokens. Choose a teacher of the same family"
            )
