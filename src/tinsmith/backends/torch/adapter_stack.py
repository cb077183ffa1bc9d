"""Holds a step's adapters in one tensor for each factor, so that a batched product applies them all."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from tinsmith.backends.torch.adapter import Adapter
from tinsmith.backends.torch.fused_decoder import Projection

_MOST_PADDING = 4  # times the rank that is needed


class AdapterStack:
    """Each place holds an adapter, padded with zeros to the stack's rank. The base model's is all zeros."""

    def __init__(self, projections: Sequence[Projection], places: int, rank: int) -> None:
        self._rank = rank
        self._versions: list[int | None] = [None] * places
        self._factors: dict[Projection, tuple[Tensor, list[Tensor]]] = {}  # the parts' A as one, and each part's B
        for projection in projections:
            like = projection.parts[0].weight
            a = like.new_empty(places, len(projection.parts) * rank, like.shape[1])
            self._factors[projection] = a, [like.new_empty(places, width, rank).mT for width in projection.widths]

    @staticmethod
    def bytes_for(projections: Sequence[Projection], places: int, rank: int) -> int:
        weights = [part.weight for projection in projections for part in projection.parts]
        return places * rank * sum(sum(weight.shape) * weight.itemsize for weight in weights)

    def suits(self, count: int, rank: int) -> bool:
        return count <= len(self._versions) and rank <= self._rank <= _MOST_PADDING * rank

    def hold(self, adapters: Mapping[int, Adapter | None]) -> dict[int, int]:
        """Gives these versions the first places, and says which has which. One that is there already stays."""
        places = {version: at for at, version in enumerate(self._versions[: len(adapters)]) if version in adapters}
        spare = sorted({*range(len(adapters))} - {*places.values()})
        for version, at in zip([each for each in adapters if each not in places], spare, strict=True):
            self._versions = [None if each == version else each for each in self._versions]
            self._versions[at] = None  # in case the copy fails half way
            self._copy(adapters[version], at)
            self._versions[at], places[version] = version, at
        return places  # type: ignore[return-value]

    def add(self, projection: Projection, x: Tensor, y: Tensor, grid: Tensor, cells: Tensor) -> Tensor:
        """Adds each row's adapter to `y`. `grid` has the rows of each place, and `cells` says where in it each is."""
        (a, bs), count = self._factors[projection], len(grid)
        if count == 1:  # the grid is the rows as they stand
            lows = (x @ a[0].T).split(self._rank, 1)
            for own, low, b in zip(y.split_with_sizes(projection.widths, 1), lows, bs, strict=True):
                own.addmm_(low, b[0])
            return y
        lows = torch.bmm(x.index_select(0, grid.flatten()).view(*grid.shape, -1), a[:count].mT).split(self._rank, 2)
        updates = [torch.bmm(low, b[:count]) for low, b in zip(lows, bs, strict=True)]
        return y.add_((torch.cat(updates, 2) if len(updates) > 1 else updates[0]).flatten(0, 1).index_select(0, cells))

    def _copy(self, adapter: Adapter | None, at: int) -> None:
        for projection, (all_a, bs) in self._factors.items():
            for part, a, b in zip(projection.parts, all_a[at].split(self._rank), bs, strict=True):
                lora = adapter.lora.get(part.name) if adapter else None
                if not lora or len(lora.a) < self._rank:
                    a.zero_()
                    b[at].zero_()
                if lora:
                    torch.mul(lora.a, lora.scale, out=a[: len(lora.a)])
                    b[at, : len(lora.a)] = lora.b.T
