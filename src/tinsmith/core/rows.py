"""The rows of a data set: prompts for RL, and examples for supervised training."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

Messages: TypeAlias = Sequence[Mapping[str, Any]]  # each has a `role` and a `content`

REWARD_COLUMNS = ("reward_spec", "reward_model")  # SkyRL's and verl's, each with a `ground_truth`
TEMPLATED = "templated"  # a source's key, and the field that it gives to each prompt's message


def has_templated_prompt(messages: Messages) -> bool:
    """Says whether the first message is a whole prompt, which has been through the chat template already."""
    return bool(messages and messages[0].get(TEMPLATED))


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and math.isnan(value))


@dataclass(frozen=True, eq=False)
class Row:
    """`extras` has every other column under SkyRL's names, such as `data_source`, `reward_spec` and `extra_info`."""

    prompt: Messages
    extras: Mapping[str, Any] = field(default_factory=dict)
    env_class: str | None = None
    origin: str = ""  # for messages, as in "train.csv, line 3"
    env_from_config: bool = False  # only then may `env_class` name code to import
    file: str | None = None  # that it was read from, if any
    as_written: Messages | None = field(
        default=None, repr=False
    )  # the prompt before any field was renamed, if one was

    @property
    def data_source(self) -> str:
        return str(self.extras.get("data_source") or "default")

    @property
    def answer(self) -> Any:
        """The first of `reward_spec.ground_truth`, `reward_model.ground_truth` and `answer`; or None."""
        specs = (self.extras.get(name) for name in REWARD_COLUMNS)
        truths = (
            *(spec.get("ground_truth") for spec in specs if isinstance(spec, Mapping)),
            self.extras.get("answer"),
        )
        return next((truth for truth in truths if not is_blank(truth)), None)

    @property
    def tools(self) -> Sequence[Mapping[str, Any]]:
        """For the chat template. A `tools` column that holds anything but schemas is the environment's own."""
        tools = self.extras.get("tools")
        return (
            tools
            if isinstance(tools, list) and all(isinstance(tool, Mapping) for tool in tools)
            else ()
        )


@dataclass(frozen=True, eq=False)
class Conversation:
    """Messages and tools in OpenAI's form."""

    messages: Messages
    tools: Sequence[Mapping[str, Any]] = ()
    origin: str = ""
    as_written: Messages | None = field(default=None, repr=False)  # as in `Row`


@dataclass(frozen=True, eq=False)
class Tokenised:
    """`loss_mask[i]` says whether `input_ids[i]` is a target."""

    input_ids: Sequence[int]
    loss_mask: Sequence[int]
    origin: str = ""


Example: TypeAlias = Conversation | Tokenised
