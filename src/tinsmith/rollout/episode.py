"""The rollout of a text environment, in which the model and the environment take turns."""

import asyncio
import contextlib
import dataclasses
import logging
from collections.abc import Iterator, Mapping
from typing import Any

from tinsmith.chat.length_check import max_unchecked_bytes
from tinsmith.chat.reply_parser import END_THINK, THINK, Reasoning
from tinsmith.core.rows import Messages, Row
from tinsmith.envs.base import Episode, message_text
from tinsmith.envs.parsing.reasoning import strip_reasoning
from tinsmith.envs.registry import EnvironmentRegistry
from tinsmith.rollout.recorder import OutOfContextError, Recorder, Reply
from tinsmith.rollout.trajectory import Trajectory
from tinsmith.system.terminal import shortened

logger = logging.getLogger(__name__)

# The event loop holds its tasks only weakly, so these are kept here until they are done.
_closing_tasks: set[asyncio.Task[None]] = set()


async def run_text_episode(
    environments: EnvironmentRegistry, row: Row, policy: Recorder, max_turns: int | None = None
) -> Trajectory:
    """Runs one episode of a row's environment.

    `max_turns` can cut the episode short of the environment's own limit, without telling it.
    """
    episode = await environments.open(row)
    messages = list(episode.prompt)
    num_seen = len(messages)  # how many messages the model has read or written
    out_of_context = False
    policy.wrong_reward = episode.wrong_reward or 0.0
    policy.trajectory_so_far = lambda: episode_trajectory(
        episode, policy, messages, out_of_context=out_of_context
    )
    with close_on_failure(episode):
        num_turns = min(episode.max_turns, max_turns or episode.max_turns)
        for turn_number in range(1, num_turns + 1):
            try:
                reply = await policy(messages, row.tools, episode.stop)
            except OutOfContextError:
                if not policy.turns:
                    raise
                out_of_context = True
                max_length = max_unchecked_bytes(policy.max_context)
                messages[num_seen:] = [_truncate(each, max_length) for each in messages[num_seen:]]
                break
            messages.append(reply.message)
            num_seen = len(messages)
            if turn_number == num_turns:
                await policy.attempt.enter_grading()
            step = await episode.step(text_to_grade(reply, episode))
            policy.add_reward(step.reward)
            messages += step.observations
            if step.done:
                break
        await policy.attempt.enter_grading()
    policy.graded = True
    metrics = await episode.close()
    # An episode that fills the context before it earns anything must not fare better than a wrong
    # answer, so it counts as ungraded.
    graded = not out_of_context or any(turn.reward for turn in policy.turns)
    return dataclasses.replace(policy.trajectory_so_far(), metrics=metrics, graded=graded)


def text_to_grade(reply: Reply, episode: Episode) -> str:
    """Returns a reply's text, as it is unless a built-in environment would grade its reasoning.

    That is so if only a response template knows its markup. It is then put between think tags.
    """
    reasoning = "".join(part.text for part in reply.parts if isinstance(part, Reasoning))
    is_built_in = episode.wrong_reward is not None
    if reasoning and is_built_in and strip_reasoning(reply.text) == reply.text:
        return f"{THINK}{reasoning}{END_THINK}{reply.content}"
    return reply.text


def _truncate(observation: Mapping[str, Any], max_length: int) -> Mapping[str, Any]:
    """Keeps only both ends of a huge observation, because a run holds and saves its transcripts."""
    text = message_text(observation)
    if len(text) <= max_length:
        return observation
    return {**observation, "content": shortened(text, max_length)}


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
    """Closes the episode in the background if the block raises or is cancelled.

    An environment that has hung or failed may hang in `close` too, and must hide neither the error
    nor a cancellation.
    """
    try:
        yield
    except BaseException:
        task = asyncio.create_task(_close_quietly(episode))
        _closing_tasks.add(task)
        task.add_done_callback(_closing_tasks.discard)
        raise


async def _close_quietly(episode: Episode) -> None:
    try:
        await episode.close()
    except Exception:
        logger.debug("The environment of a failed episode could not be closed.", exc_info=True)
