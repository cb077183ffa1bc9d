"""Supervised training as a `Method`."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import AsyncIterator, Sequence
from typing import TypeAlias

from tinsmith.chat.template import get_chat_template
from tinsmith.core.chat_format import ChatFormat
from tinsmith.core.service import SamplingClient, Service, TrainingClient
from tinsmith.core.training import LossSpec
from tinsmith.rollout.trajectory import Segment
from tinsmith.store.run_folder.folder import RunFolder
from tinsmith.store.run_folder.layout import find_policy
from tinsmith.store.run_folder.state import RewardRecord
from tinsmith.trainer import supervised
from tinsmith.trainer.config.schema import Config
from tinsmith.trainer.data.lengths import kept_rows
from tinsmith.trainer.data.stream import RowStream
from tinsmith.trainer.evaluation import OVERALL, label_of
from tinsmith.trainer.loop import Method, MetricsReport, Update, open_learner
from tinsmith.trainer.preflight import PreflightResult

_Examples: TypeAlias = list[Sequence[Segment]]  # each example's segments


class _Sft:
    rewards = RewardRecord()

    def __init__(
        self,
        config: Config,
        checked: PreflightResult,
        service: Service,
        policy: TrainingClient,
        drawn: int,
    ) -> None:
        self.service, self.learners, self.drawn = service, {"policy": policy}, drawn
        self._config = config
        self._stream = RowStream(
            kept_rows(config, "data.train", checked.data.train, service.info.context_length), config
        )
        self._held_out = _held_out(config, checked, service)
        self.steps = self._stream.steps

    async def take(self, done: int) -> Update:
        return functools.partial(self._update, done)

    async def evaluate(self, done: int) -> MetricsReport:
        return await _report(await self.learners["policy"].publish(in_flight=False), self._held_out)

    async def _update(self, done: int) -> MetricsReport:
        begun, adam = time.perf_counter(), self._config.optimizer.adam(done, self.steps)
        batch = [self._stream[self.drawn + offset] for offset in range(self._config.batch_size)]
        learned = await supervised.train_step(self.learners["policy"], batch, adam)
        self.drawn += len(batch)
        metrics = {"epoch": self.drawn / self._stream.rows, "learning_rate": adam.learning_rate}
        return MetricsReport(learned | metrics | {"time/train": time.perf_counter() - begun})


@contextlib.asynccontextmanager
async def open_method(
    config: Config, checked: PreflightResult, folder: RunFolder
) -> AsyncIterator[Method]:
    service = await checked.model.load()
    policy = await open_learner(
        "policy", config, service, folder.saved, _taught_format(config, checked, service)
    )
    await policy.prepare(LossSpec("cross_entropy"))
    yield _Sft(config, checked, service, policy, folder.saved.drawn)


async def evaluate(config: Config, checked: PreflightResult) -> MetricsReport:
    service = await checked.model.load()
    held_out = _held_out(config, checked, service)
    return await _report(
        await service.create_sampling_client(find_policy(config.checkpoint)), held_out
    )


def _taught_format(config: Config, checked: PreflightResult, service: Service) -> ChatFormat:
    """Returns the run's chat format, with what the rows show of how replies end."""
    tokenizer, chat = service.tokenizer, service.chat
    end_of_turn = get_chat_template(tokenizer).info.end_of_turn if tokenizer.chat_template else None
    if end_of_turn in (None, tokenizer.eos_token):
        return chat
    segments = [segment for rows in checked.data.train for row in rows for segment in row.item]

    def is_trained(token: int | None) -> bool:
        return any(segment.sampled[segment.tokens == token].any() for segment in segments)

    if is_trained(end_of_turn):
        return dataclasses.replace(
            chat, end_of_turn=end_of_turn, plain_text=is_trained(tokenizer.eos_token)
        )
    if config.checkpoint:  # which may have learned it
        return chat
    return dataclasses.replace(chat, end_of_turn=None, plain_text=True)


def _held_out(config: Config, checked: PreflightResult, service: Service) -> dict[str, _Examples]:
    by_name: dict[str, _Examples] = {}
    kept = kept_rows(config, "eval.data", checked.data.eval, service.info.context_length)
    for source, rows in zip(config.eval.data, kept, strict=True):
        by_name.setdefault(label_of(source.name), []).extend(rows)
    return by_name


async def _report(source: SamplingClient, held_out: dict[str, _Examples]) -> MetricsReport:
    losses = {name: await supervised.held_out_loss(source, rows) for name, rows in held_out.items()}
    tokens = {
        name: sum(int(each.sampled.sum()) for row in rows for each in row)
        for name, rows in held_out.items()
    }
    losses[OVERALL] = sum(losses[name] * tokens[name] for name in losses) / sum(tokens.values())
    return MetricsReport({f"eval/{name}/loss": loss for name, loss in losses.items()})
