"""Runs trajectories through a model.

A model sees each trajectory as one or more segments, with their prompts and observations. Callers
here see only arrays of shape [sampled tokens], one for each trajectory.
"""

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
    """A model's outputs at each trajectory's sampled tokens, and the metrics of the whole call."""

    logprobs: Mapping[Trajectory, Array]
    values: Mapping[Trajectory, Array]  # Empty unless the model is a critic.
    metrics: Mapping[str, float]


async def forward_backward(
    training_client: TrainingClient,
    inputs: Mapping[Trajectory, Mapping[str, Array]],
    loss: LossSpec,
    *,
    backward: bool,
) -> TrajectoryOutputs:
    """Computes a loss on the trajectories, and with `backward` adds to the model's gradient.

    `inputs` has each trajectory's inputs to the loss, by name.
    """
    if not inputs:
        return TrajectoryOutputs({}, {}, {})
    data: list[Datum] = []
    for trajectory, loss_inputs in inputs.items():
        data += _segment_data(trajectory, loss_inputs)
    result = await training_client.forward_backward(data, loss, backward=backward)

    def by_trajectory(segment_outputs: Sequence[Array]) -> dict[Trajectory, Array]:
        remaining = iter(segment_outputs)
        return {trajectory: select_sampled(trajectory, remaining) for trajectory in inputs}

    logprobs = by_trajectory(result.logprobs)
    values = by_trajectory(result.values) if result.values else {}
    return TrajectoryOutputs(logprobs, values, result.metrics)


async def forward(
    training_client: TrainingClient, trajectories: Sequence[Trajectory]
) -> TrajectoryOutputs:
    """Returns the model's outputs on the trajectories, and leaves its gradient as it is."""
    inputs = {trajectory: {"weights": np.ones(len(trajectory))} for trajectory in trajectories}
    loss = LossSpec("cross_entropy")
    return await forward_backward(training_client, inputs, loss, backward=False)


async def score(
    sampling_client: SamplingClient, trajectories: Sequence[Trajectory]
) -> dict[Trajectory, Array]:
    """Returns the log-probabilities that fixed weights give to each trajectory's sampled tokens."""
    segments = [segment for trajectory in trajectories for segment in trajectory.segments]
    remaining = iter(await score_segments(sampling_client, segments))
    logprobs = {}
    for trajectory in trajectories:
        segment_logprobs = [next(remaining) for _ in trajectory.segments]
        logprobs[trajectory] = _join_segments(trajectory, segment_logprobs)
    return logprobs


async def score_segments(
    sampling_client: SamplingClient, segments: Sequence[Segment]
) -> list[Array]:
    """Returns the log-probabilities that fixed weights give to each segment's sampled tokens."""

    async def score_segment(segment: Segment) -> Array:
        # Only the tokens from the first sampled one on are scored. Token 0 never has a score.
        first_sampled = segment.sampled[1:].argmax() + 1
        tail_mask = segment.sampled[first_sampled:]
        tail_logprobs = await sampling_client.score(segment.tokens, len(tail_mask))
        logprobs: Array = tail_logprobs[tail_mask]
        return logprobs

    return await gather_or_cancel(map(score_segment, segments))


async def optim_step(training_client: TrainingClient, adam: AdamParams) -> float | None:
    """Applies the gradient, and returns its norm unless the server reports none.

    Raises `UserError` if the gradient is not finite.
    """
    result = await training_client.optim_step(adam)
    if not math.isfinite(result.grad_norm):
        raise _divergence_error("the gradient")
    return result.grad_norm if result.has_norm else None


def select_sampled(trajectory: Trajectory, segment_outputs: Iterator[Array]) -> Array:
    """Returns a model's outputs for a trajectory's sampled tokens.

    It takes one array from `segment_outputs` for each segment. Entry i of that is for token i + 1.
    """
    selected = [next(segment_outputs)[segment.sampled[1:]] for segment in trajectory.segments]
    return _join_segments(trajectory, selected)


def _segment_data(trajectory: Trajectory, loss_inputs: Mapping[str, Array]) -> Iterator[Datum]:
    """Yields a datum for each segment. Its inputs are zero where the target was not sampled."""
    by_segment = {name: trajectory.by_segment(array) for name, array in loss_inputs.items()}
    for index, segment in enumerate(trajectory.segments):
        inputs = {"target_tokens": segment.tokens[1:]}
        for name, arrays in by_segment.items():
            padded = np.zeros(len(segment.tokens) - 1, np.float32)
            padded[segment.sampled[1:]] = arrays[index]
            inputs[name] = padded
        yield Datum(segment.tokens[:-1], inputs)


def _join_segments(trajectory: Trajectory, segment_outputs: Sequence[Array]) -> Array:
    """Joins the segments' outputs in float64, or raises `UserError` if one is not finite."""
    joined = trajectory.from_segments(segment_outputs).astype(np.float64)
    if not np.isfinite(joined).all():
        raise _divergence_error("the model's output")
    return joined


def _divergence_error(subject: str) -> UserError:
    return UserError(
        f"{subject} is not finite: training has diverged. "
        "Lower the learning rate, or check the rewards' scale"
    )
