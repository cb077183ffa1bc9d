"""Differentiates a loss in numpy, for a backend that would otherwise compile it for each length and each setting.

A formula sees each sequence at its true length, so no padding can get into a sum or a mean.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from tinsmith.core.training import Array
from tinsmith.losses.formulas import Ops
from tinsmith.losses.registry import Loss

_Pull: TypeAlias = Callable[
    [Array], Array
]  # from the slope at a result to the slope at one of its arguments

# For each argument, its slope from the result's slope g, the result y and the arguments.
_RULES: Mapping[np.ufunc, Sequence[Callable[..., Any]]] = {
    np.add: (lambda g, y, a, b: g, lambda g, y, a, b: g),
    np.subtract: (lambda g, y, a, b: g, lambda g, y, a, b: -g),
    np.multiply: (lambda g, y, a, b: g * b, lambda g, y, a, b: g * a),
    np.divide: (lambda g, y, a, b: g / b, lambda g, y, a, b: -g * y / b),
    np.power: (
        lambda g, y, a, b: np.where(b == 0, 0, g * b * a ** (b - 1)),
        lambda g, y, a, b: g * y * np.log(a),
    ),
    np.negative: (lambda g, y, a: -g,),
    np.positive: (lambda g, y, a: g,),
    np.absolute: (lambda g, y, a: g * np.sign(a),),
    np.exp: (lambda g, y, a: g * y,),
}

_births = itertools.count()


class Traced(NDArrayOperatorsMixin):
    """An array that remembers how it was made from those whose slopes are wanted."""

    def __init__(self, value: Any, *sources: tuple[Any, _Pull], wanted: bool = False) -> None:
        self.value: Array = np.asarray(value)
        self.sources = [
            (source, pull)
            for source, pull in sources
            if isinstance(source, Traced) and source.varies
        ]
        self.varies: bool = wanted or bool(self.sources)
        self.birth = next(_births)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.value.shape

    def __len__(self) -> int:
        return len(self.value)

    def __bool__(self) -> bool:
        return bool(self.value)

    def __repr__(self) -> str:
        return repr(self.value)

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *arguments: Any, **options: Any
    ) -> "Traced":
        options.pop(
            "out", None
        )  # `+=` makes a new array, since the old one may be needed on the way back
        values = list(map(_value, arguments))
        y = getattr(ufunc, method)(*values, **options)
        if y.dtype.kind != "f" or not any(
            isinstance(each, Traced) and each.varies for each in arguments
        ):
            return Traced(y)
        if method != "__call__" or ufunc not in _RULES:
            raise TypeError(f"{ufunc.__name__} is not among the operations that a loss may use")

        def pull(rule: Callable[..., Array]) -> _Pull:
            return lambda g: rule(g, y, *values)

        return Traced(y, *zip(arguments, map(pull, _RULES[ufunc]), strict=True))

    def sum(self) -> "Traced":
        return Traced(self.value.sum(), (self, lambda g: np.broadcast_to(g, self.shape)))

    def mean(self) -> Any:
        return self.sum() / self.value.size


def loss_and_grads(
    loss: Loss, outputs: Mapping[str, Array], inputs: Mapping[str, Array]
) -> tuple[float, dict[str, Array]]:
    """One sequence's loss, and its gradient at each of the model's `outputs` that it reads."""
    read = {
        name: Traced(outputs[name], wanted=True)
        for name in (loss.reads, "entropy")
        if name in outputs
    }
    with np.errstate(all="ignore"):  # an overflow shows in the gradient's norm
        total = loss(
            _OPS,
            read[loss.reads],
            {name: Traced(each) for name, each in inputs.items()},
            read.get("entropy"),
        )
        found = _slopes_of(total)
        slopes = {
            name: found.get(each.birth, np.zeros(each.shape)).astype(np.float32)
            for name, each in read.items()
        }
    return float(total.value), slopes


def _slopes_of(total: Traced) -> dict[int, Array]:
    """By each array's birth. The youngest goes first, so an array has all of its slope before it passes that on."""
    slopes, waiting = {total.birth: np.ones_like(total.value)}, {total.birth: total}
    while waiting:
        result = waiting.pop(max(waiting))
        for source, pull in result.sources:
            slope = np.asarray(pull(slopes[result.birth]))
            if slope.size != math.prod(
                source.shape
            ):  # a sum, or the like, that was spread over the positions
                slope = slope.sum()
            slopes[source.birth] = slopes.get(source.birth, 0) + slope.reshape(source.shape)
            waiting[source.birth] = source
    return slopes


def _value(x: Any) -> Any:
    return x.value if isinstance(x, Traced) else x


def _where(condition: Any, a: Any, b: Any) -> Traced:
    first = _value(condition)
    pulls = (a, lambda g: np.where(first, g, 0)), (b, lambda g: np.where(first, 0, g))
    return Traced(np.where(first, _value(a), _value(b)), *pulls)


def _clip(x: Any, low: Any, high: Any) -> Any:
    """A value that is on a bound keeps its slope, as it does in PyTorch."""
    x = x if low is None else _where(x < low, low, x)
    return x if high is None else _where(x > high, high, x)


_OPS = Ops(exp=np.exp, where=_where, clip=_clip, stop_gradient=lambda x: Traced(_value(x)))
