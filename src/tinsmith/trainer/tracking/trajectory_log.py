"""Writes a group's attempts as the lines of a trajectory file."""

import codecs
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tinsmith.core.protocols import Tokenizer
from tinsmith.rollout.trajectory import Group, Trajectory, Turn
from tinsmith.trainer.algorithms.objective import LossInputs

_DIGITS = 3


def trajectory_records(
    group: Group,
    tokenizer: Tokenizer,
    lessons: Mapping[Trajectory, LossInputs] | None,
    **labels: Any,
) -> Iterator[dict[str, Any]]:
    """`lessons` has the trajectories that had a loss, and is None for an evaluation."""
    labels |= {
        "origin": group.row.origin,
        "data_source": group.row.data_source,
        "answer": group.row.answer,
    }
    for each in group.trajectories:
        turns = [_turn(turn, tokenizer) for turn in each.turns]
        line = labels | {
            "reward": each.reward,
            "messages": each.messages,
            "turns": turns,
            "metrics": each.metrics,
        }
        if each.failure:
            line["failure"] = each.failure.cause
        if lessons is not None:
            lesson = lessons.get(each)
            line["advantage"] = float(lesson.advantages.mean()) if lesson else None
            if lesson and not lesson.weights.all():
                for turn, weights in zip(turns, each.by_turn(lesson.weights), strict=True):
                    turn["masked"] = np.flatnonzero(weights == 0).tolist()
        yield line
    for failure in group.left_out:
        yield (
            labels
            | ({"trained": False} if "trained" in labels else {})
            | {"failure": failure.cause}
        )


def _turn(turn: Turn, tokenizer: Tokenizer) -> dict[str, Any]:
    """A character that takes several tokens is in the piece of the last."""
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    pieces = [decoder.decode(tokenizer.token_bytes(token)) for token in turn.tokens.tolist()]
    if pieces:
        pieces[-1] += decoder.decode(b"", final=True)
    logprobs = turn.logprobs.astype(np.float64).round(_DIGITS).tolist()
    return {
        "tokens": len(pieces),
        "stop": turn.stop_reason,
        "reward": turn.reward,
        "pieces": pieces,
        "logprobs": logprobs,
    }
