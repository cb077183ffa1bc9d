"""The rows of a data set: prompts for RL, and examples for supervised training."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

Messages: TypeAlias = Sequence[Mapping[str, Any]]  # Each message has a `role` and a `content`.

# SkyRL's and verl's names for the column that holds a row's `ground_truth`.
REWARD_COLUMNS = ("reward_spec", "reward_model")
# The key with which a data source says that its prompts have been through the chat template.
# The message of each such prompt gets a field of the same name.
TEMPLATED = "templated"


def has_templated_prompt(messages: Messages) -> bool:
    """Returns whether the first message is a whole prompt that has been templated already."""
    return bool(messages and messages[0].get(TEMPLATED))


def is_blank(value: Any) -> bool:
    """Returns whether a cell has no value: it is None, NaN or only white space."""
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and math.isnan(value))


@dataclass(frozen=True, eq=False)
class Row:
    """One prompt for RL, with the other columns of its row."""

    prompt: Messages
    # The other columns, under SkyRL's names, such as `data_source`, `reward_spec`, `extra_info`.
    extras: Mapping[str, Any] = field(default_factory=dict)
    env_class: str | None = None
    # Where the row came from, for error messages, as in "train.csv, line 3".
    origin: str = ""
    # Whether `env_class` came from the config. Only then may it name code to import.
    env_from_config: bool = False
    # The file that the row was read from, if there is one.
    file: str | None = None
    # The prompt as the user wrote it, if any of its fields has been renamed since.
    as_written: Messages | None = field(default=None, repr=False)

    @property
    def data_source(self) -> str:
        """The name under which the row's metrics are reported."""
        return str(self.extras.get("data_source") or "default")

    @property
    def answer(self) -> Any:
        """The reference answer, or None if the row has none.

        It is the first of `reward_spec.ground_truth`, `reward_model.ground_truth` and `answer`
        that is not blank.
        """
        for column in REWARD_COLUMNS:
            spec = self.extras.get(column)
            if isinstance(spec, Mapping) and not is_blank(spec.get("ground_truth")):
                return spec["ground_truth"]
        answer = self.extras.get("answer")
        return None if is_blank(answer) else answer

    @property
    def tools(self) -> Sequence[Mapping[str, Any]]:
        """The tool schemas to give the chat template.

        A `tools` column that holds anything but schemas is left for the environment to read.
        """
        tools = self.extras.get("tools")
        if isinstance(tools, list) and all(isinstance(tool, Mapping) for tool in tools):
            return tools
        return ()


@dataclass(frozen=True, eq=False)
class Conversation:
    """A supervised example as messages and tools, in OpenAI's form."""

    messages: Messages
    tools: Sequence[Mapping[str, Any]] = ()
    origin: str = ""  # See `Row`.
    as_written: Messages | None = field(default=None, repr=False)  # See `Row`.


@dataclass(frozen=True, eq=False)
class TokenizedExample:
    """A supervised example as tokens. `loss_mask[i]` says whether `input_ids[i]` is a target."""

    input_ids: Sequence[int]
    loss_mask: Sequence[int]
    origin: str = ""  # See `Row`.


Example: TypeAlias = Conversation | TokenizedExample
