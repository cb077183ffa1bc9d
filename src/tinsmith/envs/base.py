"""The base classes of environments, and the helpers for rows and prompts that they share.

An `Environment` lasts for a run, and opens one `Episode` for each attempt at a row. An episode
takes the model's text, and gives observations and a reward.
"""

import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, SupportsFloat

from tinsmith.core.errors import UserError
from tinsmith.core.grader_errors import BadResultError
from tinsmith.core.rows import Messages, Row, has_templated_prompt
from tinsmith.core.settings import Settings


@dataclass(frozen=True)
class StepResult:
    """An environment's response to one reply. `observations` holds only the new messages."""

    observations: Messages = ()
    reward: float = 0.0
    done: bool = True


class Episode:
    """One attempt at one row. A subclass implements `act`, and may fill `metrics`."""

    # `EnvironmentRegistry.open` sets these two.
    wrong_reward: float | None = None  # the reward of a wrong answer, which only a built-in knows
    can_pass = True  # whether the reward grades an answer, and so may count as a pass

    def __init__(self, prompt: Messages, *, max_turns: int = 1, stop: Sequence[str] = ()) -> None:
        self.prompt = _checked_messages(prompt, "the prompt")
        self.max_turns = max_turns
        self.stop = stop
        self.turns = 0  # includes the turn in progress
        self.metrics: dict[str, Any] = {}

    async def act(self, action: str) -> StepResult:
        """Responds to `action`, which is the text of the model's reply."""
        raise NotImplementedError

    async def step(self, action: str) -> StepResult:
        """Takes one turn through `act`. The step of the last turn is always done.

        Raises `BadResultError` if the result of `act` is malformed.
        """
        self.turns += 1
        step = await self.act(action)
        if not isinstance(step, StepResult):
            raise BadResultError(f"act should return a StepResult, not {step!r:.80}")
        reward = _as_finite(step.reward)
        if reward is None:
            raise BadResultError(f"the reward should be a finite number, not {step.reward!r:.80}")
        if _as_finite(step.done) not in (0, 1):
            raise BadResultError(f"done should be true or false, not {step.done!r:.80}")
        done = bool(step.done) or self.turns >= self.max_turns
        return StepResult(_checked_messages(step.observations, "the observations"), reward, done)

    async def close(self) -> dict[str, float]:
        """Ends the episode, and returns its metrics."""
        return self.finite_metrics()

    def finite_metrics(self) -> dict[str, float]:
        """Returns the metrics that are finite numbers."""
        metrics = {}
        for name, value in self.metrics.items():
            number = _as_finite(value)
            if number is not None:
                metrics[str(name)] = number
        return metrics


class SingleTurnEpisode(Episode):
    """An episode of one reply, which the function `grade` turns into a reward."""

    def __init__(self, prompt: Messages, grade: Callable[[str], Awaitable[float]]) -> None:
        super().__init__(prompt)
        self._grade = grade

    async def act(self, action: str) -> StepResult:
        return StepResult(reward=await self._grade(action))


class Environment:
    """What the episodes of one kind share.

    A run makes one, has it check its rows, opens episodes, and closes it.
    """

    multi_turn = False  # whether `max_turns` applies to it
    wrong_reward = 0.0  # a built-in's reward for a wrong answer

    def __init__(self, config: Mapping[str, Any], table: str) -> None:
        """Refuses any key in `config`. A subclass that has keys parses them in place of this.

        `table` names the config's table that holds `config`, for error messages.
        """
        Settings.parse(config, table)

    async def check(self, rows: Sequence[Row]) -> None:
        """Loads what episodes share, and raises one `UserError` for all the ungradable rows."""

    def columns(self, row: Row) -> tuple[str, ...] | None:
        """Returns the columns that are read beside the prompt and the answer, or None for any."""
        return None

    async def open(self, row: Row, max_turns: int | None) -> Episode:
        """Starts an episode, which may keep and change `row`.

        `max_turns` is None unless the config or the row sets it.
        """
        raise NotImplementedError

    async def prompt(self, row: Row, max_turns: int | None) -> Messages:
        """Returns the messages that an episode will begin with.

        A subclass overrides this if its `open` is slow or has side effects.
        """
        episode = await self.open(row, max_turns)
        return episode.prompt

    def close(self) -> None:
        """Releases what the episodes shared, such as worker processes."""


class InstructionSettings(Settings):
    """The `instruction` key, which each built-in has that asks for a format of answer."""

    instruction: str | None = None
    """Added to every prompt, and `""` adds nothing. Unset, a prompt that does not state the
    answer's format is told it."""


def ground_truth(row: Row) -> Any:
    """Returns the row's answer, and raises `UserError` if it has none."""
    truth = row.answer
    if truth is None:
        raise row_error(
            row,
            "it has no answer to grade against. Give it an `answer` or a "
            '`reward_spec.ground_truth`, or name another column with columns.answer = "...". '
            'To imitate replies instead, give method = "sft"',
        )
    return truth


def row_error(row: Row, cause: str) -> UserError:
    """Returns the error for a row that cannot be used, which begins with the row's origin."""
    return UserError(f"{row.origin or 'a row'}: {cause}")


def add_instruction(
    prompt: Messages, instruction: str | None, default: str, *markers: str
) -> Messages:
    """Returns the prompt with an instruction at the end of its last user message.

    That is the config's `instruction`, if it is set. Otherwise it is `default`, unless the prompt
    is already templated, or has one of the `markers` and so states the format itself.
    """
    if instruction is None:
        if has_templated_prompt(prompt):
            return prompt
        text = prompt_text(prompt).casefold()
        has_marker = any(marker.casefold() in text for marker in markers)
        instruction = "" if has_marker else default
    if not instruction:
        return prompt
    for index in reversed(range(len(prompt))):
        if prompt[index]["role"] == "user":
            message = _append_text(prompt[index], f"\n\n{instruction}")
            return [*prompt[:index], message, *prompt[index + 1 :]]
    return [*prompt, {"role": "user", "content": instruction}]


def message_text(message: Mapping[str, Any]) -> str:
    """Returns the text of a message, whose content may be a string or a list of parts."""
    content = message.get("content") or ""
    if isinstance(content, str):
        return content
    return "".join(part.get("text") or "" for part in content)


def prompt_text(prompt: Messages) -> str:
    """Returns the text of all the messages, with a newline between them."""
    return "\n".join(map(message_text, prompt))


def _append_text(message: Mapping[str, Any], text: str) -> dict[str, Any]:
    content = message["content"]
    if isinstance(content, str):
        return {**message, "content": content + text}
    return {**message, "content": [*content, {"type": "text", "text": text}]}


def _as_finite(value: Any) -> float | None:
    """Returns the value as a float, or None unless it is one finite number."""
    if isinstance(value, str | bytes) or not isinstance(value, SupportsFloat):
        return None
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return None  # An array of several numbers raises one of these.
    return number if math.isfinite(number) else None


def _checked_messages(value: Any, description: str) -> Messages:
    """Returns a copy of the messages, because the environment may go on changing its own."""
    if not isinstance(value, list | tuple) or not all(map(_is_message, value)):
        expected = "a list of messages, each with a role and text content"
        raise BadResultError(f"{description} should be {expected}, not {value!r:.120}")
    return [dict(message) for message in value]


def _is_message(value: Any) -> bool:
    if not (isinstance(value, Mapping) and isinstance(value.get("role"), str)):
        return False
    return isinstance(value.get("content"), str | list | tuple) or bool(value.get("tool_calls"))
