"""What every environment offers a rollout: episodes that take the model's text and give observations and rewards."""

import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, SupportsFloat

from tinsmith.core.errors import UserError
from tinsmith.core.grader_errors import BadResultError
from tinsmith.core.rows import Messages, Row, has_templated_prompt
from tinsmith.core.settings import Settings


@dataclass(frozen=True)
class Step:
    """`observations` are the new messages only."""

    observations: Messages = ()
    reward: float = 0.0
    done: bool = True


class Episode:
    """One attempt at one row. A subclass implements `act`, and may fill `metrics`."""

    # `Environments.open` sets these.
    wrong_reward: float | None = None  # only a built-in defines one
    can_pass = True  # false if nothing grades it

    def __init__(self, prompt: Messages, *, max_turns: int = 1, stop: Sequence[str] = ()) -> None:
        self.prompt = _messages(prompt, "the prompt")
        self.max_turns = max_turns
        self.stop = stop
        self.turns = 0  # counts the turn in progress
        self.metrics: dict[str, Any] = {}

    async def act(self, action: str) -> Step:
        raise NotImplementedError

    async def step(self, action: str) -> Step:
        """The step of the last turn is always done."""
        self.turns += 1
        step = await self.act(action)
        if not isinstance(step, Step):
            raise BadResultError(f"act should return a Step, not {step!r:.80}")
        reward = _finite(step.reward)
        if reward is None:
            raise BadResultError(f"the reward should be a finite number, not {step.reward!r:.80}")
        if _finite(step.done) not in (0, 1):
            raise BadResultError(f"done should be true or false, not {step.done!r:.80}")
        done = bool(step.done) or self.turns >= self.max_turns
        return Step(_messages(step.observations, "the observations"), reward, done)

    async def close(self) -> dict[str, float]:
        return self.finite_metrics()

    def finite_metrics(self) -> dict[str, float]:
        """Returns the metrics that are finite numbers."""
        return {
            str(name): number
            for name, value in self.metrics.items()
            if (number := _finite(value)) is not None
        }


class SingleTurnEpisode(Episode):
    """An episode of one reply."""

    def __init__(self, prompt: Messages, grade: Callable[[str], Awaitable[float]]) -> None:
        super().__init__(prompt)
        self._grade = grade

    async def act(self, action: str) -> Step:
        return Step(reward=await self._grade(action))


class Environment:
    """What the episodes of one kind share. A run makes one, checks its rows, opens episodes, and closes it."""

    multi_turn = False  # whether `max_turns` means anything to it
    wrong = 0.0  # a built-in's reward for a wrong answer

    def __init__(self, config: Mapping[str, Any], table: str) -> None:
        """`table` is where the config has `config`. A subclass with keys parses them in the place of this."""
        Settings.parse(config, table)

    async def check(self, rows: Sequence[Row]) -> None:
        """Raises `UserError` for all the rows that cannot be graded, by `origin`, and loads what episodes share."""

    def columns(self, row: Row) -> tuple[str, ...] | None:
        """Names the columns that it reads beside the prompt and the answer. None means that it may read any."""
        return None

    async def open(self, row: Row, max_turns: int | None) -> Episode:
        """`row` is the episode's own copy. `max_turns` is None unless the config or the row sets it."""
        raise NotImplementedError

    async def prompt(self, row: Row, max_turns: int | None) -> Messages:
        """What an episode will begin with. A subclass whose `open` is slow, or has side effects, overrides this."""
        return (await self.open(row, max_turns)).prompt

    def close(self) -> None:
        pass


class InstructionSettings(Settings):
    instruction: str | None = None
    """Added to every prompt, and `""` adds nothing. Unset, a prompt that does not state the answer's format is told
    it."""


def ground_truth(row: Row) -> Any:
    if (truth := row.answer) is None:
        raise row_error(
            row,
            "it has no answer to grade against. "
            "Give it an `answer` or a `reward_spec.ground_truth`, or name "
            'another column with columns.answer = "...". To imitate replies instead, '
            'give method = "sft"',
        )
    return truth


def row_error(row: Row, cause: str) -> UserError:
    return UserError(f"{row.origin or 'a row'}: {cause}")


def add_instruction(
    prompt: Messages, instruction: str | None, default: str, *signs: str
) -> Messages:
    """Ends the last user message with `instruction`, or else with `default` if the prompt has none of the `signs`."""
    if instruction is None and has_templated_prompt(prompt):
        return prompt
    if instruction is None:
        text = "\n".join(message_text(message) for message in prompt).casefold()
        instruction = "" if any(sign.casefold() in text for sign in signs) else default
    if not instruction:
        return prompt
    for index, message in reversed(list(enumerate(prompt))):
        if message["role"] == "user":
            content, more = message["content"], f"\n\n{instruction}"
            content = (
                content + more
                if isinstance(content, str)
                else [*content, {"type": "text", "text": more}]
            )
            return [*prompt[:index], {**message, "content": content}, *prompt[index + 1 :]]
    return [*prompt, {"role": "user", "content": instruction}]


def message_text(message: Mapping[str, Any]) -> str:
    content = message.get("content") or ""
    return (
        content if isinstance(content, str) else "".join(part.get("text") or "" for part in content)
    )


def _finite(value: Any) -> float | None:
    if isinstance(value, str | bytes) or not isinstance(value, SupportsFloat):
        return None
    try:
        number = float(value)
    except (
        TypeError,
        ValueError,
        OverflowError,
        RuntimeError,
    ):  # such as an array of several numbers
        return None
    return number if math.isfinite(number) else None


def _messages(given: Any, what: str) -> Messages:
    if not isinstance(given, list | tuple) or not all(map(_is_message, given)):
        expected = "a list of messages, each with a role and text content"
        raise BadResultError(f"{what} should be {expected}, not {given!r:.120}")
    return [dict(message) for message in given]  # the environment may go on changing its own


def _is_message(given: Any) -> bool:
    if not (isinstance(given, Mapping) and isinstance(given.get("role"), str)):
        return False
    return isinstance(given.get("content"), str | list | tuple) or bool(given.get("tool_calls"))
