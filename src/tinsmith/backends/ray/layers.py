"""Shows the base model's layers to an upload, though only the workers have their values."""

import torch

from tinsmith.backends.ray.launcher import GroupError
from tinsmith.backends.ray.recovery import Supervisor
from tinsmith.backends.ray.worker_group import WorkerGroup
from tinsmith.backends.torch.base_layers import same_but_for_rounding
from tinsmith.core.training import Array


class ClusterLayers:
    def __init__(self, supervisor: Supervisor) -> None:
        workers = supervisor.workers
        self.groups = {target.name: target.group for target in workers.metadata.targets}
        self.text_names = workers.metadata.text_names
        self._supervisor = supervisor
        self._shapes = {
            "weight": (workers.info.vocab_size, workers.metadata.hidden_size),
            "bias": (workers.info.vocab_size,),
        }

    def head_matches(self, parameter: str, values: Array) -> bool:
        def compare(workers: WorkerGroup) -> bool:
            found = False
            for rank in range(workers.size):  # one piece at a time
                if held := workers.ask(rank, "head_piece", parameter):
                    piece, own, found = held[0], torch.tensor(held[1]), True
                    narrow = own.bfloat16()  # which it was, if that loses nothing
                    if not same_but_for_rounding(
                        narrow if narrow.float().equal(own) else own, values[piece.index]
                    ):
                        return False
            return found

        def compare_or_close(workers: WorkerGroup) -> bool:
            try:
                return compare(workers)
            except GroupError:
                workers.close()
                raise

        if values.shape != self._shapes[parameter]:
            return False
        try:
            return compare(self._supervisor.workers)  # between the micro-batches of any pass
        except GroupError:
            return self._supervisor.persist(None, compare_or_close)
