"""Sizes a pass on a group of workers. They see different amounts of free memory, so they agree on what follows."""

from tinsmith.backends.common.settings import BackendSettings
from tinsmith.backends.ray.collectives import Peers
from tinsmith.backends.torch.training.checkpointing import Checkpointing
from tinsmith.backends.torch.training.memory import DeviceMemory, PackSizes


class GroupSizing:
    """Making one, and each call of `checkpointing`, may be a collective."""

    def __init__(
        self,
        memory: DeviceMemory,
        peers: Peers,
        settings: BackendSettings,
        promised: int,
        shrink: int,
    ) -> None:
        """`promised` is what the train states have yet to allocate. `shrink` is as in `Rank.forward_backward`."""
        self._memory = memory
        self._peers = peers
        self._promised = promised
        choices = memory.choices(settings.gradient_checkpointing)
        self._choices = choices[-1:] if shrink else choices
        budget, stretch = settings.micro_batch_tokens, 0
        if not budget:
            budget, stretch = map(peers.least, memory.pack_sizes(choices, promised))
        self.pack_sizes = PackSizes(max(budget >> shrink, 1), 0 if shrink else stretch)

    def checkpointing(self, tokens: int) -> Checkpointing:
        """Returns the fastest choice that fits on every worker, when this one has a micro-batch of `tokens`."""
        if len(self._choices) == 1:
            return self._choices[0]
        own_choice = self._memory.fastest_within(
            tokens, self._choices, self._memory.spare(self._promised)
        )
        return self._choices[self._peers.most(own_choice)]
