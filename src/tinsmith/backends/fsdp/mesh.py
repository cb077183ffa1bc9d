"""The workers as a grid of replicas by tensor-parallel parts."""

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from tinsmith.backends.ray.collectives import Peers
from tinsmith.backends.ray.rank import Place


class Mesh(Peers):
    """The `ways` parts of a replica are neighbours, so they are on one node if they fit."""

    def __init__(self, place: Place, ways: int) -> None:
        super().__init__(place)
        self.ways = ways
        self.replica, self.part = divmod(place.rank, ways)
        # From groups of our own making: `init_device_mesh` would put NCCL in the place of gloo wherever CUDA is.
        self.everyone = self._mesh_of(dist.group.WORLD)
        if ways > 1:
            grid = torch.arange(place.workers).view(-1, ways)
            self.parts = dist.new_subgroups_by_enumeration(grid.tolist())[
                0
            ]  # the workers of our replica
            self.replicas = self._mesh_of(
                dist.new_subgroups_by_enumeration(grid.T.tolist())[0]
            )  # those with our part

    def _mesh_of(self, group: Any) -> DeviceMesh:
        return DeviceMesh.from_group(group, self.device.type)
