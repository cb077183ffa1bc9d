"""Chooses a replica for a request: the one that has its prompt's prefix, or the least loaded."""

from collections.abc import Sequence

import cachetools
import numpy as np

from tinsmith.backends.vllm.replica import Replica
from tinsmith.core.training import Array

_MAX_REMEMBERED_PROMPTS = 2**16


class PrefixRouter:
    """Sends a prompt to the replica of the longest earlier prompt that it starts with.

    So the rollouts on one prompt share a prefix cache, and an episode's later turns go where its
    first went. A shared system prompt does not pin requests to one replica, because only whole
    prompts are remembered.
    """

    def __init__(self, replicas: Sequence[Replica], max_prompt_length: int) -> None:
        self._replicas = list(replicas)  # The one that got new work longest ago is first.
        rng = np.random.default_rng(0)
        random_words = rng.integers(2**64, size=max_prompt_length, dtype=np.uint64)
        self._hash_multipliers = random_words | np.uint64(1)  # an odd one for each position
        # By user and prompt hash. Writing an entry again makes it the newest.
        self._replica_by_prompt: cachetools.FIFOCache[tuple[str, int], Replica] = (
            cachetools.FIFOCache(_MAX_REMEMBERED_PROMPTS)
        )

    def choose(self, user: str, prompt: Array, label: str) -> Replica:
        """Returns a replica that is up. The caller makes sure that there is one.

        `label` is the `weights_label` of the weights that the request needs.
        """
        live_replicas = [replica for replica in self._replicas if replica.is_up]
        if len(self._replicas) == 1:
            return live_replicas[0]
        prefix_hashes = self._prefix_hashes(prompt)
        chosen = self._replica_with_longest_prefix(user, prefix_hashes)
        least_loaded = min(live_replicas, key=lambda replica: _cost(replica, label))
        # A cached prefix is not worth a wait in a queue.
        if chosen is None or not chosen.is_up or _would_queue_needlessly(chosen, least_loaded):
            chosen = least_loaded
            self._replicas.remove(chosen)
            self._replicas.append(chosen)
        self._replica_by_prompt[user, prefix_hashes[-1]] = chosen
        return chosen

    def _prefix_hashes(self, prompt: Array) -> list[int]:
        """Returns a hash of each prefix of the prompt, the shortest first."""
        terms = (prompt.astype(np.uint64) + np.uint64(1)) * self._hash_multipliers[: len(prompt)]
        hashes: list[int] = np.cumsum(terms).tolist()
        return hashes

    def _replica_with_longest_prefix(self, user: str, prefix_hashes: list[int]) -> Replica | None:
        for prefix_hash in reversed(prefix_hashes):
            if (user, prefix_hash) in self._replica_by_prompt:
                return self._replica_by_prompt[user, prefix_hash]
        return None


def _cost(replica: Replica, label: str) -> tuple[bool, int]:
    """Orders replicas first by whether the work would wait for other weights, and then by load."""
    return replica.weights_lock.has_other_group(label), replica.weights_lock.load


def _would_queue_needlessly(cached: Replica, least_loaded: Replica) -> bool:
    """Says whether the replica with the prefix is full while another has a free connection."""
    return cached.weights_lock.is_full and not least_loaded.weights_lock.is_full
