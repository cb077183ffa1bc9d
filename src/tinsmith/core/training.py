"""What goes into training and what comes out of it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy.typing as npt

from tinsmith.core.images import Image

Array: TypeAlias = npt.NDArray[Any]


@dataclass(frozen=True, eq=False)
class Datum:
    """One sequence. Position i of every array in `inputs` describes the target that follows `tokens[i]`."""

    tokens: Array
    inputs: Mapping[str, Array]
    images: Sequence[Image] = ()


@dataclass(frozen=True)
class LossSpec:
    """`formula` is a user's own loss, which `name` then only labels. It never crosses the wire."""

    name: str
    config: Mapping[str, float | str] = field(default_factory=dict)
    formula: Callable[..., Any] | None = None


@dataclass(frozen=True, eq=False)
class ForwardBackwardResult:
    """`logprobs[i]` has the shape of datum i's `target_tokens`. Metric names end in `:` and a reduction."""

    logprobs: Sequence[Array]
    metrics: Mapping[str, float]
    values: Sequence[Array] | None = None  # a value head's output at each position
    computed_tokens: int = (
        0  # the tokens that the model ran, with each shared prefix once; 0 if that is not known
    )


@dataclass(frozen=True)
class AdamParams:
    """One AdamW step. A `grad_clip_norm` of zero turns clipping off."""

    learning_rate: float = 1e-4
    beta1: float = 0.9
    beta2: float = 0.95
    eps: float = 1e-12
    weight_decay: float = 0.0
    grad_clip_norm: float = 0.0


@dataclass(frozen=True)
class OptimStepResult:
    """`grad_norm` is taken before clipping. Only a finite gradient is applied."""

    grad_norm: float
    had_gradient: bool
    failed_passes: int = 0
    has_norm: bool = True  # some servers report none, and `grad_norm` is then 0
