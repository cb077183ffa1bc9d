"""The rows of a data set: prompts for RL, and examples for supervised training."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

Messages: TypeAlias = Sequence[Mapping[str, Any]]  # each has a `role` and a `content`


@dataclass(frozen=True, eq=False)
class Row:
    """`extras` has every other column under SkyRL's names, such as `data_source`, `reward_spec` and `extra_info`."""

    prompt: Messages
    extras: Mapping[str, Any] = field(default_factory=dict)
    env_class: str | None = None
    origin: str = ""  # for messages, as in "train.csv, line 3"

    @property
    def data_source(self) -> str:
        return str(self.extras.get("data_source") or "default")

    @property
    def answer(self) -> Any:
        """`reward_spec.ground_truth`, which is a plain table's `answer` column; or None."""
        spec = self.extras.get("reward_spec")
        return spec.get("ground_truth") if isinstance(spec, Mapping) else None


@dataclass(frozen=True, eq=False)
class Conversation:
    """Messages and tools in OpenAI's form."""

    messages: Messages
    tools: Sequence[Mapping[str, Any]] = ()
    origin: str = ""


@dataclass(frozen=True, eq=False)
class Tokenised:
    """`loss_mask[i]` says whether `input_ids[i]` is a target."""

    input_ids: Sequence[int]
    loss_mask: Sequence[int]
    origin: str = ""


Example: TypeAlias = Conversation | Tokenised
