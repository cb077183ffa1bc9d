"""Lays a pack's targets end to end, and gathers the packs' results back into the order of their request."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from tinsmith.core.training import Array, Datum, ForwardBackwardResult


def flatten_targets(paths: Sequence[Array], data: Sequence[Datum]) -> tuple[Array, Array]:
    """For each target, the node that predicts it and its id."""
    targets = [datum.inputs["target_tokens"] for datum in data]
    rows = np.concatenate(
        [path.repeat(ids.size // len(path)) for path, ids in zip(paths, targets, strict=True)]
    )
    return rows, np.concatenate([ids.ravel() for ids in targets], dtype=np.int64)


class OutputAccumulator:
    def __init__(self) -> None:
        self.computed = 0
        self._outputs: dict[int, Mapping[str, Array]] = {}
        self._sums: defaultdict[str, float] = defaultdict(float, {"loss:sum": 0.0})

    def add(
        self,
        members: Sequence[int],
        outputs: Sequence[Mapping[str, Array]],
        sums: Mapping[str, float],
    ) -> None:
        self._outputs.update(zip(members, outputs, strict=True))
        for name, value in sums.items():
            self._sums[name] += value

    def result(self, constants: Mapping[str, float], *, with_values: bool) -> ForwardBackwardResult:
        """`constants` are the metrics that do not add up."""
        ordered = [self._outputs[index] for index in range(len(self._outputs))]
        values = [each["values"] for each in ordered] if with_values else None
        return ForwardBackwardResult(
            [each["logprobs"] for each in ordered],
            {**self._sums, **constants},
            values,
            self.computed,
        )
