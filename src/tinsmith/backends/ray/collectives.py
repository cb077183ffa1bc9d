"""Collectives over all the workers of a group, by which they agree on a number."""

import socket

import torch
import torch.distributed as dist

from tinsmith.backends.ray.rank import RankInfo


class Collectives:
    """One worker's end of the world group. Every worker must call each method, in one order."""

    def __init__(self, rank_info: RankInfo) -> None:
        self.device = torch.device(rank_info.device)
        self.rank = rank_info.rank
        self.world_size = rank_info.world_size

    def count_workers_on_device(self) -> int:
        """Returns how many workers, this one included, use this worker's GPU or host memory."""
        if self.device.type != "cuda":
            return self.count_workers_on_host()
        return self._count_workers_with(str(torch.cuda.get_device_properties(self.device).uuid))

    def count_workers_on_host(self) -> int:
        """Returns how many workers, this one included, are on this worker's machine."""
        return self._count_workers_with(socket.gethostname())

    def all_reduce_sum(self, number: float) -> float:
        return self._all_reduce(number, dist.ReduceOp.SUM)

    def all_reduce_max(self, number: int) -> int:
        return int(self._all_reduce(number, dist.ReduceOp.MAX))

    def all_reduce_min(self, number: int) -> int:
        return -self.all_reduce_max(-number)

    def all_reduce_any(self, flag: bool) -> bool:
        return bool(self.all_reduce_max(flag))

    def _count_workers_with(self, name: str) -> int:
        all_names: list[str | None] = [None] * self.world_size
        dist.all_gather_object(all_names, name)
        return all_names.count(name)

    def _all_reduce(self, number: float, operation: dist.ReduceOp.RedOpType) -> float:
        tensor = torch.tensor([number], dtype=torch.float64, device=self.device)
        dist.all_reduce(tensor, operation)
        return tensor.item()
