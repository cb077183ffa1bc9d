"""Supervised training: the cross-entropy of the marked tokens, as a mean over all of them."""

from collections.abc import Sequence

import numpy as np

from tinsmith.core.errors import UserError
from tinsmith.core.service import Learner
from tinsmith.core.training import AdamParams, Datum, LossSpec
from tinsmith.rollout.trajectory import Segment
from tinsmith.trainer import passes


async def train_step(learner: Learner, batch: Sequence[Sequence[Segment]], adam: AdamParams) -> dict[str, float]:
    """`loss` is from before the step."""
    loss, tokens = await _run(learner, batch, backward=True)
    return {"loss": loss, "grad_norm": await passes.step(learner, adam), "tokens": tokens}


async def held_out_loss(learner: Learner, examples: Sequence[Sequence[Segment]]) -> float:
    return (await _run(learner, examples, backward=False))[0]


async def _run(learner: Learner, examples: Sequence[Sequence[Segment]], *, backward: bool) -> tuple[float, int]:
    """The mean loss, and the number of tokens that it is over."""
    segments = [segment for example in examples for segment in example]
    if not (count := sum(int(segment.sampled[1:].sum()) for segment in segments)):
        raise UserError("these rows have no token to train on")
    data = [
        Datum(each.tokens[:-1], {"target_tokens": each.tokens[1:], "weights": each.sampled[1:] / count})
        for each in segments
    ]
    result = await learner.run_pass(data, LossSpec("cross_entropy"), backward=backward)
    marked = [logprobs[each.sampled[1:]] for logprobs, each in zip(result.logprobs, segments, strict=True)]
    return -float(np.concatenate(marked).mean(dtype=np.float64)), count
