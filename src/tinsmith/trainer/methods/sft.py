"""SFT as a `Method`. Its loss is the cross-entropy of the target tokens, as a mean over them."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import AsyncIterator, Sequence
from typing import TypeAlias

import numpy as np

from tinsmith.chat.template import get_chat_template
from tinsmith.core.chat_format import ChatFormat
from tinsmith.core.errors import UserError
from tinsmith.core.service import SamplingClient, Service, TrainingClient
from tinsmith.core.training import AdamParams, Array, Datum, LossSpec
from tinsmith.rollout.trajectory import Segment
from tinsmith.store.run_folder.folder import RunFolder
from tinsmith.store.run_folder.layout import find_policy
from tinsmith.store.run_folder.state import RewardRecord
from tinsmith.trainer.algorithms import model_calls
from tinsmith.trainer.config.schema import Config
from tinsmith.trainer.data.lengths import drop_long_rows
from tinsmith.trainer.data.stream import RowStream
from tinsmith.trainer.evaluation import OVERALL, source_label
from tinsmith.trainer.loop import Method, MetricsReport, PendingUpdate, open_training_client
from tinsmith.trainer.preflight import PreflightResult

# Each example is the segments that it was tokenised into. Their `sampled` masks mark the targets.
Examples: TypeAlias = Sequence[Sequence[Segment]]

_CROSS_ENTROPY = LossSpec("cross_entropy")


class _SftMethod:
    """Implements `Method`."""

    rewards = RewardRecord()

    def __init__(
        self,
        config: Config,
        checked: PreflightResult,
        service: Service,
        policy: TrainingClient,
        rows_consumed: int,
    ) -> None:
        self.service = service
        self.training_clients = {"policy": policy}
        self.rows_consumed = rows_consumed
        self._config = config
        self._policy = policy
        context_length = checked.model.training_context_length
        sources = drop_long_rows(config, "data.train", checked.data.train, context_length)
        self._stream = RowStream(sources, config)
        self._held_out = _held_out_examples(config, checked, service)
        self.steps = self._stream.steps

    async def next_update(self, completed_steps: int) -> PendingUpdate:
        return functools.partial(self._update, completed_steps)

    async def evaluate(self, completed_steps: int) -> MetricsReport:
        sampling_client = await self._policy.publish(in_flight=False)
        return await _evaluate_losses(sampling_client, self._held_out)

    async def _update(self, completed_steps: int) -> MetricsReport:
        start_time = time.perf_counter()
        adam = self._config.optimizer.adam(completed_steps, self.steps)
        row_indices = range(self.rows_consumed, self.rows_consumed + self._config.batch_size)
        batch = [self._stream[index] for index in row_indices]
        metrics = await train_step(self._policy, batch, adam)
        self.rows_consumed += len(batch)
        metrics["epoch"] = self.rows_consumed / self._stream.rows_per_epoch
        metrics["learning_rate"] = adam.learning_rate
        metrics["time/train"] = time.perf_counter() - start_time
        return MetricsReport(metrics)


@contextlib.asynccontextmanager
async def open_method(
    config: Config, checked: PreflightResult, folder: RunFolder
) -> AsyncIterator[Method]:
    """Loads the model, and yields SFT as the run's folder last saved it."""
    service = await checked.model.load()
    to_learn = _chat_format_to_learn(config, checked, service)
    policy = await open_training_client("policy", config, service, folder.resume_point, to_learn)
    await policy.prepare(_CROSS_ENTROPY)
    yield _SftMethod(config, checked, service, policy, folder.resume_point.rows_consumed)


async def evaluate(config: Config, checked: PreflightResult) -> MetricsReport:
    """Returns the loss of the config's `checkpoint`, or of the base model, on `eval.data`."""
    service = await checked.model.load()
    held_out = _held_out_examples(config, checked, service)
    sampling_client = await service.create_sampling_client(find_policy(config.checkpoint))
    return await _evaluate_losses(sampling_client, held_out)


async def train_step(
    training_client: TrainingClient, batch: Examples, adam: AdamParams
) -> dict[str, float]:
    """Makes one update on the batch, and returns its metrics. `loss` is from before the update."""
    segments = _segments(batch)
    target_count = sum(int(segment.sampled[1:].sum()) for segment in segments)
    if not target_count:
        raise UserError("these rows have no token to train on")
    data = []
    for segment in segments:
        weights = segment.sampled[1:] / target_count
        inputs = {"target_tokens": segment.tokens[1:], "weights": weights}
        data.append(Datum(segment.tokens[:-1], inputs))
    result = await training_client.forward_backward(data, _CROSS_ENTROPY, backward=True)
    target_logprobs = [
        logprobs[segment.sampled[1:]]
        for logprobs, segment in zip(result.logprobs, segments, strict=True)
    ]
    metrics = {"loss": _mean_loss(target_logprobs)}
    grad_norm = await model_calls.optim_step(training_client, adam)
    if grad_norm is not None:
        metrics["grad_norm"] = grad_norm
    metrics["tokens"] = target_count
    return metrics


async def held_out_loss(sampling_client: SamplingClient, examples: Examples) -> float:
    """Returns the mean cross-entropy of the examples' target tokens."""
    return _mean_loss(await model_calls.score_segments(sampling_client, _segments(examples)))


def _segments(examples: Examples) -> list[Segment]:
    return [segment for example in examples for segment in example]


def _mean_loss(logprobs: Sequence[Array]) -> float:
    return -float(np.concatenate(logprobs).mean(dtype=np.float64))


def _chat_format_to_learn(config: Config, checked: PreflightResult, service: Service) -> ChatFormat:
    """Returns the run's chat format, with the way to end a reply that the training rows teach."""
    tokenizer = service.tokenizer
    if not tokenizer.chat_template:
        return service.chat
    ends = get_chat_template(tokenizer).info.ends
    end_of_turn = ends.end_of_turn
    if end_of_turn in (None, tokenizer.eos_token):
        return service.chat
    segments = _segments([row.item for rows in checked.data.train for row in rows])

    def is_target(token: int | None) -> bool:
        return any(segment.sampled[segment.tokens == token].any() for segment in segments)

    if is_target(end_of_turn):
        plain_text = is_target(tokenizer.eos_token)
        return dataclasses.replace(
            service.chat,
            end_of_turn=end_of_turn,
            other_ends=ends.other_ends,
            plain_text=plain_text,
        )
    if config.checkpoint:  # The checkpoint may have learned the end of turn.
        return service.chat
    return dataclasses.replace(service.chat, end_of_turn=None, other_ends=(), plain_text=True)


def _held_out_examples(
    config: Config, checked: PreflightResult, service: Service
) -> dict[str, Examples]:
    """Returns the evaluation's examples by their source's label. Sources may share a label."""
    sources = drop_long_rows(config, "eval.data", checked.data.eval, service.info.context_length)
    by_label: dict[str, Examples] = {}
    for source, examples in zip(config.eval.data, sources, strict=True):
        label = source_label(source.name)
        by_label[label] = [*by_label.get(label, ()), *examples]
    return by_label


async def _evaluate_losses(
    sampling_client: SamplingClient, held_out: dict[str, Examples]
) -> MetricsReport:
    """Returns the loss on each source, and overall with every target token counting the same."""
    losses = {}
    target_counts = {}
    for label, examples in held_out.items():
        losses[label] = await held_out_loss(sampling_client, examples)
        target_counts[label] = sum(int(segment.sampled.sum()) for segment in _segments(examples))
    total_loss = sum(losses[label] * target_counts[label] for label in losses)
    losses[OVERALL] = total_loss / sum(target_counts.values())
    return MetricsReport({f"eval/{label}/loss": loss for label, loss in losses.items()})
