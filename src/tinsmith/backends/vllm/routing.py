"""Chooses a replica for a request: the one that has its prompt's prefix, or else the least loaded."""

from collections import OrderedDict
from collections.abc import Sequence

import numpy as np

from tinsmith.backends.vllm.replica import Replica
from tinsmith.core.training import Array

_REMEMBERED_PROMPTS = 2**16


class Router:
    """A prompt follows the longest earlier prompt that it starts with.

    So a group stays together and an episode's turns follow its first, but a shared system prompt binds nothing.
    """

    def __init__(self, replicas: Sequence[Replica], longest_prompt: int) -> None:
        self._replicas = list(replicas)  # the one that was given new work longest ago is first
        self._factors = np.random.default_rng(0).integers(
            2**64, size=longest_prompt, dtype=np.uint64
        ) | np.uint64(1)
        self._homes: OrderedDict[tuple[str, int], Replica] = OrderedDict()

    def choose(self, user: str, prompt: Array, label: str) -> Replica:
        """At least one must be up. `label` names the whole weights that the request needs."""
        up = [replica for replica in self._replicas if replica.is_up]
        if len(self._replicas) == 1:
            return up[0]
        digests = np.cumsum(
            (prompt.astype(np.uint64) + np.uint64(1)) * self._factors[: len(prompt)]
        ).tolist()
        home = next(
            filter(None, (self._homes.get((user, digest)) for digest in reversed(digests))), None
        )
        best = min(up, key=lambda replica: (replica.turns.would_delay(label), replica.turns.load))
        # A cached prefix is not worth a wait in a queue while another server has room.
        if home is None or not home.is_up or (home.turns.is_full and not best.turns.is_full):
            home = best
            self._replicas.remove(best)
            self._replicas.append(best)
        self._homes[user, digests[-1]] = home
        self._homes.move_to_end((user, digests[-1]))
        if len(self._homes) > _REMEMBERED_PROMPTS:
            self._homes.popitem(last=False)
        return home
