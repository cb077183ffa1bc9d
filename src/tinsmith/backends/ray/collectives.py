"""The ways in which all of a group's workers agree on a number. Each is a collective."""

import socket

import torch
import torch.distributed as dist

from tinsmith.backends.ray.rank import Place


class Peers:
    def __init__(self, place: Place) -> None:
        self.device = torch.device(place.device)
        self.rank, self.workers = place.rank, place.workers

    def sharers(self) -> int:
        """How many workers draw on our device's memory."""
        on_gpu = self.device.type == "cuda"
        ours = (
            str(torch.cuda.get_device_properties(self.device).uuid)
            if on_gpu
            else socket.gethostname()
        )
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
