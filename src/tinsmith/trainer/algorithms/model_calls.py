"""Runs trajectories through a model. Callers see arrays for each sampled token, and never segments or prompts."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tinsmith.core.errors import UserError
from tinsmith.core.service import SamplingClient, TrainingClient
from tinsmith.core.training import AdamParams, Array, Datum, LossSpec
from tinsmith.rollout.trajectory import Segment, Trajectory
from tinsmith.system.tasks import gather_or_cancel


@dataclass(frozen=True)
class TrajectoryOutputs:
    logprobs: Mapping[Trajectory, Array]
    values: Mapping[Trajectory, Array]  # empty unless the model is a critic
    metrics: Mapping[str, float]


async def forward_backward(
    learner: TrainingClient,
    inputs: Mapping[Trajectory, Mapping[str, Array]],
    loss: LossSpec,
    *,
    backward: bool,
) -> TrajectoryOutputs:
    if not inputs:
        return TrajectoryOutputs({}, {}, {})
    data = [datum for trajectory, arrays in inputs.items() for datum in _data(trajectory, arrays)]
    result = await learner.forward_backward(data, loss, backward=backward)

    def sampled(outputs: Sequence[Array]) -> dict[Trajectory, Array]:
        rest = iter(outputs)
        return {each: select_sampled(each, rest) for each in inputs}

    return TrajectoryOutputs(
        sampled(result.logprobs), sampled(result.values) if result.values else {}, result.metrics
    )


async def forward(learner: TrainingClient, trajectories: Sequence[Trajectory]) -> TrajectoryOutputs:
    inputs = {each: {"weights": np.ones(len(each))} for each in trajectories}
    return await forward_backward(learner, inputs, LossSpec("cross_entropy"), backward=False)


async def score(
    source: SamplingClient, trajectories: Sequence[Trajectory]
) -> dict[Trajectory, Array]:
    """The log-probabilities that frozen weights give to what was sampled."""
    rest = iter(
        await score_segments(source, [part for each in trajectories for part in each.segments])
    )
    return {each: _joined(each, [next(rest) for _ in each.segments]) for each in trajectories}


async def score_segments(source: SamplingClient, segments: Sequence[Segment]) -> list[Array]:
    async def one(segment: Segment) -> Array:
        tail = segment.sampled[segment.sampled[1:].argmax() + 1 :]
        scores: Array = (await source.score(segment.tokens, len(tail)))[tail]
        return scores

    return await gather_or_cancel(map(one, segments))


async def optim_step(learner: TrainingClient, adam: AdamParams) -> float | None:
    """Returns the gradient's norm, unless the server reports none."""
    result = await learner.optim_step(adam)
    if not math.isfinite(result.grad_norm):
        raise _diverged("the gradient")
    return result.grad_norm if result.has_norm else None


def select_sampled(trajectory: Trajectory, outputs: Iterator[Array]) -> Array:
    """Takes an array for each segment, and keeps the positions from which a sampled token was drawn."""
    return _joined(trajectory, [next(outputs)[part.sampled[1:]] for part in trajectory.segments])


def _data(trajectory: Trajectory, arrays: Mapping[str, Array]) -> Iterator[Datum]:
    pieces = {name: trajectory.by_segment(array) for name, array in arrays.items()}
    for index, segment in enumerate(trajectory.segments):
        inputs = {name: np.zeros(len(segment.tokens) - 1, np.float32) for name in pieces}
        for name, padded in inputs.items():
            padded[segment.sampled[1:]] = pieces[name][index]
        yield Datum(segment.tokens[:-1], {"target_tokens": segment.tokens[1:], **inputs})


def _joined(trajectory: Trajectory, parts: Sequence[Array]) -> Array:
    joined = trajectory.from_segments(parts).astype(np.float64)
    if not np.isfinite(joined).all():
        raise _diverged("the model's output")
    return joined


def _diverged(what: str) -> UserError:
    return UserError(
        f"{what} is not finite: training has diverged. Lower the learning rate, "
        "or check the rewards' scale"
    )
