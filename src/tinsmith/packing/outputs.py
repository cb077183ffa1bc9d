"""Lays a pack's targets end to end, and gathers the packs' results in their request's order."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from tinsmith.core.training import Array, Datum, ForwardBackwardResult


def flatten_targets(paths: Sequence[Array], data: Sequence[Datum]) -> tuple[Array, Array]:
    """Returns, for every target of the data, the node that predicts it and its token id.

    `paths` has each datum's nodes. A position may have several targets.
    """
    nodes = []
    token_ids = []
    for path, datum in zip(paths, data, strict=True):
        targets = datum.inputs["target_tokens"]
        nodes.append(path.repeat(targets.size // len(path)))
        token_ids.append(targets.ravel())
    return np.concatenate(nodes), np.concatenate(token_ids, dtype=np.int64)


class OutputAccumulator:
    """Collects the outputs and the metrics of a request's micro-batches, in any order."""

    def __init__(self) -> None:
        self.computed_tokens = 0  # tokens that went through the model
        self._outputs: dict[int, Mapping[str, Array]] = {}
        self._metric_sums: defaultdict[str, float] = defaultdict(float, {"loss:sum": 0.0})

    def add(
        self,
        members: Sequence[int],
        outputs: Sequence[Mapping[str, Array]],
        metric_sums: Mapping[str, float],
    ) -> None:
        """Records the outputs of the data whose indices in the request are `members`."""
        self._outputs.update(zip(members, outputs, strict=True))
        for name, value in metric_sums.items():
            self._metric_sums[name] += value

    def result(
        self, constant_metrics: Mapping[str, float], *, with_values: bool
    ) -> ForwardBackwardResult:
        """Returns the request's result. `constant_metrics` are those that do not add up."""
        outputs = [self._outputs[index] for index in range(len(self._outputs))]
        logprobs = [output["logprobs"] for output in outputs]
        values = [output["values"] for output in outputs] if with_values else None
        metrics = {**self._metric_sums, **constant_metrics}
        return ForwardBackwardResult(logprobs, metrics, values, self.computed_tokens)
