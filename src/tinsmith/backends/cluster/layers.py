"""Shows the base model's layers to an upload, though only the workers have their values."""

import torch

from tinsmith.backends.cluster.crew import Crew
from tinsmith.backends.cluster.group import GroupError
from tinsmith.backends.cluster.supervisor import Supervisor
from tinsmith.backends.torch.base_layers import same_but_for_rounding
from tinsmith.core.training import Array


class ClusterLayers:
    def __init__(self, supervisor: Supervisor) -> None:
        crew = supervisor.crew
        self.groups = {target.name: target.group for target in crew.metadata.targets}
        self.text_names = crew.metadata.text_names
        self._supervisor = supervisor
        self._shapes = {"weight": (crew.info.vocab_size, crew.metadata.width), "bias": (crew.info.vocab_size,)}

    def head_has(self, parameter: str, values: Array) -> bool:
        def compare(crew: Crew) -> bool:
            found = False
            for rank in range(crew.size):  # one piece at a time
                if held := crew.ask(rank, "head_piece", parameter):
                    piece, own, found = held[0], torch.tensor(held[1]), True
                    narrow = own.bfloat16()  # which it was, if that loses nothing
                    if not same_but_for_rounding(narrow if narrow.float().equal(own) else own, values[piece.index]):
                        return False
            return found

        def compare_or_close(crew: Crew) -> bool:
            try:
                return compare(crew)
            except GroupError:
                crew.close()
                raise

        if values.shape != self._shapes[parameter]:
            return False
        try:
            return compare(self._supervisor.crew)  # between the micro-batches of any pass
        except GroupError:
            return self._supervisor.persist(None, compare_or_close)
