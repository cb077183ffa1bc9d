"""How much of a device's memory training may use, and whether another model fits in it."""

import abc

from tinsmith.core.errors import MemoryBudgetError
from tinsmith.core.weights import ModelSpec

_CPU_TOKENS, _ACCELERATOR_TOKENS = 1024, 16384
_USABLE_SHARE = 0.7  # of the free memory


class MemoryBudget(abc.ABC):
    @property
    @abc.abstractmethod
    def on_cpu(self) -> bool: ...

    @abc.abstractmethod
    def free(self) -> float:
        """Returns the bytes that could be allocated now, or taken back from a cache."""

    @property
    def default_micro_batch_tokens(self) -> int:
        """The size of a micro-batch when memory is plentiful."""
        return _CPU_TOKENS if self.on_cpu else _ACCELERATOR_TOKENS

    def usable(self) -> float:
        return _USABLE_SHARE * self.free()


def check_spare(spec: ModelSpec, needed: float, spare: float, holder: str) -> None:
    if needed > spare:
        what, remedy = (
            (f"rank {spec.rank}", "Lower the rank")
            if spec.is_lora
            else ("full fine-tuning", "Use LoRA")
        )
        raise MemoryBudgetError(
            f"{what} needs {needed / 1e9:.1f} GB to train, "
            f"but {holder} has {max(spare, 0) / 1e9:.1f} GB to spare. "
            f"{remedy}, or close clients that are done.",
            shortfall=needed - spare,
        )
