"""The workers as a grid of replicas by tensor-parallel parts, and the ways in which they agree on a number."""

import socket

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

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
        self.everyone = init_device_mesh(self.device.type, (place.workers,))
        if ways > 1:
            grid = init_device_mesh(self.device.type, (place.workers // ways, ways), mesh_dim_names=("replica", "part"))
            self.replicas = grid["replica"]  # the workers that have our part
            self.parts = grid.get_group("part")  # those of our replica

    def sharers(self) -> int:
        """How many workers draw on our device's memory."""
        ours = socket.gethostname(), self.device.type == "cuda" and str(torch.cuda.get_device_properties().uuid)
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

    def _reduced(self, number: float, operation: dist.ReduceOp.RedOpType) -> float:
        tensor = torch.tensor([number], dtype=torch.float64, device=self.device)
        dist.all_reduce(tensor, operation)
        return tensor.item()
