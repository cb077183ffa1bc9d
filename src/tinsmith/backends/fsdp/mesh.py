"""The device mesh of the FSDP backend: data-parallel replicas by tensor-parallel ranks."""

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from tinsmith.backends.ray.collectives import Collectives
from tinsmith.backends.ray.rank import RankInfo


class FsdpMesh(Collectives):
    """One worker's coordinates and process groups. Building it is a collective.

    The workers of a replica have adjacent ranks, so they are on one node if they fit.
    """

    def __init__(self, rank_info: RankInfo, tp_size: int) -> None:
        super().__init__(rank_info)
        self.tp_size = tp_size
        self.dp_size = rank_info.world_size // tp_size
        self.dp_rank, self.tp_rank = divmod(rank_info.rank, tp_size)
        self.world_mesh = self._mesh_from(dist.group.WORLD)
        # `tp_group` has the workers of this replica, and `dp_mesh` those with this `tp_rank`.
        # Neither exists without tensor parallelism.
        if tp_size > 1:
            ranks = torch.arange(rank_info.world_size).view(self.dp_size, tp_size)
            self.tp_group, _ = dist.new_subgroups_by_enumeration(ranks.tolist())
            dp_group, _ = dist.new_subgroups_by_enumeration(ranks.T.tolist())
            self.dp_mesh = self._mesh_from(dp_group)

    def _mesh_from(self, group: Any) -> DeviceMesh:
        # `init_device_mesh` would make its own groups, with NCCL in place of gloo wherever CUDA is.
        return DeviceMesh.from_group(group, self.device.type)
