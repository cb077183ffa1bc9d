"""Grouped matrix products, in which each row is multiplied by the weight of its own group.

A group is an expert, an adapter, or one expert of one adapter.
"""

import functools
import itertools

import torch
from torch import Tensor

from tinsmith.backends.torch.matmul import add_linear, add_outer, linear
from tinsmith.backends.torch.quantization.weight import BaseWeight, dense


class Groups:
    """An assignment of rows to groups, with the products that follow it.

    The kernel reads nothing back from the device. The plain loop reads the groups' sizes once.
    """

    def __init__(self, group_ids: Tensor, num_groups: int, *, use_kernel: bool) -> None:
        """`group_ids` is [rows]. A row with an id of `num_groups` or more gets no output."""
        sorted_ids, self._sorted_rows = group_ids.sort(stable=True)
        all_ids = torch.arange(num_groups + 1, device=group_ids.device)
        self._bounds = torch.searchsorted(sorted_ids, all_ids)
        self._kernel = None
        if use_kernel:
            from tinsmith.backends.torch.kernels.grouped_matmul import GroupedKernel

            self._kernel = GroupedKernel(self._sorted_rows, self._bounds)

    def matmul(
        self,
        x: Tensor,
        weight: BaseWeight,
        bias: Tensor | None = None,
        *,
        repeats: int = 1,
        total: Tensor | None = None,
        scale: float | Tensor = 1.0,
    ) -> Tensor:
        """Returns `scale * x[i // repeats] @ weight[g].T + bias[g]` for each row i of group g.

        `weight` is [groups, outputs, inputs], and `scale` may have an entry for each group. If
        `total` is given, the result is added to it in place.
        """
        if self._kernel:
            return self._kernel.matmul(x, weight, bias, repeats, total, scale)
        output = x.new_zeros(len(self._sorted_rows), weight.shape[1]) if total is None else total
        for group, rows in self._rows_by_group:
            group_scale = float(scale[group]) if isinstance(scale, Tensor) else scale
            group_x = x.index_select(0, rows // repeats if repeats > 1 else rows)
            matrix = dense(weight[group])
            if total is None and group_scale == 1:
                y = linear(group_x, matrix, None if bias is None else bias[group])
            else:
                y = add_linear(output.index_select(0, rows), group_x, matrix, group_scale)
                if bias is not None:
                    y.add_(bias[group])
            output.index_copy_(0, rows, y)
        return output

    def add_outer(
        self, total: Tensor, left: Tensor, right: Tensor, *, repeats: int = 1, scale: float = 1.0
    ) -> None:
        """Does `total[g] += scale * outer(left[i], right[i // repeats])` for each row i of group g.

        `total` is in fp32.
        """
        if self._kernel:
            self._kernel.add_outer(total, left, right, repeats, scale)
            return
        for group, rows in self._rows_by_group:
            group_left = left.index_select(0, rows)
            group_right = right.index_select(0, rows // repeats)
            add_outer(total[group], group_left, group_right, scale)

    @functools.cached_property
    def _rows_by_group(self) -> list[tuple[int, Tensor]]:
        """Each group that is not empty, with its rows."""
        spans = itertools.pairwise(self._bounds.tolist())
        return [
            (group, self._sorted_rows[start:stop])
            for group, (start, stop) in enumerate(spans)
            if start < stop
        ]
