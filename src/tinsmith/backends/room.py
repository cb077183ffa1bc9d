"""How much of a device's memory training may use: which tenants fit, and how large a pass's micro-batches can be."""

import abc
import logging
from collections.abc import Callable, Generator, Sequence
from typing import Protocol

from tinsmith.backends.settings import Settings
from tinsmith.core.errors import OutOfRoomError, UserError
from tinsmith.core.protocols import Pause
from tinsmith.core.training import Datum, PassResult
from tinsmith.core.weights import ModelSpec
from tinsmith.planning.padding import Batch
from tinsmith.planning.tree import Pack

logger = logging.getLogger(__name__)

_CPU_TOKENS, _ACCELERATOR_TOKENS = 1024, 16384  # in a micro-batch
_USABLE_SHARE = 0.7  # of the free memory


class TrainingRoom(abc.ABC):
    token_bytes: float  # what a token keeps for the backward pass

    @property
    @abc.abstractmethod
    def on_cpu(self) -> bool: ...

    @abc.abstractmethod
    def free(self) -> float:
        """Bytes that could be allocated now."""

    def usable(self) -> float:
        return _USABLE_SHARE * self.free()

    def fits(self, tokens: int) -> bool:
        return tokens * self.token_bytes <= self.usable()

    def micro_batch_tokens(self) -> int:
        # A smaller pack is cheaper than computing each layer twice, down to where the device is no longer kept busy.
        budget = usual = _CPU_TOKENS if self.on_cpu else _ACCELERATOR_TOKENS
        while budget > usual // 8 and not self.fits(budget):
            budget //= 2
        return budget


class Attempt(Protocol):
    pack: Pack | Batch | None  # the last that it began

    def run(
        self, data: Sequence[Datum], budget: int, recompute: Callable[[int], bool], pause: Pause | None = None
    ) -> Generator[None, None, PassResult]: ...


def check_spare(spec: ModelSpec, needed: float, spare: float, holder: str) -> None:
    if needed > spare:
        what, remedy = (f"rank {spec.rank}", "Lower the rank") if spec.is_lora else ("full fine-tuning", "Use LoRA")
        raise OutOfRoomError(
            f"{what} needs {needed / 1e9:.1f} GB to train, but {holder} has {max(spare, 0) / 1e9:.1f} GB to spare. "
            f"{remedy}, or close clients that are done.",
            shortfall=needed - spare,
        )


def run_within(
    room: TrainingRoom,
    settings: Settings,
    attempt: Attempt,
    data: Sequence[Datum],
    pause: Pause | None,
    is_out_of_memory: Callable[[BaseException], bool],
    *,
    backward: bool,
) -> Generator[None, None, PassResult]:
    """Runs a pass, and makes it smaller each time that it runs out of memory."""
    budget, setting = settings.micro_batch_tokens or room.micro_batch_tokens(), settings.gradient_checkpointing

    def recompute(tokens: int) -> bool:
        return not room.fits(tokens) if setting == "auto" else setting

    while True:
        try:
            return (yield from attempt.run(data, budget, recompute, pause))
        except Exception as error:
            if not is_out_of_memory(error) or (pack := attempt.pack) is None:
                raise
        # It has spoilt the gradient, so the whole request starts again.
        longest = max(pack.members, key=lambda member: len(data[member].tokens))
        if pack.tokens.size > (length := len(data[longest].tokens)):
            budget = max(min(budget, pack.tokens.size) // 2, 1)
        elif backward and setting == "auto":
            setting = True
        else:
            raise UserError(f"datum {longest}: the server ran out of memory on its {length} tokens")
        attempt.pack = None
        logger.warning("A pass ran out of memory, and starts again with micro-batches of %d tokens.", budget)
