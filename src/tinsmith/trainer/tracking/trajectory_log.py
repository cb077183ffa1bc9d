"""Turns a group's attempts into the JSON records of a run's trajectory files."""

import codecs
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tinsmith.core.protocols import Tokenizer
from tinsmith.rollout.trajectory import Group, Trajectory, Turn
from tinsmith.trainer.algorithms.objective import LossInputs

_LOGPROB_DECIMALS = 3


def trajectory_records(
    group: Group,
    tokenizer: Tokenizer,
    loss_inputs: Mapping[Trajectory, LossInputs] | None,
    **labels: Any,
) -> Iterator[dict[str, Any]]:
    """Yields a record for each of the group's attempts, including those that were left out.

    `loss_inputs` has the trajectories that had a loss, and is None for an evaluation. Every record
    begins with the `labels`.
    """
    row = group.row
    labels |= {"origin": row.origin, "data_source": row.data_source, "answer": row.answer}
    for trajectory in group.trajectories:
        record = {
            **labels,
            "reward": trajectory.reward,
            "messages": trajectory.messages,
            "turns": [_turn_record(turn, tokenizer) for turn in trajectory.turns],
            "metrics": trajectory.metrics,
        }
        if trajectory.failure:
            record["failure"] = trajectory.failure.cause
        if loss_inputs is not None:
            _add_training_fields(record, trajectory, loss_inputs.get(trajectory))
        yield record
    for failure in group.left_out:
        record = {**labels, "failure": failure.cause}
        if "trained" in record:
            record["trained"] = False
        yield record


def _add_training_fields(
    record: dict[str, Any], trajectory: Trajectory, inputs: LossInputs | None
) -> None:
    """Adds the mean advantage, and to each turn the indices of any tokens that were masked."""
    record["advantage"] = float(inputs.advantages.mean()) if inputs else None
    if inputs and not inputs.weights.all():
        weights_by_turn = trajectory.by_turn(inputs.weights)
        for turn_record, weights in zip(record["turns"], weights_by_turn, strict=True):
            turn_record["masked"] = np.flatnonzero(weights == 0).tolist()


def _turn_record(turn: Turn, tokenizer: Tokenizer) -> dict[str, Any]:
    """Returns a turn with each token's text.

    A character of several tokens is in the last of them.
    """
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    pieces = [decoder.decode(tokenizer.token_bytes(token)) for token in turn.tokens.tolist()]
    if pieces:
        pieces[-1] += decoder.decode(b"", final=True)
    return {
        "tokens": len(pieces),
        "stop": turn.stop_reason,
        "reward": turn.reward,
        "pieces": pieces,
        "logprobs": turn.logprobs.astype(np.float64).round(_LOGPROB_DECIMALS).tolist(),
    }
