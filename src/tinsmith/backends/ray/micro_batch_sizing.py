"""Chooses one micro-batch size and recomputation plan for workers whose free memory differs."""

from tinsmith.backends.common.settings import BackendSettings
from tinsmith.backends.ray.collectives import Collectives
from tinsmith.backends.torch.training.checkpointing import Checkpointing
from tinsmith.backends.torch.training.memory import DeviceMemory, PackSizes


class MicroBatchSizing:
    """The sizes for one request. Building this, and each `checkpointing`, may be a collective."""

    def __init__(
        self,
        memory: DeviceMemory,
        collectives: Collectives,
        settings: BackendSettings,
        reserved_bytes: int,
        shrink: int,
    ) -> None:
        """Takes the micro-batch size from the settings, or from the worker with the least memory.

        `reserved_bytes` is what the train states have yet to allocate. `shrink` is as in
        `Rank.forward_backward`.
        """
        self._memory = memory
        self._collectives = collectives
        self._reserved_bytes = reserved_bytes
        choices = memory.choices(settings.gradient_checkpointing)  # from fastest to smallest
        self._choices = choices[-1:] if shrink else choices
        if settings.micro_batch_tokens:
            budget = settings.micro_batch_tokens
            stretch = 0  # No pack may grow past the user's limit to keep a long prefix whole.
        else:
            local_sizes = memory.pack_sizes(choices, reserved_bytes)
            budget = collectives.all_reduce_min(local_sizes.budget)
            stretch = collectives.all_reduce_min(local_sizes.stretch)
        self.pack_sizes = PackSizes(max(budget >> shrink, 1), 0 if shrink else stretch)

    def checkpointing(self, num_tokens: int) -> Checkpointing:
        """Returns the fastest choice that fits on every worker. This one has `num_tokens`."""
        # Offloading makes no collective, so the workers may differ in that.
        return self._memory.within_host(num_tokens, self._agreed_choice(num_tokens))

    def _agreed_choice(self, num_tokens: int) -> Checkpointing:
        if len(self._choices) == 1:
            return self._choices[0]
        spare_bytes = self._memory.spare(self._reserved_bytes)
        local_choice = self._memory.fastest_within(num_tokens, self._choices, spare_bytes)
        return self._choices[self._collectives.all_reduce_max(local_choice)]
