"""Matrix products in which each row has its own group's weight. A group is an expert, an adapter, or a pair of them."""

import functools
import itertools

import torch
from torch import Tensor

from tinsmith.backends.torch.matmul import add_linear, add_outer, linear


class Groups:
    """Which group each row is in. The kernel reads nothing back from the device, and the plain loop reads it once."""

    def __init__(self, group_ids: Tensor, num_groups: int, *, use_kernel: bool) -> None:
        """`group_ids` is [rows]. A row whose id is `num_groups` or more is in no group, and its output is not set."""
        sorted_ids, self._order = group_ids.sort(stable=True)
        self._bounds = torch.searchsorted(
            sorted_ids, torch.arange(num_groups + 1, device=group_ids.device)
        )
        self._kernel = None
        if use_kernel:
            from tinsmith.backends.torch.kernels.grouped_matmul import GroupedKernel

            self._kernel = GroupedKernel(self._order, self._bounds)

    def matmul(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        repeats: int = 1,
        total: Tensor | None = None,
        scale: float | Tensor = 1.0,
    ) -> Tensor:
        """Returns `scale * x[i // repeats] @ weight[g].T + bias[g]` for each row i of group g, or adds it to `total`.

        `weight` is [groups, outputs, inputs]. `scale` may have an entry for each group.
        """
        if self._kernel:
            return self._kernel.matmul(x, weight, bias, repeats, total, scale)
        output = x.new_zeros(len(self._order), weight.shape[1]) if total is None else total
        for group, rows in self._members:
            own_scale = float(scale[group]) if isinstance(scale, Tensor) else scale
            own_x = x.index_select(0, rows // repeats if repeats > 1 else rows)
            if total is None and own_scale == 1:
                y = linear(own_x, weight[group], None if bias is None else bias[group])
            else:
                y = add_linear(output.index_select(0, rows), own_x, weight[group], own_scale)
                y = y if bias is None else y.add_(bias[group])
            output.index_copy_(0, rows, y)
        return output

    def add_outer(
        self, total: Tensor, left: Tensor, right: Tensor, *, repeats: int = 1, scale: float = 1.0
    ) -> None:
        """Adds `scale * outer(left[i], right[i // repeats])` to `total[g]` in fp32, for each row i of group g."""
        if self._kernel:
            self._kernel.add_outer(total, left, right, repeats, scale)
            return
        for group, rows in self._members:
            add_outer(
                total[group],
                left.index_select(0, rows),
                right.index_select(0, rows // repeats),
                scale,
            )

    @functools.cached_property
    def _members(self) -> list[tuple[int, Tensor]]:
        spans = enumerate(itertools.pairwise(self._bounds.tolist()))
        return [(group, self._order[start:stop]) for group, (start, stop) in spans if start < stop]
