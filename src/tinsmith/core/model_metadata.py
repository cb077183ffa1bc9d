"""The shapes of a base model's parameters, under their Hugging Face names.

They are enough to lay out the tensors of any model trained on it, without loading its weights.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tinsmith.core.weights import LayerGroup


class LoRATarget(NamedTuple):
    """A weight matrix that LoRA can adapt, or a stack of such matrices with one for each expert."""

    name: str
    group: LayerGroup
    in_features: int
    out_features: int
    stack: tuple[int, ...] = ()  # The leading axes: `(num_experts,)` for a stack, or else none.


@dataclass(frozen=True, eq=False)
class ModelMetadata:
    """What is known of a base model without its weights."""

    targets: Sequence[LoRATarget]
    # The shape of each parameter of the language model. Tied ones are under their first name.
    parameters: Mapping[str, tuple[int, ...]]
    hidden_size: int  # The size of the vectors that the output head reads.
    eos_tokens: frozenset[int]
    text_names: bool = False  # See `Weights`.

    @property
    def has_experts(self) -> bool:
        return any(target.stack for target in self.targets)
