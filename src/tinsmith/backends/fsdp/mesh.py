"""The workers as a grid of replicas by tensor-parallel parts, and the ways in which they agree on a number."""

import socket
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from tinsmith.backends.cluster.rank import Place


def span(size: int, index: int, count: int) -> slice:
    """Part `index` of `count`, as FSDP cuts an axis: the last parts may be short or empty."""
    step = -(-size // count)
    return slice(min(index * step, size), min((index + 1) * step, size))


class Mesh:
    """The `ways` parts of a replica are neighbours, so they are on one node if they fit."""

    def __init__(self, place: Place, ways: int) -> None:
        self.device = torch.device(place.device)
        self.rank, self.workers, self.ways = place.rank, place.workers, ways
        self.replica, self.part = divmod(place.rank, ways)
        # From groups of our own making: `init_device_mesh` would put NCCL in the place of gloo wherever CUDA is.
        self.everyone = self._mesh_of(dist.group.WORLD)
        if ways > 1:
            grid = torch.arange(place.workers).view(-1, ways)
            self.parts = dist.new_subgroups_by_enumeration(grid.tolist())[0]  # the workers of our replica
            self.replicas = self._mesh_of(dist.new_subgroups_by_enumeration(grid.T.tolist())[0])  # those with our part

    def sharers(self) -> int:
        """How many workers draw on our device's memory."""
        on_gpu = self.device.type == "cuda"
        ours = str(torch.cuda.get_device_properties(self.device).uuid) if on_gpu else socket.gethostname()
        found = [None] * self.workers
        dist.all_gather_object(found, ours)
        return sum(each == ours for each in found)

    def total(self, number: float) -> float:
        return self._reduced(number, dist.ReduceOp.SUM)

    def most(self, number: int) -> int:
        return int(self._reduced(number, dist.ReduceOp.MAX))

    def least(self, number: int) -> int:
        return -self.most(-number)

    def any(self, flag: bool) -> bool:
        return bool(self.most(flag))

    def _mesh_of(self, group: Any) -> DeviceMesh:
        return DeviceMesh.from_group(group, self.device.type)

    def _reduced(self, number: float, operation: dist.ReduceOp.RedOpType) -> float:
        tensor = torch.tensor([number], dtype=torch.float64, device=self.device)
        dist.all_reduce(tensor, operation)
        return tensor.item()
