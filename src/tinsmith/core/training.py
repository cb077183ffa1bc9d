"""The inputs and results of `forward_backward` and `optim_step`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy.typing as npt

from tinsmith.core.images import Image

Array: TypeAlias = npt.NDArray[Any]


@dataclass(frozen=True, eq=False)
class Datum:
    """One training sequence, with the inputs of its loss.

    Row i of every array in `inputs` describes the target that follows `tokens[i]`.
    """

    tokens: Array  # [length]
    inputs: Mapping[str, Array]  # Each is [length], or [length, K] for K targets at a position.
    images: Sequence[Image] = ()


@dataclass(frozen=True)
class LossSpec:
    """Names a loss and its settings.

    `formula` is a user's own loss function, which `name` then only labels. It is never sent to a
    server.
    """

    name: str
    config: Mapping[str, float | str] = field(default_factory=dict)
    formula: Callable[..., Any] | None = None


@dataclass(frozen=True, eq=False)
class ForwardBackwardResult:
    """The outputs of one `forward_backward`, with an array for each datum."""

    logprobs: Sequence[Array]  # Each has the shape of its datum's `target_tokens`.
    metrics: Mapping[str, float]  # Each name ends in a colon and a reduction, as in "loss:sum".
    values: Sequence[Array] | None = None  # A value head's output at each position.
    # The tokens that the model ran, counting each shared prefix once. It is 0 if that is unknown.
    computed_tokens: int = 0


@dataclass(frozen=True)
class AdamParams:
    """The settings of one AdamW step. A `grad_clip_norm` of zero turns clipping off."""

    learning_rate: float = 1e-4
    beta1: float = 0.9
    beta2: float = 0.95
    eps: float = 1e-12
    weight_decay: float = 0.0
    grad_clip_norm: float = 0.0


@dataclass(frozen=True)
class OptimStepResult:
    """The outcome of one optimizer step, which is applied only if its gradient is finite."""

    grad_norm: float  # Before clipping.
    had_gradient: bool
    failed_passes: int = 0  # The `forward_backward` calls that failed since the previous step.
    has_norm: bool = True  # Some servers report no norm, and `grad_norm` is then 0.
