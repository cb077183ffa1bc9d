"""The rollout of a text environment: the model and the environment take turns."""

import asyncio
import contextlib
import dataclasses
import logging
from collections.abc import Iterator, Mapping
from typing import Any

from tinsmith.chat.length_check import max_unchecked_bytes
from tinsmith.core.rows import Messages, Row
from tinsmith.envs.base import Episode, message_text
from tinsmith.envs.registry import EnvironmentRegistry
from tinsmith.rollout.recorder import OutOfContextError, Recorder
from tinsmith.rollout.trajectory import Trajectory
from tinsmith.system.terminal import shortened

logger = logging.getLogger(__name__)

_closing: set[asyncio.Task[None]] = set()  # the loop holds its tasks only weakly


async def run_text_episode(
    environments: EnvironmentRegistry, row: Row, policy: Recorder, max_turns: int | None = None
) -> Trajectory:
    """`max_turns` cuts the episode short, and the environment is not told of it."""
    episode = await environments.open(row)
    messages = list(episode.prompt)
    seen = len(messages)  # how many of them the model has read or written
    out_of_context = False
    policy.wrong_reward = episode.wrong_reward or 0.0
    policy.trajectory_so_far = lambda: episode_trajectory(
        episode, policy, messages, out_of_context=out_of_context
    )
    with close_on_failure(episode):
        for left in reversed(range(min(episode.max_turns, max_turns or episode.max_turns))):
            try:
                reply = await policy(messages, row.tools, episode.stop)
            except OutOfContextError:
                if not policy.turns:
                    raise
                out_of_context = True
                messages[seen:] = [
                    _shortened(each, max_unchecked_bytes(policy.max_context))
                    for each in messages[seen:]
                ]
                break
            messages.append(reply.message)
            seen = len(messages)
            if not left:
                await policy.attempt.enter_grading()
            step = await episode.step(reply.text)
            policy.add_reward(step.reward)
            messages += step.observations
            if step.done:
                break
        await policy.attempt.enter_grading()
    policy.graded = True
    metrics = await episode.close()
    # An episode that fills the context before it earns anything must not fare better than a wrong answer.
    graded = not out_of_context or any(turn.reward for turn in policy.turns)
    return dataclasses.replace(policy.trajectory_so_far(), metrics=metrics, graded=graded)


def _shortened(observation: Mapping[str, Any], most: int) -> Mapping[str, Any]:
    """Keeps both ends of an observation that did not fit, since a run holds and saves a batch of transcripts."""
    text = message_text(observation)
    return observation if len(text) <= most else {**observation, "content": shortened(text, most)}


def episode_trajectory(
    episode: Episode, policy: Recorder, messages: Messages, *, out_of_context: bool
) -> Trajectory:
    """Returns the episode as it stands, without running any of the environment's code."""
    return Trajectory(
        policy.turns,
        messages,
        episode.finite_metrics(),
        out_of_context,
        built_in=episode.wrong_reward is not None,
        can_pass=episode.can_pass,
    )


@contextlib.contextmanager
def close_on_failure(episode: Episode) -> Iterator[None]:
    try:
        yield
    except BaseException:
        # An environment that has hung or failed may hang here too, and must hide neither the cause nor a cancellation.
        _closing.add(task := asyncio.create_task(_close(episode)))
        task.add_done_callback(_closing.discard)
        raise


async def _close(episode: Episode) -> None:
    try:
        await episode.close()
    except Exception:
        logger.debug("The environment of a failed episode could not be closed.", exc_info=True)
