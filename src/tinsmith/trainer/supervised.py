"""Supervised training: the cross-entropy of the marked tokens, as a mean over all of them."""

from collections.abc import Sequence

import numpy as np

from tinsmith.core.errors import UserError
from tinsmith.core.service import SamplingClient, TrainingClient
from tinsmith.core.training import AdamParams, Array, Datum, LossSpec
from tinsmith.rollout.trajectory import Segment
from tinsmith.trainer.algorithms import model_calls


async def train_step(
    learner: TrainingClient, batch: Sequence[Sequence[Segment]], adam: AdamParams
) -> dict[str, float]:
    """`loss` is from before the step."""
    segments = [segment for example in batch for segment in example]
    if not (count := sum(int(segment.sampled[1:].sum()) for segment in segments)):
        raise UserError("these rows have no token to train on")
    data = [
        Datum(
            each.tokens[:-1],
            {"target_tokens": each.tokens[1:], "weights": each.sampled[1:] / count},
        )
        for each in segments
    ]
    result = await learner.forward_backward(data, LossSpec("cross_entropy"), backward=True)
    marked = [
        logprobs[each.sampled[1:]] for logprobs, each in zip(result.logprobs, segments, strict=True)
    ]
    loss = _mean_loss(marked)
    norm = await model_calls.optim_step(learner, adam)
    return {"loss": loss, **({} if norm is None else {"grad_norm": norm}), "tokens": count}


async def held_out_loss(source: SamplingClient, examples: Sequence[Sequence[Segment]]) -> float:
    return _mean_loss(
        await model_calls.score_segments(
            source, [segment for example in examples for segment in example]
        )
    )


def _mean_loss(logprobs: Sequence[Array]) -> float:
    return -float(np.concatenate(logprobs).mean(dtype=np.float64))
