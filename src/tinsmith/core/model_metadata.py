"""The shape of a base model, under Hugging Face names: enough to describe its tenants without loading it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tinsmith.core.weights import Group


class Target(NamedTuple):
    """A matrix that LoRA can adapt."""

    name: str
    group: Group
    inputs: int
    outputs: int
    stack: tuple[int, ...] = ()  # the number of experts, if it has one for each


@dataclass(frozen=True, eq=False)
class ModelMetadata:
    targets: Sequence[Target]
    parameters: Mapping[
        str, tuple[int, ...]
    ]  # of the language model, with tied ones under their first name
    width: int  # of what the output head reads
    eos_tokens: frozenset[int]
    text_names: bool = False  # as in `Weights`

    @property
    def has_experts(self) -> bool:
        return any(target.stack for target in self.targets)
