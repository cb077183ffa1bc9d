"""Supervised training as a `Method`."""

import contextlib
import functools
import time
from collections.abc import AsyncIterator, Sequence
from typing import TypeAlias

from tinsmith.core import plugins
from tinsmith.core.errors import UserError
from tinsmith.core.rows import Example, Tokenised
from tinsmith.core.service import Learner, OpenService, Service, Source
from tinsmith.core.training import LossSpec
from tinsmith.rollout.trajectory import Segment
from tinsmith.store.run_folder import RunFolder, find_policy
from tinsmith.trainer import masks, supervised
from tinsmith.trainer.config import Config
from tinsmith.trainer.datasets import Data, Stream, Unfit, fitted
from tinsmith.trainer.evaluation import OVERALL, label_of
from tinsmith.trainer.loop import Method, Report, Update, open_learner

_Examples: TypeAlias = list[Sequence[Segment]]  # each example's segments


class _Sft:
    def __init__(self, config: Config, data: Data[Example], service: Service, policy: Learner, drawn: int) -> None:
        self.service, self.learners, self.drawn = service, {"policy": policy}, drawn
        self._config = config
        self._stream = Stream([_tokenised(rows, config, service, "data.train") for rows in data.train], config)
        self._held_out = _held_out(config, data, service)
        self.steps = self._stream.steps

    async def take(self, done: int) -> Update:
        return functools.partial(self._update, done)

    async def evaluate(self, done: int) -> Report:
        return await _report(await self.learners["policy"].publish(in_flight=False), self._held_out)

    async def _update(self, done: int) -> Report:
        begun, adam = time.perf_counter(), self._config.optimizer.adam(done, self.steps)
        batch = [self._stream[self.drawn + offset] for offset in range(self._config.batch_size)]
        learned = await supervised.train_step(self.learners["policy"], batch, adam)
        self.drawn += len(batch)
        metrics = {"epoch": self.drawn / self._stream.rows, "learning_rate": adam.learning_rate}
        return Report(learned | metrics | {"time/train": time.perf_counter() - begun})


@contextlib.asynccontextmanager
async def open_method(
    config: Config, data: Data[Example], services: OpenService, folder: RunFolder
) -> AsyncIterator[Method]:
    async with services(config.model) as service:
        policy = await open_learner("policy", config, service, folder.saved)
        await policy.prepare(LossSpec("cross_entropy"))
        yield await plugins.call(_Sft, config, data, service, policy, folder.saved.drawn)


async def evaluate(config: Config, data: Data[Example], services: OpenService) -> Report:
    async with services(config.model) as service:
        held_out = await plugins.call(_held_out, config, data, service)
        return await _report(await service.frozen(find_policy(config.checkpoint)), held_out)


def _held_out(config: Config, data: Data[Example], service: Service) -> dict[str, _Examples]:
    by_name: dict[str, _Examples] = {}
    for source, rows in zip(config.eval.data, data.eval, strict=True):
        by_name.setdefault(label_of(source.name), []).extend(_tokenised(rows, config, service, "eval.data"))
    return by_name


async def _report(source: Source, held_out: dict[str, _Examples]) -> Report:
    losses = {name: await supervised.held_out_loss(source, rows) for name, rows in held_out.items()}
    tokens = {name: sum(int(each.sampled.sum()) for row in rows for each in row) for name, rows in held_out.items()}
    losses[OVERALL] = sum(losses[name] * tokens[name] for name in losses) / sum(tokens.values())
    return Report({f"eval/{name}/loss": loss for name, loss in losses.items()})


def _tokenised(examples: Sequence[Example], config: Config, service: Service, key: str) -> _Examples:
    most = min(service.info.context_length, config.data.max_length or service.info.context_length)
    why = "data.max_length" if most == config.data.max_length else "the model's context"

    def prepare(example: Example) -> Sequence[Segment] | Unfit:
        if isinstance(example, Tokenised) and (token := max(example.input_ids)) >= service.info.vocab_size:
            raise UserError(
                f"{example.origin}: input_ids has the token {token}, but the model's end at "
                f"{service.info.vocab_size - 1}. Tokenise the data with this model's tokenizer"
            )
        variables = config.rollout.chat_template_kwargs
        segments = masks.tokenise(example, service.tokenizer, train_on=config.data.train_on, variables=variables)
        if not segments:
            return Unfit("have no token to train on")
        if max(len(segment.tokens) for segment in segments) > most:
            return Unfit(f"have over {most} tokens, which is {why}")
        return segments

    return fitted(examples, prepare, key)
